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

# Even a small state is divided into a few loads, so that uploads and downloads overlap.
# More loads than these would only take more copies.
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
    """The part of a sweep whose state makes up one load."""

    sources: list[int]
    """For each job, which of the operands are its."""
    pieces: list[_Piece]
    """The first job's piece of each offloaded buffer, then the second job's, and so on."""
    run: Callable[[Operands], object]
    results: Tensor
    """The places of the jobs' results among the scalars."""


class OffloadedSweep:
    """Runs `program` over `jobs`, bringing the `offloaded` buffers to the device and back.

    `bind` prepares a run for jobs whose tensors are all on the device. Such a run leaves its
    results in `scalars`.
    """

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
        self._program = program
        self._scalars = scalars
        self._transfers = Transfers.of(device)
        self._buffers = [buffer for buffer in program.buffers if buffer.name in offloaded]
        self._names = [operand.name for operand in (*program.buffers, *program.shared)]
        self._sources = jobs.sources
        self._results = self._result_places(jobs)
        self._shares = [self._bind_share(jobs, parts, bind) for parts in self._divide(jobs)]
        self._loads: list[Load] = []
        self._laid_out_for: list[bytes] | None = None
        """The addresses that the offloaded operands had when `_loads` was made."""
        sizes = [sum(room_for(piece.size) for piece in share.pieces) for share in self._shares]
        self._transfers.reserve(min(sum(sizes), LOADS_IN_BUFFER * max(sizes, default=0)))

    def __call__(self, operands: Operands) -> None:
        self._lay_out(operands)
        # A job may be spread over several loads, and each of them overwrites the job's sums.
        sums = torch.zeros_like(self._scalars) if self._program.sums else None
        for share, load in zip(self._shares, self._loads, strict=True):
            self._run(share, load, operands)
            if sums is not None:
                sums[share.results] += self._scalars[share.results]
        if sums is not None:
            self._scalars[self._results] = sums[self._results]

    def _lay_out(self, operands: Operands) -> None:
        """Make the loads anew if a tensor has moved, since they join neighbours on the host."""
        addresses = [
            operands.addresses[buffer.name][self._sources].tobytes() for buffer in self._buffers
        ]
        if addresses == self._laid_out_for:
            return

        def span(piece: _Piece) -> Span:
            is_written = piece.buffer in self._program.stores
            host = piece.host(operands)
            return Span(host, piece.start, piece.size, goes_up=True, comes_back=is_written)

        self._loads = [Load(list(map(span, share.pieces))) for share in self._shares]
        self._laid_out_for = addresses

    def _run(self, share: _Share, load: Load, operands: Operands) -> None:
        """Run one share, with the device's copies in place of its offloaded operands."""

        def host_of(number: int) -> Tensor:
            return share.pieces[number].host(operands)

        tensors: dict[str, Sequence[Tensor]] = {
            name: [operands.tensors[name][source] for source in share.sources]
            for name in self._names
        }
        addresses = {name: operands.addresses[name][share.sources] for name in self._names}
        with self._transfers.on_device(load, host_of) as memory:
            for number, buffer in enumerate(self._buffers):
                of_buffer = slice(number, None, len(self._buffers))
                offsets = load.offsets[of_buffer]
                hosts = tensors[buffer.name]
                tensors[buffer.name] = _Views(memory, offsets, share.pieces[of_buffer], hosts)
                addresses[buffer.name] = memory.data_ptr() + np.array(offsets, dtype=np.int64)
            share.run(Operands(tensors, addresses))

    def _bytes(self, buffer: Buffer, part: Slice) -> int:
        return part.rows * buffer.width(part.row_length) * buffer.item_bytes

    def _cut(self, jobs: JobTable, largest_load: int) -> list[tuple[int, Slice, int]]:
        """Cut the jobs into parts that fit a load. Returns the job, slice and bytes of each."""
        block_bytes = sum(self._bytes(buffer, Slice.whole((BLOCK,))) for buffer in self._buffers)
        # Take half the blocks that fit, since rows that end within a block need more room.
        most_elements = max(1, largest_load // block_bytes // 2) * BLOCK
        sized_parts = []
        for job, fields in enumerate(jobs.slices.tolist()):
            for part in Slice(*fields).split(most_elements):
                size = sum(room_for(self._bytes(buffer, part)) for buffer in self._buffers)
                sized_parts.append((job, part, size))
        return sized_parts

    def _divide(self, jobs: JobTable) -> Iterator[dict[int, Slice]]:
        """Divide the jobs into loads. Yields, for each load, the part that it has of each job.

        A load has at most one part of a job, since two would write the same results.
        """
        largest_load = transfers.BUFFER_BYTES // LOADS_IN_BUFFER
        sized_parts = self._cut(jobs, largest_load)
        total = sum(size for _, _, size in sized_parts)
        enough = max(total / _LOADS_OF_SMALL_STATE, largest_load // _LARGEST_OVER_SMALLEST_LOAD)
        parts: dict[int, Slice] = {}
        used = 0
        for job, part, size in sized_parts:
            is_full = used >= enough or used + size > largest_load
            if parts and (job in parts or is_full):
                yield parts
                parts = {}
                used = 0
            parts[job] = part
            used += size
        if parts:
            yield parts

    def _bind_share(
        self,
        jobs: JobTable,
        parts: dict[int, Slice],
        bind: Callable[[JobTable], Callable[[Operands], object]],
    ) -> _Share:
        table = jobs.parts(self._program, list(parts.items()))
        sources = table.sources.tolist()
        pieces = []
        for number, part in enumerate(parts.values()):
            for buffer in self._buffers:
                start = buffer.width(int(table.starts[buffer.name][number])) * buffer.item_bytes
                pieces.append(_Piece(buffer, sources[number], start, self._bytes(buffer, part)))
        # The device's copy of a piece begins at the job's first element, so it needs no start.
        copied = {buffer.name for buffer in self._buffers}
        starts = {name: first for name, first in table.starts.items() if name not in copied}
        run = bind(replace(table, sources=np.arange(len(parts)), starts=starts))
        return _Share(sources, pieces, run, self._result_places(table))

    def _result_places(self, jobs: JobTable) -> Tensor:
        places = jobs.places[:, len(self._program.scalars) :]
        return upload(places, torch.int64, self._scalars.device)


class _Views(Sequence[Tensor]):
    """Views of the device's copies of some pieces.

    They are made on demand, since compiled kernels need only the addresses.
    """

    def __init__(
        self, memory: Tensor, offsets: list[int], pieces: list[_Piece], hosts: Sequence[Tensor]
    ) -> None:
        self._memory = memory
        self._offsets = offsets
        self._pieces = pieces
        self._hosts = hosts

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, job: Any) -> Any:
        raw = self._memory.narrow(0, self._offsets[job], self._pieces[job].size)
        return raw.view(self._hosts[job].dtype.to_real())
