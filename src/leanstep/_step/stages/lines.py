"""Runs the stages that compute a value for each row or column.

A *line* is a row or a column. The values for the lines of many parameters lie side by side in flat
tensors. So a few tensor operations, and one collective for each dimension of the mesh, serve all
those parameters.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from leanstep._backends.base import Integers, Operands
from leanstep._backends.eager import constants_of, evaluate
from leanstep._backends.slices import FactorShape, Slice
from leanstep._distributed.agreement import Agreement, Collective
from leanstep._ir.program import Program
from leanstep._ir.values import MARGINALS, Level, Lines, Value
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.stages import Stage
from leanstep._step.binder import Binder, ignoring_operands
from leanstep._step.kinds import ParamKind
from leanstep._step.scalars import Scalars
from leanstep._torch.devices import control_device, upload
from leanstep._torch.private import copy_all

_ALIGNMENT = 16  # in items, so that vectors of items do not straddle cache lines


def bind_lines(binder: Binder, stage: Stage) -> None:
    """Bind a stage that runs a program once for each row and column."""
    for scratch in _scratches(binder, stage):
        program = stage.work[scratch.spec]
        for lines in (*program.lines, *program.outputs):
            scratch.reserve(binder, lines)
        places = binder.scalars.places(program.scalars, binder.owners[scratch.jobs]).T
        uploaded_places = upload(places, torch.int64, binder.control.device)
        constants = constants_of(program, scratch.control_device)
        run = partial(scratch.run, program, constants, binder.scalars, uploaded_places)
        writes_state = any(output.name in scratch.state_views for output in program.outputs)
        binder.add(run, writes=writes_state)


def bind_line_sums(binder: Binder, stage: Stage) -> None:
    """Bind a sweep that sums over each row and column, and the completion of those sums."""
    scratches = list(_scratches(binder, stage))
    slices = np.zeros((len(binder.owners), len(Slice._fields)), np.int64)
    for scratch in scratches:
        slices[scratch.jobs] = scratch.slices
        scratch.completed[stage.name] = []
        binder.add(ignoring_operands(scratch.sums.zero_))
    binder.sweep(stage, slices)
    for scratch in scratches:
        complete = partial(scratch.complete, stage.name, binder.agreement)
        collectives = [
            Collective(group, scratch.control_device, len(items))
            for group, items in scratch.partial_sums.items()
        ]
        binder.add(ignoring_operands(complete), collectives=collectives)


def _scratches(binder: Binder, stage: Stage) -> Iterator["_Scratch"]:
    """Yield a scratch for each set of chosen parameters with the same work on lines and device.

    The first stage that needs a scratch makes it, and later stages get the same one.
    """

    def key_of(kind: ParamKind) -> object:
        lines = rounds_of(kind.spec, binder.key.config).lines
        return (lines, kind.site.device) if kind.spec in stage.work else None

    for key, jobs in binder.jobs_by(key_of).items():
        scratch_key = (key, jobs[0])  # the first job tells buckets apart
        if scratch_key not in binder.shared:
            binder.shared[scratch_key] = _Scratch(binder, jobs)
        yield binder.shared[scratch_key]


class _Region(NamedTuple):
    """One parameter's items in the flat tensors: one for each row, and then one for each column.

    Rows and columns are both padded to `_ALIGNMENT`. To find totals, the items are divided into
    segments: one for the rows of each matrix, and a last one for the columns and the padding.
    """

    start: int
    first_segment: int
    matrices: int
    height: int
    width: int

    @property
    def columns_at(self) -> int:
        """The item, counted from `start`, at which the columns begin."""
        return _aligned(self.matrices * self.height)

    @property
    def size(self) -> int:
        return self.columns_at + _aligned(self.matrices * self.width)

    def rows(self) -> Integers:
        """The items of the rows, counted from `start`."""
        return np.arange(self.matrices * self.height)

    def columns(self) -> Integers:
        """The items of the columns, counted from `start`."""
        return self.columns_at + np.arange(self.matrices * self.width)

    def matrix_segments(self) -> Integers:
        """For each matrix, the segment whose total is the matrix's total."""
        return self.first_segment + np.arange(self.matrices)

    def segment_lengths(self) -> Integers:
        rest = self.size - self.matrices * self.height
        return np.append(np.full(self.matrices, self.height), rest)

    def total_of_items(self) -> Integers:
        """For each item, the segment with the total of its matrix. Padding gets the last one."""
        segments = np.full(self.size, self.first_segment + self.matrices)
        segments[self.rows()] = self.matrix_segments().repeat(self.height)
        segments[self.columns()] = self.matrix_segments().repeat(self.width)
        return segments

    def is_row(self) -> Integers:
        """For each item, 1 if it comes before the columns, and 0 otherwise."""
        return (np.arange(self.size) < self.columns_at).astype(np.int64)


def _lay_out(kinds: Sequence[ParamKind]) -> list[_Region]:
    """Give each parameter a region, one after the other."""
    regions = []
    start = 0
    first_segment = 0
    for kind in kinds:
        matrices, height, width = kind.spec.layout.state.geometry.matrices(kind.local_shape)
        region = _Region(start, first_segment, matrices, height, width)
        regions.append(region)
        start += region.size
        first_segment += matrices + 1
    return regions


