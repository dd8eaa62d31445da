"""Python in a process of its own, with packages that cannot share the tests' environment."""

import os
import subprocess
import sys

import pytest

from support import simulated_device
from support.pages import ROOT
from support.ranks import LOOPBACK
from support.simulated_device.timeline import FAULT_PREFIX


def python(*arguments, path=(), **variables):
    folders = [*path, ROOT / "tests", ROOT / "examples", os.environ.get("PYTHONPATH", ".")]
    changes = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "GLOO_SOCKET_IFNAME": LOOPBACK}
    environment = os.environ | changes | variables
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def on_simulated_gpu(*arguments):
    """Like `python`, with one simulated GPU. A race or an unplanned wait fails the test."""
    if reason := simulated_device.why_unavailable():
        pytest.skip(reason)
    variables = {"CUDA_VISIBLE_DEVICES": "0", "HF_HUB_OFFLINE": "1"}
    result = python(*arguments, path=[simulated_device.STARTUP], **variables)
    assert FAULT_PREFIX not in result.stderr, result.stderr
    return result


def installed(folder, *names):
    """Without their dependencies, which would replace torch."""
    flags = [
        "-q",
        "--no-deps",
        "--no-compile",
        "--ignore-requires-python",
        "-c",
        ROOT / "constraints.txt",
        "--target",
        folder,
    ]
    python("-m", "pip", "install", *flags, *names)
    return [folder]
