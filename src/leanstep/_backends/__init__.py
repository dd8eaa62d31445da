"""Back ends implement the vocabulary, and know no rule or format by name."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache

import torch

from leanstep._backends.base import Backend, UnavailableError
from leanstep._backends.eager import TorchBackend


def _load_cpu(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise UnavailableError("it runs on CPU tensors only")
    try:
        from leanstep._backends.cpu.launch import CpuBackend
    except (ImportError, OSError) as error:
        raise UnavailableError(f"llvmlite cannot be loaded ({error})") from error
    return CpuBackend()


_LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": _load_cpu,
    "torch": lambda device: TorchBackend(),
}
_FUSED_BACKEND = {"cpu": "cpu"}

BACKEND_NAMES = ("auto", *_LOADERS)


@cache
def select_backend(name: str, device: torch.device) -> Backend:
    """The back end for tensors on `device`. Being cached, it warns of a fallback only once."""
    if name != "auto":
        try:
            return _LOADERS[name](device)
        except UnavailableError as error:
            raise RuntimeError(f"backend={name!r} cannot run on {device}: {error}") from error
    reason = "there is no fused back end for this device"
    if device.type in _FUSED_BACKEND:
        try:
            return select_backend(_FUSED_BACKEND[device.type], device)
        except RuntimeError as error:
            reason = str(error)
    warnings.warn(
        f"leanstep uses its slower 'torch' back end on {device}: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
    return select_backend("torch", device)
