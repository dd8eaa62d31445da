"""Launches for tensors that a back end cannot take as they are."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._backends.base import ROW_IDS, Addressing, Backend, JobTable, Launch, Operands
from leanstep._backends.devices import control_device, slice_elements, upload
from leanstep._backends.jobs import Job, checked_operands, job_table, prepare_jobs
from leanstep._backends.slices import FactorShape, Slice, views_of_span
from leanstep._backends.sparse import dense_span
from leanstep._backends.tensors import Order, real_view
from leanstep._ir.program import Program

_STAGED_ELEMENTS = 1 << 18  # bounds the scratch memory


class _Staged(NamedTuple):
    owner: int
    """The job of the table that this is part of."""
    job: Job
    write_back: list[tuple[Tensor, Tensor]]
    compact: frozenset[str] = frozenset()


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
        backend.prepare(program, job_table(program, [Slice(0, 0, 0, 0)], jobs.compact), device)

    def run(self, operands: Operands, scalars: Tensor) -> None:
        own, inputs, sums = scalars[self._places], len(self._program.scalars), self._program.sums
        if sums:
            own[:, inputs:] = 0
        for batch in self._batches(operands):
            results = torch.stack([own[staged.owner] for staged in batch])
            self._run([staged.job for staged in batch], batch[0].compact, results)
            for number, staged in enumerate(batch):
                if sums:
                    own[staged.owner, inputs:] += results[number, inputs:]
                for original, copy in staged.write_back:
                    original.copy_(copy)
        if sums:
            scalars[self._places[:, inputs:]] = own[:, inputs:]

    def _run(self, jobs: list[Job], compact: frozenset[str], scalars: Tensor) -> None:
        program, device = self._program, self._device
        operands = checked_operands(program, jobs, device, compact)
        shapes = compact, [job._replace(tensors={}) for job in jobs]
        # A CUDA graph needs tables of its own, which no later step frees.
        if self._last is None or self._last[0] != shapes or device.type != "cpu":
            launch = prepare_jobs(self._backend, program, jobs, device, Addressing(compact))
            self._last = shapes, launch
        self._last[1].run(operands, scalars.view(-1))

    def _sources(self, operands: Operands) -> Iterator[tuple[int, Slice, dict[str, Tensor]]]:
        for owner, source in enumerate(self._jobs.sources.tolist()):
            tensors = {v.name: operands.tensors[v.name][source] for v in self._program.shared}
            for buffer in self._program.buffers:
                tensor = operands.tensors[buffer.name][source]
                is_sparse, order = tensor.is_sparse, self._orders[owner]
                tensors[buffer.name] = tensor if is_sparse else real_view(tensor.data, order)
            yield owner, Slice(*self._jobs.slices[owner].tolist()), tensors

    def _batches(self, operands: Operands) -> Iterator[list[_Staged]]:
        batch: list[_Staged] = []
        elements, starts = 0, self._jobs.starts
        limit = slice_elements(self._device, _STAGED_ELEMENTS)
        for owner, whole, sources in self._sources(operands):
            for part in whole.split(limit):
                tensors, write_back = dict(sources), []
                for buffer in self._program.buffers:
                    name = buffer.name
                    first = buffer.width(int(starts[name][owner])) if name in starts else 0
                    span = (first + end for end in part.span(buffer))
                    tensors[name], copies = _contiguous_span(sources[name], *span)
                    write_back += copies if buffer in self._program.stores else []
                job = Job(part.within(whole), tensors)
                if self._program.factors:
                    shape = FactorShape(*self._jobs.factor_shapes[owner].tolist())
                    job = job._replace(factor_shape=shape.of_part(part))
                batch.append(_Staged(owner, job, write_back))
                elements += part.elements
                # Two parts of one job would add to the same marginals at once.
                if elements >= limit or (
                    self._program.marginals is not None and part.elements < whole.elements
                ):
                    yield batch
                    batch, elements = [], 0
        if batch:
            yield batch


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

    def _batches(self, operands: Operands) -> Iterator[list[_Staged]]:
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
            job = Job(rows, {**tensors, **gathered, ROW_IDS: ids})
            yield [_Staged(owner, job, [], frozenset({listed, *gathered}))]
            for name in gathered.keys() & written:
                home = tensors[name].device
                tensors[name][ids.to(home)] = gathered[name].to(home)
