"""Slices of a parameter, and how to cut them into smaller ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from leanstep._formats.layout import as_rows
from leanstep._ir.values import BLOCK, Buffer


class Slice(NamedTuple):
    """`rows` runs of `row_length` elements, out of a tensor that is seen as rows."""

    rows: int
    row_length: int
    first_index: int
    """The row-major position of the first element in that tensor."""
    index_pitch: int
    """The row length of that tensor."""

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Slice:
        rows, row_length = as_rows(shape)
        return cls(rows, row_length, 0, row_length)

    @property
    def elements(self) -> int:
        return self.rows * self.row_length

    @property
    def corner(self) -> tuple[int, int]:
        """The row and the column of the first element."""
        return divmod(self.first_index, self.index_pitch or 1)

    def span(self, buffer: Buffer) -> tuple[int, int]:
        """The start and the stop of the slice's items in one of the tensor's buffers.

        The slice must be whole rows, or part of one row.
        """
        row, column = self.corner
        start = row * buffer.width(self.index_pitch) + buffer.width(column)
        return start, start + self.rows * buffer.width(self.row_length)

    def within(self, outer: Slice) -> Slice:
        """Turn this slice of `outer` into a slice of the tensor that `outer` is cut from."""
        row, column = self.corner
        first_index = outer.first_index + row * outer.index_pitch + column
        return Slice(self.rows, self.row_length, first_index, outer.index_pitch)

    def split(self, limit: int) -> Iterator[Slice]:
        """Split into slices of at most `limit` elements: whole rows, or whole blocks of one row."""
        rows = self.rows
        length = self.row_length
        if length > limit:
            for row in range(rows):
                for column in range(0, length, limit):
                    yield Slice(1, min(limit, length - column), row * length + column, length)
        elif length:
            count = limit // max(length, BLOCK)
            for row in range(0, rows, count):
                yield Slice(min(count, rows - row), length, row * length, length)


class FactorShape(NamedTuple):
    """Says which items of `Factors` belong to the row and the column of each element of a job."""

    columns_at: int = 0
    """The item at which the columns' values begin."""
    height: int = 1
    width: int = 1
    origin: int = 0
    """The row-major position of the job's first element among those of all the matrices."""

    def of_part(self, part: Slice) -> FactorShape:
        """The factor shape for a slice of the job."""
        return self._replace(origin=self.origin + part.first_index)

    def items_reached(self, elements: int) -> tuple[int, int]:
        """How far into the factors a job of `elements` elements reaches, for rows and columns."""
        if not elements:
            return 0, self.columns_at
        rows = -(-(self.origin + elements) // self.width)
        matrices = -(-rows // self.height)
        return rows, self.columns_at + matrices * self.width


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
