"""Two simulated CUDA devices inside torch's CPU build, on which unedited GPU code runs.

A CPU build leaves CUDA's dispatch key and device guard empty, and `install` fills them. So tensors
really are `is_cuda`, autograd runs a thread for each device, and mixed devices are refused. CPU
kernels do the arithmetic. `timeline` finds races and counts waits, and `memory` has a cap.

Not simulated are CUDA's own kernels, Triton's, NCCL, the driver, and time.
"""

import shutil
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from support.simulated_device import (
    collectives,
    copies,
    cuda_module,
    memory,
    native,
    operations,
    streams,
)

STARTUP = Path(__file__).with_name("startup")
"""With this folder and `tests` on PYTHONPATH, every new Python has the simulated devices."""

_LIBRARIES = []  # their registrations last only as long as they do


def why_unavailable():
    """What keeps this machine from simulating a GPU, if anything."""
    if torch.backends.cuda.is_built():
        return "the simulated device needs a build of torch without CUDA"
    if not (shutil.which("g++") and find_spec("triton")):
        return "the simulated device needs g++ and Triton"
    return None


def install():
    """For good, and before the process's first backward pass, which starts autograd's threads."""
    import torch._dynamo  # later, it would look for a real driver

    from leanstep._backends.triton_kernels import launch
    from support.simulated_device.kernels import SimulatedKernels

    native.library().start(streams.record_for_autograd, streams.wait_for_autograd)
    for device in range(native.DEVICES):
        streams.Stream(device)
        memory.usage(device).cap = memory.TOTAL_BYTES
    every, aten, c10d = (torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d"))
    _LIBRARIES.extend([every, aten, c10d])
    every.fallback(operations.run, "CUDA")
    for op in operations.with_sparse_kernels():
        aten.impl(op, partial(operations.run_sparse, op), "SparseCUDA")
    aten.impl("copy_", copies.copy_, "CUDA")
    for key in ("CUDA", "SparseCUDA"):
        aten.impl("_to_copy", copies.to_copy, key)
    cuda_module.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
        collectives.install(c10d)
    launch.Kernels = SimulatedKernels
