"""The GPU's benchmarks, on the simulated device."""

import subprocess
import sys

import pytest
from support import simulated_device
from support.gpu_checks import CHECKS
from support.pages import ROOT
from support.processes import python
from support.simulated_device.timeline import FAULT_PREFIX

pytestmark = pytest.mark.skipif(
    bool(simulated_device.why_unavailable()), reason=str(simulated_device.why_unavailable())
)


def rehearsal(folder, *flags):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--simulate", "--out", folder / "a.md"]
    result = subprocess.run([*command, *flags], stderr=subprocess.PIPE, text=True)
    assert FAULT_PREFIX not in result.stderr, result.stderr
    return result.returncode, (folder / "a.md").read_text()


@pytest.mark.slow
def test_the_gpu_command_goes_on_after_a_failure(tmp_path):
    parts = ["No such check", "Subnormal moments", "AdamW's step", "Offloaded state"]
    status, page = rehearsal(tmp_path, "--only", *parts)
    assert status == 1 and "| No such check | FAILED" in page
    assert "| Subnormal moments | passed" in page and "24 bits, over torch fused |" in page
    assert page.count("Host bytes over the format's | 1 | <= 1.05 met") == 2


@pytest.mark.slow(reason="it runs every check again, each timing in a process of its own")
def test_the_gpu_commands_whole_rehearsal(tmp_path):
    status, page = rehearsal(tmp_path)
    missing = [name for name in CHECKS if f"| {name} | passed" not in page]
    assert status == 0 and missing == ["A large matrix under Muon", "Past 2^31 elements"]
    assert "Prodigy" in page.partition("## Other rules")[2] and "both offloads over none" in page


@pytest.mark.slow
def test_offload_meets_its_counted_and_modelled_targets():
    printed = python(ROOT / "benchmarks/offload_model.py", "--factor", "16").stdout
    assert printed.count(" met |") == 7 and "MISSED" not in printed
