"""Launches for tensors that a back end cannot take as they are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import starmap
from typing import TypeAlias

import torch
from torch import Tensor

from leanstep._backends.base import ROW_IDS, Backend, JobTable, Launch, Operands
from leanstep._backends.slices import FactorShape, Slice, views_of_span
from leanstep._backends.sparse import dense_span
from leanstep._ir.program import Program
from leanstep._ir.values import MARGINALS
from leanstep._torch.devices import control_device, slice_elements, upload
from leanstep._torch.tensors import Order, has_memory, real_view

_STAGED_ELEMENTS = 1 << 18  # bounds the scratch memory

_Batch: TypeAlias = tuple[list[int], JobTable, list[dict[str, Tensor]]]
"""For some parts of a launch's jobs: whose each is, their table, and their tensors."""


def checked_operands(
    program: Program, jobs: JobTable, tensors: Sequence[Mapping[str, Tensor]], device: torch.device
) -> Operands:
    """The last line of defence for each job's tensors: callers have refused bad ones by name."""
    for job, ((rows, row_length, *_), own) in enumerate(
        zip(jobs.slices.tolist(), tensors, strict=True)
    ):
        reached = rows
        if jobs.compact and rows:
            low, high = (int(bound) for bound in own[ROW_IDS].aminmax())
            if low < 0 or own[ROW_IDS].dtype != torch.int64:
                raise ValueError("row ids must be int64 and not negative")
            _check(own[ROW_IDS], 8, rows, device)
            reached = high + 1
        for buffer in program.buffers:
            items = (rows if buffer.name in jobs.compact else reached) * buffer.width(row_length)
            _check(own[buffer.name], buffer.item_bytes, items, device)
        for factors in program.factors:
            ends = FactorShape(*jobs.factor_shapes[job].tolist()).items_reached(rows * row_length)
            home = control_device(device) if factors is MARGINALS else device
            _check(own[factors.name], factors.storage.bits // 8, max(ends), home)
    names = [key.name for key in (*program.buffers, *program.shared)] + [ROW_IDS] * bool(
        jobs.compact
    )
    return Operands.of({name: [own[name] for own in tensors] for name in names})


def _check(tensor: Tensor, item_bytes: int, items: int, device: torch.device) -> None:
    fits = tensor.element_size() == item_bytes and tensor.numel() >= items
    if not (fits and tensor.device == device and tensor.is_contiguous() and has_memory(tensor)):
        raise RuntimeError(
            f"a kernel needs {items} contiguous items of {item_bytes} bytes on {device}, but got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


class StagedLaunch:
    """Strided and sparse tensors pass through small contiguous copies, a slice at a time.

    `orders` has the order of dimensions in which to walk each job's tensors.
    """

    def __init__(
        self,
        backend: Backend,
        program: Program,
        jobs: JobTable,
        device: torch.device,
        orders: Sequence[Order] = (),
    ) -> None:
        self._backend, self._program, self._jobs, self._device = backend, program, jobs, device
        self._orders = orders or [None] * len(jobs.sources)
        self._places = upload(jobs.places, torch.int64, control_device(device))
        self._last: tuple[object, Launch] | None = None
        # Compiled now, so that a failure comes before any weight has changed.
        empty = JobTable.of(program, [Slice(0, 0, 0, 0)], compact=jobs.compact)
        backend.prepare(program, empty, device)

    def run(self, operands: Operands, scalars: Tensor) -> None:
        program, device, inputs = self._program, self._device, len(self._program.scalars)
        own = scalars[self._places]
        if program.sums:
            own[:, inputs:] = 0
        for owners, jobs, tensors in self._batches(operands):
            checked = checked_operands(program, jobs, tensors, device)
            shapes = jobs.compact, jobs.slices.tobytes(), jobs.factor_shapes.tobytes()
            # A CUDA graph needs tables of its own, which no later step frees.
            if self._last is None or self._last[0] != shapes or device.type != "cpu":
                self._last = shapes, self._backend.prepare(program, jobs, device)
            results = torch.stack([own[owner] for owner in owners])
            self._last[1].run(checked, results.view(-1))
            for owner, result in zip(owners, results, strict=True) if program.sums else ():
                own[owner, inputs:] += result[inputs:]
        if program.sums:
            scalars[self._places[:, inputs:]] = own[:, inputs:]

    def _sources(self, operands: Operands) -> Iterator[tuple[int, Slice, dict[str, Tensor]]]:
        for owner, source in enumerate(self._jobs.sources.tolist()):
            tensors = {v.name: operands.tensors[v.name][source] for v in self._program.shared}
            for buffer in self._program.buffers:
                tensor = operands.tensors[buffer.name][source]
                is_sparse, order = tensor.is_sparse, self._orders[owner]
                tensors[buffer.name] = tensor if is_sparse else real_view(tensor.data, order)
            yield owner, Slice(*self._jobs.slices[owner].tolist()), tensors

    def _batches(self, operands: Operands) -> Iterator[_Batch]:
        """Copies are written back when the next batch is asked for."""
        program, sources = self._program, {n: own for n, _, own in self._sources(operands)}
        for owners, parts, jobs in self._tables:
            tensors, write_back = [dict(sources[owner]) for owner in owners], []
            for buffer in program.buffers:
                firsts = (parts.starts[buffer.name] // buffer.elements_per_item).tolist()
                for own, first, (rows, length, *_) in zip(
                    tensors, firsts, parts.slices.tolist(), strict=True
                ):
                    stop = first + rows * buffer.width(length)
                    own[buffer.name], copies = _contiguous_span(own[buffer.name], first, stop)
                    write_back += copies if buffer in program.stores else []
            yield owners, jobs, tensors
            for original, copy in write_back:
                original.copy_(copy)

    @cached_property
    def _tables(self) -> list[tuple[list[int], JobTable, JobTable]]:
        """For each batch: whose parts it has, where those lie, and their jobs once copied."""
        program, limit = self._program, slice_elements(self._device, _STAGED_ELEMENTS)
        batches: list[list[tuple[int, Slice]]] = []
        elements = limit
        for owner, whole in enumerate(starmap(Slice, self._jobs.slices.tolist())):
            for part in whole.split(limit):
                # Two parts of one job would add to the same marginals at once.
                if elements >= limit or (program.marginals is not None and part.first_index):
                    batches.append([])
                    elements = 0
                batches[-1].append((owner, part))
                elements += part.elements
        tables = [self._jobs.parts(program, batch) for batch in batches]
        return [
            (
                [owner for owner, _ in batch],
                x,
                JobTable.of(program, x.slices, factor_shapes=x.factor_shapes),
            )
            for batch, x in zip(batches, tables, strict=True)
        ]


def _contiguous_span(
    source: Tensor, start: int, stop: int
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Part of a tensor and, if it had to be copied, each original view with its copy."""
    if source.is_sparse:
        return dense_span(source, start, stop), []
    if source.is_contiguous() and not source.is_neg():
        return source.view(-1)[start:stop], []
    views = list(views_of_span(source, start, stop))
    flat = source.new_empty(stop - start)
    parts = flat.split([view.numel() for view in views])
    return flat, [(v, part.view(v.shape).copy_(v)) for v, part in zip(views, parts, strict=True)]


class RowLaunch(StagedLaunch):
    """Visits only the rows that each job's sparse tensor holds. `compact` has its name."""

    def _batches(self, operands: Operands) -> Iterator[_Batch]:
        (listed,) = self._jobs.compact
        written = {buffer.name for buffer in self._program.stores}
        for owner, whole, tensors in self._sources(operands):
            sparse = operands.tensors[listed][self._jobs.sources[owner]]
            ids, width = sparse.indices()[0], math.prod(sparse.shape[1:])
            tensors[listed] = sparse.values().contiguous()
            gathered = {
                name: tensor[ids.to(tensor.device)].to(self._device).contiguous()
                for name in (buffer.name for buffer in self._program.buffers)
                if not (tensor := tensors[name]).is_contiguous() or tensor.device != self._device
            }
            rows = Slice(len(ids), width, whole.first_index, width)
            jobs = JobTable.of(self._program, [rows], compact=frozenset({listed, *gathered}))
            yield [owner], jobs, [{**tensors, **gathered, ROW_IDS: ids}]
            for name in gathered.keys() & written:
                home = tensors[name].device
                tensors[name][ids.to(home)] = gathered[name].to(home)
