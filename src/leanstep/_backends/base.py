"""What a back end provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from leanstep._kernel.job import Job
from leanstep._kernel.program import Program


class Feed(NamedTuple):
    """One tensor for each job, for the buffer that the jobs leave out.

    Gradients come this way: they move from step to step, and a launch must not keep them alive.
    The caller vouches that each is dense in the order of the job's other buffers, with the job's
    size and device and the buffer's dtype.
    """

    tensors: Sequence[Tensor]
    addresses: list[int]


class Launch(Protocol):
    def run(self, scalars: Tensor, feed: Feed | None = None) -> Tensor | None:
        """Run the program over all jobs.

        `scalars` is contiguous float64 of shape (len(program.scalars), jobs), on the jobs'
        `control_device`. The result, there too, is the sums as (jobs, len(program.sums)), if any.
        """


class Backend(Protocol):
    name: str

    def prepare(self, program: Program, jobs: Sequence[Job], device: torch.device) -> Launch:
        """Compile if need be. The jobs' tensors are contiguous, and all have the same `compact`."""


class UnavailableError(RuntimeError):
    """A back end cannot run here; the message says why."""


def control_device(device: torch.device) -> torch.device:
    """Where step counts, norms and other float64 bookkeeping for `device` live."""
    return device if device.type == "cuda" else torch.device("cpu")
