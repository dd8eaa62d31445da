"""The ``leanstep`` command in a process of its own, as users start it."""

import os
import shlex
import subprocess
import sys

from support.pages import ROOT
from support.ranks import LOOPBACK


def environment(**variables):
    folders = [ROOT / "tests", os.environ.get("PYTHONPATH", ".")]
    changes = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "GLOO_SOCKET_IFNAME": LOOPBACK}
    return os.environ | changes | {"PET_LOCAL_ADDR": "127.0.0.1"} | variables


def words(line):
    return [sys.executable, "-m", "leanstep", *shlex.split(line)]


def leanstep(line, status=0, **options):
    result = subprocess.run(
        words(line), env=environment(), capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result
