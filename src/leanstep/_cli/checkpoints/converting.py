"""``leanstep convert``, which rewrites a checkpoint in other formats or for torch."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from leanstep._checkpoint import forms, identity
from leanstep._checkpoint.exporting import exported_step
from leanstep._checkpoint.groups import merged_groups
from leanstep._checkpoint.loading import saved_ids
from leanstep._checkpoint.saved_groups import COUNTS_KEY, HEADER_KEYS, count_state, packed
from leanstep._cli.checkpoints import files, folders, model_files, objects, writing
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


def convert(
    source: Path,
    target: Path,
    formats: tuple[str, str] | None,
    for_torch: bool,
    weights: Path | None,
) -> None:
    """Write `source` in today's format version: as it is, with `formats`, or for torch."""
    first = files.optimizer_file(source)
    is_trainers_folder = first != source
    if weights is None and is_trainers_folder:
        weights = source  # it holds the model too
    is_file_named = target.is_file() or target.suffix in (*files.TORCH_SUFFIXES, ".safetensors")
    is_folder_in_place = is_trainers_folder and writing.is_one_of(target, [source])
    as_folder = is_folder_in_place or (source.is_dir() and not is_file_named)
    if as_folder and not is_folder_in_place and writing.is_occupied(target):
        raise Refusal(f"{target} exists; name a new folder, or a .pt file")

    paths = files.optimizer_files(source) if as_folder and is_trainers_folder else [first]
    checkpoints = {path: files.read(path) for path in paths}
    if not (as_folder or writing.is_one_of(target, [first])):
        if weights:
            model_files.refuse_overwriting(weights, target)
        _check_target(target, checkpoints[first])
    size_before = sum(map(files.size_of, paths))

    optimizers = []
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        for path, checkpoint in checkpoints.items():
            stays_distributed = as_folder and path.is_dir()
            optimizers += _rewrite(checkpoint, path, formats, for_torch, weights, stays_distributed)

    if is_folder_in_place:
        outputs = [_replacing(path, path, checkpoints[path], for_torch) for path in paths]
    elif as_folder:
        outputs = [writing.Output(target, partial(_fill, source, checkpoints), as_folder=True)]
    else:
        outputs = [_replacing(first, target, checkpoints[first], for_torch)]
    writing.write_together(outputs)

    for output in outputs:
        if output.backup:
            kept = "the old state stays" if output.as_folder else "master bits and any average stay"
            print(printable(f"{kept} in {output.backup}"))
    for note in notes:
        print(printable(f"leanstep: {note.message}"), file=sys.stderr)
    if formats:
        change = f"moments now {'/'.join(formats)}"
    elif for_torch:
        change = "now in torch's format"
    else:
        change = f"now in format {FORMAT_VERSION}"
    for optimizer in optimizers:
        print(printable(f"{optimizer.place}: {optimizer.rule}, {change}"))
    written = [target / path.relative_to(source) for path in paths] if as_folder else [target]
    size_after = sum(map(files.size_of, written))
    print(f"wrote {', '.join(map(str, written))}: {size(size_after)}, from {size(size_before)}")


def _rewrite(
    checkpoint: object,
    path: Path,
    formats: tuple[str, str] | None,
    for_torch: bool,
    weights: Path | None,
    stays_distributed: bool,
) -> list[SavedOptimizer]:
    """Convert every optimizer in the `checkpoint` that was read from `path`, and return them."""
    shapes = model_files.shapes(weights) if weights else files.tensor_shapes(checkpoint)
    optimizers = saved_optimizers(checkpoint, path)
    for optimizer in optimizers:
        with blaming(optimizer.place):
            infos = _recode(optimizer, _FP32 if for_torch else formats, shapes)
            if for_torch and not stays_distributed:  # such a checkpoint keeps no memory order
                with_strides = _with_strides(weights, path, checkpoint)
                lay_out_like_weights(optimizer, orders_by_shape(with_strides))
            new = _for_torch(optimizer) if for_torch else _as_saved(optimizer, infos)
        # Further keys beside "state" and "param_groups" stay.
        if forms.form_of(optimizer.original) != "grouped":
            optimizer.original.clear()
        optimizer.original.update(new)
    return optimizers


def _replacing(source: Path, target: Path, checkpoint: object, for_torch: bool) -> writing.Output:
    """The output that puts the `checkpoint` from `source` at `target`, with any backup it needs."""
    if source.is_dir() and source == target:
        fill = partial(_fill, source, {source: checkpoint})
        return writing.Output(target, fill, as_folder=True, backup=writing.backup_name(target))
    backup = None
    if for_torch and target.is_file() and _holds_weights(target):
        backup = writing.backup_name(target)
    return writing.Output(target, partial(_save, checkpoint), backup=backup)


def _fill(source: Path, checkpoints: Mapping[Path, object], folder: Path) -> None:
    """Make `folder` a copy of `source`, with these checkpoints in place of those at their paths."""

    def is_replaced(path: Path) -> bool:
        if path.parent in checkpoints:  # a distributed checkpoint, which may have other files too
            return path.name == ".metadata" or path.suffix == ".distcp"
        return path in checkpoints and path.is_file()

    folders.copy(source, folder, is_replaced)
    for path, checkpoint in checkpoints.items():
        _save(checkpoint, folder / path.relative_to(source))


