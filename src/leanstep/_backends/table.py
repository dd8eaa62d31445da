"""The tables of addresses and chunks through which compiled kernels see many tensors."""

from enum import IntEnum
from functools import cache

import numpy as np

from leanstep._backends.base import ROW_IDS, Integers, JobTable, Operands
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, Buffer, Factors, Variable


class Column(IntEnum):
    """The first columns of a job's row in the table. The function `columns` gives the others."""

    ROWS = 0
    ROW_LENGTH = 1
    FIRST_INDEX = 2
    INDEX_PITCH = 3
    ROW_IDS = 4
    HEIGHT = 5
    WIDTH = 6
    COLUMNS_AT = 7
    FACTOR_HEIGHT = 8
    FACTOR_WIDTH = 9
    ORIGIN = 10


@cache
def columns(program: Program) -> dict[Buffer | Factors | Variable | str, int]:
    """The column that holds the address of each operand, and the place of each scalar."""
    keys = (*program.buffers, *program.shared, *program.all_scalars)
    return {key: column for column, key in enumerate(keys, len(Column))}


def table_width(program: Program) -> int:
    return len(Column) + len(columns(program))


class Tables:
    """A row of numbers for each job, and the jobs' work in chunks.

    Each row of a slice is cut into *segments* of `BLOCK` elements, numbered through all its rows.
    A chunk is (job, first segment, number of segments), about `chunk` elements in all. Chunks
    depend on shapes alone, so sums taken over them do not depend on how many workers there are.
    """

    def __init__(self, program: Program, jobs: JobTable, chunk: int | Integers) -> None:
        self._program = program
        self._jobs = jobs
        self._addresses: object = None
        count = len(jobs.sources)
        width = table_width(program)
        self.jobs: Integers = np.zeros((count, width), dtype=np.int64)
        self.jobs[:, : Column.ROW_IDS] = jobs.slices
        self.jobs[:, Column.HEIGHT : Column.WIDTH + 1] = jobs.matrices
        self.jobs[:, Column.COLUMNS_AT : Column.ORIGIN + 1] = jobs.factor_shapes
        self.jobs[:, width - len(program.all_scalars) :] = jobs.places
        self.result_places = jobs.places[:, len(program.scalars) :]

        rows, lengths = jobs.slices.T[:2]
        segments = rows * -(-lengths // BLOCK)
        segment_lengths = np.maximum(1, np.minimum(lengths, BLOCK))
        segments_per_chunk = np.maximum(1, chunk // segment_lengths)
        self.chunk_counts: Integers = -(-segments // segments_per_chunk)
        self.first_chunks: Integers = self.chunk_counts.cumsum() - self.chunk_counts

        # From here on, each array has an item for each chunk.
        owners = np.arange(count).repeat(self.chunk_counts)
        full_sizes = segments_per_chunk[owners]
        first_segments = (np.arange(len(owners)) - self.first_chunks[owners]) * full_sizes
        sizes = np.minimum(full_sizes, segments[owners] - first_segments)
        self.chunks: Integers = np.array([owners, first_segments, sizes], dtype=np.int64).T.copy()

    def bind(self, operands: Operands) -> bool:
        """Write the operands' addresses into `jobs`, and return whether they are new."""
        addresses = operands.addresses
        if addresses is self._addresses:
            return False
        jobs = self._jobs
        program = self._program
        self._addresses = None  # so that a table left half written by an error is written again
        for column, key in enumerate((*program.buffers, *program.shared), len(Column)):
            self.jobs[:, column] = addresses[key.name][jobs.sources]
            if key.name in jobs.starts and isinstance(key, Buffer):
                items = jobs.starts[key.name] // key.elements_per_item
                self.jobs[:, column] += items * key.item_bytes
        if jobs.compact:
            self.jobs[:, Column.ROW_IDS] = addresses[ROW_IDS][jobs.sources]
        self._addresses = addresses
        return True
