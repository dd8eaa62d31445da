"""Pinned host memory of an exact size. torch's own is rounded up to a power of two."""

from __future__ import annotations

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_PORTABLE = 1  # pinned for every device of the process
_PINNED: dict[int, int] = {}
"""The size at each address."""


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
    try:
        pages = _Pages(-1, size)
        tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
        _register(tensor.data_ptr(), size, device)
    except OSError as error:
        raise torch.OutOfMemoryError(
            f"offload=True needs {size:,} more bytes of pinned host memory, beside the "
            f"{sum(_PINNED.values()):,} that it has, and the host refused them ({error}). Free "
            "host memory, choose smaller `moments`, or offload only some groups"
        ) from error
    pages.address, _PINNED[tensor.data_ptr()] = tensor.data_ptr(), size
    return tensor


class _Pages(mmap.mmap):
    """The tensor's storage owns them."""

    address = 0

    def __del__(self) -> None:
        with suppress(Exception):  # at exit, the driver or this module may be gone already
            del _PINNED[self.address]
            _unregister(self.address)


def _register(address: int, size: int, device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"offload=True works with CUDA and ROCm devices, not with {device}")
    with torch.cuda.device(device):
        if code := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
            with suppress(RuntimeError):  # the next launch reports the error once more
                torch.ones(1, device=device)
            raise OSError(f"CUDA error {code}")


def _unregister(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)
