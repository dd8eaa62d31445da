"""Back ends run a program over a table of jobs, and know no rule, plan or optimizer."""

import warnings
from collections.abc import Callable
from functools import cache

import torch

from leanstep._backends.base import Backend, JobTable, Launch, UnavailableError
from leanstep._backends.eager import TorchBackend
from leanstep._ir.program import Program


def _load_cpu(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise UnavailableError("it runs on CPU tensors only")
    try:
        from leanstep._backends.cpu.launch import CpuBackend
    except (ImportError, OSError) as error:
        raise UnavailableError(f"llvmlite cannot be loaded ({error})") from error
    return CpuBackend()


def _load_triton(device: torch.device) -> Backend:
    if device.type not in ("cuda", "cpu"):
        raise UnavailableError("it runs on CUDA and ROCm tensors only")
    try:
        from leanstep._backends.triton_kernels.launch import TritonBackend
        from leanstep._backends.triton_kernels.runtime import runtime_for
    except (ImportError, OSError) as error:
        raise UnavailableError(f"Triton cannot be loaded ({error})") from error
    return TritonBackend(runtime_for(device), checks=device.type == "cuda")


_LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": _load_cpu,
    "triton": _load_triton,
    "torch": lambda device: TorchBackend(),
}
_FUSED_BACKEND = {"cpu": "cpu", "cuda": "triton"}

BACKEND_NAMES = ("auto", *_LOADERS)


@cache
def select_backend(name: str, device: torch.device) -> Backend:
    """Return the back end for tensors on `device`. The cache makes it warn of a fallback once."""
    if name != "auto":
        try:
            return _LOADERS[name](device)
        except UnavailableError as error:
            raise RuntimeError(f"backend={name!r} cannot run on {device}: {error}") from error
    reason = "there is no fused back end for this device"
    if device.type in _FUSED_BACKEND:
        try:
            return _Preferred(select_backend(_FUSED_BACKEND[device.type], device))
        except RuntimeError as error:
            reason = str(error)
    return _fall_back(device, reason)


class _Preferred:
    """Uses a fused back end until that cannot compile a kernel, and the torch one from then on.

    Launches that the fused back end has already prepared keep working.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.name = backend.name

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        try:
            return self._backend.prepare(program, jobs, device)
        except UnavailableError as error:
            self._backend = _fall_back(device, str(error))
            self.name = self._backend.name
        return self._backend.prepare(program, jobs, device)


def _fall_back(device: torch.device, reason: str) -> Backend:
    warnings.warn(
        f"leanstep uses its slower 'torch' back end on {device}: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
    return select_backend("torch", device)
