"""Binds a program's kernels to tables of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Feed, Launch, UnavailableError
from leanstep._backends.table import Tables
from leanstep._backends.transfer import is_capturing, upload
from leanstep._backends.triton_kernels import source
from leanstep._backends.triton_kernels.runtime import Runtime
from leanstep._backends.triton_kernels.trial import check_against_torch
from leanstep._kernel.job import Job
from leanstep._kernel.program import Program
from leanstep._vocabulary import BLOCK


class TritonBackend:
    """With `checks`, a kernel must agree with the torch back end before it sees a real tensor."""

    name = "triton"

    def __init__(self, runtime: Runtime, *, checks: bool) -> None:
        self._runtime, self._checks = runtime, checks
        self._kernels = cache(self._build)

    def prepare(self, program: Program, jobs: Sequence[Job], device: torch.device) -> Launch:
        return _Launch(self._kernels(program, jobs[0].compact, device), jobs, device)

    def _build(self, program: Program, compact: frozenset[str], device: torch.device) -> Kernels:
        try:
            kernels = Kernels(self._runtime, program, compact)
            if self._checks:
                check_against_torch(
                    lambda jobs: _Launch(kernels, jobs, device), program, compact, device
                )
        except (UnavailableError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton fails in many ways, such as for want of a C compiler
            raise UnavailableError(f"Triton cannot build or run a kernel ({error!r})") from error
        return kernels


class Kernels:
    """The kernels of one program, ready to launch."""

    def __init__(self, runtime: Runtime, program: Program, compact: frozenset[str]) -> None:
        self.runtime, self.program = runtime, program
        self.slot_count = len(source.uniform_values(program))
        with runtime.active():
            self.uniforms = runtime.kernel("uniforms", source.uniforms_source(program))
            self.sweep = runtime.kernel("sweep", source.sweep_source(program, compact))
            self.add_chunks = runtime.kernel("add_chunks", source.ADD_CHUNKS)


class _Launch:
    def __init__(self, kernels: Kernels, jobs: Sequence[Job], device: torch.device) -> None:
        program, runtime = kernels.program, kernels.runtime
        self._kernels, self._device = kernels, device
        self._tables = tables = Tables(program, jobs, device, BLOCK, runtime.chunk)
        self._tiles = runtime.tiles(int(tables.chunks[:, 2].max(initial=1)))
        self._chunks = self._upload(tables.chunks)
        self._jobs = self._upload(tables.jobs)
        self._fed_addresses: list[int] | None = None
        if program.sums:
            self._bounds = self._upload(np.cumsum([0, *tables.chunk_counts]))

    def run(self, scalars: Tensor, feed: Feed | None = None) -> Tensor | None:
        kernels, job_count = self._kernels, len(self._tables.jobs)
        chunk_count, width = len(self._tables.chunks), len(kernels.program.sums)
        assert scalars.shape == (len(kernels.program.scalars), job_count)
        assert scalars.dtype == torch.float64 and scalars.is_contiguous()
        assert scalars.device == self._device
        if not chunk_count:
            return scalars.new_zeros(job_count, width) if width else None

        slots = scalars.new_empty(job_count, kernels.slot_count)
        chunk_sums = scalars.new_empty(chunk_count, width)
        tile, scalar_tile = self._tiles
        with kernels.runtime.active():
            if kernels.slot_count:
                grid = (-(-job_count // source.JOBS_PER_PROGRAM),)
                kernels.uniforms(grid, scalars, slots, job_count)
            arguments = (self._chunks, self._job_table(feed), slots, chunk_sums)
            kernels.sweep((chunk_count,), *arguments, TILE=tile, SCALAR_TILE=scalar_tile)
            if not width:
                return None
            sums = scalars.new_empty(job_count, width)
            kernels.add_chunks((job_count, width), chunk_sums, self._bounds, sums)
        return sums

    def _job_table(self, feed: Feed | None) -> Tensor:
        tables = self._tables
        if tables.fed_column is None:
            return self._jobs
        assert feed is not None
        capturing = is_capturing(self._device)
        if capturing or feed.addresses != self._fed_addresses:
            tables.jobs[:, tables.fed_column] = feed.addresses
            table = self._upload(tables.jobs)
            if capturing:  # a graph has a table of its own, since ordinary steps may come between
                return table
            self._jobs.copy_(table)
            self._fed_addresses = feed.addresses
        return self._jobs

    def _upload(self, table: object) -> Tensor:
        return upload(table, torch.int64, self._device)
