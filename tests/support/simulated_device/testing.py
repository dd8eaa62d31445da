"""Runs tests on the simulated devices. That takes a process of its own, which `ranks` keeps."""

import gc
import sys
from contextlib import nullcontext
from unittest import mock

import torch

from leanstep._torch import host_memory, pinned
from support import common
from support.gpu_checks import small_transfers
from support.simulated_device import memory, timeline
from support.simulated_device.timeline import COUNTS

LOAD_BYTES = 1 << 13


class Gpu:
    """What the fixture `gpu` gives a test: the traffic since the test began, and the memory."""

    pinned = memory.REGISTERED
    capped = staticmethod(memory.capped)

    @staticmethod
    def host_with_room(size):
        """Inside, the host has so many bytes to spare, less what is pinned from then on."""
        free = size + pinned._LEFT_FREE + sum(memory.REGISTERED.values())
        return mock.patch.object(
            host_memory, "available_bytes", lambda: free - sum(memory.REGISTERED.values())
        )

    @property
    def up(self):
        return COUNTS["upload bytes"]

    @property
    def down(self):
        return COUNTS["download bytes"]

    @property
    def copied(self):
        return self.up + self.down

    def copied_of(self, tensors):
        """The part of `copied` that belongs to the slabs of these tensors."""
        blocks = {memory.find_block(x.data_ptr())[0] for x in tensors if x.is_cpu}
        return sum(COUNTS["bytes of block", block] for block in blocks)

    @property
    def copies(self):
        """How many have crossed the link, those of tables and numbers included."""
        return COUNTS["upload"] + COUNTS["download"] + self.small_copies

    @property
    def small_copies(self):
        return COUNTS["small upload"] + COUNTS["small download"]

    @property
    def waits(self):
        return timeline.WAITS.total()


def checked(function, *args, load_bytes=LOAD_BYTES, **kwargs):
    """Call a function with the suite's tensors on the GPU. A race or an unplanned wait fails it.

    Loads are as small as the tensors of tests, unless `load_bytes` is None.
    """
    gc.collect()  # so that what earlier tests have pinned is gone
    gc.freeze()
    for counter in (timeline.FAULTS, timeline.WAITS, COUNTS):
        counter.clear()
    with (
        mock.patch.object(common, "DEVICE", torch.device("cuda", torch.cuda.current_device())),
        small_transfers(load_bytes) if load_bytes else nullcontext(),
    ):
        result = function(*args, **kwargs)
    if "coverage" in sys.modules and (measuring := sys.modules["coverage"].Coverage.current()):
        measuring.save()  # since this process will be killed
    assert not timeline.FAULTS, "\n".join(timeline.FAULTS)
    return result
