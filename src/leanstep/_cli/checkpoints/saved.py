"""An optimizer's saved state, read without its model.

The core checks and converts state against parameters, so each entry gets a stand-in that has the
parameter's shape and no memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint import identity, loading
from leanstep._checkpoint.foreign import quantized_adam, references
from leanstep._checkpoint.forms import grouped
from leanstep._checkpoint.resharding import saved_entry
from leanstep._checkpoint.saved_groups import Described, described_at
from leanstep._cli.checkpoints.files import Shape, contents, is_optimizer_state
from leanstep._formats.layout import keys_of
from leanstep._formats.moments import MOMENT_FORMATS
from leanstep._formats.versions import check_version
from leanstep._formats.weights import RESIDUAL_DTYPES
from leanstep._ir.rule import Rule, Step, declared
from leanstep._ir.state import Moment
from leanstep._ir.values import Value
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.group_config import saved_formats
from leanstep._optimizer.registry import OPTIMIZERS
from leanstep._options.plain import named_dtype
from leanstep._printing import Refusal, first_sentence
from leanstep._state.bits import as_floats
from leanstep._state.convert import conformed
from leanstep._state.params import ParamInfo
from leanstep._state.recode import count_non_finite
from leanstep._state.recognize import recognize
from leanstep._step.settings import Group, Hyperparameters
from leanstep._torch.tensors import real_shape
from leanstep._transforms.average import AVERAGE

_CODES_IN_A_BYTE = 8 // min(formats.first.storage.bits for formats in MOMENT_FORMATS.values())


@dataclass(frozen=True)
class SavedParameter:
    key: Any
    """Its key in the saved `state`."""
    info: ParamInfo
    entry: Mapping[str, Any]
    """Of another library's state, only its outline in torch's layout."""
    stored: Mapping[str, Any]
    seed: int
    knows_shape: bool
    """Packed moments tell the number of rows, but their length only to within one."""

    @property
    def formats(self) -> str:
        codecs = recognize(self.info, self.entry).only(self.info.rule.moments).codecs
        if self.stored is not self.entry:
            for value in quantized_adam.parsed(self.stored).values():
                if isinstance(value, quantized_adam.Quantized):
                    return value.name
        return "/".join(codec.name for _, codec in codecs) or "none"

    @property
    def bytes(self) -> int:
        values = quantized_adam.parsed(self.stored).values()
        return sum(x.nbytes for x in values if isinstance(x, Tensor | quantized_adam.Quantized))

    def recoded(self, formats: tuple[str, str]) -> tuple[ParamInfo, dict[str, Any]]:
        """The parameter and its entry, as an optimizer with these formats would have them."""
        info = replace(self.info, config=replace(self.info.config, moments=formats))
        entry = conformed(info, quantized_adam.decoded(self.stored), self.seed, share=True)
        return info, saved_entry(info, entry, self.seed)

    def non_finite(self) -> dict[str, int]:
        """How many decoded values are inf or NaN, under each key that has any."""
        entry = quantized_adam.decoded(self.stored)
        counts = count_non_finite(self.info, entry, recognize(self.info, entry))
        return {key: count for key, count in counts.items() if count}

    def with_shape_from(self, weights: Sequence[tuple[str, Shape]]) -> SavedParameter:
        """Takes the shape of the weight with its name, or else the only shape that fits."""
        if self.knows_shape:
            return self
        named = {shape for name, shape in weights if name == self.info.label}
        for shapes in (named, {shape for _, shape in weights}):
            infos = [_with_shape(self.info, shape) for shape in shapes]
            fitting = [info for info in infos if _fits(info, self.entry)]
            if len(fitting) == 1:
                return replace(self, info=fitting[0], knows_shape=True)
        return self


@dataclass(frozen=True)
class SavedOptimizer:
    place: str
    """The file, and the keys that lead to the state dict in it."""
    rule: str
    optimizer: Optimizer
    """Of the class that saved it, over stand-ins."""
    original: dict[str, Any]
    """The dict in the checkpoint, in whichever form."""
    state_dict: dict[str, Any]
    """The same as an ordinary state dict, under the keys of live state."""
    parameters: list[SavedParameter]
    """Those that have state."""


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Nothing in a file can be trusted to have the type, size or value that it should."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise Refusal(f"{place}: {error}") from error
    except (RuntimeError, MemoryError, OverflowError) as error:
        raise Refusal(f"{place}: {first_sentence(error)}") from error


def saved_optimizers(checkpoint: object, path: Path) -> list[SavedOptimizer]:
    found = []
    for keys, value in contents(checkpoint):
        if is_optimizer_state(value):
            place = str(path) + "".join(f"[{key!r}]" for key in keys)
            with blaming(place):
                found.append(_read_optimizer(place, value))
    if not found:
        raise Refusal(f"{path} holds no optimizer: no dict in it has 'state' and 'param_groups'")
    return found


@dataclass(frozen=True)
class _SavedRule(Rule):
    """A user's rule, as far as its checkpoint describes it."""

    declared: tuple[Moment, ...]

    @property
    def moments(self) -> tuple[Moment, ...]:
        return self.declared

    def update(self, step: Step) -> Value:
        raise TypeError("a rule that was read from a checkpoint cannot take a step")


