"""The checks of `gpu_checks.py`, on a GPU where there is one and interpreted everywhere."""

import subprocess
import sys

import pytest
import torch
from gpu_checks import CHECKS, CPU, NotHereError, past_32_bits
from pages import ROOT

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


def run(name, device):
    try:
        CHECKS[name](device)
    except NotHereError as reason:
        pytest.skip(str(reason))


@needs_gpu
@pytest.mark.parametrize("name", CHECKS)
def test_on_the_gpu(name):
    run(name, torch.device("cuda", 0))


@pytest.mark.parametrize("name", CHECKS)
def test_in_the_interpreter(name, interpreter):
    run(name, CPU)


def test_the_check_of_huge_tensors_at_a_small_size(interpreter):
    past_32_bits(CPU, limit=2**15)


def rehearsal(folder, *flags):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--interpret", "--out", folder / "a.md"]
    return subprocess.run([*command, *flags]).returncode, (folder / "a.md").read_text()


def test_the_gpu_command_goes_on_after_a_failure(tmp_path):
    pytest.importorskip("triton")
    status, page = rehearsal(
        tmp_path, "--only", "No such check", "Subnormal moments", "AdamW's step"
    )
    assert status == 1 and "| No such check | FAILED" in page
    assert "| Subnormal moments | passed" in page and "24 bits, over torch fused |" in page


@pytest.mark.slow(reason="it interprets every check again")
def test_the_gpu_commands_whole_rehearsal(tmp_path):
    status, page = rehearsal(tmp_path)
    assert status == 0 and all(f"| {name} |" in page for name in CHECKS)
    assert "Prodigy" in page.partition("## Other rules")[2] and "under the cap" in page
