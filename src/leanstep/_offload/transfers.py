"""The streams and the device buffer through which offloaded state and gradients pass.

The buffer is a ring, so that some loads are uploaded and downloaded while a kernel works on
another. The CPU queues work well ahead of the device, so an upload begins as soon as its part of
the ring is free.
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
"""The most device memory that the ring takes for state."""
LOADS_IN_BUFFER = 3
"""The fewest loads that the ring holds: one on its way up, one in use, and one on its way down."""
WAITING_GRADIENT_BYTES = 256 << 20
"""The most device memory for gradients that wait for their update."""
_HIGH_PRIORITY = -1


def ring_bytes_for_gradients() -> int:
    """The most device memory that the ring takes for gradients.

    Gradients come in bursts, and so need more room than state does.
    """
    return BUFFER_BYTES * 3 // 2


class _InFlight(NamedTuple):
    """A load that may still be on its way back to the host."""

    region: range
    """The bytes of the ring that the load occupies."""
    writes: Extents
    """The host memory that its download writes."""
    emptied: Any
    """An event for the end of its download."""


class Transfers:
    """The ring and the copy streams of one device, which all optimizers on the device share.

    The object lives as long as some launch uses it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device)
        self._ring = torch.empty(0, dtype=torch.uint8, device=device)
        self._position = 0
        """The byte of the ring at which the next load begins, if it fits there."""
        self._in_flight: deque[_InFlight] = deque()
        self._last_emptied = self._api.Event()
        self._up = new_stream(device)
        self._down = new_stream(device)
        self._lock = threading.Lock()
        self.side = SideStream(device)

    @staticmethod
    def of(device: torch.device) -> Transfers:
        transfers = _TRANSFERS.get(device)
        if transfers is None:
            transfers = _TRANSFERS.setdefault(device, Transfers(device))
        return transfers

    def reserve(self, size: int) -> None:
        """Grow the ring to `size` bytes. It starts empty, so a small model takes little room."""
        if len(self._ring) >= size:
            return
        with self._lock, torch.inference_mode(False):
            self._last_emptied.synchronize()
            self._in_flight.clear()
            # Free the old ring first, so that the device never holds both.
            self._ring = self._ring.new_empty(0)
            self._ring = self._ring.new_empty(size)
            self._position = 0
            # Work that is still queued may use the memory that the new ring was given.
            _order(self._api, self._api.current_stream(self._device), self._up)

    @contextmanager
    def on_device(self, load: Load, host_of: HostOf) -> Iterator[Tensor]:
        """Upload a load into the ring, yield its memory there, and then download it.

        The `with` block must queue its work on the current stream.
        """
        api = self._api
        computing = api.current_stream(self._device)
        self.reserve(load.size)
        with self._lock:
            start = self._position if self._position + load.size <= len(self._ring) else 0
            region = range(start, start + load.size)
            memory = self._ring[start : region.stop]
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
        """Upload a load into the caller's device `memory`, for the current stream to use.

        `free_since` is an event after which nothing has used that memory, so the copies may begin
        there. Without it, they wait for all that the current stream has queued.
        """
        with self._lock:
            self._hold_uploads(range(0), load.reads)
            (free_since or self.now()).wait(self._up)
            with self._api.stream(self._up):
                load.upload(host_of, memory)
            _order(self._api, self._up, self._api.current_stream(self._device))

    def _hold_uploads(self, region: range, reads: Extents) -> None:
        """Make further uploads wait for the earlier loads that are in their way.

        Those are the loads that occupy `region` of the ring, or write the host memory in `reads`.
        """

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
        """An event that completes after all that the current stream has queued so far."""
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
    """Wait until the downloads from all devices have arrived.

    Other code reads host memory without waiting, so it must be up to date when a step returns.
    """
    if _TRANSFERS:  # every step comes here, and listing even an empty weak dictionary takes time
        for transfers in list(_TRANSFERS.values()):
            transfers.finish()


class SideStream:
    """Runs updates beside a backward pass, which waits only when too many gradients pile up."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device)
        self._stream = new_stream(device)
        self._waiting: deque[tuple[Any, int, object, set[Any]]] = deque()
        """For each run: an event for its end, its size, its inputs, and their streams."""
        self._bytes = 0
        """The total size of the inputs in `_waiting`."""

    def run(
        self, work: Callable[[], object], size: int, inputs: object, streams: Collection[Any] = ()
    ) -> None:
        """Queue `work` on the side stream, after what the current stream and `streams` have queued.

        `inputs`, which have `size` bytes, are kept alive until those streams, which made them, may
        safely reuse their memory.
        """
        api = self._api
        producers = {api.current_stream(self._device), *streams}
        for stream in producers:
            _order(api, stream, self._stream)
        try:
            with api.stream(self._stream):
                work()
        finally:
            done = api.Event()
            self._waiting.append((done, size, inputs, producers))
            done.record(self._stream)
            self._bytes += size
        while self._bytes > WAITING_GRADIENT_BYTES:
            self._release()

    def join(self) -> None:
        """Make the current stream wait for all work on the side stream, and release its inputs."""
        current = self._api.current_stream(self._device)
        if current != self._stream:
            _order(self._api, self._stream, current)
            while self._waiting:
                self._release()

    def _release(self) -> None:
        """Drop the oldest run's inputs, after making the streams that made them wait for it."""
        done, size, _inputs, producers = self._waiting.popleft()
        for stream in producers:
            done.wait(stream)
        self._bytes -= size


@contextmanager
def in_turn_with(streams: Collection[Any], device: torch.device) -> Iterator[None]:
    """Order the `with` block's work after what `streams` have queued, and before what they will."""
    if not streams:
        yield
        return
    api = torch.get_device_module(device)
    current = api.current_stream(device)
    others = [stream for stream in streams if stream != current]
    for other in others:
        _order(api, other, current)
    yield
    for other in others:
        _order(api, current, other)


def await_download(grad: Tensor) -> None:
    """Wait for a gradient in pinned memory to arrive there.

    FSDP's CPU offload may call a hook while the gradient is still on its way to the host.
    """
    if type(grad) is Tensor and grad.is_cpu and not grad.is_sparse and grad.is_pinned():
        torch.get_device_module(None).current_stream(None).synchronize()


def new_stream(device: torch.device) -> Any:
    """A stream whose kernels, on CUDA, take priority over the model's.

    While one of them waits for its turn, the link between host and device is idle.
    """
    if device.type == "cuda":
        return torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
    return torch.get_device_module(device).Stream()


def gradient_bytes(grad: Tensor) -> int:
    """The bytes of a gradient's values, be it dense or sparse."""
    values = sparse_parts(grad)[1] if grad.is_sparse else grad
    return values.nbytes


def _order(api: Any, first: Any, then: Any) -> None:
    """Make further work on the stream `then` wait for all that the stream `first` has queued."""
    event = api.Event()
    event.record(first)
    event.wait(then)
