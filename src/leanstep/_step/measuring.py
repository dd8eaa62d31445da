"""Measures gradients outside a step, by the step's own kernel, so that both find the same sums."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import JobTable, Launch, Operands
from leanstep._backends.slices import Slice
from leanstep._formats.weights import GRAD
from leanstep._schedule.control import MEASURES, trace_squares
from leanstep._torch.devices import control_device, current_stream
from leanstep._torch.private import sparse_parts

_LAUNCH_LOCK = threading.RLock()  # all optimizers share the cached launches, and so their scratch


def measured(grads: Sequence[Tensor], backend: str) -> Tensor:
    """A row of `MEASURES` for each of `grads`, which must be on one device.

    The kernel takes only plain, contiguous tensors of floats. For any other gradient, torch
    computes the sum of squares, and the other measures stay zero.
    """
    others = {row: grad for row, grad in enumerate(grads) if not _is_plain(grad)}
    for_kernel = list(grads)
    for row, grad in others.items():
        for_kernel[row] = torch.empty(0, device=grad.device)
    device = for_kernel[0].device
    kinds = tuple([(grad.dtype, grad.numel()) for grad in for_kernel])
    sums = torch.zeros(
        len(for_kernel), len(MEASURES), dtype=torch.float64, device=control_device(device)
    )
    with _LAUNCH_LOCK:
        for launch in _launches(backend, device, current_stream(device), kinds):
            launch.run(Operands.of({GRAD: for_kernel}), sums.view(-1))
    for row, grad in others.items():
        norm = torch.linalg.vector_norm(sparse_parts(grad)[1] if grad.is_sparse else grad)
        sums[row, 0] = norm.to(sums.device).double() ** 2
    return sums


def _is_plain(grad: Tensor) -> bool:
    is_dense = type(grad) is Tensor and not grad.is_sparse
    return is_dense and grad.is_contiguous() and grad.is_floating_point()


@lru_cache(maxsize=1024)
def _launches(
    backend: str, device: torch.device, stream: object, kinds: tuple[tuple[torch.dtype, int], ...]
) -> list[Launch]:
    """A launch for each dtype in `kinds`, which has the dtype and the length of each gradient.

    `stream` is only part of the cache's key. Streams cannot share a launch, since it has tables and
    scratch on the device.
    """
    launches = []
    for dtype in {dtype for dtype, _ in kinds}:
        program = trace_squares(dtype, False, False)
        rows = np.array([row for row, kind in enumerate(kinds) if kind[0] == dtype])
        columns = [MEASURES.index(name) for name in program.all_scalars]
        places = rows[:, None] * len(MEASURES) + columns
        slices = np.array([Slice.whole((kinds[row][1],)) for row in rows])
        jobs = JobTable(slices, rows, places)
        launches.append(select_backend(backend, device).prepare(program, jobs, device))
    return launches
