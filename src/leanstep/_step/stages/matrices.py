"""Runs work on whole matrices: those of one shape go together, as many as the scratch holds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Operands
from leanstep._backends.slices import Slice
from leanstep._distributed.matrices import levels_of, on_whole_matrices
from leanstep._offload.buckets import BUCKET_ELEMENTS
from leanstep._schedule.control import SKIP
from leanstep._schedule.stages import MATRIX_SCRATCH, MatrixWork, Stage
from leanstep._state.params import STEP
from leanstep._step.binder import Binder, Run, bind_program, ignoring_operands
from leanstep._step.kinds import ParamKind
from leanstep._torch.private import copy_all


class _Part(NamedTuple):
    """Whole matrices of one parameter."""

    job: int
    rows: range
    """Along the parameter's first dimension."""
    start: int
    """Its first element in the scratch."""


def bind_matrices(binder: Binder, stage: Stage) -> None:
    """The batches follow from what all ranks know, so that their collectives match."""
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for job in binder.chosen:
        kind, group = binder.key.kinds[job], binder.key.groups[job]
        if (work := stage.work.get(kind.spec)) and math.prod(kind.shape):
            function = binder.key.alike_groups[group], work.function, work.state
            matrices = kind.shape, kind.spec.layout.state.geometry, kind.sharding
            alike[function, matrices, kind.site.device].append(job)
    # Ranks that disagree would hang in an all-to-all, so they must have met before it.
    binder.meet(binder.shard_sums.groups if binder.shard_sums else ())
    batches = [
        _MatrixBatch(binder, stage, parts)
        for jobs in alike.values()
        for parts in _batches(binder.key.kinds[jobs[0]], jobs)
    ]
    if any(batch.levels for batch in batches) and not binder.has_waited:
        binder.has_waited = True
        binder.add(ignoring_operands(binder.agreement.wait))
    kinds = {(batch.device, batch.whole_shape, batch.function_key): batch for batch in batches}
    binder.reading.append(ignoring_operands(partial(_try_scratch, list(kinds.values()))))
    for batch in batches:
        binder.add(batch, writes=True)


def _try_scratch(batches: list[_MatrixBatch]) -> None:
    """A lack of memory must show before the step writes. Unwritten pages cost nothing."""
    for device in {batch.device for batch in batches}:
        needed = max(batch.scratch_bytes() for batch in batches if batch.device == device)
        torch.empty(needed, dtype=torch.uint8, device=device)


