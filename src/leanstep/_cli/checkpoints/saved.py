"""An optimizer's saved state, read without its model.

The core checks and converts state against parameters, so each entry gets a stand-in that has the
parameter's shape and no memory.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint import identity, loading
from leanstep._checkpoint.foreign import quantized_adam, references
from leanstep._checkpoint.forms import grouped
from leanstep._checkpoint.groups import check_groups
from leanstep._checkpoint.resharding import saved_entry
from leanstep._checkpoint.saved_groups import Described, described_at
from leanstep._cli.checkpoints.files import Shape, contents, is_optimizer_state
from leanstep._cli.checkpoints.objects import sealed_in
from leanstep._formats.floats import HALVES
from leanstep._formats.layout import keys_of
from leanstep._formats.moments import MOMENT_FORMATS
from leanstep._formats.versions import check_version
from leanstep._formats.weights import RESIDUAL_DTYPES
from leanstep._ir.rule import Rule, Step, declared
from leanstep._ir.state import Moment, State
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
    """One parameter's saved state."""

    key: Any
    """Its key in the saved `state`."""
    info: ParamInfo
    entry: Mapping[str, Any]
    """The same object as `stored`, or for another library's state its outline in torch's layout."""
    stored: Mapping[str, Any]
    """The state in the layout that the file has it in."""
    seed: int
    knows_shape: bool
    """Whether the shape is certain. Packed moments tell the length of a row only to within one."""

    @property
    def formats(self) -> str:
        """The moments' formats, as the table of ``leanstep inspect`` names them."""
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
        """A copy with the shape of the weight that has its name, or else the only shape that fits.

        It returns this parameter if its shape is known already, or if `weights` do not tell it.
        """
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
    """One optimizer's state dict in a checkpoint, after it has been checked."""

    place: str
    """The file, and the keys that lead to the state dict in it."""
    rule: str
    """The name of the class that saved it, for printing."""
    optimizer: Optimizer
    """An optimizer of the class that can read it, over stand-ins for the parameters."""
    original: dict[str, Any]
    """The dict in the checkpoint, in whichever form."""
    state_dict: dict[str, Any]
    """The same as an ordinary state dict, under the keys of live state."""
    parameters: list[SavedParameter]
    """The parameters that have state."""


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Turn errors into a `Refusal` that names `place`.

    Nothing in a file can be trusted to have the type, size or value that it should.
    """
    try:
        yield
    except (ValueError, TypeError) as error:
        raise Refusal(f"{place}: {error}") from error
    except (RuntimeError, MemoryError, OverflowError) as error:
        raise Refusal(f"{place}: {first_sentence(error)}") from error


def saved_optimizers(checkpoint: object, path: Path) -> list[SavedOptimizer]:
    """Every optimizer in a checkpoint that was read from `path`. Refuses one that has none."""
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
    """Stands in for a user's optimizer class. Its groups declare the rule's moments."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {"lr": 0.0, "declared": ()}, {})

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        # Second moments are made first, since a first moment may be scaled by one.
        seconds = {}
        for key, is_second, _, formats in group["declared"]:
            if is_second:
                seconds[key] = Moment(key, True, formats=tuple(formats))
        moments = []
        for key, _, scaled_by, formats in group["declared"]:
            if key in seconds:
                moments.append(seconds[key])
            else:
                moments.append(Moment(key, False, seconds.get(scaled_by), formats=tuple(formats)))
        return _SavedRule(tuple(moments)), {}


