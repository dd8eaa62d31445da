"""Divides the work of a program with marginals, so that no two workers add to the same one.

A worker sums some whole rows of a matrix, or some whole columns. That reads each element twice, but
needs neither partial sums nor atomic additions, whose order would vary.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leanstep._backends.base import Integers, JobTable
from leanstep._backends.slices import FactorShape


class Strip(NamedTuple):
    """A rectangle within one matrix."""

    job: int
    offset: int
    """The position of the strip's first element within the job."""
    rows: int
    columns: int
    row_at: int
    """The index of the strip's first row among the factors."""
    column_at: int
    """The index of the strip's first column among the factors."""
    sums_rows: bool = True
    sums_columns: bool = True


def strips(jobs: JobTable, height: int, width: int, whole_up_to: int = 0) -> Integers:
    """Return a table of `Strip`s, each with up to `height` whole rows or `width` whole columns.

    A matrix of at most `whole_up_to` elements stays a single strip.
    """
    found = []
    for matrix in _matrices(jobs):
        job, offset, rows, columns, row_at, column_at, *_ = matrix
        if rows * columns <= whole_up_to:
            found.append(matrix)
            continue
        for column in range(0, columns, width):
            count = min(width, columns - column)
            start = offset + column
            found.append(
                Strip(job, start, rows, count, row_at, column_at + column, sums_rows=False)
            )
        for row in range(0, rows, height):
            count = min(height, rows - row)
            start = offset + row * columns
            found.append(
                Strip(job, start, count, columns, row_at + row, column_at, sums_columns=False)
            )
    # The largest strips come first, so that the workers finish at about the same time.
    found.sort(key=lambda strip: -strip.rows * strip.columns)
    return np.array(found, dtype=np.int64).reshape(-1, len(Strip._fields))


def _matrices(jobs: JobTable) -> Iterator[Strip]:
    """Yield one strip for each job's part of each matrix."""
    for job, (rows, length, *_) in enumerate(jobs.slices.tolist()):
        if not rows * length:
            continue
        columns_at, height, width, origin = FactorShape(*jobs.factor_shapes[job].tolist())
        first_row, column = divmod(origin, width)
        assert length == width or (rows == 1 and column + length <= width)
        rows_done = 0
        while rows_done < rows:
            row_at = first_row + rows_done
            matrix, row = divmod(row_at, height)
            count = min(height - row, rows - rows_done)
            column_at = columns_at + matrix * width + column
            yield Strip(job, rows_done * length, count, length, row_at, column_at)
            rows_done += count
