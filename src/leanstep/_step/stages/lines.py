"""Runs the stages that compute a value for each row or column.

The lines of many parameters lie side by side in flat tensors. So a few tensor operations, and one
collective for each dimension of the mesh, serve all of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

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

_ALIGNMENT = 16  # items, so that vectors of them do not straddle cache lines


def bind_lines(binder: Binder, stage: Stage) -> None:
    for scratch in _scratches(binder, stage):
        program = stage.work[scratch.spec]
        for lines in (*program.lines, *program.outputs):
            scratch.reserve(binder, lines)
        places = binder.scalars.places(program.scalars, binder.owners[scratch.jobs]).T
        own = upload(places, torch.int64, binder.control.device)
        run = partial(
            scratch.run, program, constants_of(program, scratch.home), binder.scalars, own
        )
        binder.add(run, writes=any(key.name in scratch.views for key in program.outputs))


def bind_line_sums(binder: Binder, stage: Stage) -> None:
    scratches, slices = list(_scratches(binder, stage)), np.zeros((len(binder.owners), 4), np.int64)
    for scratch in scratches:
        slices[scratch.jobs], scratch.completed[stage.name] = scratch.slices, []
        binder.add(ignoring_operands(scratch.sums.zero_))
    binder.sweep(stage, slices)
    for scratch in scratches:
        complete = partial(scratch.complete, stage.name, binder.agreement)
        collectives = [Collective(g, scratch.home, len(x)) for g, x in scratch.shared.items()]
        binder.add(ignoring_operands(complete), collectives=collectives)


def _scratches(binder: Binder, stage: Stage) -> Iterator["_Scratch"]:
    def key_of(kind: ParamKind) -> object:
        lines = rounds_of(kind.spec, binder.key.config).lines
        return (lines, kind.site.device) if kind.spec in stage.work else None

    for key, jobs in binder.jobs_by(key_of).items():
        if (own := (key, jobs[0])) not in binder.shared:
            binder.shared[own] = _Scratch(binder, jobs)
        yield binder.shared[own]


class _Scratch:
    """Each parameter has a run of items for the rows of its matrices, and one for their columns.

    A program computes every value for all items, and its outputs take those of their own side.
    """

    def __init__(self, binder: Binder, jobs: Integers) -> None:
        self.jobs, self._kinds = jobs, [binder.key.kinds[job] for job in jobs]
        self.spec, self._device = self._kinds[0].spec, self._kinds[0].site.device
        self.home = home = control_device(self._device)
        self.slices, self._starts, self._sizes = (
            list[Slice](),
            list[dict[Level, int]](),
            list[int](),
        )
        lengths, run_of, is_row = list[Integers](), list[Integers](), list[Integers]()
        shared = defaultdict[ProcessGroup, tuple[list[Integers], list[Integers]]](lambda: ([], []))
        start = runs = 0
        for job, kind in zip(jobs, self._kinds, strict=True):
            geometry = kind.spec.layout.state.geometry
            count, height, width = geometry.matrices(kind.local_shape)
            columns_at = _aligned(count * height)
            size, matrices = columns_at + _aligned(count * width), runs + np.arange(count)
            rows, columns = np.arange(count * height), columns_at + np.arange(count * width)
            for mesh_dim, dim in kind.sharding.cut_dims.items() if kind.sharding else ():
                if kind.sharding and dim >= geometry.stack_dims:
                    items, totals = shared[kind.sharding.mesh.get_group(mesh_dim)]
                    items.append(start + (columns if dim == geometry.stack_dims else rows))
                    totals.append(matrices)
            # A matrix's total is that of its rows. One more run takes the columns and the gaps.
            lengths.append(np.append(np.full(count, height), size - len(rows)))
            run_of.append(np.full(size, runs + count))
            run_of[-1][rows], run_of[-1][columns] = matrices.repeat(height), matrices.repeat(width)
            is_row.append((np.arange(size) < columns_at).astype(np.int64))
            binder.factor_shapes[job] = FactorShape(columns_at, height, width)
            self.slices.append(Slice.whole((count * height, width)))
            self._starts.append({Level.ROW: start, Level.COLUMN: start + columns_at})
            self._sizes.append(size)
            start, runs = start + size, runs + count + 1

        def joined(parts: list[Integers]) -> Tensor:
            return upload(np.concatenate(parts), torch.int64, home)

        self._lengths, self._run_of, self._is_row = (
            joined(lengths),
            joined(run_of),
            joined(is_row) > 0,
        )
        self._owners = joined([np.arange(len(jobs)).repeat(self._sizes)])
        self.shared = {g: joined([*x, *(y + start for y in z)]) for g, (x, z) in shared.items()}
        """For each group of ranks, the items of `sums` of which each has a part."""
        self.sums = torch.zeros(start + runs, dtype=torch.float64, device=home)
        """The sums by row and by column, and then the total of each run."""
        self._lend(binder, MARGINALS.name, self.sums[:start])
        self._flat: dict[str, Tensor] = {}
        self.completed: dict[str, list[Tensor]] = {}
        self.views: dict[str, list[Tensor]] = {}
        """For state: each parameter's part of its flat tensor, in the shape that it is kept in."""

    def reserve(self, binder: Binder, lines: Lines) -> None:
        slots = [kind.spec.layout.slots.get(lines.name) for kind in self._kinds]
        if lines.name in self._flat or lines.name in self.completed:
            return
        flat = torch.zeros(len(self._owners), dtype=torch.float32, device=self._device)
        self._flat[lines.name] = flat
        if slots[0] is None:
            self._lend(binder, lines.name, flat)
            return
        self.views[lines.name] = []
        for slot, kind, starts in zip(slots, self._kinds, self._starts, strict=True):
            shape = torch.Size(slot.shape(kind.local_shape) if slot else ())
            self.views[lines.name].append(
                flat.narrow(0, starts[lines.level], shape.numel()).view(shape)
            )

    def _lend(self, binder: Binder, name: str, flat: Tensor) -> None:
        for job, part in zip(self.jobs, flat.split(self._sizes), strict=True):
            binder.scratch[name][job] = part

    def complete(self, name: str, agreement: Agreement) -> None:
        """From the sums of this rank's elements to those of whole rows, columns and matrices."""
        sides = [len(self._owners), len(self._lengths)]
        lines, totals = self.sums.split(sides)
        totals.copy_(
            torch.segment_reduce(lines, "sum", lengths=self._lengths, unsafe=True, initial=0)
        )
        for group, items in self.shared.items():
            self.sums[items] = agreement.all_reduce(self.sums[items], group)
        self.completed[name] = list(self.sums.clone().split(sides))

    def run(
        self,
        program: Program,
        constants: dict[Value, Tensor],
        scalars: Scalars,
        places: Tensor,
        operands: Operands,
    ) -> None:
        def of_jobs(name: str) -> list[Tensor]:
            return [operands.tensors[name][job] for job in self.jobs.tolist()]

        leaves = dict(constants)
        numbers = dict(zip(program.scalars, scalars.values[places].to(self.home), strict=True))
        for node in program.nodes:
            if node.op == "scalar":
                leaves[node] = numbers[node.attribute]
            elif node.op == "variable":
                leaves[node] = torch.stack(
                    [x.view(()) for x in of_jobs(node.attribute.name)]
                ).double()
            elif node.op == "lines" and (name := node.attribute.name) in self.completed:
                lines, totals = self.completed[name]
                is_total = node.level is Level.MATRIX
                leaves[node] = totals.index_select(0, self._run_of) if is_total else lines
            elif node.op == "lines":
                if name in self.views:
                    copy_all(self.views[name], of_jobs(name))
                leaves[node] = self._flat[name].to(self.home, copy=name in self.views)
        results = evaluate(program, leaves, self._owners)
        for lines, value in results.items():
            if lines.name in self.views:
                self._flat[lines.name].copy_(value)
                copy_all(of_jobs(lines.name), self.views[lines.name])
            elif lines.level is Level.ROW:
                of_columns = results[Lines(lines.name, Level.COLUMN)]
                self._flat[lines.name].copy_(torch.where(self._is_row, value, of_columns))


def _aligned(items: int) -> int:
    return items + -items % _ALIGNMENT