def _read_optimizer(place: str, original: dict[str, Any]) -> SavedOptimizer:
    """Check a saved state dict as loading would, against stand-ins for its parameters."""
    state_dict = grouped(original)
    if name := sealed_in(state_dict):  # state and options must be understood, not only carried
        raise ValueError(
            f"the optimizer's own state holds {name}, which cannot be read without running code "
            "from the file"
        )
    state_dict = references.translated(quantized_adam.with_torchs_groups(state_dict))
    saved_groups = state_dict["param_groups"]
    for group in saved_groups:
        check_version(group)
    optimizer_class, name = _optimizer_class(saved_groups)
    optimizer = _over_stand_ins(optimizer_class, saved_groups)
    check_groups(optimizer.param_groups, state_dict)
    state_dict = optimizer._upgraded(state_dict)
    saved_groups = state_dict["param_groups"]
    settings, read = optimizer._read_saved(state_dict)
    state = read["state"]
    state_dict = {**state_dict, "state": state}

    parameters = []
    for key, info in zip(loading.saved_ids(state_dict), settings.infos, strict=True):
        stored = state.get(key, {})
        if stored and isinstance(stored, Mapping):
            stored = as_floats(stored, _state_keys(info))
            state[key] = stored
        parameters.append(_read_parameter(key, info, stored, saved_groups, settings.seed))

    # Loading refuses compact state of a rule with another name, which `_SavedRule` always has.
    anonymous = [
        {key: value for key, value in group.items() if key != identity.RULE_KEY}
        for group in saved_groups
    ]
    infos = [parameter.info for parameter in parameters]
    loading.saved_entries(
        infos, state_dict | {"param_groups": anonymous}, saved_formats(state_dict)
    )
    stateful = [p for p in parameters if any(value is not None for value in p.entry.values())]
    return SavedOptimizer(place, name, optimizer, original, state_dict, stateful)


def _over_stand_ins(optimizer_class: Any, saved_groups: Sequence[Group]) -> Optimizer:
    """An optimizer whose groups have as many parameters as the saved ones, each of one element."""
    is_users_rule = optimizer_class is _OfSavedRule
    groups = []
    for saved in saved_groups:
        group = {
            "params": [torch.empty(()) for _ in saved["params"]],
            "master_bits": saved.get("master_bits", 32),
        }
        if is_users_rule:
            group["declared"] = saved[identity.DECLARED_KEY]
        groups.append(group)
    optimizer: Optimizer = optimizer_class(groups)
    if is_users_rule:  # a user's class may have any option, and not only those of ours
        optimizer.defaults |= dict.fromkeys(saved_groups[0])
    return optimizer


def _read_parameter(
    key: Any, info: ParamInfo, stored: Any, saved_groups: Sequence[Group], seed: int
) -> SavedParameter:
    """Give one parameter its name, and a stand-in that fits its `stored` state.

    `stored` has not been checked yet, so it may not even be a dict.
    """
    entry = stored
    if isinstance(stored, Mapping) and quantized_adam.library_of(stored):
        entry = quantized_adam.outline(stored, f"parameter {key!r}")
    info = replace(info, label=key if isinstance(key, str) else info.label)
    rule = info.config.rule
    if isinstance(rule, _SavedRule) and isinstance(entry, Mapping):
        # The group declares the moments of all its shapes, and this parameter may have only some.
        held = tuple(m for m in rule.moments if not entry.keys().isdisjoint(keys_of(m)))
        info = replace(info, config=replace(info.config, rule=_SavedRule(held)))
    described = described_at(saved_groups[info.group], info.position)
    info, knows_shape = _stand_in(info, entry if isinstance(entry, Mapping) else {}, described)
    return SavedParameter(key, info, entry, stored, seed, knows_shape)


def _optimizer_class(groups: Sequence[Mapping[str, Any]]) -> tuple[Any, str]:
    """The class by which to read the groups, and the name of the one that saved them."""
    first = groups[0]
    family = identity.family_of(first)
    name = str(first.get(identity.CLASS_KEY, "")).removeprefix("leanstep.")
    if all(identity.DECLARED_KEY in group for group in groups):
        return _OfSavedRule, name
    user_rules = [group[identity.RULE_KEY] for group in groups if identity.RULE_KEY in group]
    if user_rules:
        raise ValueError(
            f"this is the state of {user_rules[0]}, which the checkpoint does not describe; load "
            "it into its own class, and save it again"
        )
    if family not in OPTIMIZERS:
        raise ValueError(
            "this is the state of neither leanstep nor an optimizer whose checkpoints it loads"
        )
    if family == "adam" and not name:
        decoupled = first.get("decoupled_weight_decay")
        if decoupled is None:
            name = "Adam or AdamW"
        elif decoupled:
            name = "AdamW"
        else:
            name = "Adam"
    return OPTIMIZERS[family], name or OPTIMIZERS[family].__name__


