"""Runs the programs for rows and columns as compiled sweeps, in which each line is one element.

A LoRA's matrices have a line for every eight elements. On a CPU, tensor operations on those lines
would take longer than all the sweeps over the elements.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from leanstep._backends import select_backend
from leanstep._backends.base import Integers, JobTable, Launch, Operands
from leanstep._ir.program import Program
from leanstep._ir.values import LINE_LEVELS, MARGINALS, Buffer, Level, Storage, Type, Value, scalar
from leanstep._step.binder import Binder, Run
from leanstep._step.stages.lines.scratch import Scratch

_STORAGE = {Type.F32: Storage.F32, Type.F64: Storage.F64}
_TOTALS = Program(sums={"total": Buffer(MARGINALS.name, Storage.F64).load()})


class _Side(NamedTuple):
    """Where the rows or the columns of each matrix lie. Each array has an item for each matrix."""

    length: Integers
    in_state: Integers
    """The first line's position in the parameter's own state."""
    in_region: Integers
    """The first line's position in the parameter's region of a flat tensor."""


class SweptScratch(Scratch):
    """Gives each matrix a job. State is read and written where it lies."""

    def __init__(self, binder: Binder, jobs: Integers) -> None:
        super().__init__(binder, jobs)
        self._backend = select_backend(self._kinds[0].site.backend, self._device)
        counts = np.array([region.matrices for region in self._regions])
        shapes = [(x.height, x.width, x.columns_at, x.first_segment) for x in self._regions]
        height, width, columns_at, first_segment = np.repeat(shapes, counts, axis=0).T
        number = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        self._sources = jobs.repeat(counts)
        self._segments = first_segment + number
        self._sides = {
            Level.ROW: _Side(height, number * height, number * height),
            Level.COLUMN: _Side(width, number * width, columns_at + number * width),
        }

    def bind_program(self, binder: Binder, program: Program) -> Run:
        # The launches read the step's scalars, followed by the totals of each stage of sums.
        numbers = [binder.scalars.values]
        places = {}
        for name, sums in self._completed.items():
            places[name] = sum(map(len, numbers)) + self._segments
            numbers.append(sums[self._item_count :])
        of_step = binder.scalars.places(program.scalars, binder.owners[self._sources])
        places.update(zip(program.scalars, of_step.T, strict=True))

        launches = []
        for level in dict.fromkeys(lines.level for lines in program.outputs):
            sweep, side = _as_sweep(program, level), self._sides[level]
            starts = {
                name: side.in_state if name in self.spec.layout.slots else side.in_region
                for name in (buffer.name for buffer in sweep.buffers)
            }
            read = [places[name] for name in sweep.scalars]
            launches.append(self._prepare(sweep, side.length, starts, read))

        def run(operands: Operands) -> None:
            scalars = torch.cat(numbers)
            for launch in launches:
                launch.run(operands, scalars)

        return run

    def _bind_totals(self, binder: Binder) -> Run:
        rows, columns = self._sides.values()
        shorter = _Side(*np.where(rows.length <= columns.length, rows, columns))
        starts = {MARGINALS.name: shorter.in_region}
        launch = self._prepare(_TOTALS, shorter.length, starts, [self._segments])
        totals = self.sums[self._item_count :]
        return lambda operands: launch.run(operands, totals)

    def _prepare(
        self, sweep: Program, lengths: Integers, starts: dict[str, Integers], places: list[Integers]
    ) -> Launch:
        """`places` has an array for each of the sweep's `all_scalars`."""
        ones = np.ones_like(lengths)
        slices = np.stack([ones, lengths, 0 * ones, lengths], axis=1)
        by_job = np.array(places, dtype=np.int64).reshape(len(places), len(lengths)).T
        table = JobTable(slices, self._sources, by_job, starts)
        return self._backend.prepare(sweep, table, self._device)


@cache
def _as_sweep(program: Program, side: Level) -> Program:
    """The sweep that writes the outputs of `program` for the rows or the columns of one matrix.

    Each of the program's `lines` becomes a buffer of the same name, or a scalar if it is a total.
    """
    converted: dict[Value, Value] = {}
    for node in program.nodes:
        if node.op == "lines" and node.level is Level.MATRIX:
            converted[node] = scalar(node.attribute.name)
        elif node.op == "lines":
            converted[node] = Buffer(node.attribute.name, _STORAGE[node.type]).load()
        elif node.level in LINE_LEVELS:
            args = tuple(converted[arg] for arg in node.args)
            level = max(arg.level for arg in args)
            converted[node] = Value(node.op, node.type, args, node.attribute, level)
        else:
            converted[node] = node
    stores = {
        Buffer(lines.name, Storage.F32): converted[node]
        for lines, node in program.outputs.items()
        if lines.level is side
    }
    return Program(stores).unique()
