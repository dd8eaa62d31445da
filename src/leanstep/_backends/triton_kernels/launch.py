"""Binds a program's kernels to tables of tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import (
    Addressing,
    Integers,
    JobTable,
    Launch,
    Operands,
    UnavailableError,
)
from leanstep._backends.strips import strips
from leanstep._backends.table import Column, Tables
from leanstep._backends.triton_kernels import source
from leanstep._backends.triton_kernels.marginals import STRIP_SIDES, marginals_source
from leanstep._backends.triton_kernels.runtime import Runtime
from leanstep._backends.triton_kernels.sweep import parts, sweep_source
from leanstep._backends.triton_kernels.trial import check_against_torch
from leanstep._ir.program import Program
from leanstep._torch.devices import is_capturing, keep_for_current_stream, upload, upload_into


class TritonBackend:
    """Builds each program's kernels once for each device.

    With `checks`, a kernel must agree with the torch back end before it sees a real tensor.
    """

    name = "triton"

    def __init__(self, runtime: Runtime, *, checks: bool) -> None:
        self._runtime = runtime
        self._checks = checks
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
        self.runtime = runtime
        self.program = program
        self.slot_count = len(source.uniform_values(program))
        with runtime.active():
            self.uniforms = runtime.kernel("uniforms", source.uniforms_source(program))
            if program.marginals is None:
                text = sweep_source(program, addressing, runtime.takes_ptx())
            else:
                text = marginals_source(program)
            self.sweep = runtime.kernel("sweep", text)
            self.add_chunks = runtime.kernel("add_chunks", source.ADD_CHUNKS)

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        assert program is self.program
        return _Launch(self, jobs, device)


class _Launch:
    def __init__(self, kernels: Kernels, jobs: JobTable, device: torch.device) -> None:
        program, runtime = kernels.program, kernels.runtime
        self._kernels = kernels
        self._device = device
        self._defers_sums = jobs.defers_sums
        tables = Tables(program, jobs, runtime.chunk)
        self._jobs = _JobsOnDevice(tables, len(program.buffers), device)
        self._slots = self._empty(len(tables.jobs), kernels.slot_count)
        if not program.outputs:
            most_segments = int(tables.chunks[:, 2].max(initial=1))
            self._tiles = runtime.tiles(most_segments, parts(program))
            chunks = tables.chunks if program.marginals is None else strips(jobs, *STRIP_SIDES)
            self._chunks = self._upload(chunks)
            self._chunk_sums = self._empty(len(tables.chunks), len(program.sums))
        if program.sums:
            self._bounds = self._upload(np.append(tables.first_chunks, len(tables.chunks)))
            self._places = self._upload(tables.result_places.copy())

    def run(self, operands: Operands, scalars: Tensor) -> Callable[[], None] | None:
        kernels = self._kernels
        program = kernels.program
        job_count = len(self._slots)
        assert scalars.dtype == torch.float64 and scalars.device == self._device
        jobs, moves = self._jobs.bound_to(operands)
        with kernels.runtime.active():
            if kernels.slot_count or program.outputs:
                grid = (-(-job_count // source.JOBS_PER_PROGRAM),)
                kernels.uniforms(grid, jobs, scalars, self._slots, job_count)
            if program.outputs:
                return None
            # Deferred sums must outlast the next run.
            sums = torch.empty_like(self._chunk_sums) if self._defers_sums else self._chunk_sums
            if len(self._chunks):
                arguments = (self._chunks, jobs, self._slots, sums, *moves)
                tile, scalar_tile = self._tiles
                kernels.sweep((len(self._chunks),), *arguments, TILE=tile, SCALAR_TILE=scalar_tile)
        if program.sums and self._defers_sums:
            return partial(self._finish_deferred_sums, sums, scalars)
        if program.sums:
            self._add_chunks(sums, scalars)
        return None

    def _finish_deferred_sums(self, chunk_sums: Tensor, scalars: Tensor) -> None:
        """Adds up the sums of an earlier run, which may have been on another stream."""
        for tensor in (chunk_sums, self._bounds, self._places):
            keep_for_current_stream(tensor)
        self._add_chunks(chunk_sums, scalars)

    def _add_chunks(self, chunk_sums: Tensor, scalars: Tensor) -> None:
        kernels = self._kernels
        program = kernels.program
        maxima = sum(1 << program.results.index(name) for name in program.maxima)
        arguments = (chunk_sums, self._bounds, self._places, scalars, maxima)
        with kernels.runtime.active():
            kernels.add_chunks((len(self._slots), len(program.sums)), *arguments)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self._device)

    def _upload(self, table: object) -> Tensor:
        return upload(table, torch.int64, self._device)


class _JobsOnDevice:
    """A launch's table of jobs, which is uploaded again only if its tensors have moved apart.

    An upload would queue behind the large copies of an offload. Offloaded tensors move together,
    so the kernel can take the distance that each buffer has moved as an argument.
    """

    def __init__(self, tables: Tables, buffer_count: int, device: torch.device) -> None:
        self._tables = tables
        self._device = device
        self._buffers = slice(len(Column), len(Column) + buffer_count)
        self._unmoved = [0] * buffer_count
        self._table = torch.empty(tables.jobs.shape, dtype=torch.int64, device=device)
        self._uploaded: Integers | None = None
        self._moves: list[int] | None = None

    def bound_to(self, operands: Operands) -> tuple[Tensor, list[int]]:
        """Returns the device's table, and the bytes to add to each buffer's addresses in it."""
        if self._tables.bind(operands):
            self._moves = None
        jobs = self._tables.jobs
        # A CUDA graph gets a table of its own, since ordinary steps may come between its replays.
        if is_capturing(self._device):
            return upload(jobs, torch.int64, self._device), self._unmoved
        if self._moves is None:
            self._moves = self._common_moves()
        if self._moves is None:
            self._uploaded = None  # until the upload is queued
            upload_into(self._table, jobs)
            self._uploaded = jobs.copy()
            self._moves = self._unmoved
        return self._table, self._moves

    def _common_moves(self) -> list[int] | None:
        """How far each buffer has moved since the upload, or None if anything else has changed."""
        if self._uploaded is None or not len(self._uploaded):
            return None
        changes = self._tables.jobs - self._uploaded
        moves: list[int] = changes[0, self._buffers].tolist()
        changes[:, self._buffers] -= np.array(moves, dtype=np.int64)
        return None if changes.any() else moves
