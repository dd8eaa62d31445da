"""Starts one run of a comparison, shows its progress, and ends it."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from leanstep._launcher import supervising
from leanstep._launcher.choosing import Choice
from leanstep._launcher.command import Command
from leanstep._launcher.compare.results import RankResult, Run
from leanstep._launcher.request import Request

_OUT_OF_MEMORY = re.compile(
    r"(error|exception)\b.*(out of memory|allocate memory|ALLOC_FAILED)|MemoryError|bad_alloc|"
    r"\(SIGKILL\)|signal SIGKILL",
    re.IGNORECASE,
)
_LOG_BYTES = 1 << 16
_LOG_LINES = 80
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 30
"""How long the other ranks may take once one has ended its run. They may be waiting for it."""


def run_once(
    command: Command,
    title: str,
    choice: Choice | None,
    steps: int,
    nudge_bits: int | None = None,
    drops_master_bits: bool = False,
) -> Run:
    """Run the command for so many steps. Without a `choice`, it keeps its own optimizer."""
    comparison = {
        "steps": steps,
        "nudge_bits": nudge_bits,
        "drops_master_bits": drops_master_bits,
        "began": time.time(),
        "command_pid": os.getpid(),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        request = Request(choice, name, comparison)
        environment = {"PYTHONHASHSEED": "0", "WANDB_MODE": "disabled"}
        environment |= command.environment(request)
        with (folder / "log").open("wb") as log:
            process = supervising.start(
                command.words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            status = _follow(process, folder, _Progress(title, steps))
        finally:
            _kill_all(process)
            _remove_new_checkpoints(folder)
        ranks = _results(folder)
        output = _end_of(folder / "log")
        if request.refusal.exists():
            return Run([], "refused", request.refusal.read_text(encoding="utf-8"))
    was_killed = status in (-9, 128 + 9)  # which is what Linux does when its memory runs out
    if was_killed or (status and _OUT_OF_MEMORY.search(output)):
        return Run([], "out of memory", output)
    if status:
        return Run([], "failed", output)
    return Run(ranks) if ranks else Run([], "no step", output)


class _Progress:
    """One line that is rewritten on a terminal. Elsewhere, a line for each quarter of the run."""

    def __init__(self, title: str, steps: int) -> None:
        self._title = title
        self._steps = steps
        self._shown = -1
        self.show(0)

    def show(self, step: int) -> None:
        is_terminal = sys.stderr.isatty()
        place = step if is_terminal else 4 * step // self._steps
        if place > self._shown:
            self._shown = place
            state = f"step {step} of {self._steps}" if step else "starting"
            line = f"{self._title}: {state}"
            print(f"\r{line}" if is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if sys.stderr.isatty():
            print(file=sys.stderr)


def _follow(process: subprocess.Popen[bytes], folder: Path, progress: _Progress) -> int | None:
    """Wait for the process's exit status, or for the results of all its ranks."""
    deadline = None
    with contextlib.closing(progress):
        while True:
            status = process.poll()
            with contextlib.suppress(OSError, ValueError):  # it is absent, or being written
                progress.show(int((folder / "progress").read_text()))
            if status is not None:
                return status
            waiting = list(folder.glob("waiting-*"))
            if waiting:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                results = _results(folder)
                if len(results) >= results[0].ranks or time.monotonic() > deadline:
                    return None
            time.sleep(_POLL_SECONDS)


def _results(folder: Path) -> list[RankResult]:
    paths = sorted(folder.glob("rank-*"), key=lambda path: int(path.name.partition("-")[2]))
    return [pickle.loads(path.read_bytes()) for path in paths]


def _kill_all(process: subprocess.Popen[Any]) -> None:
    """End the run without notice, so that no handler saves and no shell script goes on."""
    if process.poll() is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        members = [root, *root.children(recursive=True)]
        for member in members:
            with contextlib.suppress(psutil.Error):
                # multiprocessing's tracker frees the others' semaphores, and then ends by itself.
                if "resource_tracker" not in " ".join(member.cmdline()):
                    member.kill()
    process.wait()


def _remove_new_checkpoints(folder: Path) -> None:
    """Remove the files that the run's processes have listed, lest the next run resume from one."""
    for listing in folder.glob("to-remove-*"):
        for path in listing.read_bytes().split(b"\0")[:-1]:
            with contextlib.suppress(OSError):
                os.remove(path)


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, os.path.getsize(log) - _LOG_BYTES))
        text = file.read().decode(errors="replace")
    return "\n".join(text.splitlines()[-_LOG_LINES:])
