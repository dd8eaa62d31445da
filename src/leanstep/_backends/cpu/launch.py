"""Binds a compiled kernel to a table of tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Integers, JobTable, Launch, Operands
from leanstep._backends.cpu.codegen import Argument, scratch_bytes
from leanstep._backends.cpu.jit import Kernel, compile_kernel
from leanstep._backends.cpu.matrix_loops import run_in_loops
from leanstep._backends.cpu.small_matrices import Formula, run_unrolled
from leanstep._backends.cpu.target import Target, native_target
from leanstep._backends.cpu.threads import PARALLEL_FROM, run_on_threads, threads_for
from leanstep._backends.cpu.tile import CACHE_LINE
from leanstep._backends.cpu.transpose import CHUNK, chunk_sizes
from leanstep._backends.strips import strips
from leanstep._backends.table import Column, Tables
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK

_SMALLEST_BATCH = CHUNK // 4
_BATCHES_IN_SHARE = 3  # so that a worker on a slower core does not end last by its first batch
_FEWEST_CHUNKS = 32  # so that the workers of a small model end together
_STRIP_SIDES = 256, 512
_LARGEST_UNROLLED = 25  # elements in a matrix. The time to compile grows with their square


class CpuBackend:
    name = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        self._target = target or native_target()

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        return _Launch(program, compile_kernel(program, jobs.addressing, self._target), jobs)

    def run_formula(
        self, formula: Formula, tensors: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        """Runs a formula on a batch of small matrices, and updates `tensors` in place."""
        count, height, width = tensors[0].shape
        for tensor in tensors:
            assert tensor.is_cpu and tensor.is_contiguous() and len(tensor) == count
            assert tensor.shape[1] in (1, height) and tensor.shape[2] in (1, width)
        run = run_unrolled if height * width <= _LARGEST_UNROLLED else run_in_loops
        run(formula, tensors, numbers, self._target)


def _batch_bounds(tables: Tables, elements: int) -> Integers:
    """The first chunk of each batch that a worker takes at once, and then the number of chunks.

    This is guided scheduling: each batch is a fixed part of the work that is left. Long batches
    keep prefetching going from chunk to chunk, and the short last ones let workers end together.
    """
    job_numbers, _, segments = tables.chunks.T
    if elements < PARALLEL_FROM:
        return np.array([0, len(job_numbers)], dtype=np.int64)
    sizes = segments * np.minimum(tables.jobs[job_numbers, Column.ROW_LENGTH], BLOCK)
    starts = (sizes.cumsum() - sizes) // _SMALLEST_BATCH * _SMALLEST_BATCH
    part = 1 / (_BATCHES_IN_SHARE * torch.get_num_threads())
    batches = np.floor(np.log1p(-starts / (sizes.sum() + 1)) / np.log1p(-part))
    return np.concatenate([[True], batches[1:] != batches[:-1], [True]]).nonzero()[0]


class _Launch:
    def __init__(self, program: Program, kernel: Kernel, jobs: JobTable) -> None:
        self._kernel = kernel
        self._scratch_bytes = scratch_bytes(program, jobs.addressing)
        self._elements = int(jobs.slices[:, 0] @ jobs.slices[:, 1])
        sizes = chunk_sizes(jobs) if jobs.transposed else CHUNK
        if not program.sums:  # with sums, other chunks would change the order of the additions
            sizes = np.minimum(sizes, max(self._elements // _FEWEST_CHUNKS, _SMALLEST_BATCH))
        self._tables = tables = Tables(program, jobs, sizes)
        self._chunk_sums = np.zeros((len(tables.chunks), len(program.sums)))
        self._maxima = [program.results.index(name) for name in program.maxima]
        self._batch_bounds = _batch_bounds(tables, self._elements)
        if program.marginals is not None:
            # Whether a matrix is cut changes no sum, so that may depend on the threads.
            share = self._elements // torch.get_num_threads()
            tables.chunks = strips(jobs, *_STRIP_SIDES, whole_up_to=share)
            self._batch_bounds = np.arange(len(tables.chunks) + 1)

        self._arguments = arguments = np.zeros(max(Argument) + 1, dtype=np.int64)
        self._arguments_address = arguments.ctypes.data
        arguments[Argument.BATCH_BOUNDS] = self._batch_bounds.ctypes.data
        arguments[Argument.BATCH_COUNT] = len(self._batch_bounds) - 1
        arguments[Argument.CHUNKS] = tables.chunks.ctypes.data
        arguments[Argument.JOBS] = tables.jobs.ctypes.data
        arguments[Argument.SUMS] = self._chunk_sums.ctypes.data

    def run(self, operands: Operands, scalars: Tensor) -> None:
        tables = self._tables
        assert scalars.is_cpu and scalars.dtype == torch.float64
        tables.bind(operands)
        self._arguments[Argument.NEXT_BATCH] = 0
        self._arguments[Argument.SCALARS] = scalars.data_ptr()
        threads = threads_for(self._elements)
        if self._scratch_bytes:
            scratch = np.empty(threads * self._scratch_bytes + CACHE_LINE, dtype=np.uint8)
            aligned = (scratch.ctypes.data | (CACHE_LINE - 1)) + 1
            self._arguments[Argument.NEXT_SCRATCH] = aligned
        run_on_threads(self._kernel, self._arguments_address, threads)

        if self._chunk_sums.shape[1]:
            sums = np.zeros(tables.result_places.shape)
            has_chunks = tables.chunk_counts > 0
            firsts = tables.first_chunks[has_chunks]
            with np.errstate(all="ignore"):  # an overflow is a result like any other
                sums[has_chunks] = np.add.reduceat(self._chunk_sums, firsts)
            for column in self._maxima:
                sums[has_chunks, column] = np.maximum.reduceat(self._chunk_sums[:, column], firsts)
            scalars.numpy()[tables.result_places] = sums
