"""Runs the programs for rows and columns with tensor operations, on any device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Integers, Operands
from leanstep._backends.eager import constants_of, evaluate
from leanstep._ir.program import Program
from leanstep._ir.values import Level, Lines, Value
from leanstep._step.binder import Binder, Run, ignoring_operands
from leanstep._step.scalars import Scalars
from leanstep._step.stages.lines.scratch import Scratch
from leanstep._torch.devices import upload
from leanstep._torch.private import copy_all


class TensorScratch(Scratch):
    """Computes every value for all items, rows and columns alike.

    An output for rows then takes the items of the rows, and one for columns those of the columns.
    """

    def __init__(self, binder: Binder, jobs: Integers) -> None:
        super().__init__(binder, jobs)
        regions = self._regions
        self._segment_lengths = self._joined([region.segment_lengths() for region in regions])
        self._total_of_items = self._joined([region.total_of_items() for region in regions])
        self._is_row = self._joined([region.is_row() for region in regions]) > 0
        self._owners = self._joined([np.arange(len(jobs)).repeat(self._sizes)])
        """For each item, the place of its parameter in `jobs`."""
        self._state: dict[str, Tensor] = {}
        """By the key of some state, the flat tensor through which it is read and written."""
        self._state_views: dict[str, list[Tensor]] = {}
        """By the key of some state: each parameter's part of the flat tensor, shaped like it."""

    def bind_program(self, binder: Binder, program: Program) -> Run:
        for lines in (*program.lines, *program.outputs):
            if self.is_state(lines) and lines.name not in self._state:
                self._reserve_state(lines)
        places = binder.scalars.places(program.scalars, binder.owners[self.jobs]).T
        uploaded_places = upload(places, torch.int64, binder.control.device)
        constants = constants_of(program, self.control_device)
        return partial(self._run, program, constants, binder.scalars, uploaded_places)

    def _reserve_state(self, lines: Lines) -> None:
        flat = torch.zeros(self._item_count, dtype=torch.float32, device=self._device)
        views = []
        for kind, region in zip(self._kinds, self._regions, strict=True):
            shape = torch.Size(kind.spec.layout.slots[lines.name].shape(kind.local_shape))
            starts = {Level.ROW: region.start, Level.COLUMN: region.start + region.columns_at}
            views.append(flat.narrow(0, starts[lines.level], shape.numel()).view(shape))
        self._state[lines.name] = flat
        self._state_views[lines.name] = views

    def _bind_totals(self, binder: Binder) -> Run:
        lines, totals = self.sums.tensor_split([self._item_count])
        lengths = self._segment_lengths

        def add_totals() -> None:
            totals.copy_(
                torch.segment_reduce(lines, "sum", lengths=lengths, unsafe=True, initial=0)
            )

        return ignoring_operands(add_totals)

    def _run(
        self,
        program: Program,
        constants: dict[Value, Tensor],
        scalars: Scalars,
        places: Tensor,
        operands: Operands,
    ) -> None:
        """Evaluate `program` for all items, and store its outputs.

        `places` has a row for each of the program's scalars, with its place for each job.
        """
        leaves = dict(constants)
        rows = scalars.values[places].to(self.control_device)
        numbers = dict(zip(program.scalars, rows, strict=True))
        for node in program.nodes:
            if node.op == "scalar":
                leaves[node] = numbers[node.attribute]
            elif node.op == "variable":
                variables = self._tensors(operands, node.attribute.name)
                leaves[node] = torch.stack([x.view(()) for x in variables]).double()
            elif node.op == "lines":
                leaves[node] = self._read_lines(node, operands)
        results = evaluate(program, leaves, self._owners)
        for lines, value in results.items():
            if lines.name in self._state_views:
                self._state[lines.name].copy_(value)
                copy_all(self._tensors(operands, lines.name), self._state_views[lines.name])
            elif lines.level is Level.ROW:  # factors of rows and of columns share one flat tensor
                of_columns = results[Lines(lines.name, Level.COLUMN)]
                self._factors[lines.name].copy_(torch.where(self._is_row, value, of_columns))

    def _read_lines(self, node: Value, operands: Operands) -> Tensor:
        """The value for each item of a node that reads sums, state or factors."""
        name = node.attribute.name
        if name in self._completed:
            lines, totals = self._completed[name].tensor_split([self._item_count])
            if node.level is Level.MATRIX:
                return totals.index_select(0, self._total_of_items)
            return lines
        if name in self._factors:
            return self._factors[name].to(self.control_device)
        copy_all(self._state_views[name], self._tensors(operands, name))
        return self._state[name].to(self.control_device, copy=True)

    def _tensors(self, operands: Operands, name: str) -> list[Tensor]:
        return [operands.tensors[name][job] for job in self.jobs.tolist()]
