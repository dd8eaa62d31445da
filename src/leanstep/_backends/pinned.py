"""Pinned host memory, in slabs. torch's own is rounded up to a power of two.

A mapping for each tensor would reach Linux's limit of 65,530. Slabs grow with the total, so that
there are few of them, and only a few percent of the memory is unused.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_PORTABLE = 1  # pinned for every device of the process
_ALIGNMENT, _SMALLEST_SLAB = 128, 1 << 16
_TOTAL_OVER_SLAB, _SLAB_OVER_TENSOR = 64, 16
_SINGLE_TENSORS = 64  # the first get exactly their own size
_SIZES: dict[int, int] = {}
"""Of the slab at each address."""
_PINNED: set[int] = set()
"""The addresses of the tensors."""
_OPEN: weakref.WeakValueDictionary[torch.device, _Slab] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


def has_own_memory(device: torch.device) -> bool:
    """Whether there is anything to offload from."""
    return device.type not in ("cpu", "meta")


def is_pinned(tensor: Tensor) -> bool:
    return tensor.is_cpu and (tensor.data_ptr() in _PINNED or tensor.is_pinned())


def pinned_zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy to and from while it computes."""
    size = shape.numel() * dtype.itemsize
    if not size:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    with _LOCK:
        slab = _OPEN.get(device)
        if slab is None or slab.used + size > len(slab):
            usual = max(_SMALLEST_SLAB, sum(_SIZES.values()) // _TOTAL_OVER_SLAB)
            is_shared = len(_SIZES) >= _SINGLE_TENSORS and size * _SLAB_OVER_TENSOR <= usual
            slab = _new_slab(usual if is_shared else size, device)
            _OPEN.update({device: slab} if is_shared else {})
        # Each has a storage of its own, so that saving one does not write the whole slab.
        tensor = torch.frombuffer(slab, dtype=dtype, count=shape.numel(), offset=slab.used)
        slab.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        slab.tensors.append(tensor.data_ptr())
        _PINNED.add(tensor.data_ptr())
    return tensor.view(shape)


def _new_slab(size: int, device: torch.device) -> _Slab:
    try:
        slab = _Slab(-1, size)
        address = torch.frombuffer(slab, dtype=torch.uint8).data_ptr()
        _register(address, size, device)
    except OSError as error:
        raise torch.OutOfMemoryError(
            f"offloading needs {size:,} more bytes of pinned host memory, beside the "
            f"{sum(_SIZES.values()):,} that it has, and the host refused them ({error}). Free "
            "host memory, choose smaller `moments`, or offload only some groups"
        ) from error
    slab.address, slab.device, slab.tensors, _SIZES[address] = address, device, [], size
    return slab


class _Slab(mmap.mmap):
    """Its tensors' storages own it. No part of it is handed out twice."""

    address = used = 0
    device: torch.device
    tensors: list[int]

    def __del__(self) -> None:
        with suppress(Exception):  # at exit, the driver or this module may be gone already
            del _SIZES[self.address]
            _PINNED.difference_update(self.tensors)
            with suppress(RuntimeError):
                _synchronize(self.device)  # anyone's non-blocking copy may still be reading it
            _unregister(self.address)


def _synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _register(address: int, size: int, device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"offloading works with CUDA and ROCm devices, not with {device}")
    with torch.cuda.device(device):
        if code := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
            with suppress(RuntimeError):  # the next launch reports the error once more
                torch.ones(1, device=device)
            raise OSError(f"CUDA error {code}")


def _unregister(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)
