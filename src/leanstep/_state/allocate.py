"""Fresh state tensors, in the shape and memory order that a parameter's layout asks for."""

import ctypes
import math
import mmap
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from leanstep._formats.layout import Slot
from leanstep._state.params import ParamInfo
from leanstep._torch.pinned import is_pinned, pinned_zeros
from leanstep._torch.tensors import Order, real_view, why_unwritable

_HUGE_PAGE = 2 << 20


def zeros(
    info: ParamInfo, slot: Slot, order: Order, shape: tuple[int, ...] | None = None
) -> Tensor:
    shape = slot.shape(info.state_shape if shape is None else shape)
    order = order or tuple(range(len(shape)))
    tensor = torch.empty_permuted(shape, order, dtype=slot.dtype, device=info.device_of(slot))
    return _like_weight(info, slot, with_huge_pages(tensor).zero_())


def _like_weight(info: ParamInfo, slot: Slot, tensor: Tensor) -> Tensor:
    """Complex, if the weight is and the slot holds plain values."""
    plain = slot.dtype in (torch.float32, torch.float64) and slot.elementwise
    return torch.view_as_complex(tensor) if plain and info.param.is_complex() else tensor


def is_usable(info: ParamInfo, slot: Slot, tensor: Tensor) -> bool:
    """Whether a state tensor of the right format can stay where and as it is."""
    if (tensor.device, tensor.dtype.to_real()) != (info.device_of(slot), slot.dtype):
        return False
    if (
        slot.buffer.name in info.offloaded
        and tensor.numel()
        and not (tensor.is_contiguous() and is_pinned(tensor))
    ):
        return False
    return tensor.is_meta or why_unwritable(tensor) is None


def copy_of(info: ParamInfo, slot: Slot, old: Tensor | None) -> Tensor:
    """A new tensor for a slot, with the values of `old` if that has any."""
    if slot.buffer.name in info.offloaded:
        shape, kind = torch.Size(slot.shape(info.state_shape)), _pinned_kind(info, slot)
        new = _like_weight(info, slot, pinned_zeros(shape, slot.dtype, info.param.device, kind))
    else:
        new = zeros(info, slot, info.order)
    if old is not None and not old.is_meta:
        real_view(new).copy_(real_view(old))
    return new


def still_to_pin(
    infos: Iterable[ParamInfo], state: Mapping[Tensor, Any]
) -> list[tuple[Hashable, int]]:
    """The kind and the size of each offloaded tensor that `state` has yet to pin."""
    missing = []
    for info in infos:
        entry = state.get(info.param) or {}
        for key in info.offloaded:
            slot, held = info.layout.slots[key], entry.get(key)
            size = math.prod(slot.shape(info.state_shape)) * slot.dtype.itemsize
            if not (isinstance(held, Tensor) and held.nbytes == size and is_pinned(held)):
                missing.append((_pinned_kind(info, slot), size))
    return missing


def _pinned_kind(info: ParamInfo, slot: Slot) -> Hashable:
    """Tensors of one kind take the same sweeps, so they gain by being neighbours."""
    return info.param.device, info.config, info.rule, info.layout, slot.buffer.name


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def with_huge_pages(tensor: Tensor) -> Tensor:
    """For new memory. A step streams through it, and would spend time translating small pages."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(start, length, mmap.MADV_HUGEPAGE)  # only a hint, so a refusal is no error
    return tensor
