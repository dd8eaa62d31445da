"""The FSDP example survives a kill in the middle of a save, and resumes under torchrun."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import fsdp
import pytest
import torch
import torch.distributed as dist
from support.ranks import LOOPBACK, RankError, on_ranks
from torch.distributed.checkpoint import filesystem

RUN = ["--steps", "6", "--save-every", "2", "--checkpoints"]


def train(directory):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        fsdp.train(fsdp.parse([*RUN, str(directory)]), torch.device("cpu"))
    return output.getvalue()


def die_during_the_second_save(directory):
    write_item = filesystem._write_item

    def write_then_die(*args, **kwargs):
        result = write_item(*args, **kwargs)
        if dist.get_rank() == 1 and fsdp.finished_checkpoints(directory):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    with mock.patch.object(filesystem, "_write_item", write_then_die):
        train(directory)


def last_loss(output):
    return float(re.search(r"step 6: loss ([\d.]+)", output)[1])


@pytest.mark.slow
def test_a_killed_save_leaves_the_previous_checkpoint(tmp_path):
    undisturbed = on_ranks(3, train, tmp_path / "undisturbed")[0]
    directory = tmp_path / "killed"
    with pytest.raises(RankError):
        on_ranks(3, die_during_the_second_save, directory)
    assert sorted(path.name for path in directory.iterdir()) == ["step-000000002", "unfinished"]

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    resumed = subprocess.run(
        [*torchrun, *loopback, fsdp.__file__, *RUN, directory],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step 2 on 2 ranks" in resumed.stdout
    # The ranks round their shares of the gradient, so another count changes its last bits.
    assert last_loss(resumed.stdout) == pytest.approx(last_loss(undisturbed), abs=2e-3)
    assert [path.name for path in directory.iterdir()] == ["step-000000006"]