def _with_strides(weights: Path | None, source: Path, checkpoint: object) -> list[Any]:
    """The contents of those files that may show how the weights lie in memory."""
    if weights:
        return model_files.with_strides(weights)
    return [checkpoint] if source.is_file() else []


def _holds_weights(target: Path) -> bool:
    """Whether `target` has master bits or an average, of which it may be the only copy."""
    if not target.stat().st_size:
        return False
    for optimizer in saved_optimizers(files.read(target), target):
        for parameter in optimizer.parameters:
            if parameter.entry.keys() & {*RESIDUAL_KEYS, AVERAGE.key}:
                return True
    return False


def _check_target(target: Path, checkpoint: object) -> None:
    """Refuse to overwrite a file unless it has its optimizers and tensors under the same keys."""

    def is_alike(path: Path) -> bool:
        existing = dict(files.contents(files.read(path)))
        return existing.keys() == dict(files.contents(checkpoint)).keys()

    if target.suffix == ".safetensors":
        raise Refusal(f"convert writes no safetensors, as {target} would be; `export` does")
    writing.check_replaceable(target, "a checkpoint like the one that would be written", is_alike)


def _save(checkpoint: Any, path: Path) -> None:
    if path.is_dir():
        from leanstep._checkpoint.distributed import write_all  # which is slow to import

        write_all(checkpoint, path, objects.save)
        return
    with path.open("wb") as file:  # given a path, torch would put the temporary name in the file
        objects.save(checkpoint, file)


def _for_torch(saved: SavedOptimizer) -> dict[str, Any]:
    """The state dict that torch's class would have saved. `_recode` must have made it fp32."""
    if type(saved.optimizer).__name__ not in ("Adam", "SGD", "QAdam", "Muon"):
        raise ValueError(f"torch has no {saved.rule}; --moments fp32 decodes its state")
    state = saved.state_dict["state"]
    groups = saved.state_dict["param_groups"]
    decoded = {}
    for parameter in saved.parameters:
        entry = state[parameter.key]
        if entry[STEP]:
            moment_keys = [moment.key for moment in parameter.info.rule.moments]
            decoded[parameter.key] = {key: entry[key] for key in (STEP, *moment_keys)}
    exported = saved.optimizer._for_torch(decoded, groups, [group["params"] for group in groups])
    exported["state"] |= {key: state[key] for key in state.keys() - saved_ids(saved.state_dict)}
    return forms.as_flat(exported) if forms.form_of(saved.original) == "flat" else exported


def _as_saved(saved: SavedOptimizer, infos: dict[Any, ParamInfo]) -> Any:
    """The state in the form that it came in, with the keys that a template will ask for."""
    form = forms.form_of(saved.original)
    optimizer = saved.optimizer
    state = dict(saved.state_dict["state"])
    groups = saved.state_dict["param_groups"]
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

    Another library's checkpoint gets no options, since loading it would replace the user's values.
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
    """Encode the moments of `saved.state_dict` again in `formats`, and update its groups.

    Without `formats`, each group keeps its own. Returns the parameters as they now are, by their
    keys in the state.
    """
    _update_groups(saved, formats)
    groups = saved.state_dict["param_groups"]
    infos = {}
    for parameter in saved.parameters:
        parameter = parameter.with_shape_from(shapes)
        if not parameter.knows_shape:
            raise ValueError(
                f"the int4 moments of parameter {parameter.info.label or parameter.key!r} do "
                "not record its shape, and no one weight tells it; pass --weights FILE, or load "
                "the checkpoint into an optimizer with the moments you want"
            )
        # Integer formats have no code for inf or NaN, so converting would hide the damage.
        if non_finite := parameter.non_finite():
            key = next(iter(non_finite))
            raise ValueError(f"{key!r} of {parameter.info.name} holds inf or NaN")
        group_formats = read_moments(groups[parameter.info.group]["moments"])
        infos[parameter.key], entry = parameter.recoded(group_formats)
        if formats == _FP32:
            entry[STEP] = exported_step(entry[STEP])
        saved.state_dict["state"][parameter.key] = entry
    return infos


def _update_groups(saved: SavedOptimizer, formats: tuple[str, str] | None) -> None:
    """Write the formats and today's version into the saved groups. Raises if the rule refuses."""
    groups = saved.state_dict["param_groups"]
    _add_later_options(saved)
    name = saved.rule if saved.rule.isidentifier() else type(saved.optimizer).__name__
    for group in groups:
        pair = formats or read_moments(group.get("moments", "fp32"))
        group["moments"] = pair[0] if pair[0] == pair[1] else pair
        group[VERSION_KEY] = FORMAT_VERSION
        if identity.DECLARED_KEY not in group:
            group.setdefault(identity.CLASS_KEY, f"leanstep.{name}")
    as_loaded = merged_groups(saved.optimizer.param_groups, saved.state_dict)
    for loaded, group in zip(as_loaded, groups, strict=True):
        read_group(loaded | {"moments": group["moments"]}, saved.optimizer.read_rule)
