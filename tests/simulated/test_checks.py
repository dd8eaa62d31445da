"""The checks that a real GPU takes, on the simulated one, and faults that it must notice."""

import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import gpu_ranks
from support.common import make_weights, train
from support.gpu_checks import CHECKS
from support.ranks import on_simulated_ranks
from support.simulated_device import timeline

import leanstep
from leanstep._backends.triton_kernels import launch
from leanstep._offload import outbox, transfers
from leanstep._optimizer import stepping as core

GPU = torch.device("cuda", 0)

# The first runs below. The others are about sizes that only a real GPU takes in seconds.
NOT_HERE = ("Two ranks on one device", "A large matrix under Muon", "Past 2^31 elements")
SLOW = pytest.mark.slow(reason="each simulated operation takes a tenth of a millisecond")


@pytest.mark.load_bytes(None)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[SLOW] if name == "Many offloaded tensors" else [])
        for name in CHECKS
        if name not in NOT_HERE
    ],
)
def test_no_race_and_no_unplanned_wait(gpu, name):
    CHECKS[name](GPU)


def resumed_shards(folder, name, options):
    device = torch.device("cuda", dist.get_rank())
    gpu_ranks.resumed_shards_follow_one_process(device, folder, name, options)


@pytest.mark.parametrize(("name", "options"), gpu_ranks.SHARDED, ids=str)
def test_fsdp2_on_two_ranks(name, options):
    with tempfile.TemporaryDirectory() as folder:
        on_simulated_ranks(2, resumed_shards, folder, name, options, load_bytes=1 << 16)


def qadams_replicas(bits):
    gpu_ranks.qadams_replicas_agree(torch.device("cuda", dist.get_rank()), bits)


@pytest.mark.parametrize("bits", [8, 1])
def test_qadam_on_two_ranks(bits):
    on_simulated_ranks(2, qadams_replicas, bits)


def ignoring_host_memory(self, region, reads, original=transfers.Transfers._hold_uploads):
    original(self, region, {})


def ignoring_the_ring(self, region, reads, original=transfers.Transfers._hold_uploads):
    original(self, range(0), reads)


def freeing_at_once(self):
    self._bytes -= self._waiting.popleft()[1]


def adding_on_the_side(self, *arguments, original=outbox.Outbox.put):
    results = []
    self.transfers.side.run(lambda: results.append(original(self, *arguments)), 0, arguments)
    return results[0]


def reading_a_norm(self, *arguments, original=outbox.Shipment.send, **named):
    original(self, *arguments, **named)
    self.results().tolist()


def never_uploading_again(self):
    return None if self._uploaded is None else self._unmoved


PLANTED = {
    "no wait for the host's memory to be written": (
        (transfers.Transfers, "_hold_uploads", ignoring_host_memory),
        "Offloaded gradients",
        "race of download",
    ),
    "no wait for a part of the ring": (
        (transfers.Transfers, "_hold_uploads", ignoring_the_ring),
        "Offload",
        "race of",
    ),
    "no wait before a gradient is freed": (
        (transfers.SideStream, "_release", freeing_at_once),
        "Offload, stepping equal layers in backward",
        "race of sweep",
    ),
    "no wait at the end of a step": ((core, "finish_transfers", lambda: None), "Offload", "equal"),
    "a gradient that is read beside its maker": (
        (outbox.Outbox, "put", adding_on_the_side),
        "Overwritten gradients, offloaded",
        "race of sweep",
    ),
    "a wait in the backward pass": (
        (outbox.Shipment, "send", reading_a_norm),
        "Offloaded gradients",
        "unplanned wait",
    ),
    "a stale table of jobs": (
        (launch._JobsOnDevice, "_common_moves", never_uploading_again),
        "Same bits: AdamW, fp32",
        "has been freed",
    ),
}


@pytest.mark.load_bytes(None)
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(gpu, fault):
    patch, check, expected = PLANTED[fault]
    found = []
    with mock.patch.object(*patch):
        try:
            CHECKS[check](GPU)
        except (AssertionError, RuntimeError) as error:
            found.append(str(error))
    torch.cuda.synchronize()
    found += timeline.FAULTS
    timeline.FAULTS.clear()
    assert any(expected in text for text in found), found


def test_the_cap_on_memory_raises_as_a_gpu_does(gpu):
    optimizer = leanstep.AdamW(make_weights([(256, 256)]))
    gradient = 256 * 256 * 4
    with gpu.capped(2 * gradient), pytest.raises(torch.OutOfMemoryError):
        train(optimizer, 1)  # which needs two moments beside the gradient
    assert not optimizer.state
