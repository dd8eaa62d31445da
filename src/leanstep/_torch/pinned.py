"""Pinned host memory, in slabs. torch's own is rounded up to a power of two.

A mapping for each tensor would reach Linux's limit of 65,530, and would need a copy for each
tensor too. So small tensors share slabs. Those of a `Reservation` get slabs of the exact size.
Otherwise slabs grow with the total, so that only a few percent of the memory is unused.
"""

from __future__ import annotations

import mmap
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from leanstep._torch import host_memory

ALIGNMENT = 128
"""Each tensor of a slab begins at the next multiple of this after the one before it."""

_PORTABLE = 1  # pinned for every device of the process
_LEFT_FREE = 256 << 20  # for the rest of the process, which would be killed without any
_SMALLEST_SLAB, _LARGEST_RESERVED_SLAB = 64 << 10, 128 << 20
_LARGE_TENSOR = 4 << 20  # it gets a slab of its own, since it is worth a copy of its own
_TOTAL_OVER_SLAB, _SLAB_OVER_TENSOR = 64, 16
_SINGLE_TENSORS = 64  # outside a reservation, the first get exactly their own size

_SIZES: dict[int, int] = {}
"""The size of the slab at each address."""
_SLABS: weakref.WeakValueDictionary[int, Slab] = weakref.WeakValueDictionary()
"""The slab of the tensor at each address."""
_OPEN: weakref.WeakValueDictionary[Hashable, Slab] = weakref.WeakValueDictionary()
"""For each device, the slab that takes tensors without a reservation."""
_RESERVATION: ContextVar[Reservation | None] = ContextVar("reservation", default=None)
_LOCK = threading.Lock()


class Slab(mmap.mmap):
    """Its tensors' storages own it. No part of it is handed out twice."""

    address = used = 0
    is_registered = False
    device: torch.device

    def bytes_at(self, address: int, size: int) -> Tensor:
        """A view, which may span several of its tensors."""
        return torch.frombuffer(self, dtype=torch.uint8).narrow(0, address - self.address, size)

    def __del__(self) -> None:
        try:
            del _SIZES[self.address]
            with suppress(RuntimeError):
                torch.cuda.synchronize(self.device)  # a non-blocking copy may still be reading it
            if self.is_registered:
                torch.cuda.cudart().cudaHostUnregister(self.address)
        except Exception:  # at exit, the driver or this module's names may be gone already
            pass


class Reservation:
    """Announces tensors that are about to be pinned, as pairs of a kind and a size in bytes.

    Small tensors of one kind then lie side by side, so that one copy can take them all. It raises
    if the host has no room for the tensors.
    """

    def __init__(self, tensors: Iterable[tuple[Hashable, int]]) -> None:
        self._left: Counter[Hashable] = Counter()
        self._open: weakref.WeakValueDictionary[Hashable, Slab] = weakref.WeakValueDictionary()
        total = 0
        for kind, size in tensors:
            total += size
            if size < _LARGE_TENSOR:
                self._left[kind] += aligned(size)
        require_room(total)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, `pinned_zeros` draws on the reservation."""
        token = _RESERVATION.set(self)
        try:
            yield
        finally:
            _RESERVATION.reset(token)

    def slab_for(self, kind: Hashable, size: int, device: torch.device) -> Slab | None:
        """A slab with room for a tensor, or None if no such tensor was announced."""
        if size >= _LARGE_TENSOR:
            return _new_slab(size, device)
        if self._left[kind] < size:
            return None
        slab = self._open.get(kind)
        if slab is None or slab.used + size > len(slab):
            slab = _new_slab(min(self._left[kind], _LARGEST_RESERVED_SLAB), device)
            self._open[kind] = slab
        self._left[kind] -= aligned(size)
        return slab


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def has_own_memory(device: torch.device) -> bool:
    """Whether there is anything to offload from."""
    return device.type not in ("cpu", "meta")


def slab_of(tensor: Tensor) -> Slab | None:
    """The slab of a host tensor that `pinned_zeros` made."""
    return _SLABS.get(tensor.data_ptr())


def is_pinned(tensor: Tensor) -> bool:
    """Whether a tensor is as pinned as it can be: our own count even if the driver refused them."""
    return tensor.is_cpu and (tensor.data_ptr() in _SLABS or tensor.is_pinned())


def require_room(size: int) -> None:
    """Raise unless the host can give so many more bytes."""
    if size > 0 and size > (room := max(0, host_memory.available_bytes() - _LEFT_FREE)):
        raise _out_of_memory(size, f"the host has only {room:,} to spare")


def pinned_zeros(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, kind: Hashable = None
) -> Tensor:
    """Host memory that `device` can copy to and from while it computes.

    `kind` is that under which the active `Reservation` knows the tensor.
    """
    size, reservation = shape.numel() * dtype.itemsize, _RESERVATION.get()
    if not size:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    with _LOCK:
        slab = reservation.slab_for(kind, size, device) if reservation else None
        if slab is None:
            slab = _unreserved_slab(size, device)
        # Each has a storage of its own, so that saving one does not write the whole slab.
        tensor = torch.frombuffer(slab, dtype=dtype, count=shape.numel(), offset=slab.used)
        slab.used += aligned(size)
        _SLABS[tensor.data_ptr()] = slab
    return tensor.view(shape)


def _unreserved_slab(size: int, device: torch.device) -> Slab:
    slab = _OPEN.get(device)
    if slab is not None and slab.used + size <= len(slab):
        return slab
    usual = max(_SMALLEST_SLAB, sum(_SIZES.values()) // _TOTAL_OVER_SLAB)
    if len(_SIZES) < _SINGLE_TENSORS or size * _SLAB_OVER_TENSOR > usual:
        return _new_slab(size, device)
    _OPEN[device] = slab = _new_slab(usual, device)
    return slab


def _new_slab(size: int, device: torch.device) -> Slab:
    if device.type != "cuda":
        raise ValueError(f"offloading works with CUDA and ROCm devices, not with {device}")
    require_room(size)  # again, since other ranks on this host may be pinning too
    try:
        slab = Slab(-1, size)
    except OSError as error:
        raise _out_of_memory(size, f"the host refused them ({error})") from error
    slab.address, slab.device = torch.frombuffer(slab, dtype=torch.uint8).data_ptr(), device
    _SIZES[slab.address] = size
    slab.is_registered = _register(slab)
    if not slab.is_registered:
        _warn_of_pageable_memory()
    return slab


def _register(slab: Slab) -> bool:
    """Have the driver pin a slab, and return whether it did."""
    with torch.cuda.device(slab.device):
        if not int(torch.cuda.cudart().cudaHostRegister(slab.address, len(slab), _PORTABLE)):
            return True
        with suppress(RuntimeError):  # the next launch reports the error once more
            torch.ones(1, device=slab.device)
    return False


@cache  # so that a process is told once
def _warn_of_pageable_memory() -> None:
    warnings.warn(
        "the GPU's driver will pin no more host memory, which Windows and WSL limit. Offloading "
        "goes on in ordinary memory, with the same results but slower copies",
        RuntimeWarning,
        stacklevel=1,
    )


def _out_of_memory(size: int, reason: str) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"offloading needs {size:,} more bytes of pinned host memory, beside the "
        f"{sum(_SIZES.values()):,} that it has, and {reason}. Free host memory, choose smaller "
        "`moments`, or offload only some groups"
    )
