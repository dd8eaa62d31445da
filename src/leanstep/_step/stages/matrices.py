"""Runs a rule's function of whole matrices, such as Muon's iteration.

Matrices of one shape go to the function together, in batches of as many as the scratch holds.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import Operands
from leanstep._backends.slices import Slice
from leanstep._distributed.matrices import levels_of, on_whole_matrices
from leanstep._formats.weights import GRAD, WEIGHT
from leanstep._offload.buckets import BUCKET_ELEMENTS
from leanstep._schedule.control import SKIP
from leanstep._schedule.stages import MATRIX_SCRATCH, MatrixWork, Stage
from leanstep._state.params import STEP
from leanstep._step.binder import Binder, Run, bind_program, ignoring_operands
from leanstep._step.kinds import ParamKind, Route
from leanstep._torch.private import copy_all

_LARGE_SHARE = 8  # a stack is large if no more than this many would share a batch
_LARGEST_FORMULA = 1 << 14  # elements in a matrix. A worker keeps several copies of 16 matrices


class _Part(NamedTuple):
    """Whole matrices of one parameter."""

    job: int
    rows: range
    """The part's indices along the parameter's first dimension."""
    start: int
    """The element of the scratch at which the part begins."""


def bind_matrices(binder: Binder, stage: Stage) -> None:
    """Bind a stage that calls a function on whole matrices.

    The batches depend only on what all ranks know, so that their collectives match.
    """
    # Ranks that disagree would hang in an all-to-all, so they must compare their steps before it.
    if binder.shard_sums:
        binder.meet(binder.shard_sums.groups)
    batches = []
    for jobs in _alike_jobs(binder, stage):
        for parts in _divide(binder.key.kinds[jobs[0]], jobs):
            batches.append(_MatrixBatch(binder, stage, parts))
    if any(batch.levels for batch in batches) and not binder.has_waited:
        binder.has_waited = True
        binder.add(ignoring_operands(binder.agreement.wait))
    distinct = {(batch.device, batch.whole_shape, batch.function_key): batch for batch in batches}
    binder.reading.append(ignoring_operands(partial(_try_scratch, list(distinct.values()))))
    for batch in batches:
        binder.add(batch, writes=True)


def _alike_jobs(binder: Binder, stage: Stage) -> list[list[int]]:
    """The chosen jobs that have matrices for this stage, grouped by which can share a batch."""
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for job in binder.chosen:
        kind = binder.key.kinds[job]
        work = stage.work.get(kind.spec)
        if work and math.prod(kind.shape):
            group = binder.key.groups[job]
            function = binder.key.alike_groups[group], work.function, work.state
            matrices = kind.shape, kind.spec.layout.state.geometry, kind.sharding
            alike[function, matrices, kind.site.device].append(job)
    return list(alike.values())


def _try_scratch(batches: list[_MatrixBatch]) -> None:
    """Allocate and free the most scratch that any batch needs on each device.

    So a lack of memory shows before the step writes anything. Pages that are never written cost
    nothing.
    """
    for device in {batch.device for batch in batches}:
        needed = max(batch.scratch_bytes() for batch in batches if batch.device == device)
        torch.empty(needed, dtype=torch.uint8, device=device)


def _divide(kind: ParamKind, jobs: list[int]) -> Iterator[list[_Part]]:
    """Divide the matrices of some jobs like `kind` into batches, and yield the parts of each.

    A batch is made of whole *units*. A unit is one index of a stack's first dimension, or all of a
    parameter that is no stack.
    """
    stack_dims = kind.spec.layout.state.geometry.stack_dims
    if stack_dims:
        rows_in_unit = 1
        units_in_tensor = kind.slice.rows
        unit_elements = math.prod(kind.shape[1:])
    else:
        rows_in_unit = kind.slice.rows
        units_in_tensor = 1
        unit_elements = math.prod(kind.shape)
    ranks = math.prod(level.group.size() for level in levels_of(kind.sharding, stack_dims))
    limit = BUCKET_ELEMENTS["cpu" if kind.site.device.type == "cpu" else "other"]
    units_in_batch = ranks * max(1, limit // unit_elements)
    # On a CPU, copying a large stack's state into a batch costs more than a batch of its own.
    is_large_stack = stack_dims > 0 and ranks == 1 and math.prod(kind.shape) * _LARGE_SHARE >= limit
    if len(jobs) > 1 and is_large_stack and kind.site.device.type == "cpu":
        for job in jobs:
            yield from _divide(kind, [job])
        return
    all_units = len(jobs) * units_in_tensor
    for first in range(0, all_units, units_in_batch):
        stop = min(first + units_in_batch, all_units)
        parts = []
        position = first
        while position < stop:
            tensor, unit = divmod(position, units_in_tensor)
            count = min(units_in_tensor - unit, stop - position)
            rows = range(unit * rows_in_unit, (unit + count) * rows_in_unit)
            start = (position - first) * rows_in_unit * kind.slice.row_length
            parts.append(_Part(jobs[tensor], rows, start))
            position += count
        yield parts


class _MatrixBatch:
    """Fills a scratch with some matrices, calls the rule's function on it, and reads it back.

    The scratch lasts for one run, so that all batches together take the memory of one. The
    function's state is kept with the shards that it belongs to, and travels with the matrices.
    """

    def __init__(self, binder: Binder, stage: Stage, parts: list[_Part]) -> None:
        kind = binder.key.kinds[parts[0].job]
        geometry = kind.spec.layout.state.geometry
        stack_dims = geometry.stack_dims
        self._parts = parts
        self._binder = binder
        self._work: MatrixWork = stage.work[kind.spec]
        self._group = binder.key.groups[parts[0].job]
        self._stack_dims = stack_dims
        self.device = kind.site.device
        self.levels = levels_of(kind.sharding, stack_dims)

        units = sum(len(part.rows) for part in parts) if stack_dims else len(parts)
        matrices = units * math.prod(kind.local_shape[1:stack_dims])
        self._shape = (matrices, *kind.local_shape[stack_dims:])
        """The shape of the scratch, which holds this rank's shard of each matrix."""
        ranks = math.prod(level.group.size() for level in self.levels)
        _, height, width = geometry.matrices(kind.shape)
        self.whole_shape = (math.ceil(matrices / ranks), height, width)
        """The shape of the most whole matrices that the function gets on this rank."""
        self.function_key = self._group, self._work.function
        self._run_formula = None
        """For a function that is also a formula, the back end's way to run that, if it has one."""
        backend = select_backend(kind.site.backend, self.device)
        if backend.name == "cpu" and height * width <= _LARGEST_FORMULA:
            self._run_formula = select_backend("cpu", self.device).run_formula  # type: ignore[attr-defined]
        self._before = list(self._bind_sweeps(stage, "before"))
        self._after = list(self._bind_sweeps(stage, "after"))

    def scratch_bytes(self) -> int:
        """The memory that a run takes.

        A function that does not state its needs is assumed to make two copies in fp32.
        """
        function = self._binder.hyperparameters[self._group][self._work.function]
        elements = math.prod(self.whole_shape)
        stated_bytes = getattr(function, "scratch_bytes", None)
        for_function: int
        if stated_bytes:
            for_function = stated_bytes(*self.whole_shape, self.device)
        else:
            for_function = 8 * elements
        for_scratch = 2 * math.prod(self._shape)
        for_exchanges = 6 * elements * len(self.levels)
        return for_function + for_scratch + for_exchanges

    def _bind_sweeps(self, stage: Stage, side: str) -> Iterator[Run]:
        """Yield the sweeps that run "before" or "after" the function, one for each kind."""
        binder = self._binder
        by_kind: dict[ParamKind, list[_Part]] = defaultdict(list)
        for part in self._parts:
            by_kind[binder.key.kinds[part.job]].append(part)
        for kind, parts in by_kind.items():
            if not kind.slice.elements:
                continue
            program = getattr(stage.work[kind.spec], side)
            length = kind.slice.row_length
            cuts = [
                Slice(len(part.rows), length, part.rows.start * length, length) for part in parts
            ]
            whole = binder.table(program, np.array([part.job for part in parts]))
            table = whole.parts(program, list(enumerate(cuts)))
            table.starts[MATRIX_SCRATCH.name][:] = [part.start for part in parts]
            site = kind.site
            # Kernels can transpose a part too, if it is made of whole transposed matrices.
            bounds = np.array([(cut.first_index, cut.elements) for cut in cuts])
            if not (bounds % math.prod(kind.matrices)).any():
                site = site.whole
            if site.route is Route.DIRECT:
                matrices = np.array([kind.matrices] * len(parts))
                table = table.transposing(program, frozenset({WEIGHT, GRAD}), matrices)
            yield bind_program(program, table, site, binder.scalars)

    def __call__(self, operands: Operands) -> None:
        name = MATRIX_SCRATCH.name
        job_count = len(self._binder.owners)
        scratch = torch.empty(self._shape, dtype=torch.bfloat16, device=self.device)
        operands = operands.beside(
            Operands({name: [scratch] * job_count}, {name: np.full(job_count, scratch.data_ptr())})
        )
        for run in self._before:
            run(operands)
        self._call_function(scratch, operands)
        for run in self._after:
            run(operands)

    def _call_function(self, scratch: Tensor, operands: Operands) -> None:
        """Call the function on the scratch and on its state, or on a copy that is stored after."""
        views = [self._state_views(operands, state.key) for state in self._work.state]
        last_stack_dim = max(0, self._stack_dims - 1)
        skip = self._binder.scalars.of_step(SKIP)
        is_one_run = all(len(parts) == 1 and parts[0].is_contiguous() for parts in views)
        is_in_place = is_one_run and skip is None and not self.levels
        if is_in_place:
            copies = [part.flatten(0, last_stack_dim) for (part,) in views]
        else:
            copies = [torch.cat([x.flatten(0, last_stack_dim) for x in parts]) for parts in views]
        arguments = [scratch, *copies]
        # For each argument, what it has one value for. The scratch has one for each element.
        extents = ["", *[state.per for state in self._work.state]]
        if self._work.counted:
            arguments.append(self._step_numbers(operands))
            extents.append("matrix")
        function = self._binder.hyperparameters[self._group][self._work.function]
        if self._run_formula and hasattr(function, "compiled"):
            function = partial(function.compiled, self._run_formula)
        on_whole_matrices(function, arguments, extents, self.levels)
        if is_in_place:
            return

        for parts, copy in zip(views, copies, strict=True):
            pieces = copy.view(-1).split([part.numel() for part in parts])
            values = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
            if skip is not None:  # a skipped step must leave the state as it was
                values = [
                    old.where(skip.to(old.device) > 0, new)
                    for old, new in zip(parts, values, strict=True)
                ]
            copy_all(parts, values)

    def _step_numbers(self, operands: Operands) -> Tensor:
        """The number of the running step for each matrix."""
        units = [len(part.rows) if self._stack_dims else 1 for part in self._parts]
        matrices_in_unit = self._shape[0] // sum(units)
        steps_taken = [
            operands.tensors[STEP][part.job].view(1).float().expand(count * matrices_in_unit)
            for part, count in zip(self._parts, units, strict=True)
        ]
        return (torch.cat(steps_taken) + 1).to(self.device).view(-1, 1, 1)

    def _state_views(self, operands: Operands, key: str) -> list[Tensor]:
        """Each part's state under `key`, with at least one dimension that counts matrices."""
        tensors = operands.tensors[key]
        if self._stack_dims:
            return [tensors[job][rows.start : rows.stop] for job, rows, _ in self._parts]
        return [tensors[job][None] for job, _, _ in self._parts]
