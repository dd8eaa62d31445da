"""Adds new gradients to their sums on the host, by way of the device's ring buffer.

The kernel that adds runs on the stream that made the gradient, just where autograd's own addition
would. So nothing reads a gradient after the code that made it may have overwritten it, and only the
copies run beside the backward pass. A large gradient is sent in pieces. Small ones are first
collected in a pack.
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

_PIECES_IN_RING = 9
_PACKS_IN_RING = 18
_PACKS_IN_MODEL = 8  # so that a small model's pack takes only a fraction of its gradients' memory
_GRADIENTS_IN_PACK = 4  # a gradient counts as small if this many of its size fit in a pack

_LAUNCH_LOCK = threading.RLock()  # all optimizers share the cached launches, and so their scratch


class GradientPart(NamedTuple):
    """New values of a gradient, and the place on the host of the sum that they are added to.

    Both tensors are flat, and they have the same dtype.
    """

    host: Tensor
    start: int
    """The byte of `host` at which the sum begins."""
    new: Tensor
    scalings: Sequence[Scaling]
    """The multiplications to apply to the sum before the new values are added."""


@dataclass(frozen=True)
class _Kind:
    """What parts must have in common to share a kernel."""

    backend: Backend
    device: torch.device
    stream: Any
    dtype: torch.dtype
    onto: Onto


class Shipment:
    """Parts that are sent together: the pieces of one large gradient, or a pack of small ones.

    The kernel that adds a part to its sum also measures the new sum.
    """

    def __init__(self, kind: _Kind, transfers: Transfers) -> None:
        self.kind = kind
        self.parts: list[GradientPart] = []
        self._transfers = transfers
        self._unfinished: list[Callable[[], None]] | None = []
        """Calls that complete the results, put off until those are read. None after that."""

    def send(self, parts_in_load: int) -> None:
        """Queue the additions and their copies, and drop the parts."""
        parts = self.parts
        shape = (len(parts), len(RESULTS))
        with on_stream(self.kind.stream):
            self._results = torch.empty(shape, dtype=torch.float64, device=self.kind.device)
            for first in range(0, len(parts), parts_in_load):
                chosen = slice(first, first + parts_in_load)
                self._add(parts[chosen], self._results[chosen])
            self._ready = self._transfers.now()
        self.parts = []

    def results(self) -> Tensor:
        """A row of `RESULTS` for each part that was sent, ready for use on the current stream."""
        stream = current_stream(self.kind.device)
        if stream is not None:
            self._ready.wait(stream)
        keep_for_current_stream(self._results)
        if self._unfinished is not None:
            measured = trace_accumulation(self.kind.dtype, self.kind.onto).results
            for finish in self._unfinished:
                finish()
            for name in set(RESULTS).difference(measured):
                self._results[:, RESULTS.index(name)].zero_()
            self._unfinished = None
            self._ready = self._transfers.now()
        return self._results

    def _add(self, parts: Sequence[GradientPart], results: Tensor) -> None:
        """Add the parts of one load to their sums, which are uploaded only if they are read."""
        itemsize = self.kind.dtype.itemsize
        goes_up = self.kind.onto is Onto.SUM
        load = Load([Span(part.host, part.start, part.new.nbytes, goes_up, True) for part in parts])
        launch = _launch(self.kind, tuple(part.new.nbytes // itemsize for part in parts))
        self._transfers.reserve(LOADS_IN_BUFFER * aligned(load.size))
        with self._transfers.on_device(load, lambda number: parts[number].host) as memory:
            sums = []
            for part, offset in zip(parts, load.offsets, strict=True):
                old_sum = memory.narrow(0, offset, part.new.nbytes).view(part.new.dtype)
                sums.append(scaled(part.scalings, old_sum))
            operands = Operands.of({SUM: sums, GRAD: [part.new for part in parts]})
            with _LAUNCH_LOCK:
                finish = launch.run(operands, results.view(-1))
        if finish is not None and self._unfinished is not None:
            self._unfinished.append(finish)


class _Pack:
    """Copies of small gradients that wait on the device, to travel together."""

    def __init__(self, shipment: Shipment, size: int) -> None:
        self.shipment = shipment
        self.free_bytes = size
        self._memory = torch.empty(size, dtype=torch.uint8, device=shipment.kind.device)

    def add(self, part: GradientPart) -> None:
        start = len(self._memory) - self.free_bytes
        size = part.new.nbytes
        copy = self._memory.narrow(0, start, size).view(part.new.dtype).copy_(part.new)
        self.shipment.parts.append(part._replace(new=copy))
        self.free_bytes -= aligned(size)


class Outbox:
    """Sends one optimizer's gradients from one device to the host. They have `total` bytes."""

    def __init__(self, device: torch.device, total: int) -> None:
        self.device = device
        self.transfers = Transfers.of(device)
        ring = ring_bytes_for_gradients()
        self._piece_bytes = aligned(ring // _PIECES_IN_RING)
        self._pack_bytes = aligned(min(ring // _PACKS_IN_RING, total // _PACKS_IN_MODEL))
        self._packs: dict[_Kind, _Pack] = {}
        self._waiting: dict[int, _Kind] = {}
        """By the address of a host tensor, the kind of the pack that holds values for it."""
        self._lock = threading.RLock()
        self.transfers.reserve(min(ring, total // 2))

    def put(self, part: GradientPart, onto: Onto, backend: str) -> tuple[Shipment, slice]:
        """Add a whole gradient to its sum. Returns its shipment, and its rows in the results."""
        stream = current_stream(self.device)
        dtype = part.new.dtype.to_real()
        size = part.new.nbytes
        kind = _Kind(select_backend(backend, self.device), self.device, stream, dtype, onto)
        with self._lock:
            self.flush(part.host)
            if size * _GRADIENTS_IN_PACK > self._pack_bytes:
                return self._send_in_pieces(kind, part), slice(None)
            if kind in self._packs and self._packs[kind].free_bytes < size:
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
            kind = self._waiting.get(host.data_ptr())
            if kind is not None:
                self._send_pack(kind)

    def flush_all(self) -> None:
        with self._lock:
            for kind in list(self._packs):
                self._send_pack(kind)

    def _send_in_pieces(self, kind: _Kind, part: GradientPart) -> Shipment:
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
    """The launch that adds parts of these lengths to their sums.

    It serves only the stream of `kind`, since its tables were uploaded on that stream.
    """
    program = trace_accumulation(kind.dtype, kind.onto)
    jobs = np.arange(len(lengths))
    slices = np.array([Slice.whole((length,)) for length in lengths])
    columns = np.array([RESULTS.index(name) for name in program.all_scalars], dtype=np.int64)
    places = jobs[:, None] * len(RESULTS) + columns
    table = JobTable(slices, jobs, places, defers_sums=True)
    return kind.backend.prepare(program, table, kind.device)
