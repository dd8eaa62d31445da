"""The streams and device buffers through which offloaded state passes.

Three buffers take turns, so that one is filled and one emptied while a kernel works on the third.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._compat import sparse_parts

BUFFER_BYTES = 64 << 20
WAITING_GRADIENT_BYTES = 256 << 20
_BUFFERS = 3
_device_api = torch.get_device_module


class Copy(NamedTuple):
    host: Tensor
    device: Tensor
    comes_back: bool


class _Buffer:
    def __init__(self, device: torch.device) -> None:
        self.memory = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        self.emptied = _device_api(device).Event()
        self.writes: set[int] = set()
        """The host tensors that it may still be writing to, by their addresses."""


class Transfers:
    """Those of one device, for all its optimizers. It lives as long as a launch uses it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, _device_api(device)
        self._buffers = deque(_Buffer(device) for _ in range(_BUFFERS))
        self._up, self._down = (new_stream(device) for _ in range(2))
        self._lock = threading.Lock()
        # The buffers' memory may have served work that is still queued.
        _order(self._api, self._api.current_stream(device), self._up)

    @staticmethod
    def of(device: torch.device) -> Transfers:
        return _TRANSFERS.get(device) or _TRANSFERS.setdefault(device, Transfers(device))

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
                for copy in copies:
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

    def finish(self) -> None:
        for buffer in list(self._buffers):
            buffer.emptied.synchronize()


_TRANSFERS: weakref.WeakValueDictionary[torch.device, Transfers] = weakref.WeakValueDictionary()


def finish_transfers() -> None:
    """Host memory is ordinary memory to everyone else, so it must be whole when a step returns."""
    for transfers in list(_TRANSFERS.values()) if _TRANSFERS else ():
        transfers.finish()


class SideStream:
    """Runs updates beside a backward pass, which waits only when too many gradients pile up."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, _device_api(device)
        self._stream = new_stream(device)
        self._waiting: deque[tuple[Any, Tensor, Any]] = deque()
        self._bytes = 0

    def run(self, update: Callable[[], object], grad: Tensor) -> None:
        """`grad` is kept until the stream that made it may use its memory again."""
        api, backward = self._api, self._api.current_stream(self._device)
        _order(api, backward, self._stream)
        try:
            with api.stream(self._stream):
                update()
        finally:
            self._waiting.append((api.Event(), grad, backward))
            self._waiting[-1][0].record(self._stream)
            self._bytes += _size(grad)
        while self._bytes > WAITING_GRADIENT_BYTES:
            done, oldest, its_stream = self._waiting.popleft()  # FSDP has hooks on two streams
            done.wait(its_stream)
            self._bytes -= _size(oldest)

    def finish(self) -> None:
        done = self._api.Event()
        done.record(self._stream)
        done.synchronize()
        self._waiting.clear()
        self._bytes = 0


def await_download(grad: Tensor) -> None:
    """FSDP's CPU offload may call a hook while the gradient is still on its way to the host."""
    if grad.is_cpu and grad.is_pinned():
        _device_api(None).current_stream(None).synchronize()


def new_stream(device: torch.device) -> Any:
    api = _device_api(device)
    return api.Stream(device) if device.type == "cuda" else api.Stream()


def _size(grad: Tensor) -> int:
    return (sparse_parts(grad)[1] if grad.is_sparse else grad).nbytes


def _order(api: Any, first: Any, then: Any) -> None:
    """What is queued on `then` from now on waits for all that is queued on `first`."""
    event = api.Event()
    event.record(first)
    event.wait(then)


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=True)
