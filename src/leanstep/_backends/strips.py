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
    """Of its first element within the job."""
    rows: int
    columns: int
    row_at: int
    """The item of its first row among the factors."""
    column_at: int
    sums_rows: bool = True
    sums_columns: bool = True


def strips(jobs: JobTable, height: int, width: int, whole_up_to: int = 0) -> Integers:
    """A table of `Strip`s of this height or this width. Small matrices stay whole."""
    found = []
    for whole in _matrices(jobs):
        job, offset, rows, columns, row_at, column_at, *_ = whole
        if rows * columns <= whole_up_to:
            found.append(whole)
            continue
        for n in range(0, columns, width):
            found.append(
                Strip(
                    job,
                    offset + n,
                    rows,
                    min(width, columns - n),
                    row_at,
                    column_at + n,
                    False,
                    True,
                )
            )
        for n in range(0, rows, height):
            found.append(
                Strip(
                    job,
                    offset + n * columns,
                    min(height, rows - n),
                    columns,
                    row_at + n,
                    column_at,
                    True,
                    False,
                )
            )
    found.sort(key=lambda strip: -strip.rows * strip.columns)  # so that workers end together
    return np.array(found, dtype=np.int64).reshape(-1, len(Strip._fields))


def _matrices(jobs: JobTable) -> Iterator[Strip]:
    """What each job has of each matrix."""
    for job, (rows, length, *_) in enumerate(jobs.slices.tolist()):
        if not rows * length:
            continue
        columns_at, height, width, origin = FactorShape(*jobs.factor_shapes[job].tolist())
        (first, column), done = divmod(origin, width), 0
        assert length == width or (rows == 1 and column + length <= width)
        while done < rows:
            matrix, row = divmod(first + done, height)
            count, column_at = min(height - row, rows - done), columns_at + matrix * width + column
            yield Strip(job, done * length, count, length, first + done, column_at)
            done += count
