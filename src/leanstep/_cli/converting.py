"""``leanstep convert``."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from leanstep._checkpoint.exporting import exported_step
from leanstep._checkpoint.groups import VERSION_KEY, format_version, merged_groups
from leanstep._checkpoint.loading import saved_ids
from leanstep._cli import files, model_files
from leanstep._cli.output import size
from leanstep._cli.saved import SavedOptimizer, SavedParameter, blaming, saved_optimizers
from leanstep._optimizers.options import read_formats, read_group, saved_by
from leanstep._state.params import STEP

_FP32 = ("fp32", "fp32")


def convert(
    source: Path, target: Path, formats: tuple[str, str] | None, weights: Path | None
) -> None:
    """Write `source` with every optimizer's moments in `formats`, or else as torch would have."""
    weights = weights or (source if source.is_dir() else None)
    source = files.optimizer_file(source)
    checkpoint = files.read(source)
    if weights and not files.is_one_of(target, [source]):
        model_files.refuse_overwriting(weights, target)
    size_before = source.stat().st_size
    shapes = model_files.shapes(weights) if weights else files.tensor_shapes(checkpoint)
    optimizers = saved_optimizers(checkpoint, source)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        for optimizer in optimizers:
            with blaming(optimizer.place):
                _recode(optimizer, formats or _FP32, shapes)
                if formats is None:
                    _leave_no_trace(optimizer)
    files.write(target, lambda partial: _save(checkpoint, partial))
    for note in notes:
        print(f"leanstep: {note.message}", file=sys.stderr)
    for optimizer in optimizers:
        change = f"moments now {'/'.join(formats)}" if formats else "now in torch's format"
        print(f"{optimizer.place}: {optimizer.rule}, {change}")
    print(f"wrote {target}: {size(target.stat().st_size)}, from {size(size_before)}")


def _save(checkpoint: object, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch would put the temporary name in the file
        torch.save(checkpoint, file)


def _leave_no_trace(saved: SavedOptimizer) -> None:
    if saved_by(saved.optimizer.defaults)[0] not in ("adam", "sgd", "qadam", "muon"):
        raise ValueError(f"torch has no {saved.rule}; --moments fp32 decodes its state")
    state, groups = saved.state_dict["state"], saved.state_dict["param_groups"]
    ours = set(saved_ids(saved.state_dict))
    decoded = {
        p.key: {
            key: state[p.key][key] for key in (STEP, *(m.key for m in p.info.config.rule.moments))
        }
        for p in saved.parameters
        if state[p.key][STEP]
    }
    exported = saved.optimizer._for_torch(decoded, groups, [group["params"] for group in groups])
    exported["state"] |= {key: value for key, value in state.items() if key not in ours}
    saved.state_dict.update(exported)


def _recode(
    optimizer: SavedOptimizer, formats: tuple[str, str], shapes: Sequence[tuple[str, files.Shape]]
) -> None:
    moments = formats[0] if formats[0] == formats[1] else formats
    groups = optimizer.state_dict["param_groups"]
    # Raises if the rule cannot have these formats.
    for group in merged_groups(optimizer.optimizer.param_groups, optimizer.state_dict):
        read_group(group | {"moments": moments}, optimizer.optimizer.read_rule)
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
        if formats == _FP32:
            _suit_torch(entry, parameter)
        optimizer.state_dict["state"][parameter.key] = entry
    # No other option is added to a torch checkpoint: on loading, it would replace the user's own.
    for group in groups:
        group["moments"] = moments
        group[VERSION_KEY] = format_version(read_formats(group))


def _suit_torch(entry: dict[str, Any], parameter: SavedParameter) -> None:
    """Its fused steps need moments in the weight's memory order, which saved ones may tell."""
    entry[STEP] = exported_step(entry[STEP])
    for moment in parameter.info.config.rule.moments:
        old, new = parameter.entry.get(moment.key, entry[moment.key]), entry[moment.key]
        if old.shape == new.shape and not old.is_sparse and not old.is_contiguous():
            entry[moment.key] = torch.empty_like(old, dtype=new.dtype).copy_(new)
