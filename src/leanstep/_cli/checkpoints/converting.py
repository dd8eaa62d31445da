"""``leanstep convert``."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from leanstep._checkpoint import forms, identity
from leanstep._checkpoint.exporting import exported_step
from leanstep._checkpoint.groups import merged_groups
from leanstep._checkpoint.loading import saved_ids
from leanstep._checkpoint.saved_groups import COUNTS_KEY, HEADER_KEYS, count_state, packed
from leanstep._cli.checkpoints import files, model_files, writing
from leanstep._cli.checkpoints.orders import lay_out_like_weights, orders_by_shape
from leanstep._cli.checkpoints.saved import SavedOptimizer, blaming, saved_optimizers
from leanstep._formats.versions import FORMAT_VERSION, VERSION_KEY, as_saved, saved_keys
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._optimizer.group_config import read_group
from leanstep._options.shared import read_moments
from leanstep._printing import Refusal, printable, size
from leanstep._state.bits import as_integers
from leanstep._state.params import STEP, ParamInfo
from leanstep._transforms.average import AVERAGE

_FP32 = ("fp32", "fp32")
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def convert(
    source: Path,
    target: Path,
    formats: tuple[str, str] | None,
    for_torch: bool,
    weights: Path | None,
) -> None:
    """Write `source` in today's format version: as it is, with `formats`, or for torch."""
    weights = weights or (source if source.is_dir() and not files.is_distributed(source) else None)
    source = files.optimizer_file(source)
    checkpoint, as_folder = files.read(source), source.is_dir() and target.suffix not in _SUFFIXES
    if as_folder and target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise Refusal(f"{target} exists; name a new folder, or a .pt file")
    if weights and not writing.is_one_of(target, [source]):
        model_files.refuse_overwriting(weights, target)
    if not (as_folder or writing.is_one_of(target, [source])):
        _check_target(target, checkpoint)
    is_kept = for_torch and target.is_file() and _holds_weights(target)
    size_before = files.size_of(source)
    shapes = model_files.shapes(weights) if weights else files.tensor_shapes(checkpoint)
    optimizers = saved_optimizers(checkpoint, source)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        for optimizer in optimizers:
            with blaming(optimizer.place):
                infos = _recode(optimizer, _FP32 if for_torch else formats, shapes)
                if for_torch and not as_folder:  # a distributed checkpoint has no such order
                    own = [checkpoint] * source.is_file()
                    with_strides = model_files.with_strides(weights) if weights else own
                    lay_out_like_weights(optimizer, orders_by_shape(with_strides))
                new = _for_torch(optimizer) if for_torch else _as_saved(optimizer, infos)
            for key in (
                [*optimizer.original] if forms.form_of(optimizer.original) != "grouped" else ()
            ):
                del optimizer.original[key]
            optimizer.original.update(new)
    if is_kept:
        print(printable(f"master bits and any average stay in {writing.keep_copy(target)}"))
    writing.write(target, lambda partial: _save(checkpoint, partial), as_folder)
    for note in notes:
        print(printable(f"leanstep: {note.message}"), file=sys.stderr)
    for optimizer in optimizers:
        change = "now in torch's format" if for_torch else f"now in format {FORMAT_VERSION}"
        change = f"moments now {'/'.join(formats)}" if formats else change
        print(printable(f"{optimizer.place}: {optimizer.rule}, {change}"))
    print(f"wrote {target}: {size(files.size_of(target))}, from {size(size_before)}")


def _holds_weights(target: Path) -> bool:
    """Whether `target` has master bits or an average, of which it may be the only copy."""
    if not target.stat().st_size:
        return False
    saved = files.read(target)
    entries = (
        p.entry for optimizer in saved_optimizers(saved, target) for p in optimizer.parameters
    )
    return any(entry.keys() & {*RESIDUAL_KEYS, AVERAGE.key} for entry in entries)


def _check_target(target: Path, checkpoint: object) -> None:
    def is_alike(path: Path) -> bool:
        return (
            dict(files.contents(files.read(path))).keys() == dict(files.contents(checkpoint)).keys()
        )

    if target.suffix == ".safetensors":
        raise Refusal(f"convert writes no safetensors, as {target} would be; `export` does")
    writing.check_replaceable(target, "a checkpoint like the one that would be written", is_alike)


