"""The CPU stands in for a GPU whose copies run as late as its streams' waits allow."""

from collections import deque
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from leanstep._backends import pinned
from leanstep._runtime import transfers


class Stream:
    def __init__(self):
        self.queue, self.done = deque(), 0

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.queue.popleft()()


class Event:
    def __init__(self):
        self.stream, self.count = Stream(), 0

    def record(self, stream):
        self.stream, self.count = stream, stream.done + len(stream.queue)

    def synchronize(self):
        self.stream.run_until(self.count)

    def wait(self, stream):
        first, count = self.stream, self.count
        stream.queue.append(lambda: first.run_until(count))
        if not getattr(stream, "copies", False):  # kernels run at once
            stream.run_until(stream.done + len(stream.queue))


@contextmanager
def stand_in(buffer_bytes=1 << 13):
    """Gives the registered sizes by address, and the bytes copied: in all, up and down."""
    current, seen = [Stream()], SimpleNamespace(pinned={}, copied=0, up=0, down=0)

    @contextmanager
    def on(stream):
        current.append(stream)
        try:
            yield
        finally:
            current.pop()

    def copy(target, source):
        assert target.untyped_storage().data_ptr() != source.untyped_storage().data_ptr()
        seen.copied += source.nbytes
        goes_up = source.untyped_storage().data_ptr() in pinned._PINNED
        seen.up, seen.down = (
            seen.up + goes_up * source.nbytes,
            seen.down + (not goes_up) * source.nbytes,
        )
        current[-1].copies = True
        current[-1].queue.append(lambda: target.copy_(source))

    api = SimpleNamespace(
        Stream=Stream, Event=Event, stream=on, current_stream=lambda _: current[-1]
    )
    patches = [
        (transfers, "_device_api", lambda _: api),
        (transfers, "_copy", copy),
        (transfers, "BUFFER_BYTES", buffer_bytes),
        (transfers, "_TRANSFERS", type(transfers._TRANSFERS)()),
        (pinned, "has_own_memory", lambda device: device == torch.device("cpu")),
        (pinned, "_register", lambda at, size, _: seen.pinned.update({at: size})),
        (pinned, "_unregister", seen.pinned.pop),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield seen