class _OfSavedRule(Optimizer):
    def __init__(self, params: Any) -> None:
        super().__init__(params, {"lr": 0.0, "declared": ()}, {})

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        seconds = {
            k: Moment(k, True, formats=tuple(f)) for k, second, _, f in group["declared"] if second
        }
        moments = (
            seconds.get(key) or Moment(key, False, seconds.get(by), formats=tuple(formats))
            for key, _, by, formats in group["declared"]
        )
        return _SavedRule(tuple(moments)), {}


def _read_optimizer(place: str, original: dict[str, Any]) -> SavedOptimizer:
    state_dict = references.translated(quantized_adam.with_torchs_groups(grouped(original)))
    saved_groups = state_dict["param_groups"]
    for group in saved_groups:
        check_version(group)
    optimizer_class, name = _optimizer_class(saved_groups)
    own = [{"params": [torch.empty(()) for _ in g["params"]]} for g in saved_groups]
    for group, saved in zip(own, saved_groups, strict=True):
        group["master_bits"] = saved.get("master_bits", 32)
        group |= (
            {"declared": saved[identity.DECLARED_KEY]} if optimizer_class is _OfSavedRule else {}
        )
    optimizer = optimizer_class(own)
    # A user's class may have any option, and not only those of ours.
    optimizer.defaults |= dict.fromkeys(saved_groups[0] if optimizer_class is _OfSavedRule else ())
    settings, read = optimizer._read_saved(state_dict)
    state_dict = {**state_dict, "state": read["state"]}
    parameters = []
    for key, info in zip(loading.saved_ids(state_dict), settings.infos, strict=True):
        entry = stored = state_dict["state"].get(key, {})
        if stored and isinstance(stored, Mapping):
            entry = stored = state_dict["state"][key] = as_floats(stored, _state_keys(info))
        if isinstance(stored, Mapping) and quantized_adam.library_of(stored):
            entry = quantized_adam.outline(stored, f"parameter {key!r}")
        info = replace(info, label=key if isinstance(key, str) else info.label)
        if isinstance(rule := info.config.rule, _SavedRule) and isinstance(entry, Mapping):
            held = tuple(x for x in rule.moments if not entry.keys().isdisjoint(keys_of(x)))
            info = replace(info, config=replace(info.config, rule=_SavedRule(held)))
        described = described_at(saved_groups[info.group], info.position)
        info, knows_shape = _stand_in(info, entry if isinstance(entry, Mapping) else {}, described)
        parameters.append(SavedParameter(key, info, entry, stored, settings.seed, knows_shape))
    infos = [parameter.info for parameter in parameters]
    anonymous = [{k: x for k, x in g.items() if k != identity.RULE_KEY} for g in saved_groups]
    loading.saved_entries(
        infos, state_dict | {"param_groups": anonymous}, saved_formats(state_dict)
    )
    stateful = [p for p in parameters if any(value is not None for value in p.entry.values())]
    return SavedOptimizer(place, name, optimizer, original, state_dict, stateful)


