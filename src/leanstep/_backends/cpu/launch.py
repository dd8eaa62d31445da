"""Binds a compiled kernel to a table of tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._backends.base import Feed, Launch
from leanstep._backends.cpu.codegen import CHUNK, Argument, segment_length
from leanstep._backends.cpu.jit import Kernel, compile_kernel
from leanstep._backends.cpu.target import Target, host_target
from leanstep._backends.cpu.threads import run_on_threads
from leanstep._backends.table import Column, Tables
from leanstep._kernel.job import Job
from leanstep._kernel.program import Program

_SHARES, _LARGEST_SHARE = 256, 4 * CHUNK
_PARALLEL_FROM = 1 << 15  # fewer elements do not repay waking the other threads


class CpuBackend:
    name = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        self._target = target or host_target()

    def prepare(self, program: Program, jobs: Sequence[Job], device: torch.device) -> Launch:
        tables = Tables(program, jobs, device, segment_length(program), CHUNK)
        return _Launch(program, compile_kernel(program, jobs[0].compact, self._target), tables)


def _batch_bounds(tables: Tables, segment: int) -> NDArray[np.int64]:
    """Where each worker's share of chunks begins, and the last one ends.

    Neighbouring chunks are usually neighbours in memory, so what one prefetches the next can use.
    """
    owners, _, segments = tables.chunks.T
    sizes = segments * np.minimum(tables.jobs[owners, Column.ROW_LENGTH], segment)
    share = int(np.clip(tables.elements // _SHARES, CHUNK // 4, _LARGEST_SHARE))
    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // share, prepend=-1))
    return np.append(starts, len(sizes)).astype(np.int64)


class _Launch:
    def __init__(self, program: Program, kernel: Kernel, tables: Tables) -> None:
        self._kernel, self._tables = kernel, tables
        self._scalars_shape = (len(program.scalars), len(tables.jobs))
        self._fed_addresses: list[int] | None = None
        self._chunk_sums = np.zeros((len(tables.chunks), len(program.sums)))
        self._has_chunks = tables.chunk_counts > 0
        self._first_chunks = (np.cumsum(tables.chunk_counts) - tables.chunk_counts)[
            self._has_chunks
        ]

        self._arguments = arguments = np.zeros(max(Argument) + 1, dtype=np.int64)
        self._arguments_address = arguments.ctypes.data
        self._batch_bounds = _batch_bounds(tables, segment_length(program))
        arguments[Argument.BATCH_BOUNDS] = self._batch_bounds.ctypes.data
        arguments[Argument.BATCH_COUNT] = len(self._batch_bounds) - 1
        arguments[Argument.CHUNKS] = tables.chunks.ctypes.data
        arguments[Argument.JOBS] = tables.jobs.ctypes.data
        arguments[Argument.JOB_COUNT] = len(tables.jobs)
        arguments[Argument.SUMS] = self._chunk_sums.ctypes.data

    def run(self, scalars: Tensor, feed: Feed | None = None) -> Tensor | None:
        tables = self._tables
        assert scalars.shape == self._scalars_shape and scalars.dtype == torch.float64
        assert scalars.is_cpu and scalars.is_contiguous()
        if tables.fed_column is not None:
            assert feed is not None
            if feed.addresses != self._fed_addresses:
                tables.jobs[:, tables.fed_column] = self._fed_addresses = feed.addresses

        self._arguments[Argument.NEXT_BATCH] = 0
        self._arguments[Argument.SCALARS] = scalars.data_ptr()
        # Always the whole team: OpenMP would end and restart threads to fit a smaller one.
        threads = torch.get_num_threads() if tables.elements >= _PARALLEL_FROM else 1
        run_on_threads(self._kernel, self._arguments_address, threads)

        if not self._chunk_sums.shape[1]:
            return None
        sums = np.zeros((len(tables.jobs), self._chunk_sums.shape[1]))
        with np.errstate(all="ignore"):  # an overflow is a result like any other
            sums[self._has_chunks] = np.add.reduceat(self._chunk_sums, self._first_chunks)
        return torch.from_numpy(sums)