def _batches(kind: ParamKind, jobs: list[int]) -> Iterator[list[_Part]]:
    """A stack is cut between the rows of its first dimension."""
    stack_dims = kind.spec.layout.state.geometry.stack_dims
    ranks = math.prod(level.group.size() for level in levels_of(kind.sharding, stack_dims))
    limit = BUCKET_ELEMENTS["cpu" if kind.site.device.type == "cpu" else "other"]
    rows_in_unit = 1 if stack_dims else kind.slice.rows
    units_in_tensor = kind.slice.rows if stack_dims else 1
    units = ranks * max(1, limit // math.prod(kind.shape[bool(stack_dims) :]))
    for first in range(0, len(jobs) * units_in_tensor, units):
        parts, at = [], first
        while at < (stop := min(first + units, len(jobs) * units_in_tensor)):
            tensor, unit = divmod(at, units_in_tensor)
            count = min(units_in_tensor - unit, stop - at)
            own = range(unit * rows_in_unit, (unit + count) * rows_in_unit)
            start = (at - first) * rows_in_unit * kind.slice.row_length
            parts.append(_Part(jobs[tensor], own, start))
            at += count
        yield parts


class _MatrixBatch:
    """Its scratch lasts for one run, so that all batches together take the memory of one.

    The function's state stays with the shards that it belongs to, and travels with the matrices.
    """

    def __init__(self, binder: Binder, stage: Stage, parts: list[_Part]) -> None:
        kind, self._parts, self._binder = binder.key.kinds[parts[0].job], parts, binder
        self._work: MatrixWork = stage.work[kind.spec]
        self._group, self.device = binder.key.groups[parts[0].job], kind.site.device
        stack_dims, local = kind.spec.layout.state.geometry.stack_dims, kind.local_shape
        self.levels, self._stack_dims = levels_of(kind.sharding, stack_dims), stack_dims
        count = sum(len(part.rows) for part in parts) if stack_dims else len(parts)
        self._shape = (count * math.prod(local[1:stack_dims]), *local[stack_dims:])
        ranks = math.prod(level.group.size() for level in self.levels)
        _, *sides = kind.spec.layout.state.geometry.matrices(kind.shape)
        self.whole_shape = (-(-self._shape[0] // ranks), *sides)
        """Of what the function gets on this rank, at most."""
        self.function_key = self._group, self._work.function
        self._before, self._after = (list(self._bind(stage, x)) for x in ("before", "after"))

    def scratch_bytes(self) -> int:
        """A function that does not state its needs is taken to make two copies in fp32."""
        function = self._binder.hyperparameters[self._group][self._work.function]
        elements, stated = math.prod(self.whole_shape), getattr(function, "scratch_bytes", None)
        own = stated(*self.whole_shape, self.device) if stated else 8 * elements
        return own + 2 * math.prod(self._shape) + 6 * elements * len(self.levels)

    def _bind(self, stage: Stage, side: str) -> Iterator[Run]:
        binder, by_kind = self._binder, defaultdict[ParamKind, list[_Part]](list)
        for part in self._parts:
            by_kind[binder.key.kinds[part.job]].append(part)
        for kind, own in by_kind.items():
            if kind.slice.elements:
                program, length = getattr(stage.work[kind.spec], side), kind.slice.row_length
                cuts = [Slice(len(p.rows), length, p.rows.start * length, length) for p in own]
                whole = binder.table(program, np.array([part.job for part in own]))
                table = whole.parts(program, list(enumerate(cuts)))
                table.starts[MATRIX_SCRATCH.name][:] = [part.start for part in own]
                yield bind_program(program, table, kind.site, binder.scalars)

    def __call__(self, operands: Operands) -> None:
        binder, name, count = self._binder, MATRIX_SCRATCH.name, len(self._binder.owners)
        scratch = torch.empty(self._shape, dtype=torch.bfloat16, device=self.device)
        operands = operands.beside(
            Operands({name: [scratch] * count}, {name: np.full(count, scratch.data_ptr())})
        )
        for run in self._before:
            run(operands)
        kept = [self._views(operands, state.key) for state in self._work.state]
        state = [
            torch.cat([x.flatten(0, max(0, self._stack_dims - 1)) for x in own]) for own in kept
        ]
        lines: list[str] = [x.per for x in self._work.state]
        function = binder.hyperparameters[self._group][self._work.function]
        counts = [self._counts(operands)] if self._work.counted else []
        lines += ["matrix"] * len(counts)
        on_whole_matrices(function, [scratch, *state, *counts], ["", *lines], self.levels)
        skip = binder.scalars.of_step(SKIP)
        for own, new in zip(kept, state, strict=True):
            parts = new.view(-1).split([x.numel() for x in own])
            values = [part.view(x.shape) for part, x in zip(parts, own, strict=True)]
            if skip is not None:
                values = [
                    x.where(skip.to(x.device) > 0, y) for x, y in zip(own, values, strict=True)
                ]
            copy_all(own, values)
        for run in self._after:
            run(operands)

    def _counts(self, operands: Operands) -> Tensor:
        """The number of the running step for each matrix."""
        units = [len(rows) if self._stack_dims else 1 for _, rows, _ in self._parts]
        each = self._shape[0] // sum(units)
        own = (operands.tensors[STEP][part.job].view(1).float() for part in self._parts)
        counts = torch.cat([x.expand(n * each) for x, n in zip(own, units, strict=True)])
        return (counts + 1).to(self.device).view(-1, 1, 1)

    def _views(self, operands: Operands, key: str) -> list[Tensor]:
        """Each part's state, with at least one dimension that counts matrices."""
        tensors = ((operands.tensors[key][job], rows) for job, rows, _ in self._parts)
        return [x[rows.start : rows.stop] if self._stack_dims else x[None] for x, rows in tensors]
