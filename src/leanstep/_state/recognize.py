"""Tells the format of stored state from its tensors, and refuses state that fits no format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import is_dtensor, local_part, why_unusable
from leanstep._formats.factored import FACTORS
from leanstep._formats.floats import HALVES
from leanstep._formats.layout import Slot, StateLayout, keys_of, scale_key
from leanstep._formats.moments import FORMATS, MOMENT_FORMATS, WEIGHT_CODECS, Codec
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.weights import RESIDUAL_DTYPES
from leanstep._ir.state import State, divisor_of, is_second
from leanstep._ir.values import Buffer
from leanstep._state.params import STEP, ParamInfo
from leanstep._torch.tensors import real_shape, why_unreadable

_COUNTER_LIMITS = {STEP: 2**53, ROUNDING_ID: 2**31}


class StateError(ValueError):
    def __init__(self, info: ParamInfo, key: str, problem: str) -> None:
        super().__init__(f"state {key!r} of {info.name} {problem}")


def recognize(info: ParamInfo, state: Mapping[str, Any]) -> StateLayout:
    """The layout of the declarations that `state` holds. It checks all the rest too."""
    return _recognize(info, state, info.state_shape)


def recognize_saved(info: ParamInfo, state: Mapping[str, Any]) -> StateLayout:
    """The same for saved state, whose tensors have the shapes of the whole parameter's."""
    return _recognize(info, state, real_shape(info.param))


def residual_slots(state: Mapping[str, Any]) -> dict[str, Slot]:
    return {b.name: Slot(b, dtype) for b, dtype in RESIDUAL_DTYPES.items() if b.name in state}


def _recognize(info: ParamInfo, state: Mapping[str, Any], shape: tuple[int, ...]) -> StateLayout:
    wanted = info.layout.state
    held = [x for x, _ in wanted.codecs if state.get(x.key) is not None or _has_parts(x, state)]
    for own, _ in wanted.codecs:
        # A moment that an option adds may start late, but a quotient, its divisor and their count
        # go together.
        if (divisor := divisor_of(own)) and (own in held or divisor in held):
            missing = [x.key for x in (divisor, own) if x not in held]
            for key in missing + [STEP] * (state.get(STEP) is None):
                raise StateError(info, key, "is missing")
    layout = StateLayout.of(
        tuple((x, _codec(info, x, state, shape)) for x in held), wanted.geometry
    )
    for own in layout.numbers:
        if not (isinstance(number := state[own.key], Tensor) and number.numel() == 1):
            raise StateError(info, own.key, "must be a tensor of one number")
    for key, slot in (layout.slots | residual_slots(state)).items():
        _check_slot(info, key, slot, state.get(key), slot.shape(shape))
    check_counters(info, state)
    return layout


_HOW_TO_EDIT = "To resize or edit compact moments use decoded_state(), or reset_state()"
_CAST = (
    "torch.optim.Optimizer.load_state_dict casts state to the weight's dtype, so a wrapper must "
    "call this optimizer's own load_state_dict(). " + _HOW_TO_EDIT
)


def _has_parts(own: State, state: Mapping[str, Any]) -> bool:
    return not state.keys().isdisjoint(keys_of(own)[2:])


def _codec(info: ParamInfo, own: State, state: Mapping[str, Any], shape: tuple[int, ...]) -> Codec:
    tensor = state.get(own.key)
    if _has_parts(own, state):
        if tensor is not None:
            raise StateError(
                info, own.key, f"stands beside its {FACTORS.name} form. {_HOW_TO_EDIT}"
            )
        if len(shape) < 2:
            raise StateError(info, own.key, f"is {FACTORS.name}, which only a matrix's can be")
        return FACTORS
    if not isinstance(tensor, Tensor):
        raise StateError(info, own.key, f"is a {type(tensor).__name__}, not a tensor")
    formats = [x for name, x in FORMATS.items() if name in MOMENT_FORMATS or name in own.formats]
    known = [x.second if is_second(own) else x.first for x in formats if own.per == "element"]
    candidates = [c for c in (*known, *WEIGHT_CODECS.values()) if c.dtype == tensor.dtype.to_real()]
    if not candidates:
        raise StateError(info, own.key, f"has dtype {tensor.dtype}, which no format uses")
    has_scale = scale_key(own.key) in state
    if has_scale and not any(codec.scaled for codec in candidates):
        raise StateError(info, own.key, f"has a scale, but is stored as {tensor.dtype}. {_CAST}")

    def fit(codec: Codec) -> tuple[bool, bool]:
        slot = Slot(Buffer(own.key, codec.storage), codec.dtype)
        return codec.scaled == has_scale, slot.shape(shape) == real_shape(tensor)

    return max(candidates, key=fit)


def _check_slot(
    info: ParamInfo, key: str, slot: Slot, tensor: object, shape: tuple[int, ...]
) -> None:
    if not isinstance(tensor, Tensor):
        problem = "is missing" if tensor is None else f"is a {type(tensor).__name__}, not a tensor"
        raise StateError(info, key, problem)
    if real_shape(tensor) != shape:
        raise StateError(
            info, key, f"has shape {tuple(tensor.shape)}, where {shape} is needed. {_HOW_TO_EDIT}"
        )
    if tensor.dtype.to_real() != slot.dtype and not (slot.averaged_dims and tensor.itemsize > 4):
        raise StateError(
            info, key, f"has dtype {tensor.dtype}, where {slot.dtype} is needed. {_CAST}"
        )
    if is_dtensor(tensor) and info.sharding is not None:
        if reason := why_unusable(tensor, shape, real_shape(local_part(tensor))):
            raise StateError(info, key, reason)
        tensor = local_part(tensor)
    if not info.param.is_meta and (reason := why_unreadable(tensor)):
        raise StateError(info, key, reason)


def check_counters(info: ParamInfo, state: Mapping[str, Any]) -> None:
    for key, value in ((key, state[key]) for key in _COUNTER_LIMITS if key in state):
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            if key == ROUNDING_ID and value.dtype in HALVES:
                raise StateError(info, key, f"was rounded to {value.dtype}. {_CAST}")
            if not value.is_cpu and value.dtype == torch.int64:
                continue  # our own, and reading it would wait for its device
            value = None if value.is_meta else value.item()
        if not is_count(value, key):
            raise StateError(info, key, f"must be one whole number, not negative, but is {value!r}")


def is_count(value: object, key: str = STEP) -> bool:
    return isinstance(value, int | float) and 0 <= value < _COUNTER_LIMITS[key] and value % 1 == 0
