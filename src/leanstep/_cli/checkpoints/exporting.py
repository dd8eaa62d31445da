"""``leanstep export``, which writes a checkpoint's master weights or their average."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from leanstep._checkpoint.average import average_weight
from leanstep._cli.checkpoints import files, folders, model_files, objects, spread, writing
from leanstep._cli.checkpoints.copies import parts_of, refuse_rearranged
from leanstep._cli.checkpoints.matching import has_names, matched, tied_names
from leanstep._cli.checkpoints.renamed import TrainingForm
from leanstep._cli.checkpoints.saved import (
    SavedOptimizer,
    SavedParameter,
    blaming,
    saved_optimizers,
)
from leanstep._formats.floats import HALVES
from leanstep._formats.weights import RESIDUAL_HIGH
from leanstep._printing import Refusal, size
from leanstep._state.masters import is_widened
from leanstep._transforms.average import AVERAGE

_SUFFIX = ".safetensors"
_METADATA = {"format": "pt", "written_by": "leanstep export"}


def export(
    source: Path, target: Path, weights_path: Path | None, in_order: bool, averaged: bool
) -> None:
    """Write the checkpoint's model with every trained weight at master precision, or averaged."""
    path = files.optimizer_file(source)
    if source != path and (weights_path is None or writing.is_one_of(weights_path, [source])):
        weights_path = source  # a Trainer's folder holds the model too
    _check_target(source, target, weights_path or path)
    checkpoint = files.read(path)
    optimizers = saved_optimizers(checkpoint, path)
    if weights_path is None:
        weights = model_files.model_in(checkpoint, path)
    else:
        weights = model_files.weights(weights_path)
    stored_in = model_files.paths(weights_path or path)

    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    if averaged and not any(AVERAGE.key in parameter.entry for parameter in parameters):
        raise Refusal(f"{path} has no weight average: the run had no ema_decay")
    named = [
        parameter
        for optimizer in optimizers
        for parameter in _with_exact_values(optimizer, averaged)
        if parameter.info.label
    ]
    model_path = weights_path or path
    training_form = None
    in_files = None
    if not has_names(named, weights):
        in_files = spread.find(named, model_path, weights)
        if in_files is None and (model_path / "config.json").exists():
            training_form = TrainingForm(model_path, weights)
            weights = training_form.weights
            if not has_names(named, weights):
                in_files = spread.find(named, model_path, weights)
    if in_files:
        weights = in_files.weights

    tied = tied_names(weights)
    # safetensors sorts its names, so such a file does not tell the model's order.
    has_order = all(file.suffix != _SUFFIX for file in stored_in)
    exact = _exact_weights(optimizers, weights, in_order, has_order, averaged)
    trained = set(exact)
    with blaming(str(path)):
        distinct = {name: weights[name] for name in tied}
        exact |= dict(parts_of(exact, distinct))
        refuse_rearranged(exact, distinct)
    result = {}
    for first, names in tied.items():
        for name in names:
            if name in trained:
                result[name] = exact[first]
            else:  # safetensors takes no two tensors on the same memory
                result[name] = _copy(exact.get(first, weights[name]))
    total = size(sum(tensor.nbytes for tensor in result.values()))
    other_files: dict[Path, dict[str, Tensor]] = {}
    if in_files:
        other_files = in_files.split(result)
        result = other_files.pop(model_path)
    if training_form:
        result = training_form.as_saved(result)

    if other_files and (target.suffix == _SUFFIX or model_path != source):
        raise Refusal(
            f"{next(iter(other_files))} holds trained weights too, so one file cannot take them "
            "all; export the folder that has both the weights and the state to a new folder"
        )
    if target.suffix == _SUFFIX:
        writing.write(target, lambda file: _save(result, file))
    else:
        name = _model_file_name(stored_in[0])
        new_files = {source / name: result, **other_files}
        replaced = [*new_files, *model_files.with_index(model_path)]
        in_source = model_files.with_index(source)
        if in_source and _model_file_name(in_source[0]) == name:
            replaced += in_source
        writing.write(
            target,
            lambda folder: _fill(folder, source, new_files, replaced, bool(exact)),
            as_folder=True,
        )
    is_schedule_free = any(hasattr(saved.optimizer, "eval") for saved in optimizers)
    what = "the average or master bits" if averaged or is_schedule_free else "master bits"
    print(f"wrote {target}: {total}, with {what} for {len(exact):,} of {len(tied):,} tensors")