def _optimizer_class(groups: Sequence[Mapping[str, Any]]) -> tuple[Any, str]:
    """The class by which to read the groups, and the name of the one that saved them."""
    first, family = groups[0], identity.family_of(groups[0])
    name = str(first.get(identity.CLASS_KEY, "")).removeprefix("leanstep.")
    if all(identity.DECLARED_KEY in group for group in groups):
        return _OfSavedRule, name
    for rule in (group[identity.RULE_KEY] for group in groups if identity.RULE_KEY in group):
        raise ValueError(
            f"this is the state of {rule}, which the checkpoint does not describe; load it into "
            "its own class, and save it again"
        )
    if family not in OPTIMIZERS:
        raise ValueError(
            "this is the state of neither leanstep nor an optimizer whose checkpoints it loads"
        )
    if family == "adam" and not name:
        decoupled = first.get("decoupled_weight_decay")
        name = "Adam or AdamW" if decoupled is None else "AdamW" if decoupled else "Adam"
    return OPTIMIZERS[family], name or OPTIMIZERS[family].__name__


def _state_keys(info: ParamInfo) -> set[str]:
    """The keys of all state that the group's rule and average may keep, whatever the shape."""
    rule, observer = info.config.rule, info.config.observer
    states = [state for form in (rule, *_vector_form(rule)) for state in declared(form)]
    states += observer.state if observer else ()
    return {key for state in states for key in keys_of(state)}


def _stand_in(
    info: ParamInfo, entry: Mapping[str, Any], described: Described | None
) -> tuple[ParamInfo, bool]:
    """`info` with a parameter that `entry` belongs to, and whether its shape is certain."""
    if described is not None and entry:
        param = torch.empty((), dtype=named_dtype(described.dtype)).expand(described.shape)
        recorded = replace(info, param=param)
        if _fits(recorded, entry):  # it does not if the user has resized the saved state
            return recorded, True
    return _guessed_stand_in(info, entry)


def _guessed_stand_in(info: ParamInfo, entry: Mapping[str, Any]) -> tuple[ParamInfo, bool]:
    """The same for a file that does not describe its parameters, from the state's shapes."""
    residuals = [buffer.name for buffer in RESIDUAL_DTYPES if buffer.name in entry]
    rule = info.config.rule
    own = [x for form in (rule, *_vector_form(rule)) for x in declared(form)]
    keys = [*residuals, *(x.key for x in own if x.per == "element"), AVERAGE.key]
    lines = [
        [x.key for x in rule.state if x.per in ("row", "column")],
        *(keys_of(x)[2:] for x in own),
    ]
    factors = [parts for keys_ in lines if (parts := _tensors(entry, keys_))]
    tensors = _tensors(entry, keys)
    # Of the weight's dtype, most state shows only whether it is wider or narrower than fp32.
    dtype = torch.bfloat16 if residuals or info.config.master_bits == 16 else torch.float32
    for tensor in tensors:
        dtype = tensor.dtype if tensor.dtype == torch.float64 or tensor.is_complex() else dtype
    for copy in _tensors(entry, [x.key for x in own if x.formats == ("weight",)]):
        dtype = copy.dtype
    info = replace(info, param=torch.empty(0, dtype=dtype))
    if not (tensors or factors):
        return info, True

    # Only rows and columns together tell a shape.
    sides = ([x.shape for x in parts] for parts in factors if len(parts) > 1 or not tensors)
    spanned = [tuple(map(max, zip(*shapes, strict=False))) for shapes in sides]
    candidates = [_with_shape(info, shape) for shape in (*spanned, *map(real_shape, tensors))]
    for candidate in candidates:
        if _fits(candidate, entry):
            return candidate, True
    if tensors and tensors[0].dim() == 2:
        rows, width = tensors[0].shape
        if _fits(unpacked := _with_shape(info, (rows, width * _CODES_IN_A_BYTE)), entry):
            return unpacked, False
    return candidates[0], True  # the checks that follow say what is wrong


def _vector_form(rule: Rule) -> list[Rule]:
    try:
        return [rule.for_shape((1,))]
    except ValueError:
        return []


def _tensors(entry: Mapping[str, Any], keys: Sequence[str]) -> list[Tensor]:
    return [entry[key] for key in keys if isinstance(entry.get(key), Tensor)]


def _with_shape(info: ParamInfo, shape: Shape) -> ParamInfo:
    shape = shape[:-1] if info.param.is_complex() else shape
    return replace(info, param=torch.empty((), dtype=info.param.dtype).expand(shape))


def _fits(info: ParamInfo, entry: Mapping[str, Any]) -> bool:
    try:
        recognize(info, entry)
    except ValueError:
        return False
    return True
