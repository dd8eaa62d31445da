"""Runs a `Matrix` stage: matrices of one shape go together, as many as the scratch holds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from leanstep._backends.base import Integers, JobTable, Operands
from leanstep._backends.slices import Slice
from leanstep._distributed.matrices import levels_of, on_whole_matrices
from leanstep._ir.program import Program
from leanstep._runtime.launch import Run, bind_program
from leanstep._runtime.offload import parts_of
from leanstep._runtime.rows import Row
from leanstep._runtime.scalars import Scalars
from leanstep._schedule.stages import MATRIX_SCRATCH, Matrix

BATCH_ELEMENTS = {"cpu": 1 << 21, "other": 1 << 25}
"""Of the matrices that a rank takes at once, unless one is larger. A CPU gains little by more."""


class _Part(NamedTuple):
    """Whole matrices of one parameter."""

    place: int
    rows: range
    start: int
    """Its first element in the scratch."""


def bind_matrices(
    stages: Sequence[Matrix], rows: Sequence[Row], owners: Integers, scalars: Scalars
) -> list[MatrixBatch]:
    """The batches follow from what all ranks know, so that their collectives match."""
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    stage_of = {spec: stage for stage in stages for spec in stage.specs}
    for place, row in enumerate(rows):
        if (stage := stage_of.get(row.spec)) and math.prod(row.shape):
            alike[stage.function, row.shape, row.sharding, row.bucket.device].append(place)

    def bind(parts: list[_Part], choose: Callable[[Matrix], Program]) -> Iterator[Run]:
        by_row: dict[Row, list[_Part]] = defaultdict(list)
        for part in (part for part in parts if rows[part.place].slice.elements):
            by_row[rows[part.place]].append(part)
        for row, own in by_row.items():
            program, length = choose(stage_of[row.spec]), row.slice.row_length
            jobs = np.array([part.place for part in own])
            places = scalars.places(program.all_scalars, owners[jobs])
            cuts = (Slice(len(p.rows), length, p.rows.start * length, length) for p in own)
            whole = JobTable(np.array([row.slice] * len(own)), jobs, places)
            table = parts_of(program, whole, dict(enumerate(cuts)))
            table.starts[MATRIX_SCRATCH.name][:] = [part.start for part in own]
            yield bind_program(program, table, row.bucket, scalars)

    return [
        MatrixBatch(stage_of[rows[places[0]].spec], rows[places[0]], parts, bind)
        for places in alike.values()
        for parts in _batches(stage_of[rows[places[0]].spec], rows[places[0]], places)
    ]


def _batches(stage: Matrix, row: Row, places: list[int]) -> Iterator[list[_Part]]:
    """A stack is cut between the rows of its first dimension."""
    stack_dims = stage.function.stack_dims(row.shape)
    ranks = math.prod(level.group.size() for level in levels_of(row.sharding, stack_dims))
    limit = BATCH_ELEMENTS["cpu" if row.bucket.device.type == "cpu" else "other"]
    rows_in_unit = 1 if stack_dims else row.slice.rows
    units_in_tensor = row.slice.rows if stack_dims else 1
    units = ranks * max(1, limit // math.prod(row.shape[bool(stack_dims) :]))
    for first in range(0, len(places) * units_in_tensor, units):
        parts, at = [], first
        while at < (stop := min(first + units, len(places) * units_in_tensor)):
            tensor, unit = divmod(at, units_in_tensor)
            count = min(units_in_tensor - unit, stop - at)
            own = range(unit * rows_in_unit, (unit + count) * rows_in_unit)
            start = (at - first) * rows_in_unit * row.slice.row_length
            parts.append(_Part(places[tensor], own, start))
            at += count
        yield parts


class MatrixBatch:
    """Its scratch lasts for one run, so that all batches together take the memory of one."""

    def __init__(
        self,
        stage: Matrix,
        row: Row,
        parts: list[_Part],
        bind: Callable[[list[_Part], Callable[[Matrix], Program]], Iterator[Run]],
    ) -> None:
        self._function, self._device = stage.function, row.bucket.device
        stack_dims = stage.function.stack_dims(row.shape)
        self._levels = levels_of(row.sharding, stack_dims)
        local = row.sharding.local_shape if row.sharding else row.shape
        count = sum(len(part.rows) for part in parts) if stack_dims else len(parts)
        self._shape = (count * math.prod(local[1:stack_dims]), *local[stack_dims:])
        self._before = list(bind(parts, lambda stage: stage.before))
        self._after = list(bind(parts, lambda stage: stage.after))

    def __call__(self, operands: Operands) -> None:
        scratch = torch.empty(self._shape, dtype=torch.bfloat16, device=self._device)
        name, count = MATRIX_SCRATCH.name, len(next(iter(operands.tensors.values())))
        operands = Operands(
            {**operands.tensors, name: [scratch] * count},
            {**operands.addresses, name: np.full(count, scratch.data_ptr())},
        )
        for run in self._before:
            run(operands)
        on_whole_matrices(self._function, scratch, self._levels)
        for run in self._after:
            run(operands)
