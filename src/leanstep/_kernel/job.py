"""The tensors that one run of a program works on, and how to cut them into pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from leanstep._formats.layout import as_rows
from leanstep._vocabulary import BLOCK, Buffer


@dataclass(frozen=True, slots=True)
class Job:
    """One parameter, or part of one: `rows` rows of `row_length` elements in each buffer."""

    tensors: Mapping[str, Tensor]
    rows: int
    row_length: int
    index_pitch: int
    """The row length of the whole parameter, of which this may hold only some columns."""
    first_index: int = 0
    """The position of the first element in the whole parameter."""
    row_ids: Tensor | None = None
    """If given, only these rows of the buffers are visited: int64, distinct, `rows` of them."""
    compact: frozenset[str] = frozenset()
    """With `row_ids`, the buffers that hold just the visited rows."""

    @property
    def elements(self) -> int:
        return self.rows * self.row_length

    def flattened(self) -> Job:
        """The same elements as a single row, if they are consecutive."""
        if self.row_ids is not None or self.index_pitch != self.row_length:
            return self
        return Job(self.tensors, 1, self.elements, self.elements, self.first_index)


class Region(NamedTuple):
    """The elements of a parameter that some tensors cover: all of them, unless it is sharded."""

    shape: tuple[int, ...]
    first_index: int = 0
    index_pitch: int | None = None
    """The row length of the whole parameter, if that is longer than the region's."""

    def job(self, tensors: Mapping[str, Tensor]) -> Job:
        rows, row_length = as_rows(self.shape)
        return Job(tensors, rows, row_length, self.index_pitch or row_length, self.first_index)


class Piece(NamedTuple):
    """Whole rows of a job, or whole blocks of one row: either way a run of each buffer."""

    row: int
    rows: int
    column: int
    length: int

    def span(self, buffer: Buffer, row_length: int) -> tuple[int, int]:
        """Where the piece starts and stops among the items of `buffer`."""
        start = self.row * buffer.width(row_length) + buffer.width(self.column)
        return start, start + self.rows * buffer.width(self.length)

    def as_job(self, whole: Job, tensors: Mapping[str, Tensor]) -> Job:
        first_index = whole.first_index + self.row * whole.index_pitch + self.column
        return replace(
            whole, tensors=tensors, rows=self.rows, row_length=self.length, first_index=first_index
        )


def pieces(job: Job, limit: int) -> Iterator[Piece]:
    """Cut a job into pieces of at most `limit` elements, a multiple of the block size."""
    if job.elements == 0:
        return
    if job.row_length <= limit:
        count = limit // max(job.row_length, BLOCK)
        for row in range(0, job.rows, count):
            yield Piece(row, min(count, job.rows - row), 0, job.row_length)
        return
    for row in range(job.rows):
        for column in range(0, job.row_length, limit):
            yield Piece(row, 1, column, min(limit, job.row_length - column))


def views_of_span(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that together cover positions `start` to `stop` of `tensor` in row-major order."""
    if tensor.dim() <= 1:
        yield tensor.reshape(-1)[start:stop]
        return
    inner = math.prod(tensor.shape[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        if offset == 0 and stop - start >= inner:
            count = (stop - start) // inner
            yield tensor[index : index + count]
            start += count * inner
        else:
            length = min(inner - offset, stop - start)
            yield from views_of_span(tensor[index], offset, offset + length)
            start += length