def _state_keys(info: ParamInfo) -> set[str]:
    """The keys of all state that the group's rule and average may keep, whatever the shape."""
    states = _states_of_any_shape(info.config.rule)
    if info.config.observer:
        states += info.config.observer.state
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
    """Like `_stand_in`, from the state's shapes, for a file that does not describe parameters."""
    rule = info.config.rule
    states = _states_of_any_shape(rule)
    residual_keys = [buffer.name for buffer in RESIDUAL_DTYPES if buffer.name in entry]
    element_keys = [state.key for state in states if state.per == "element"]
    elementwise = _tensors(entry, [*residual_keys, *element_keys, AVERAGE.key])
    # Each item of `factors` has tensors with a value for each row or for each column: those that
    # the rule declares so, or a factored moment's, whose keys come after its codes and scales.
    line_keys = [state.key for state in rule.state if state.per in ("row", "column")]
    factors = [_tensors(entry, line_keys)]
    factors += [_tensors(entry, keys_of(state)[2:]) for state in states]
    factors = [parts for parts in factors if parts]

    # Of the weight's dtype, most state shows only whether it is wider or narrower than fp32.
    dtype = torch.bfloat16 if residual_keys or info.config.master_bits == 16 else torch.float32
    for tensor in elementwise:
        if tensor.dtype == torch.float64 or tensor.is_complex():
            dtype = tensor.dtype
    weight_copies = _tensors(entry, [state.key for state in states if state.formats == ("weight",)])
    # A wider copy tells nothing, since fp32 moments make it fp32 whatever the weight is.
    if weight_copies and weight_copies[-1].dtype in HALVES:
        dtype = weight_copies[-1].dtype
    info = replace(info, param=torch.empty(0, dtype=dtype))
    if not (elementwise or factors):
        return info, True

    shapes: list[Shape] = []
    for parts in factors:
        # Only rows and columns together tell a shape, so one alone is a last resort.
        if len(parts) > 1 or not elementwise:
            sizes_by_dim = zip(*(part.shape for part in parts), strict=False)
            shapes.append(tuple(max(sizes) for sizes in sizes_by_dim))
    shapes += [real_shape(tensor) for tensor in elementwise]
    candidates = [_with_shape(info, shape) for shape in shapes]
    for candidate in candidates:
        if _fits(candidate, entry):
            return candidate, True
    if elementwise and elementwise[0].dim() == 2:  # perhaps it has several codes in each byte
        rows, width = elementwise[0].shape
        row_length = width * _CODES_IN_A_BYTE
        unpacked_shapes: list[Shape] = [(rows, row_length)]
        # Codes lie in a matrix, but values for each row or column keep the weight's dimensions.
        for line in _tensors(entry, line_keys):
            if line.dim() > 2 and line.numel():
                outer = tuple(line.shape[1:-1])
                unpacked_shapes.append((rows, *outer, row_length // math.prod(outer)))
        for shape in unpacked_shapes:
            unpacked = _with_shape(info, shape)
            if _fits(unpacked, entry):
                return unpacked, False
    return candidates[0], True  # the checks that follow will say what is wrong


def _states_of_any_shape(rule: Rule) -> list[State]:
    """The state that the rule declares, and that of its variant for vectors if it has one."""
    forms = [rule]
    with contextlib.suppress(ValueError):
        forms.append(rule.for_shape((1,)))
    return [state for form in forms for state in declared(form)]


def _tensors(entry: Mapping[str, Any], keys: Sequence[str]) -> list[Tensor]:
    return [entry[key] for key in keys if isinstance(entry.get(key), Tensor)]


def _with_shape(info: ParamInfo, shape: Shape) -> ParamInfo:
    """`info` with a stand-in of this shape, in which a complex weight has a last dimension of 2."""
    shape = shape[:-1] if info.param.is_complex() else shape
    return replace(info, param=torch.empty((), dtype=info.param.dtype).expand(shape))


def _fits(info: ParamInfo, entry: Mapping[str, Any]) -> bool:
    try:
        recognize(info, entry)
    except ValueError:
        return False
    return True