def _save(checkpoint: Any, path: Path) -> None:
    if path.is_dir():
        from leanstep._checkpoint.distributed import write_all  # which is slow to import

        write_all(checkpoint, path)
        return
    with path.open("wb") as file:  # given a path, torch would put the temporary name in the file
        torch.save(checkpoint, file)


def _for_torch(saved: SavedOptimizer) -> dict[str, Any]:
    state, groups = saved.state_dict["state"], saved.state_dict["param_groups"]
    if type(saved.optimizer).__name__ not in ("Adam", "SGD", "QAdam", "Muon"):
        raise ValueError(f"torch has no {saved.rule}; --moments fp32 decodes its state")
    decoded = {
        p.key: {key: state[p.key][key] for key in (STEP, *(m.key for m in p.info.rule.moments))}
        for p in saved.parameters
        if state[p.key][STEP]
    }
    exported = saved.optimizer._for_torch(decoded, groups, [group["params"] for group in groups])
    exported["state"] |= {key: state[key] for key in state.keys() - saved_ids(saved.state_dict)}
    return forms.as_flat(exported) if forms.form_of(saved.original) == "flat" else exported


def _as_saved(saved: SavedOptimizer, infos: dict[Any, ParamInfo]) -> Any:
    """The state in the form that it came in, with the keys that a template will ask for."""
    form, optimizer = forms.form_of(saved.original), saved.optimizer
    state, groups = dict(saved.state_dict["state"]), saved.state_dict["param_groups"]
    for key, info in infos.items():
        state[key] = optimizer._saved_entry(info, state[key])
    if form == "named":
        named = forms.as_named({"state": state, "param_groups": groups})
        for name, info in infos.items():
            named["options"][name] += ((COUNTS_KEY, count_state([(info, state[name])])),)
        return named
    for key, info in infos.items():
        state[key] = as_integers(state[key], optimizer._float_keys(info))
    for index, group in enumerate(groups):
        counts = count_state((infos[key], state[key]) for key in group["params"] if key in infos)
        groups[index] = packed(group | {COUNTS_KEY: counts}, optimizer._later_options)
    state |= {key: as_saved(state[key], saved_keys(info.layout)) for key, info in infos.items()}
    result = {"state": state, "param_groups": groups}
    return forms.as_flat(result) if form == "flat" else result


def _add_later_options(saved: SavedOptimizer) -> None:
    """Give a leanstep checkpoint the options that its release lacked, at their defaults.

    None is added to another library's checkpoint, where loading would let it replace the user's.
    """
    live_groups = saved.optimizer.param_groups
    for group, live in zip(saved.state_dict["param_groups"], live_groups, strict=True):
        if VERSION_KEY in group and identity.DECLARED_KEY not in group:
            for key in live.keys() - group.keys() - {*HEADER_KEYS}:
                group[key] = live[key]


def _recode(
    saved: SavedOptimizer,
    formats: tuple[str, str] | None,
    shapes: Sequence[tuple[str, files.Shape]],
) -> dict[Any, ParamInfo]:
    """Without `formats`, each group keeps its own. Returns the parameters as they now are."""
    groups, infos = saved.state_dict["param_groups"], {}
    _add_later_options(saved)
    for group in groups:
        own = formats or read_moments(group.get("moments", "fp32"))
        group |= {"moments": own[0] if own[0] == own[1] else own, VERSION_KEY: FORMAT_VERSION}
        name = saved.rule if saved.rule.isidentifier() else type(saved.optimizer).__name__
        if identity.DECLARED_KEY not in group:
            group.setdefault(identity.CLASS_KEY, f"leanstep.{name}")
    for group, new in zip(
        merged_groups(saved.optimizer.param_groups, saved.state_dict), groups, strict=True
    ):
        read_group(group | {"moments": new["moments"]}, saved.optimizer.read_rule)  # may refuse
    for parameter in saved.parameters:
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
        own = read_moments(groups[parameter.info.group]["moments"])
        infos[parameter.key], entry = parameter.recoded(own)
        if formats == _FP32:
            entry[STEP] = exported_step(entry[STEP])
        saved.state_dict["state"][parameter.key] = entry
    return infos