def _with_exact_values(saved: SavedOptimizer, averaged: bool) -> list[SavedParameter]:
    """The parameters whose state has something to export in place of the saved weight."""
    return [
        parameter
        for parameter in saved.parameters
        if saved.optimizer._adds_to_weight(parameter.entry)
        or (averaged and AVERAGE.key in parameter.entry)
    ]


def _exact_weights(
    optimizers: list[SavedOptimizer],
    weights: Mapping[str, Tensor],
    in_order: bool,
    has_order: bool,
    averaged: bool,
) -> dict[str, Tensor]:
    """The master weights or averages that the optimizers hold, under each weight's first name."""
    exact = {}
    for optimizer in optimizers:
        wanted = _with_exact_values(optimizer, averaged)
        with blaming(optimizer.place):
            names = matched(wanted, weights, in_order, has_order)
            for parameter, name in zip(wanted, names, strict=True):
                if name in exact:
                    raise ValueError(f"{name!r} has state twice")
                exact[name] = _exact_value(optimizer, parameter, weights[name], name, averaged)
    return exact


def _check_target(source: Path, target: Path, weights: Path) -> None:
    model_files.refuse_overwriting(weights, target)
    if target.suffix == _SUFFIX:
        if writing.is_one_of(target, [files.optimizer_file(source)]):
            raise Refusal(f"{target} is the checkpoint itself")
        writing.check_replaceable(target, "an earlier export", _is_export)
    elif (
        not source.is_dir() or files.is_distributed(source) or target.suffix in files.TORCH_SUFFIXES
    ):
        raise Refusal(
            f"{target} must end in {_SUFFIX}; only a Trainer's folder is exported to a folder"
        )
    elif writing.is_occupied(target):
        raise Refusal(f"{target} exists; name a new folder, or a {_SUFFIX} file")


def _is_export(path: Path) -> bool:
    return _METADATA.items() <= _metadata_of(path).items()


def _exact_value(
    saved: SavedOptimizer, parameter: SavedParameter, weight: Tensor, name: str, averaged: bool
) -> Tensor:
    """The parameter's average if it has one and that is wanted, or else the result of its run."""
    info = replace(parameter.info, param=weight.detach())
    has_bits = RESIDUAL_HIGH.name in parameter.entry
    if has_bits and weight.dtype not in HALVES and not is_widened(info, parameter.entry):
        raise ValueError(
            f"{name!r} is saved as {weight.dtype}, but its master bits belong to a 16-bit weight"
        )
    if averaged and AVERAGE.key in parameter.entry:
        return average_weight(info, parameter.entry).contiguous()
    return saved.optimizer._result_of_run(info, parameter.entry).contiguous()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def _save(
    weights: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    save_file(dict(weights), path, metadata=(metadata or {}) | _METADATA)


def _metadata_of(path: Path) -> dict[str, str]:
    """The notes in the header of a safetensors file, or none if there is no such file."""
    if not path.exists():
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def _model_file_name(saved_in: Path) -> str:
    """The name under which ``from_pretrained`` looks for the weights that this file held."""
    return ("adapter_model" if saved_in.name.startswith("adapter") else "model") + _SUFFIX


def _fill(
    folder: Path,
    source: Path,
    new_files: Mapping[Path, Mapping[str, Tensor]],
    replaced: list[Path],
    is_wider: bool,
) -> None:
    """Make `folder` a copy of `source` with new weights, and without the state of training.

    `new_files` has the weights by their paths in `source`, and supersedes the files `replaced`.
    `is_wider` is whether any weight was changed, so that the configuration must name fp32.
    """
    replaced = [path.parent.resolve() / path.name for path in replaced]

    def is_left_out(path: Path) -> bool:
        if path.parent == source and folders.is_for_training(path):
            return True
        return path.parent.resolve() / path.name in replaced

    folders.copy(source, folder, is_left_out)
    for path, weights in new_files.items():
        file = folder / path.relative_to(source)
        if file.suffix == _SUFFIX:
            _save(weights, file, _metadata_of(path))
        else:
            with file.open("wb") as opened:
                objects.save(dict(weights), opened)
        config = file.with_name("config.json")
        if is_wider and config.exists():
            with blaming(str(path.with_name(config.name))):
                content = json.loads(config.read_bytes(), object_hook=_as_float32)
            config.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def _as_float32(config: dict[str, Any]) -> dict[str, Any]:
    """The configuration with float32 in place of a 16-bit dtype.

    ``from_pretrained`` would round the weights to the dtype that the configuration names.
    """
    halves = [k for k in ("dtype", "torch_dtype") if config.get(k) in ("bfloat16", "float16")]
    return config | dict.fromkeys(halves, "float32")
