"""Python in a process of its own, with packages that cannot share the tests' environment."""

import os
import subprocess
import sys

from pages import ROOT
from ranks import LOOPBACK


def python(*arguments, path=()):
    folders = [*path, ROOT / "tests", ROOT / "examples", os.environ.get("PYTHONPATH", ".")]
    changes = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "GLOO_SOCKET_IFNAME": LOOPBACK}
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | changes, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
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
