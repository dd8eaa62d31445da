"""Tells the format of stored state from its tensors, and refuses state that fits no format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep import _legacy as legacy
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
_HOW_TO_EDIT = "To resize or edit compact moments use decoded_state(), or reset_state()"
_CAST = (
    "torch.optim.Optimizer.load_state_dict casts state to the weight's dtype, so a wrapper must "
    "call this optimizer's own load_state_dict(). " + _HOW_TO_EDIT
)


class StateError(ValueError):
    def __init__(self, info: ParamInfo, key: str, problem: str) -> None:
        super().__init__(f"state {key!r} of {info.name} {problem}")


def recognize(info: ParamInfo, state: Mapping[str, Any]) -> StateLayout:
    """The layout in which a parameter's entry holds the declared state.

    It raises `StateError` if that state, the master bits or the counters are not valid.
    """
    return _recognize(info, state, info.state_shape)


def recognize_saved(info: ParamInfo, state: Mapping[str, Any]) -> StateLayout:
    """Like `recognize` for saved state, whose tensors have the shapes of the whole parameter's."""
    return _recognize(info, state, real_shape(info.param))


def residual_slots(state: Mapping[str, Any]) -> dict[str, Slot]:
    """The slots of the master bits that an entry holds."""
    return {
        buffer.name: Slot(buffer, dtype)
        for buffer, dtype in RESIDUAL_DTYPES.items()
        if buffer.name in state
    }


def _recognize(info: ParamInfo, state: Mapping[str, Any], shape: tuple[int, ...]) -> StateLayout:
    wanted = info.layout.state
    held = [
        declared
        for declared, _ in wanted.codecs
        if state.get(declared.key) is not None or _is_factored(declared, state)
    ]
    _check_complete(info, state, held)
    codecs = tuple((declared, _codec(info, declared, state, shape)) for declared in held)
    layout = StateLayout.of(codecs, wanted.geometry)
    for declared in layout.numbers:
        number = state[declared.key]
        if not (isinstance(number, Tensor) and number.numel() == 1):
            raise StateError(info, declared.key, "must be a tensor of one number")
    for key, slot in (layout.slots | residual_slots(state)).items():
        _check_slot(info, key, slot, state.get(key), slot.shape(shape))
    check_counters(info, state)
    return layout


def _check_complete(info: ParamInfo, state: Mapping[str, Any], held: list[State]) -> None:
    """Raise if a moment or its divisor is held without the other, or without the step count.

    Any other moment may be absent, since one that an option adds may start late.
    """
    for declared, _ in info.layout.state.codecs:
        divisor = divisor_of(declared)
        if divisor is None or not (declared in held or divisor in held):
            continue
        for needed in (divisor, declared):
            if needed not in held:
                raise StateError(info, needed.key, "is missing")
        if state.get(STEP) is None:
            raise StateError(info, STEP, "is missing")


def _is_factored(declared: State, state: Mapping[str, Any]) -> bool:
    """Whether the entry holds any of the factors of a moment."""
    factor_keys = keys_of(declared)[2:]  # they follow the moment's own key and that of its scale
    return not state.keys().isdisjoint(factor_keys)


def _codec(
    info: ParamInfo, declared: State, state: Mapping[str, Any], shape: tuple[int, ...]
) -> Codec:
    """The codec that best fits the dtype, the scale and the shape of what the entry holds."""
    key = declared.key
    tensor = state.get(key)
    if _is_factored(declared, state):
        if tensor is not None:
            raise StateError(info, key, f"stands beside its {FACTORS.name} form. {_HOW_TO_EDIT}")
        if len(shape) < 2:
            raise StateError(info, key, f"is {FACTORS.name}, which only a matrix's can be")
        return FACTORS
    if not isinstance(tensor, Tensor):
        raise StateError(info, key, f"is a {type(tensor).__name__}, not a tensor")
    dtype = tensor.dtype.to_real()
    candidates = [codec for codec in _possible_codecs(declared) if codec.dtype == dtype]
    if not candidates:
        raise StateError(info, key, f"has dtype {tensor.dtype}, which no format uses")
    has_scale = scale_key(key) in state
    if has_scale and not any(codec.scaled for codec in candidates):
        raise StateError(info, key, f"has a scale, but is stored as {tensor.dtype}. {_CAST}")

    def fit(codec: Codec) -> tuple[bool, bool]:
        slot = Slot(Buffer(key, codec.storage), codec.dtype)
        return codec.scaled == has_scale, slot.shape(shape) == real_shape(tensor)

    return max(candidates, key=fit)


def _possible_codecs(declared: State) -> list[Codec]:
    """The codecs that declared state may be stored with, in order of preference."""
    codecs = []
    if declared.per == "element":
        names = {*MOMENT_FORMATS, *declared.formats, *legacy.FORMER_FORMATS.get(declared.key, ())}
        for name, moment_format in FORMATS.items():
            if name in names:
                codecs.append(moment_format.second if is_second(declared) else moment_format.first)
    return [*codecs, *WEIGHT_CODECS.values()]


def _check_slot(
    info: ParamInfo, key: str, slot: Slot, tensor: object, shape: tuple[int, ...]
) -> None:
    """Raise unless `tensor` is a readable tensor with this shape and the slot's dtype."""
    if tensor is None:
        raise StateError(info, key, "is missing")
    if not isinstance(tensor, Tensor):
        raise StateError(info, key, f"is a {type(tensor).__name__}, not a tensor")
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
    if info.param.is_meta:
        return
    if reason := why_unreadable(tensor):
        raise StateError(info, key, reason)


def check_counters(info: ParamInfo, state: Mapping[str, Any]) -> None:
    """Raise unless the step count and the rounding id, where present, are valid counts."""
    for key in _COUNTER_LIMITS:
        if key not in state:
            continue
        value = state[key]
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            if key == ROUNDING_ID and value.dtype in HALVES:
                raise StateError(info, key, f"was rounded to {value.dtype}. {_CAST}")
            if not value.is_cpu and value.dtype == torch.int64:
                continue  # leanstep made it, and reading it would wait for its device
            value = None if value.is_meta else value.item()
        if not is_count(value, key):
            raise StateError(info, key, f"must be one whole number, not negative, but is {value!r}")


def is_count(value: object, key: str = STEP) -> bool:
    return isinstance(value, int | float) and 0 <= value < _COUNTER_LIMITS[key] and value % 1 == 0
