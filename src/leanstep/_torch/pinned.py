"""Allocates pinned host memory in slabs, since torch rounds each request up to a power of two.

A separate mapping for each tensor would reach Linux's limit of 65,530 mappings, and would need a
separate copy for each tensor too. So small tensors share slabs. The tensors of a `Reservation` get
slabs of exactly their total size. Other slabs grow with the memory pinned so far, so that only a
few percent of it is unused.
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

_PORTABLE = 1  # the driver's flag for memory that is pinned for every device of the process
_LEFT_FREE = 256 << 20  # bytes for the rest of the process, which would be killed without any
_LARGEST_RESERVED_SLAB = 128 << 20
_LARGE_TENSOR = 4 << 20  # a tensor of this size is worth a separate copy, so it gets its own slab

# These apply outside a reservation.
_SMALLEST_SLAB = 64 << 10
_TOTAL_OVER_SLAB = 64  # a shared slab is this many times smaller than all slabs together
_SLAB_OVER_TENSOR = 16  # a new shared slab must have room for this many tensors of the size asked
_SINGLE_TENSORS = 64  # until there are this many slabs, each tensor gets one of its exact size

_SIZES: dict[int, int] = {}
"""The size of the slab at each address."""
_SLABS: weakref.WeakValueDictionary[int, Slab] = weakref.WeakValueDictionary()
"""The slab of the tensor at each address."""
_OPEN: weakref.WeakValueDictionary[Hashable, Slab] = weakref.WeakValueDictionary()
"""For each device, the slab that takes tensors without a reservation."""
_RESERVATION: ContextVar[Reservation | None] = ContextVar("reservation", default=None)
_LOCK = threading.Lock()


class Slab(mmap.mmap):
    """A pinned mapping, which lives as long as the storage of any tensor in it.

    No part of it is handed out twice.
    """

    address = 0
    used = 0
    is_registered = False
    device: torch.device

    def bytes_at(self, address: int, size: int) -> Tensor:
        """A view of `size` bytes at `address`, which may span several of the slab's tensors."""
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
    """Whether the device has memory apart from the host's, so that offloading makes sense."""
    return device.type not in ("cpu", "meta")


def slab_of(tensor: Tensor) -> Slab | None:
    """The slab of a host tensor that `pinned_zeros` made."""
    return _SLABS.get(tensor.data_ptr())


def is_pinned(tensor: Tensor) -> bool:
    """Whether a tensor is pinned. One in a slab counts even if the driver refused to pin it."""
    return tensor.is_cpu and (tensor.data_ptr() in _SLABS or tensor.is_pinned())


def require_room(size: int) -> None:
    """Raise unless the host has room for `size` more bytes."""
    if size <= 0:
        return
    room = max(0, host_memory.available_bytes() - _LEFT_FREE)
    if size > room:
        raise _out_of_memory(size, f"the host has only {room:,} to spare")


def pinned_zeros(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, kind: Hashable = None
) -> Tensor:
    """Allocate zeros in host memory that `device` can copy to and from while it computes.

    `kind` is the kind under which the tensor was announced to the active `Reservation`.
    """
    size = shape.numel() * dtype.itemsize
    reservation = _RESERVATION.get()
    if not size:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    with _LOCK:
        slab = reservation.slab_for(kind, size, device) if reservation else None
        if slab is None:
            slab = _unreserved_slab(size, device)
        # Each tensor has its own storage, so that saving one does not write the whole slab.
        tensor = torch.frombuffer(slab, dtype=dtype, count=shape.numel(), offset=slab.used)
        slab.used += aligned(size)
        _SLABS[tensor.data_ptr()] = slab
    return tensor.view(shape)


def _unreserved_slab(size: int, device: torch.device) -> Slab:
    slab = _OPEN.get(device)
    if slab is not None and slab.used + size <= len(slab):
        return slab
    shared_size = max(_SMALLEST_SLAB, sum(_SIZES.values()) // _TOTAL_OVER_SLAB)
    if len(_SIZES) < _SINGLE_TENSORS or size * _SLAB_OVER_TENSOR > shared_size:
        return _new_slab(size, device)
    slab = _new_slab(shared_size, device)
    _OPEN[device] = slab
    return slab


def _new_slab(size: int, device: torch.device) -> Slab:
    if device.type != "cuda":
        raise ValueError(f"offloading works with CUDA and ROCm devices, not with {device}")
    require_room(size)  # checked again, since other ranks on this machine may be pinning too
    try:
        slab = Slab(-1, size)
    except OSError as error:
        raise _out_of_memory(size, f"the host refused them ({error})") from error
    slab.address = torch.frombuffer(slab, dtype=torch.uint8).data_ptr()
    slab.device = device
    _SIZES[slab.address] = size
    slab.is_registered = _register(slab)
    if not slab.is_registered:
        _warn_of_pageable_memory()
    return slab


def _register(slab: Slab) -> bool:
    """Have the driver pin a slab, and return whether it did."""
    with torch.cuda.device(slab.device):
        error = int(torch.cuda.cudart().cudaHostRegister(slab.address, len(slab), _PORTABLE))
        if not error:
            return True
        # The next launch would report the same error again, so a dummy launch absorbs it.
        with suppress(RuntimeError):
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