def _partial_sums(
    kinds: Sequence[ParamKind], regions: Sequence[_Region], totals_at: int
) -> dict[ProcessGroup, list[Integers]]:
    """For each group of ranks, the places in `_Scratch.sums` of the sums that it must add up."""
    lines: dict[ProcessGroup, list[Integers]] = defaultdict(list)
    totals: dict[ProcessGroup, list[Integers]] = defaultdict(list)
    for kind, region in zip(kinds, regions, strict=True):
        if not kind.sharding:
            continue
        stack_dims = kind.spec.layout.state.geometry.stack_dims
        for mesh_dim, dim in kind.sharding.cut_dims.items():
            if dim < stack_dims:  # a cut between matrices divides no sum
                continue
            # A cut between rows divides each column, and any other cut divides each row.
            divided = region.columns() if dim == stack_dims else region.rows()
            group = kind.sharding.mesh.get_group(mesh_dim)
            lines[group].append(region.start + divided)
            totals[group].append(totals_at + region.matrix_segments())
    return {group: lines[group] + totals[group] for group in lines}


class _Scratch:
    """The flat tensors in which some parameters keep values for their lines, a `_Region` each.

    A program computes every value for all items, rows and columns alike. An output for rows then
    takes the items of the rows, and an output for columns those of the columns.
    """

    def __init__(self, binder: Binder, jobs: Integers) -> None:
        self.jobs = jobs
        self._kinds = [binder.key.kinds[job] for job in jobs]
        self.spec = self._kinds[0].spec
        self._device = self._kinds[0].site.device
        self.control_device = control_device(self._device)

        regions = self._regions = _lay_out(self._kinds)
        self._sizes = [region.size for region in regions]
        self.slices: list[Slice] = []
        for job, region in zip(jobs, regions, strict=True):
            binder.factor_shapes[job] = FactorShape(region.columns_at, region.height, region.width)
            self.slices.append(Slice.whole((region.matrices * region.height, region.width)))

        def joined(parts: list[Integers]) -> Tensor:
            return upload(np.concatenate(parts), torch.int64, self.control_device)

        self._segment_lengths = joined([region.segment_lengths() for region in regions])
        self._total_of_items = joined([region.total_of_items() for region in regions])
        self._is_row = joined([region.is_row() for region in regions]) > 0
        self._owners = joined([np.arange(len(jobs)).repeat(self._sizes)])
        """For each item, the place of its parameter in `jobs`."""
        item_count = sum(self._sizes)
        self.partial_sums = {
            group: joined(places)
            for group, places in _partial_sums(self._kinds, regions, item_count).items()
        }
        """For each group of ranks, the places in `sums` at which each rank has only a part."""
        self.sums = torch.zeros(
            item_count + len(self._segment_lengths), dtype=torch.float64, device=self.control_device
        )
        """The sum of each row and column, and then the total of each segment."""
        self._add_operand(binder, MARGINALS.name, self.sums[:item_count])
        self._flat: dict[str, Tensor] = {}
        self.completed: dict[str, list[Tensor]] = {}
        """By the name of a stage of sums: the complete sums of the lines, and the totals."""
        self.state_views: dict[str, list[Tensor]] = {}
        """By the key of some state: each parameter's part of the flat tensor, shaped like it."""

    def reserve(self, binder: Binder, lines: Lines) -> None:
        """Make the flat tensor for values that a program reads or writes, unless it exists."""
        if lines.name in self._flat or lines.name in self.completed:
            return
        flat = torch.zeros(len(self._owners), dtype=torch.float32, device=self._device)
        self._flat[lines.name] = flat
        slots = [kind.spec.layout.slots.get(lines.name) for kind in self._kinds]
        if slots[0] is None:  # these are not state, but factors for sweeps to read
            self._add_operand(binder, lines.name, flat)
            return
        views = []
        for slot, kind, region in zip(slots, self._kinds, self._regions, strict=True):
            shape = torch.Size(slot.shape(kind.local_shape) if slot else ())
            starts = {Level.ROW: region.start, Level.COLUMN: region.start + region.columns_at}
            views.append(flat.narrow(0, starts[lines.level], shape.numel()).view(shape))
        self.state_views[lines.name] = views

    def _add_operand(self, binder: Binder, name: str, flat: Tensor) -> None:
        """Let sweeps reach each parameter's region of `flat` as the operand `name`."""
        for job, part in zip(self.jobs, flat.split(self._sizes), strict=True):
            binder.scratch[name][job] = part

    def complete(self, name: str, agreement: Agreement) -> None:
        """Turn the sums of this rank's elements into those of whole rows, columns and matrices."""
        sizes = [len(self._owners), len(self._segment_lengths)]
        lines, totals = self.sums.split(sizes)
        totals.copy_(
            torch.segment_reduce(
                lines, "sum", lengths=self._segment_lengths, unsafe=True, initial=0
            )
        )
        for group, places in self.partial_sums.items():
            self.sums[places] = agreement.all_reduce(self.sums[places], group)
        self.completed[name] = list(self.sums.clone().split(sizes))

    def run(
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
            if lines.name in self.state_views:
                self._flat[lines.name].copy_(value)
                copy_all(self._tensors(operands, lines.name), self.state_views[lines.name])
            elif lines.level is Level.ROW:  # factors of rows and of columns share one flat tensor
                of_columns = results[Lines(lines.name, Level.COLUMN)]
                self._flat[lines.name].copy_(torch.where(self._is_row, value, of_columns))

    def _read_lines(self, node: Value, operands: Operands) -> Tensor:
        """The value for each item of a node that reads sums, state or factors."""
        name = node.attribute.name
        if name in self.completed:
            lines, totals = self.completed[name]
            if node.level is Level.MATRIX:
                return totals.index_select(0, self._total_of_items)
            return lines
        is_state = name in self.state_views
        if is_state:
            copy_all(self.state_views[name], self._tensors(operands, name))
        return self._flat[name].to(self.control_device, copy=is_state)

    def _tensors(self, operands: Operands, name: str) -> list[Tensor]:
        return [operands.tensors[name][job] for job in self.jobs.tolist()]


def _aligned(items: int) -> int:
    """`items`, rounded up to a multiple of `_ALIGNMENT`."""
    return items + -items % _ALIGNMENT
