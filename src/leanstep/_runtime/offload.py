"""Runs a sweep whose state lies on the host, a buffer's worth at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import JobTable, Operands
from leanstep._backends.devices import upload
from leanstep._backends.slices import Slice
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, Buffer
from leanstep._runtime import transfers
from leanstep._runtime.transfers import Copy, Transfers, aligned

_SMALLEST_LOAD = 1 << 20


class _Span(NamedTuple):
    """Items of a host tensor, and where they go in the device's buffer."""

    buffer: Buffer
    source: int
    items: slice
    bytes: slice


class _Load(NamedTuple):
    """Jobs whose state fits one buffer."""

    sources: list[int]
    spans: list[_Span]
    run: Callable[[Operands], object]
    results: Tensor


class OffloadedSweep:
    """`bind` prepares jobs whose tensors are all on the device. `scalars` has their results."""

    def __init__(
        self,
        program: Program,
        jobs: JobTable,
        offloaded: Collection[str],
        device: torch.device,
        scalars: Tensor,
        bind: Callable[[JobTable], Callable[[Operands], object]],
    ) -> None:
        self._program, self._scalars, self._transfers = program, scalars, Transfers.of(device)
        self._buffers = [buffer for buffer in program.buffers if buffer.name in offloaded]
        self._names = [key.name for key in (*program.buffers, *program.shared)]
        self._results = self._result_places(jobs)
        self._loads = [self._load(jobs, parts, bind) for parts in self._divided(jobs)]
        self._transfers.reserve(max((x.spans[-1].bytes.stop for x in self._loads), default=0))

    def __call__(self, operands: Operands) -> None:
        hosts = operands.tensors
        spans = (span for load in self._loads for span in load.spans)
        self._transfers.wait_for_writes(
            {hosts[span.buffer.name][span.source].untyped_storage().data_ptr() for span in spans}
        )
        sums = torch.zeros_like(self._scalars) if self._program.sums else None
        for load in self._loads:
            with self._transfers.on_device(partial(self._copies, load, operands)) as copies:
                load.run(self._operands(load, operands, [copy.device for copy in copies]))
            if sums is not None:
                sums[load.results] += self._scalars[load.results]
        if sums is not None:
            self._scalars[self._results] = sums[self._results]

    def _copies(self, load: _Load, operands: Operands, memory: Tensor) -> list[Copy]:
        copies = []
        for buffer, source, items, place in load.spans:
            host = operands.tensors[buffer.name][source].data.view(-1)
            host = (torch.view_as_real(host).view(-1) if host.is_complex() else host)[items]
            copies.append(
                Copy(host, memory[place].view(host.dtype), buffer in self._program.stores)
            )
        return copies

    def _operands(self, load: _Load, operands: Operands, copies: list[Tensor]) -> Operands:
        tensors = {name: [operands.tensors[name][n] for n in load.sources] for name in self._names}
        addresses = {name: operands.addresses[name][load.sources] for name in self._names}
        for number, buffer in enumerate(self._buffers):
            tensors[buffer.name] = own = copies[number :: len(self._buffers)]
            addresses[buffer.name] = np.array([tensor.data_ptr() for tensor in own])
        return Operands(tensors, addresses)

    def _bytes(self, buffer: Buffer, part: Slice) -> int:
        return part.rows * buffer.width(part.row_length) * buffer.item_bytes

    def _divided(self, jobs: JobTable) -> Iterator[dict[int, Slice]]:
        """For each load, the part of each job that it has."""
        block = sum(self._bytes(buffer, Slice.whole((BLOCK,))) for buffer in self._buffers)
        # Half, since rows that end within a block take more.
        limit = max(1, transfers.BUFFER_BYTES // block // 2) * BLOCK
        parts: dict[int, Slice] = {}
        used = 0
        wholes = [Slice(*fields) for fields in jobs.slices.tolist()]
        total = sum(self._bytes(buffer, whole) for buffer in self._buffers for whole in wholes)
        room = min(transfers.BUFFER_BYTES, max(total // 4, _SMALLEST_LOAD))
        for job, whole in enumerate(wholes):
            for part in whole.split(limit):
                size = sum(aligned(self._bytes(buffer, part)) for buffer in self._buffers)
                if parts and (job in parts or used + size > room):
                    yield parts
                    parts, used = {}, 0
                parts[job], used = part, used + size
        if parts:
            yield parts

    def _load(
        self,
        jobs: JobTable,
        parts: dict[int, Slice],
        bind: Callable[[JobTable], Callable[[Operands], object]],
    ) -> _Load:
        table = jobs.parts(self._program, list(parts.items()))
        sources, spans, used = table.sources.tolist(), [], 0
        for number, part in enumerate(parts.values()):
            for buffer in self._buffers:
                first = buffer.width(int(table.starts[buffer.name][number]))
                size = self._bytes(buffer, part)
                items = slice(first, first + size // buffer.item_bytes)
                spans.append(_Span(buffer, sources[number], items, slice(used, used + size)))
                used += aligned(size)
        copied = {buffer.name for buffer in self._buffers}
        starts = {name: first for name, first in table.starts.items() if name not in copied}
        run = bind(replace(table, sources=np.arange(len(parts)), starts=starts))
        return _Load(sources, spans, run, self._result_places(table))

    def _result_places(self, jobs: JobTable) -> Tensor:
        places = jobs.places[:, len(self._program.scalars) :]
        return upload(places, torch.int64, self._scalars.device)
