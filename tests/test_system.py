"""What depends on the operating system: native code, threads, files and the command."""

import ctypes
import io
import json
import sys
import sysconfig
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.common import LEAN, assert_same_bits, assert_same_run, build_stored, train

import leanstep
from leanstep._backends import fingerprint
from leanstep._backends.cpu.threads import openmp_parallel
from leanstep._cli.main import main

JAPANESE = "学習"


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_tensors_are_checked_by_compiled_code():
    assert fingerprint.compiled_loop() is not None


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
@pytest.mark.parametrize("count", [3, 2])
def test_torchs_thread_pool_makes_one_call_on_each_thread(count):
    calls = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def note(argument):
        calls.append((threading.get_native_id(), argument))

    openmp_parallel()(ctypes.cast(note, ctypes.c_void_p).value, 2**40, count)
    assert len(set(calls)) == len(calls) == count
    assert {argument for _, argument in calls} == {2**40}


def test_threads_change_no_bit(monkeypatch):
    def run():
        return train(build_stored("AdamW", LEAN, "cpu", shapes=[(700, 300)]), 2)

    expected = run()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_same_run(run(), expected)


def save_run(path):
    model = torch.nn.Linear(128, 64, dtype=LEAN.dtype)
    optimizer = train(leanstep.AdamW(model.named_parameters(), **LEAN.options), 2)
    Path(path).parent.mkdir(exist_ok=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return model, optimizer


@pytest.mark.parametrize("change", ["--moments=fp32", "--to=torch"])
@pytest.mark.parametrize(
    ("source", "target", "written"),
    [
        ("run.pt", "run.pt", "run.pt"),
        ("run.pt", "other.pt", "other.pt"),
        ("folder", "folder", "folder/optimizer.pt"),
    ],
)
def test_convert_replaces_a_file_that_it_has_read(source, target, written, change):
    save_run("run.pt")
    save_run(written)
    if source == "folder":
        torch.save(torch.load(written)["model"], "folder/pytorch_model.bin")
    assert main(["convert", source, target, change]) == 0
    assert torch.load(written)["optimizer"]["state"][0]["exp_avg"].dtype == torch.float32


def test_names_that_the_outputs_encoding_lacks_are_escaped(monkeypatch):
    """On Windows, a pipe has the system's code page."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", output)
    model, optimizer = save_run(f"{JAPANESE}.pt")
    assert main(["inspect", f"{JAPANESE}.pt"]) == 0
    assert main(["convert", f"{JAPANESE}.pt", f"{JAPANESE}.pt", "--moments=bf16"]) == 0
    for _ in range(2):  # the second replaces the first's file
        assert main(["export", f"{JAPANESE}.pt", f"{JAPANESE}.safetensors"]) == 0
    assert rb"wrote \u5b66\u7fd2.safetensors" in output.buffer.getvalue()
    assert_same_bits(load_file(f"{JAPANESE}.safetensors"), dict(optimizer.master_state_dict(model)))


SCRIPT = """
import json, sys, torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
with open("seen.json", "w") as file:
    json.dump([hasattr(optimizer, "master_weight"), sys.argv[1:]], file)
"""


@pytest.mark.skipif(
    not Path(sysconfig.get_path("purelib"), "leanstep.pth").exists(),
    reason="leanstep is not installed, but only on the path",
)
def test_run_reaches_through_a_shell_script_that_sets_pythonpath():
    Path("train.py").write_text(SCRIPT)
    source = Path(leanstep.__file__).parents[1]
    if sys.platform == "win32":
        starter = Path("start.bat")
        starter.write_text(f'@set "PYTHONPATH={source}"\n@"{sys.executable}" train.py %*\n')
    else:
        starter = Path("start.sh")
        starter.write_text(f'#!/bin/sh\nPYTHONPATH="{source}" "{sys.executable}" train.py "$@"\n')
        starter.chmod(0o755)
    arguments = ["--rate=1", "two words", "R&D", "a>b"]
    assert main(["run", str(starter), *arguments]) == 0
    assert json.loads(Path("seen.json").read_text()) == [True, arguments]


@pytest.mark.skipif(sys.platform == "linux", reason="tests/launcher does this and more there")
def test_compare_gives_a_verdict():
    Path("train.py").write_text(SCRIPT)
    assert main(["compare", "--steps", "3", "--json", "result.json", "train.py"]) == 0
    result = json.loads(Path("result.json").read_text())
    assert result["steps"] == 3 and result["distance"] < 1e-3 and not result["differs"]
