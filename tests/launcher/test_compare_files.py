"""A run of `leanstep compare` leaves the user's checkpoints as they are, whatever their names."""

import os
import pickle
import shutil
import tarfile
import time
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch

from leanstep._launcher.compare.saving import SavingGuard
from leanstep._launcher.patches import Patches

USERS = ["last.pt", "latest", "weights.npz"]
CONTENT = b"PK\x03\x04 and the rest of the user's checkpoint"


class Ended(BaseException):
    pass


def end_run():
    raise Ended


def guarded(script, has_stepped, end_run=end_run):
    """Run the function under a guard, and return the names of the files that it leaves."""
    for name in USERS:
        Path(name).write_bytes(CONTENT)
        os.utime(name, (0, 0))
    to_remove = []
    try:
        with Patches() as patches:
            SavingGuard(patches, time.time() - 9, lambda: has_stepped, end_run, to_remove.append)
            script()
    finally:
        assert all(Path(name).read_bytes() == CONTENT for name in USERS)
    return {path.name for path in Path.cwd().iterdir() if path not in to_remove} - set(USERS)


def save_through_file(name):
    with open(name, "wb") as file:
        torch.save({"optimizer": {"param_groups": []}}, file)


def save_and_rename(name):
    save_through_file("unfinished")
    os.replace("unfinished", name)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_no_way_of_saving_overwrites_a_checkpoint_or_leaves_one(has_stepped):
    def script():
        torch.save(1, "last.pt")
        np.savez("weights.npz", torch.ones(3).numpy())
        Path("latest").write_bytes(pickle.dumps(1))
        with tarfile.open("latest", "w"):
            pass
        for name in ("latest", "new"):
            save_through_file(name)
        Path("log.txt").write_text("a log is written")

    assert guarded(script, has_stepped) == {"log.txt"}


def test_before_the_first_step_caches_are_written_and_checkpoints_are_not_kept():
    def script():
        torch.save([1], "cache.pt")
        assert torch.load("cache.pt") == [1]
        for name in ("latest", "first.pt"):
            save_and_rename(name)
        assert "optimizer" in torch.load("first.pt")

    assert guarded(script, has_stepped=False) == {"cache.pt"}


@pytest.mark.parametrize(
    "script",
    [
        lambda: save_and_rename("latest"),
        lambda: os.rename("latest", "previous"),
        lambda: os.remove("latest"),
        lambda: remove("latest"),
        lambda: Path("latest").unlink(),
        lambda: Path("latest").rename("previous"),
        lambda: (torch.save(1, "epoch.pt"), shutil.copyfile("epoch.pt", "last.pt")),
        lambda: (torch.save(1, "last.pt"), torch.load("last.pt")),
    ],
)
def test_the_run_ends_where_the_script_goes_on_to_use_checkpoints(script):
    with pytest.raises(Ended):
        guarded(script, has_stepped=True)


def test_a_process_that_cannot_end_the_run_removes_nothing():
    guarded(lambda: os.remove("last.pt"), has_stepped=True, end_run=lambda: None)
