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
    info: ParamInfo,
    slot: Slot,
    order: Order,
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Zeros for a slot, in the memory order `order`.

    `shape` is that of the elements to keep state for, and by default `info.state_shape`.
    """
    shape = slot.shape(info.state_shape if shape is None else shape)
    order = order or tuple(range(len(shape)))
    tensor = torch.empty_permuted(
        shape, order, dtype=slot.dtype, device=device or info.device_of(slot)
    )
    return _like_weight(info, slot, with_huge_pages(tensor).zero_())


def _like_weight(info: ParamInfo, slot: Slot, tensor: Tensor) -> Tensor:
    """`tensor`, viewed as complex if the weight is complex and the slot holds plain values."""
    is_plain = slot.dtype in (torch.float32, torch.float64) and slot.elementwise
    return torch.view_as_complex(tensor) if is_plain and info.param.is_complex() else tensor


def is_usable(info: ParamInfo, slot: Slot, tensor: Tensor) -> bool:
    """Whether a state tensor that has the right format can be used without a copy."""
    if tensor.device != info.home_of(slot) or tensor.dtype.to_real() != slot.dtype:
        return False
    must_be_pinned = slot.buffer.name in info.offloaded and tensor.numel() > 0
    if must_be_pinned and not (tensor.is_contiguous() and is_pinned(tensor)):
        return False
    return tensor.is_meta or why_unwritable(tensor) is None


def copy_of(info: ParamInfo, slot: Slot, old: Tensor | None) -> Tensor:
    """A new tensor for a slot, with the values of `old` if that has any, and else with zeros."""
    if slot.buffer.name in info.offloaded:
        shape = torch.Size(slot.shape(info.state_shape))
        kind = _pinned_kind(info, slot)
        new = _like_weight(info, slot, pinned_zeros(shape, slot.dtype, info.param.device, kind))
    else:
        new = zeros(info, slot, info.order, device=info.home_of(slot))
    if old is not None and not old.is_meta:
        real_view(new).copy_(real_view(old))
    return new


def still_to_pin(
    infos: Iterable[ParamInfo], state: Mapping[Tensor, Any]
) -> list[tuple[Hashable, int]]:
    """The kind and the bytes of each offloaded tensor that is not yet pinned in `state`."""
    missing = []
    for info in infos:
        entry = state.get(info.param) or {}
        for key in info.offloaded:
            slot = info.layout.slots[key]
            held = entry.get(key)
            size = math.prod(slot.shape(info.state_shape)) * slot.dtype.itemsize
            if not (isinstance(held, Tensor) and held.nbytes == size and is_pinned(held)):
                missing.append((_pinned_kind(info, slot), size))
    return missing


def _pinned_kind(info: ParamInfo, slot: Slot) -> Hashable:
    """The key under which a tensor is placed beside others in pinned memory.

    Tensors of one kind take the same sweeps, so as neighbours they can share their transfers.
    """
    return info.param.device, info.config, info.rule, info.layout, slot.buffer.name


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Ask the system to back a newly allocated CPU tensor with huge pages, and return the tensor.

    A step streams through the memory, and would spend time translating the addresses of small
    pages.
    """
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        # Only the huge pages that lie wholly within the tensor.
        address = tensor.data_ptr()
        start = address + -address % _HUGE_PAGE
        length = (address + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(start, length, mmap.MADV_HUGEPAGE)  # only a hint, so a refusal is no error
    return tensor
