"""Real gloo processes on loopback, kept alive from test to test.

    def check(scale):                    # at module level, so that other processes can import it
        return dist.get_rank() * scale

    def test_something():
        assert on_ranks(2, check, 10) == [0, 10]

Processes are forked from one that has imported torch, so only the first call is slow.
"""

import atexit
import io
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from support import simulated_device

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

_TIMEOUT = 300  # seconds; only a deadlock should reach it

_CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_CONTEXT.set_forkserver_preload(
    ["leanstep", "pytest", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"]
)


class RankError(AssertionError):
    """A rank raised, died or hung."""


def _send(pipe, value):
    # Plain pickling would move the tensors into shared memory.
    buffer = io.BytesIO()
    torch.save(value, buffer)
    pipe.send_bytes(buffer.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def _serve(rank, size, is_simulated, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    if is_simulated:
        simulated_device.install()
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if size > 1 or not is_simulated:
        backend, timeout = "nccl" if is_simulated else "gloo", timedelta(seconds=_TIMEOUT)
        dist.init_process_group(backend, f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        try:
            function, args, kwargs = _receive(pipe)
        except EOFError:
            return
        try:
            _send(pipe, (None, function(*args, **kwargs)))
        except BaseException:  # pytest's failures are not Exceptions
            _send(pipe, (traceback.format_exc(), None))


class _World:
    def __init__(self, size, is_simulated):
        self._directory = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (rank, size, is_simulated, f"{self._directory.name}/store", theirs)
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, args, kwargs):
        for pipe in self._pipes:
            _send(pipe, (function, args, kwargs))
        results, deadline = {}, time.monotonic() + _TIMEOUT
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise RankError(f"only ranks {sorted(results)} of {len(self._pipes)} finished")
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    failure, results[rank] = _receive(pipe)
                except EOFError:
                    failure = "the process died"
                if failure:
                    raise RankError(f"rank {rank} of {len(self._pipes)}: {failure}")
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._directory.cleanup()


_worlds = {}


def on_ranks(size, function, *args, **kwargs):
    """Call `function` on each of `size` ranks, and return their results in rank order."""
    return _run_in((size, False), function, args, kwargs)


def on_simulated_ranks(size, function, *args, **kwargs):
    """Like `on_ranks`, with a simulated GPU for each. A single rank has no process group.

    `simulated_device.testing.checked` makes the call.
    """
    import pytest

    from support.simulated_device.testing import checked

    if reason := simulated_device.why_unavailable():
        pytest.skip(reason)
    return _run_in((size, True), checked, (function, *args), kwargs)


def _run_in(kind, function, args, kwargs):
    if kind not in _worlds:
        _worlds[kind] = _World(*kind)
    try:
        return _worlds[kind].run(function, args, kwargs)
    except BaseException:
        _worlds.pop(kind).close()  # the other ranks may be stuck in a collective
        raise


@atexit.register
def close_worlds():
    while _worlds:
        _worlds.popitem()[1].close()
