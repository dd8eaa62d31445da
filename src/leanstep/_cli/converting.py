"""``leanstep convert``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from leanstep._checkpoint.exporting import exported_step
from leanstep._checkpoint.loading import FORMAT_VERSION, VERSION_KEY
from leanstep._cli import files
from leanstep._cli.output import size
from leanstep._cli.saved import SavedOptimizer, SavedParameter, blaming, saved_optimizers
from leanstep._state.params import STEP


def convert(source: Path, target: Path, formats: tuple[str, str], weights: Path | None) -> None:
    """Write `source` with every optimizer's moments in `formats`, and all else as it is."""
    checkpoint = files.read(source)
    size_before = source.stat().st_size
    shapes = files.read_shapes(weights) if weights else files.tensor_shapes(checkpoint)
    optimizers = saved_optimizers(checkpoint, source)
    for optimizer in optimizers:
        with blaming(optimizer.place):
            _recode(optimizer, formats, shapes)
    files.write(checkpoint, target)
    for optimizer in optimizers:
        print(f"{optimizer.place}: {optimizer.rule}, moments now {'/'.join(formats)}")
    print(f"wrote {target}: {size(target.stat().st_size)}, from {size(size_before)}")


def _recode(
    optimizer: SavedOptimizer, formats: tuple[str, str], shapes: Sequence[tuple[str, files.Shape]]
) -> None:
    for parameter in optimizer.parameters:
        parameter = parameter.with_shape_from(shapes)
        if not parameter.knows_shape:
            raise ValueError(
                f"the int4 moments of parameter {parameter.info.label or parameter.key!r} do "
                "not record its shape, and no one weight tells it; pass --weights FILE, or load "
                "the checkpoint into an optimizer with the moments you want"
            )
        # Integer formats have no code for these, so converting would hide the damage.
        for key in parameter.non_finite():
            raise ValueError(f"{key!r} of {parameter.info.name} holds inf or NaN")
        entry = parameter.recoded(formats)
        if formats == ("fp32", "fp32"):
            _suit_torch(entry, parameter)
        optimizer.state_dict["state"][parameter.key] = entry
    # No other option is added to a torch checkpoint: on loading, it would replace the user's own.
    moments = formats[0] if formats[0] == formats[1] else formats
    for group in optimizer.state_dict["param_groups"]:
        group.update({"moments": moments, VERSION_KEY: FORMAT_VERSION})


def _suit_torch(entry: dict[str, Any], parameter: SavedParameter) -> None:
    """Its fused steps need moments in the weight's memory order, which saved ones may tell."""
    entry[STEP] = exported_step(entry[STEP])
    for moment in parameter.info.config.rule.moments:
        old, new = parameter.entry[moment.key], entry[moment.key]
        if old.shape == new.shape and not old.is_sparse and not old.is_contiguous():
            entry[moment.key] = torch.empty_like(old, dtype=new.dtype).copy_(new)
