"""The streams and device buffers through which offloaded state and gradients pass.

Three buffers take turns, so that one is filled and one emptied while a kernel works on the third.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._compat import sparse_parts

BUFFER_BYTES = 64 << 20
WAITING_GRADIENT_BYTES = 256 << 20
_BUFFERS, _ALIGNMENT = 3, 256
_device_api = torch.get_device_module


class Copy(NamedTuple):
    host: Tensor
    device: Tensor
    comes_back: bool
    goes_up: bool = True


class _Buffer:
    def __init__(self, device: torch.device) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device=device)
        self.emptied = _device_api(device).Event()
        self.writes: set[int] = set()
        """The host tensors that it may still be writing to, by their addresses."""


class Transfers:
    """Those of one device, for all its optimizers. It lives as long as a launch uses it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, _device_api(device)
        self._buffers = deque(_Buffer(device) for _ in range(_BUFFERS))
        self._up, self._down = (new_stream(device) for _ in range(2))
        self._lock, self.side = threading.Lock(), SideStream(device)

    @staticmethod
    def of(device: torch.device) -> Transfers:
        return _TRANSFERS.get(device) or _TRANSFERS.setdefault(device, Transfers(device))

    def reserve(self, size: int) -> None:
        """The buffers grow to the largest load, so that a small state takes little room."""
        with self._lock, torch.inference_mode(False):
            for buffer in (buffer for buffer in self._buffers if len(buffer.memory) < size):
                buffer.emptied.synchronize()
                buffer.memory = buffer.memory.new_empty(size)
                # The new memory may have served work that is still queued.
                _order(self._api, self._api.current_stream(self._device), self._up)

    def wait_for_writes(self, addresses: set[int]) -> None:
        """Hold further uploads until these host tensors are up to date."""
        for buffer in list(self._buffers):
            if buffer.writes & addresses:
                buffer.emptied.wait(self._up)

    @contextmanager
    def on_device(self, lay_out: Callable[[Tensor], Sequence[Copy]]) -> Iterator[Sequence[Copy]]:
        """Work that the block queues sees the host's data in the buffer that `lay_out` is given."""
        api, computing = self._api, self._api.current_stream(self._device)
        with self._lock:
            self._buffers.rotate()
            copies = lay_out((buffer := self._buffers[0]).memory)
            buffer.emptied.wait(self._up)
            with api.stream(self._up):
                for copy in (copy for copy in copies if copy.goes_up):
                    _copy(copy.device, copy.host)
            _order(api, self._up, computing)
            try:
                yield copies
                _order(api, computing, self._down)
                with api.stream(self._down):
                    for copy in (copy for copy in copies if copy.comes_back):
                        _copy(copy.host, copy.device)
            finally:
                buffer.emptied.record(self._down)
                buffer.writes = {copy.host.untyped_storage().data_ptr() for copy in copies}

    def now(self) -> Any:
        """An event for all that the current stream has queued."""
        event = self._api.Event()
        event.record(self._api.current_stream(self._device))
        return event

    def upload(self, target: Tensor, host: Tensor, free_since: Any = None) -> None:
        """It may begin at the event `free_since`, if nothing later has used `target`'s memory."""
        self.side.join()
        with self._lock:
            self.wait_for_writes({host.untyped_storage().data_ptr()})
            (free_since or self.now()).wait(self._up)
            with self._api.stream(self._up):
                _copy(target, host)
            _order(self._api, self._up, self._api.current_stream(self._device))

    def finish(self) -> None:
        for buffer in list(self._buffers):
            buffer.emptied.synchronize()


_TRANSFERS: weakref.WeakValueDictionary[torch.device, Transfers] = weakref.WeakValueDictionary()


def finish_transfers() -> None:
    """Host memory is ordinary memory to everyone else, so it must be whole when a step returns."""
    for transfers in list(_TRANSFERS.values()) if _TRANSFERS else ():
        transfers.finish()


class SideStream:
    """Runs work beside a backward pass, which waits only when too many gradients pile up."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, _device_api(device)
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
    pairs = [(x, _device_api(device).current_stream(device)) for x in streams]
    for other, current in (pairs := [pair for pair in pairs if pair[0] != pair[1]]):
        _order(_device_api(device), other, current)
    yield
    for other, current in pairs:
        _order(_device_api(device), current, other)


def await_download(grad: Tensor) -> None:
    """FSDP's CPU offload may call a hook while the gradient is still on its way to the host."""
    if type(grad) is Tensor and grad.is_cpu and not grad.is_sparse and grad.is_pinned():
        _device_api(None).current_stream(None).synchronize()


def new_stream(device: torch.device) -> Any:
    api = _device_api(device)
    return api.Stream(device) if device.type == "cuda" else api.Stream()


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def size_of(grad: Tensor) -> int:
    return (sparse_parts(grad)[1] if grad.is_sparse else grad).nbytes


def _order(api: Any, first: Any, then: Any) -> None:
    """What is queued on `then` from now on waits for all that is queued on `first`."""
    event = api.Event()
    event.record(first)
    event.wait(then)


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=True)
