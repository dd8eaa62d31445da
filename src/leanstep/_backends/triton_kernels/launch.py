"""Binds a program's kernels to tables of tensors."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Addressing, JobTable, Launch, Operands, UnavailableError
from leanstep._backends.devices import is_capturing, upload, upload_into
from leanstep._backends.strips import strips
from leanstep._backends.table import Tables
from leanstep._backends.triton_kernels import source
from leanstep._backends.triton_kernels.marginals import STRIP_SIDES, marginals_source
from leanstep._backends.triton_kernels.runtime import Runtime
from leanstep._backends.triton_kernels.sweep import parts, sweep_source
from leanstep._backends.triton_kernels.trial import check_against_torch
from leanstep._ir.program import Program


class TritonBackend:
    """With `checks`, a kernel must agree with the torch back end before it sees a real tensor."""

    name = "triton"

    def __init__(self, runtime: Runtime, *, checks: bool) -> None:
        self._runtime, self._checks = runtime, checks
        self._kernels = cache(self._build)

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        return self._kernels(program, jobs.addressing, device).prepare(program, jobs, device)

    def _build(self, program: Program, addressing: Addressing, device: torch.device) -> Kernels:
        try:
            kernels = Kernels(self._runtime, program, addressing)
            if self._checks:
                check_against_torch(kernels, program, addressing, device)
        except (UnavailableError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton fails in many ways, such as for want of a C compiler
            raise UnavailableError(f"Triton cannot build or run a kernel ({error!r})") from error
        return kernels


class Kernels:
    """The kernels of one program: a back end for that program alone."""

    name = "triton"

    def __init__(self, runtime: Runtime, program: Program, addressing: Addressing) -> None:
        self.runtime, self.program = runtime, program
        self.slot_count = len(source.uniform_values(program))
        with runtime.active():
            self.uniforms = runtime.kernel("uniforms", source.uniforms_source(program))
            text = (
                sweep_source(program, addressing, runtime.takes_ptx())
                if program.marginals is None
                else marginals_source(program)
            )
            self.sweep = runtime.kernel("sweep", text)
            self.add_chunks = runtime.kernel("add_chunks", source.ADD_CHUNKS)

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        assert program is self.program
        return _Launch(self, jobs, device)


class _Launch:
    def __init__(self, kernels: Kernels, jobs: JobTable, device: torch.device) -> None:
        program, runtime = kernels.program, kernels.runtime
        self._kernels, self._device = kernels, device
        self._tables = tables = Tables(program, jobs, runtime.chunk)
        self._jobs = torch.empty(tables.jobs.shape, dtype=torch.int64, device=device)
        self._is_uploaded = False
        self._slots = self._jobs.new_empty(
            len(tables.jobs), kernels.slot_count, dtype=torch.float64
        )
        if not program.outputs:
            self._tiles = runtime.tiles(int(tables.chunks[:, 2].max(initial=1)), parts(program))
            self._chunks = self._upload(
                tables.chunks if program.marginals is None else strips(jobs, *STRIP_SIDES)
            )
            self._chunk_sums = self._slots.new_empty(len(tables.chunks), len(program.sums))
        if program.sums:
            self._bounds = self._upload(np.append(tables.first_chunks, len(tables.chunks)))
            self._places = self._upload(tables.result_places.copy())

    def run(self, operands: Operands, scalars: Tensor) -> None:
        kernels, program, job_count = self._kernels, self._kernels.program, len(self._jobs)
        assert scalars.dtype == torch.float64 and scalars.device == self._device
        jobs = self._job_table(operands)
        with kernels.runtime.active():
            if kernels.slot_count or program.outputs:
                grid = (-(-job_count // source.JOBS_PER_PROGRAM),)
                kernels.uniforms(grid, jobs, scalars, self._slots, job_count)
            if not program.outputs and len(self._chunks):
                arguments = (self._chunks, jobs, self._slots, self._chunk_sums)
                tile, scalar_tile = self._tiles
                kernels.sweep((len(self._chunks),), *arguments, TILE=tile, SCALAR_TILE=scalar_tile)
            if program.sums:
                arguments = (self._chunk_sums, self._bounds, self._places, scalars)
                kernels.add_chunks((job_count, len(program.sums)), *arguments)

    def _job_table(self, operands: Operands) -> Tensor:
        self._is_uploaded &= not self._tables.bind(operands)
        if is_capturing(self._device):
            return self._upload(self._tables.jobs)  # its own, since ordinary steps may come between
        if not self._is_uploaded:
            upload_into(self._jobs, self._tables.jobs)
            self._is_uploaded = True
        return self._jobs

    def _upload(self, table: object) -> Tensor:
        return upload(table, torch.int64, self._device)
