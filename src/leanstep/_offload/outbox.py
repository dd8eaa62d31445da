"""Adds new gradients to their sums on the host, by way of the device's ring buffer.

The kernel that adds runs on the stream that made the gradient, just where autograd's own addition
would. So nothing reads a gradient after its maker may have overwritten it, and only the copies run
beside the backward pass. A large gradient goes in pieces. Small ones are collected first.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import Backend, JobTable, Launch, Operands
from leanstep._backends.slices import Slice
from leanstep._formats.weights import GRAD
from leanstep._offload.loads import Load, Span
from leanstep._offload.stand_ins import Scaling, scaled
from leanstep._offload.transfers import LOADS_IN_BUFFER, Transfers, ring_bytes_for_gradients
from leanstep._schedule.accumulation import RESULTS, SUM, Onto, trace_accumulation
from leanstep._torch.devices import current_stream, keep_for_current_stream, on_stream
from leanstep._torch.pinned import aligned

_PIECES_IN_RING, _PACKS_IN_RING = 9, 18
_PACKS_IN_MODEL = (
    8  # so that a pack of a small model takes only a fraction of its gradients' memory
)
_GRADIENTS_IN_PACK = 4  # a gradient is small if so many of its size fit


class Part(NamedTuple):
    """New values, and the place of their sum. Both tensors are flat and have one dtype."""

    host: Tensor
    start: int
    """The byte of `host` at which the sum begins."""
    new: Tensor
    scalings: Sequence[Scaling]
    """Multiplications that the sum has yet to undergo."""


@dataclass(frozen=True)
class _Kind:
    """What parts must have in common to share a kernel."""

    backend: Backend
    device: torch.device
    stream: Any
    dtype: torch.dtype
    onto: Onto


class Shipment:
    """The pieces of one large gradient, or a pack of small ones. Each part is measured."""

    def __init__(self, kind: _Kind, link: Transfers) -> None:
        self.kind, self.parts, self._link = kind, list[Part](), link
        self._unfinished: list[Callable[[], None]] | None = []

    def send(self, parts_in_load: int) -> None:
        parts, shape = self.parts, (len(self.parts), len(RESULTS))
        with on_stream(self.kind.stream):
            self._results = torch.empty(shape, dtype=torch.float64, device=self.kind.device)
            for first in range(0, len(parts), parts_in_load):
                chosen = slice(first, first + parts_in_load)
                self._add(parts[chosen], self._results[chosen])
            self._ready = self._link.now()
        self.parts = []

    def results(self) -> Tensor:
        """After `send`, a row of `RESULTS` for each part, ready on the current stream."""
        if (stream := current_stream(self.kind.device)) is not None:
            self._ready.wait(stream)
        keep_for_current_stream(self._results)
        if self._unfinished is not None:
            measured = trace_accumulation(self.kind.dtype, self.kind.onto).results
            for finish in self._unfinished:
                finish()
            for name in set(RESULTS).difference(measured):
                self._results[:, RESULTS.index(name)].zero_()
            self._unfinished, self._ready = None, self._link.now()
        return self._results

    def _add(self, parts: Sequence[Part], results: Tensor) -> None:
        dtype, goes_up = self.kind.dtype, self.kind.onto is Onto.SUM
        load = Load([Span(x.host, x.start, x.new.nbytes, goes_up, True) for x in parts])
        launch = _launch(self.kind, tuple(x.new.nbytes // dtype.itemsize for x in parts))
        self._link.reserve(LOADS_IN_BUFFER * aligned(load.size))
        with self._link.on_device(load, lambda number: parts[number].host) as memory:
            sums = [
                scaled(part.scalings, memory.narrow(0, at, part.new.nbytes).view(part.new.dtype))
                for part, at in zip(parts, load.offsets, strict=True)
            ]
            operands = Operands.of({SUM: sums, GRAD: [part.new for part in parts]})
            finish = launch.run(operands, results.view(-1))
        if finish is not None and self._unfinished is not None:
            self._unfinished.append(finish)


class _Pack:
    """Copies of small gradients that wait to travel together."""

    def __init__(self, shipment: Shipment, size: int) -> None:
        self.shipment, self.free = shipment, size
        self._memory = torch.empty(size, dtype=torch.uint8, device=shipment.kind.device)

    def add(self, part: Part) -> None:
        start, size = len(self._memory) - self.free, part.new.nbytes
        copy = self._memory.narrow(0, start, size).view(part.new.dtype).copy_(part.new)
        self.shipment.parts.append(part._replace(new=copy))
        self.free -= aligned(size)


class Outbox:
    """Takes one optimizer's gradients on one device, which have `total` bytes in all."""

    def __init__(self, device: torch.device, total: int) -> None:
        self.device, self.transfers = device, Transfers.of(device)
        ring = ring_bytes_for_gradients()
        self._piece_bytes = aligned(ring // _PIECES_IN_RING)
        self._pack_bytes = aligned(min(ring // _PACKS_IN_RING, total // _PACKS_IN_MODEL))
        self._packs: dict[_Kind, _Pack] = {}
        self._waiting: dict[int, _Kind] = {}
        """The pack that has values for the host tensor at each address."""
        self._lock = threading.RLock()
        self.transfers.reserve(min(ring, total // 2))

    def put(self, part: Part, onto: Onto, backend: str) -> tuple[Shipment, slice]:
        """Add a whole gradient to its sum. Returns its shipment, and its rows in the results."""
        stream, dtype, size = current_stream(self.device), part.new.dtype.to_real(), part.new.nbytes
        kind = _Kind(select_backend(backend, self.device), self.device, stream, dtype, onto)
        with self._lock:
            self.flush(part.host)
            if size * _GRADIENTS_IN_PACK > self._pack_bytes:
                return self._send_in_pieces(kind, part), slice(None)
            if kind in self._packs and self._packs[kind].free < size:
                self._send_pack(kind)
            if kind not in self._packs:
                self._packs[kind] = _Pack(Shipment(kind, self.transfers), self._pack_bytes)
            pack = self._packs[kind]
            row = len(pack.shipment.parts)
            pack.add(part)
            self._waiting[part.host.data_ptr()] = kind
            return pack.shipment, slice(row, row + 1)

    def flush(self, host: Tensor) -> None:
        """Send any values that wait to be added to `host`."""
        with self._lock:
            if (kind := self._waiting.get(host.data_ptr())) is not None:
                self._send_pack(kind)

    def flush_all(self) -> None:
        with self._lock:
            for kind in list(self._packs):
                self._send_pack(kind)

    def _send_in_pieces(self, kind: _Kind, part: Part) -> Shipment:
        shipment = Shipment(kind, self.transfers)
        for number, piece in enumerate(part.new.split(self._piece_bytes // part.new.itemsize)):
            shipment.parts.append(part._replace(start=number * self._piece_bytes, new=piece))
        shipment.send(parts_in_load=1)
        return shipment

    def _send_pack(self, kind: _Kind) -> None:
        shipment = self._packs[kind].shipment
        addresses = [part.host.data_ptr() for part in shipment.parts]
        shipment.send(parts_in_load=len(addresses))
        del self._packs[kind]
        for address in addresses:
            del self._waiting[address]


@lru_cache(maxsize=1024)
def _launch(kind: _Kind, lengths: tuple[int, ...]) -> Launch:
    """A launch belongs to one stream, on which its tables were uploaded."""
    program, jobs = trace_accumulation(kind.dtype, kind.onto), np.arange(len(lengths))
    slices = np.array([Slice.whole((length,)) for length in lengths])
    columns = np.array([RESULTS.index(name) for name in program.all_scalars], dtype=np.int64)
    places = jobs[:, None] * len(RESULTS) + columns
    table = JobTable(slices, jobs, places, defers_sums=True)
    return kind.backend.prepare(program, table, kind.device)
