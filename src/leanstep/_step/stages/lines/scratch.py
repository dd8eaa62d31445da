"""The flat tensors in which many parameters keep values for their rows and columns."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from leanstep._backends.base import Integers, Operands
from leanstep._backends.slices import FactorShape, Slice
from leanstep._ir.program import Program
from leanstep._ir.values import MARGINALS, Lines
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.stages import Action
from leanstep._step.binder import Binder, Run
from leanstep._step.kinds import ParamKind
from leanstep._torch.devices import control_device, upload

_ALIGNMENT = 16  # in items, so that vectors of items do not straddle cache lines


class Region(NamedTuple):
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


def _lay_out(kinds: Sequence[ParamKind]) -> list[Region]:
    """Give each parameter a region, one after the other."""
    regions = []
    start = 0
    first_segment = 0
    for kind in kinds:
        matrices, height, width = kind.spec.layout.state.geometry.matrices(kind.local_shape)
        region = Region(start, first_segment, matrices, height, width)
        regions.append(region)
        start += region.size
        first_segment += matrices + 1
    return regions


def _partial_sums(
    kinds: Sequence[ParamKind], regions: Sequence[Region], totals_at: int
) -> dict[ProcessGroup, list[Integers]]:
    """For each group of ranks, the places in `Scratch.sums` of the sums that it must add up."""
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


class Scratch(ABC):
    """The flat tensors in which some parameters keep values for their lines, a `Region` each."""

    def __init__(self, binder: Binder, jobs: Integers) -> None:
        self.jobs = jobs
        self._kinds = [binder.key.kinds[job] for job in jobs]
        self.spec = self._kinds[0].spec
        self._device = self._kinds[0].site.device
        self.control_device = control_device(self._device)

        regions = self._regions = _lay_out(self._kinds)
        self._sizes = [region.size for region in regions]
        self._item_count = sum(self._sizes)
        self.slices: list[Slice] = []
        for job, region in zip(jobs, regions, strict=True):
            binder.factor_shapes[job] = FactorShape(region.columns_at, region.height, region.width)
            self.slices.append(Slice.whole((region.matrices * region.height, region.width)))

        self.partial_sums = {
            group: self._joined(places)
            for group, places in _partial_sums(self._kinds, regions, self._item_count).items()
        }
        """For each group of ranks, the places in `sums` at which each rank has only a part."""
        size = self._item_count + sum(region.matrices + 1 for region in regions)
        self.sums = torch.zeros(size, dtype=torch.float64, device=self.control_device)
        """The sum of each row and column, and then the total of each segment."""
        self._add_operand(binder, MARGINALS.name, self.sums)
        self._completed: dict[str, Tensor] = {}
        """By the name of a stage of sums, what `sums` has once those are complete."""
        self._factors: dict[str, Tensor] = {}
        """By name, the factors that sweeps read."""

    @abstractmethod
    def bind_program(self, binder: Binder, program: Program) -> Run:
        """Return the run that evaluates `program` for all lines, and stores its outputs."""

    @abstractmethod
    def _bind_totals(self, binder: Binder) -> Run:
        """Return the run that fills in the totals of `sums`, from the sums of the lines."""

    def is_state(self, lines: Lines) -> bool:
        return lines.name in self.spec.layout.slots

    def reserve_factors(self, binder: Binder, program: Program) -> None:
        """Make the flat tensors for the factors that a program writes."""
        for lines in program.outputs:
            if not self.is_state(lines) and lines.name not in self._factors:
                flat = torch.zeros(self._item_count, dtype=torch.float32, device=self._device)
                self._factors[lines.name] = flat
                self._add_operand(binder, lines.name, flat)

    def bind_completion(self, binder: Binder, name: str) -> Run:
        """Return the run that turns this rank's sums into those of whole lines and matrices."""
        add_totals = self._bind_totals(binder)
        stages = rounds_of(self.spec, binder.key.config).work
        is_only = sum(action is Action.LINE_SUMS for _, action, _ in stages) == 1
        completed = self._completed[name] = self.sums if is_only else torch.zeros_like(self.sums)
        self._add_operand(binder, name, completed)
        agreement = binder.agreement

        def complete(operands: Operands) -> None:
            add_totals(operands)
            for group, places in self.partial_sums.items():
                self.sums[places] = agreement.all_reduce(self.sums[places], group)
            if not is_only:  # the next stage of sums starts from zero
                completed.copy_(self.sums)

        return complete

    def _add_operand(self, binder: Binder, name: str, flat: Tensor) -> None:
        """Let sweeps reach each parameter's region of `flat` as the operand `name`."""
        parts = flat[: self._item_count].split(self._sizes)
        for job, part in zip(self.jobs, parts, strict=True):
            binder.scratch[name][job] = part

    def _joined(self, parts: list[Integers]) -> Tensor:
        return upload(np.concatenate(parts), torch.int64, self.control_device)


def _aligned(items: int) -> int:
    """`items`, rounded up to a multiple of `_ALIGNMENT`."""
    return items + -items % _ALIGNMENT
