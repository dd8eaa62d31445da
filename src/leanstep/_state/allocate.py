"""Fresh state tensors, in the shape and memory order that a parameter's layout asks for."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from leanstep._formats.layout import Slot
from leanstep._kernel.job import Region
from leanstep._kernel.member import Member
from leanstep._kernel.views import Order, real_view, why_unwritable

_HUGE_PAGE = 2 << 20


def zeros(member: Member, slot: Slot, order: Order, region: Region | None = None) -> Tensor:
    param = member.param
    shape = slot.shape((region or member.region).shape)
    order = order or tuple(range(len(shape)))
    tensor = torch.empty_permuted(shape, order, dtype=slot.dtype, device=param.device)
    _ask_for_huge_pages(tensor)
    tensor.zero_()
    plain = slot.dtype in (torch.float32, torch.float64) and slot.elementwise
    return torch.view_as_complex(tensor) if plain and param.is_complex() else tensor


def is_usable(member: Member, tensor: Tensor) -> bool:
    """Whether a state tensor of the right format can stay where and as it is."""
    if tensor.device != member.param.device:
        return False
    if tensor.is_meta:
        return True
    return why_unwritable(tensor) is None and real_view(tensor, member.order).is_contiguous()


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """A step streams through all state, and with small pages it spends time translating them."""
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(start, length, mmap.MADV_HUGEPAGE)  # only a hint, so a refusal is no error
