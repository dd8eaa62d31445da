"""Measures gradients outside a step, by the step's own kernel, so that both find the same sums."""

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


def measured(grads: Sequence[Tensor], backend: str) -> Tensor:
    """A row of `MEASURES` for each of some gradients on one device.

    One that is not a plain, contiguous tensor of floats gets only the first, from torch.
    """
    others = {row: x for row, x in enumerate(grads) if not _is_plain(x)}
    dense = list(grads)
    for row, x in others.items():
        dense[row] = torch.empty(0, device=x.device)
    device, kinds = dense[0].device, tuple([(x.dtype, x.numel()) for x in dense])
    sums = torch.zeros(
        len(dense), len(MEASURES), dtype=torch.float64, device=control_device(device)
    )
    for launch in _launches(backend, device, current_stream(device), kinds):
        launch.run(Operands.of({GRAD: dense}), sums.view(-1))
    for row, x in others.items():
        norm = torch.linalg.vector_norm(sparse_parts(x)[1] if x.is_sparse else x)
        sums[row, 0] = norm.to(sums.device).double() ** 2
    return sums


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor and not x.is_sparse and x.is_contiguous() and x.is_floating_point()


@lru_cache(maxsize=1024)
def _launches(
    backend: str, device: torch.device, stream: object, kinds: tuple[tuple[torch.dtype, int], ...]
) -> list[Launch]:
    """Each stream gets launches of its own, since a launch has tables and scratch on the device."""
    launches = []
    for dtype in {dtype for dtype, _ in kinds}:
        program = trace_squares(dtype, False, False)
        own = np.array([place for place, kind in enumerate(kinds) if kind[0] == dtype])
        places = own[:, None] * len(MEASURES) + [*map(MEASURES.index, program.all_scalars)]
        jobs = JobTable(np.array([Slice.whole((kinds[n][1],)) for n in own]), own, places)
        launches.append(select_backend(backend, device).prepare(program, jobs, device))
    return launches
