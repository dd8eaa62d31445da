"""Runs a sweep whose state lies on the host, a load at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import JobTable, Operands
from leanstep._backends.slices import Slice
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, Buffer
from leanstep._offload import transfers
from leanstep._offload.loads import Load, Span, room_for
from leanstep._offload.transfers import LOADS_IN_BUFFER, Transfers
from leanstep._torch.devices import upload

# A small state goes in a few loads, so that its two directions overlap.
# Any more would take more copies.
_LOADS_OF_SMALL_STATE = 4
_LARGEST_OVER_SMALLEST_LOAD = 2


class _Piece(NamedTuple):
    """The bytes of one offloaded operand that a job needs."""

    buffer: Buffer
    source: int
    start: int
    size: int

    def host(self, operands: Operands) -> Tensor:
        return operands.tensors[self.buffer.name][self.source]


class _Share(NamedTuple):
    """Jobs whose state makes one load. `pieces` has each job's buffers in turn."""

    sources: list[int]
    pieces: list[_Piece]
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
        assert not program.maxima, "the results of the loads are added up"
        self._program, self._scalars, self._transfers = program, scalars, Transfers.of(device)
        self._buffers = [buffer for buffer in program.buffers if buffer.name in offloaded]
        self._names = [key.name for key in (*program.buffers, *program.shared)]
        self._sources, self._results = jobs.sources, self._result_places(jobs)
        self._shares = [self._share(jobs, parts, bind) for parts in self._divided(jobs)]
        self._loads: list[Load] = []
        self._laid_out_for: list[bytes] | None = None
        sizes = [sum(room_for(piece.size) for piece in share.pieces) for share in self._shares]
        self._transfers.reserve(min(sum(sizes), LOADS_IN_BUFFER * max(sizes, default=0)))

    def __call__(self, operands: Operands) -> None:
        self._lay_out(operands)
        sums = torch.zeros_like(self._scalars) if self._program.sums else None
        for share, load in zip(self._shares, self._loads, strict=True):
            self._run(share, load, operands)
            if sums is not None:
                sums[share.results] += self._scalars[share.results]
        if sums is not None:
            self._scalars[self._results] = sums[self._results]

    def _lay_out(self, operands: Operands) -> None:
        """Find which pieces are neighbours on the host, unless none has moved."""
        addresses = [operands.addresses[x.name][self._sources].tobytes() for x in self._buffers]
        if addresses == self._laid_out_for:
            return

        def span(piece: _Piece) -> Span:
            is_written = piece.buffer in self._program.stores
            return Span(piece.host(operands), piece.start, piece.size, True, is_written)

        self._loads = [Load(list(map(span, share.pieces))) for share in self._shares]
        self._laid_out_for = addresses

    def _run(self, share: _Share, load: Load, operands: Operands) -> None:
        tensors: dict[str, Sequence[Tensor]] = {
            name: [operands.tensors[name][source] for source in share.sources]
            for name in self._names
        }
        addresses = {name: operands.addresses[name][share.sources] for name in self._names}
        with self._transfers.on_device(load, lambda n: share.pieces[n].host(operands)) as memory:
            for number, buffer in enumerate(self._buffers):
                of_buffer = slice(number, None, len(self._buffers))
                offsets, hosts = load.offsets[of_buffer], tensors[buffer.name]
                tensors[buffer.name] = _Views(memory, offsets, share.pieces[of_buffer], hosts)
                addresses[buffer.name] = memory.data_ptr() + np.array(offsets, dtype=np.int64)
            share.run(Operands(tensors, addresses))

    def _bytes(self, buffer: Buffer, part: Slice) -> int:
        return part.rows * buffer.width(part.row_length) * buffer.item_bytes

    def _divided(self, jobs: JobTable) -> Iterator[dict[int, Slice]]:
        """For each load, the part of each job that it has."""
        largest = transfers.BUFFER_BYTES // LOADS_IN_BUFFER
        block = sum(self._bytes(buffer, Slice.whole((BLOCK,))) for buffer in self._buffers)
        # Half, since rows that end within a block take more.
        limit = max(1, largest // block // 2) * BLOCK
        sized = [
            (job, part, sum(room_for(self._bytes(buffer, part)) for buffer in self._buffers))
            for job, fields in enumerate(jobs.slices.tolist())
            for part in Slice(*fields).split(limit)
        ]
        total = sum(size for _, _, size in sized)
        enough = max(total / _LOADS_OF_SMALL_STATE, largest // _LARGEST_OVER_SMALLEST_LOAD)
        parts: dict[int, Slice] = {}
        used = 0
        for job, part, size in sized:
            if parts and (job in parts or used >= enough or used + size > largest):
                yield parts
                parts, used = {}, 0
            parts[job], used = part, used + size
        if parts:
            yield parts

    def _share(
        self,
        jobs: JobTable,
        parts: dict[int, Slice],
        bind: Callable[[JobTable], Callable[[Operands], object]],
    ) -> _Share:
        table = jobs.parts(self._program, list(parts.items()))
        sources, pieces = table.sources.tolist(), []
        for number, part in enumerate(parts.values()):
            for buffer in self._buffers:
                start = buffer.width(int(table.starts[buffer.name][number])) * buffer.item_bytes
                pieces.append(_Piece(buffer, sources[number], start, self._bytes(buffer, part)))
        copied = {buffer.name for buffer in self._buffers}
        starts = {name: first for name, first in table.starts.items() if name not in copied}
        run = bind(replace(table, sources=np.arange(len(parts)), starts=starts))
        return _Share(sources, pieces, run, self._result_places(table))

    def _result_places(self, jobs: JobTable) -> Tensor:
        places = jobs.places[:, len(self._program.scalars) :]
        return upload(places, torch.int64, self._scalars.device)


class _Views(Sequence[Tensor]):
    """The device's copies of some pieces, made on demand. Compiled kernels need none."""

    def __init__(
        self, memory: Tensor, offsets: list[int], pieces: list[_Piece], hosts: Sequence[Tensor]
    ) -> None:
        self._memory, self._offsets, self._pieces, self._hosts = memory, offsets, pieces, hosts

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, job: Any) -> Any:
        raw = self._memory.narrow(0, self._offsets[job], self._pieces[job].size)
        return raw.view(self._hosts[job].dtype.to_real())
