"""Launches for tensors that a back end cannot take as they are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from leanstep._backends.base import Backend, Feed
from leanstep._kernel.job import Job, pieces, views_of_span
from leanstep._kernel.passes import GRAD
from leanstep._kernel.program import Program
from leanstep._kernel.sparse import dense_span

_STAGED_ELEMENTS = 1 << 18  # bounds the scratch memory


@dataclass
class _Indirect:
    backend: Backend
    program: Program
    jobs: Sequence[Job]
    device: torch.device

    def _launch(self, jobs: list[Job], scalars: Tensor) -> Tensor | None:
        return self.backend.prepare(self.program, jobs, self.device).run(scalars)

    def _sums(self, scalars: Tensor) -> Tensor:
        return scalars.new_zeros(len(self.jobs), len(self.program.sums))


@dataclass
class _Staged:
    owner: int
    job: Job
    write_back: list[tuple[Tensor, Tensor]]


class StagedLaunch(_Indirect):
    """Strided and sparse tensors pass through small contiguous copies, a piece at a time."""

    def run(self, scalars: Tensor, feed: Feed | None = None) -> Tensor | None:
        sums = self._sums(scalars)
        batch: list[_Staged] = []
        elements = 0
        for staged in self._stage(feed):
            batch.append(staged)
            elements += staged.job.elements
            if elements >= _STAGED_ELEMENTS:
                self._flush(batch, scalars, sums)
                batch, elements = [], 0
        if batch:
            self._flush(batch, scalars, sums)
        return sums if self.program.sums else None

    def _stage(self, feed: Feed | None) -> Iterator[_Staged]:
        for owner, job in enumerate(self.jobs):
            sources = {**job.tensors, **({GRAD: feed.tensors[owner]} if feed else {})}
            for piece in pieces(job, _STAGED_ELEMENTS):
                tensors, write_back = {}, []
                for buffer in self.program.buffers:
                    span = piece.span(buffer, job.row_length)
                    tensors[buffer.name], copies = _contiguous_span(sources[buffer.name], *span)
                    if buffer in self.program.stores:
                        write_back += copies
                yield _Staged(owner, piece.as_job(job, tensors), write_back)

    def _flush(self, batch: list[_Staged], scalars: Tensor, sums: Tensor) -> None:
        columns = torch.stack([scalars[:, staged.owner] for staged in batch], dim=1)
        result = self._launch([staged.job for staged in batch], columns)
        for number, staged in enumerate(batch):
            if result is not None:
                sums[staged.owner] += result[number]
            for original, copy in staged.write_back:
                original.copy_(copy)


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


class RowLaunch(_Indirect):
    """Visits only the rows that each sparse gradient holds."""

    def run(self, scalars: Tensor, feed: Feed | None = None) -> Tensor | None:
        assert feed is not None
        sums = self._sums(scalars)
        written = {buffer.name for buffer in self.program.stores}
        for owner, (whole, grad) in enumerate(zip(self.jobs, feed.tensors, strict=True)):
            ids, width = grad.indices()[0], math.prod(grad.shape[1:])
            gathered = {
                name: tensor[ids].contiguous()
                for name, tensor in whole.tensors.items()
                if not tensor.is_contiguous()
            }
            job = replace(
                whole,
                tensors={**whole.tensors, **gathered, GRAD: grad.values().contiguous()},
                rows=len(ids),
                row_length=width,
                index_pitch=width,
                row_ids=ids,
                compact=frozenset({GRAD, *gathered}),
            )
            result = self._launch([job], scalars[:, owner : owner + 1].contiguous())
            if result is not None:
                sums[owner] = result[0]
            for name in gathered.keys() & written:
                whole.tensors[name][ids] = gathered[name]
        return sums if self.program.sums else None
