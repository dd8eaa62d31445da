"""The streams and the device buffer through which offloaded state and gradients pass.

The buffer is a ring, so that loads are filled and emptied while a kernel works on another. The host
queues work well ahead of the device, so an upload begins as soon as its part of the ring is free.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._offload.loads import Extents, HostOf, Load, overlap
from leanstep._torch.pinned import aligned
from leanstep._torch.private import sparse_parts

BUFFER_BYTES = 192 << 20
"""The most that the ring takes for state."""
LOADS_IN_BUFFER = 3
"""The fewest loads that it holds: one on its way up, one in use, and one on its way down."""
WAITING_GRADIENT_BYTES = 256 << 20
"""How much of the device the gradients may take that wait for their update."""
_HIGH_PRIORITY = -1


def ring_bytes_for_gradients() -> int:
    """The most that the ring takes for gradients. They come in bursts, and so need more room."""
    return BUFFER_BYTES * 3 // 2


class _InFlight(NamedTuple):
    """A load that may still be on its way back to the host."""

    region: range
    writes: Extents
    emptied: Any


class Transfers:
    """Those of one device, for all its optimizers. It lives as long as a launch uses it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._ring, self._position = torch.empty(0, dtype=torch.uint8, device=device), 0
        self._in_flight: deque[_InFlight] = deque()
        self._last_emptied = self._api.Event()
        self._up, self._down = (new_stream(device) for _ in range(2))
        self._lock, self.side = threading.Lock(), SideStream(device)

    @staticmethod
    def of(device: torch.device) -> Transfers:
        return _TRANSFERS.get(device) or _TRANSFERS.setdefault(device, Transfers(device))

    def reserve(self, size: int) -> None:
        """Grow the ring. It starts empty, so that a small model takes little room."""
        if len(self._ring) >= size:
            return
        with self._lock, torch.inference_mode(False):
            self._last_emptied.synchronize()
            self._in_flight.clear()
            self._ring = self._ring.new_empty(0)  # so that the device never holds both
            self._ring, self._position = self._ring.new_empty(size), 0
            # The new memory may have served work that is still queued.
            _order(self._api, self._api.current_stream(self._device), self._up)

    @contextmanager
    def on_device(self, load: Load, host_of: HostOf) -> Iterator[Tensor]:
        """Gives the load's device memory, for work that the block queues on the current stream."""
        api, computing = self._api, self._api.current_stream(self._device)
        self.reserve(load.size)
        with self._lock:
            start = self._position if self._position + load.size <= len(self._ring) else 0
            region, memory = range(start, start + load.size), self._ring[start : start + load.size]
            self._position = aligned(region.stop)
            self._hold_uploads(region, load.reads)
            with api.stream(self._up):
                load.upload(host_of, memory)
            _order(api, self._up, computing)
            try:
                try:
                    yield memory
                finally:
                    _order(api, computing, self._down)
                with api.stream(self._down):
                    load.download(host_of, memory)
            finally:
                self._last_emptied = api.Event()
                self._last_emptied.record(self._down)
                self._in_flight.append(_InFlight(region, load.writes, self._last_emptied))

    def upload(self, load: Load, host_of: HostOf, memory: Tensor, free_since: Any = None) -> None:
        """Bring a load into device memory of the caller's, for the current stream to use.

        The copies may begin at the event `free_since`, if nothing later has used that memory.
        """
        with self._lock:
            self._hold_uploads(range(0), load.reads)
            (free_since or self.now()).wait(self._up)
            with self._api.stream(self._up):
                load.upload(host_of, memory)
            _order(self._api, self._up, self._api.current_stream(self._device))

    def _hold_uploads(self, region: range, reads: Extents) -> None:
        """Make further uploads wait for the loads that lie in `region` or write what is read."""

        def is_in_the_way(load: _InFlight) -> bool:
            shared = load.writes.keys() & reads.keys()
            return overlap(load.region, region) or any(
                overlap(load.writes[allocation], reads[allocation]) for allocation in shared
            )

        latest = next(filter(is_in_the_way, reversed(self._in_flight)), None)
        if latest is not None:
            latest.emptied.wait(self._up)
            # Loads come back in order, so that wait also covers all earlier ones.
            while self._in_flight.popleft() is not latest:
                pass

    def now(self) -> Any:
        """An event for all that the current stream has queued."""
        event = self._api.Event()
        event.record(self._api.current_stream(self._device))
        return event

    def finish(self) -> None:
        """Wait until the host's memory is up to date."""
        with self._lock:
            self._last_emptied.synchronize()
            self._in_flight.clear()


_TRANSFERS: weakref.WeakValueDictionary[torch.device, Transfers] = weakref.WeakValueDictionary()


def finish_transfers() -> None:
    """Host memory is ordinary memory to everyone else, so it must be whole when a step returns."""
    for transfers in list(_TRANSFERS.values()) if _TRANSFERS else ():
        transfers.finish()


class SideStream:
    """Runs updates beside a backward pass, which waits only when too many gradients pile up."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._stream = new_stream(device)
        self._waiting: deque[tuple[Any, int, object, set[Any]]] = deque()
        self._bytes = 0

    def run(
        self, work: Callable[[], object], size: int, inputs: object, streams: Collection[Any] = ()
    ) -> None:
        """`inputs`, of `size` bytes, are kept until the streams that made them may reuse them."""
        api, makers = self._api, {self._api.current_stream(self._device), *streams}
        for stream in makers:
            _order(api, stream, self._stream)
        try:
            with api.stream(self._stream):
                work()
        finally:
            self._waiting.append((done := api.Event(), size, inputs, makers))
            done.record(self._stream)
            self._bytes += size
        while self._bytes > WAITING_GRADIENT_BYTES:
            self._release()

    def join(self) -> None:
        """The current stream goes on only after all the work so far."""
        if (current := self._api.current_stream(self._device)) != self._stream:
            _order(self._api, self._stream, current)
            while self._waiting:
                self._release()

    def _release(self) -> None:
        done, size, _inputs, makers = self._waiting.popleft()
        for stream in makers:
            done.wait(stream)
        self._bytes -= size


@contextmanager
def in_turn_with(streams: Collection[Any], device: torch.device) -> Iterator[None]:
    """The block's work comes after what these streams have queued, and before what they will."""
    pairs = [(x, torch.get_device_module(device).current_stream(device)) for x in streams]
    for other, current in (pairs := [pair for pair in pairs if pair[0] != pair[1]]):
        _order(torch.get_device_module(device), other, current)
    yield
    for other, current in pairs:
        _order(torch.get_device_module(device), current, other)


def await_download(grad: Tensor) -> None:
    """FSDP's CPU offload may call a hook while the gradient is still on its way to the host."""
    if type(grad) is Tensor and grad.is_cpu and not grad.is_sparse and grad.is_pinned():
        torch.get_device_module(None).current_stream(None).synchronize()


def new_stream(device: torch.device) -> Any:
    """Its kernels go before the model's, since a kernel that waits leaves the link idle."""
    if device.type == "cuda":
        return torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
    return torch.get_device_module(device).Stream()


def size_of(grad: Tensor) -> int:
    return (sparse_parts(grad)[1] if grad.is_sparse else grad).nbytes


def _order(api: Any, first: Any, then: Any) -> None:
    """What is queued on `then` from now on waits for all that is queued on `first`."""
    event = api.Event()
    event.record(first)
    event.wait(then)
