"""Runs the runs of ``leanstep compare`` in turn, and prints the result."""

import os
import sys
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from leanstep._launcher.choosing import Choice
from leanstep._launcher.command import Command
from leanstep._launcher.compare import report
from leanstep._launcher.compare.results import Run, distance
from leanstep._launcher.compare.running import run_once
from leanstep._launcher.compare.verdict import Verdict, judge
from leanstep._printing import Refusal, printable

_DIFFERS = 3
_STOCK, _OURS = "the script's own optimizer", "leanstep's optimizer"
_FORMAT_OPTIONS = ("moments", "fp32_moments", "master_bits")


def compare(command: Command, steps: int, json_path: Path | None) -> int:
    """Compare the runs, and return the command's exit status."""
    if json_path and (json_path.is_dir() or not os.access(json_path.parent, os.W_OK)):
        raise Refusal(f"cannot write {json_path}")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if os.environ["LOCAL_RANK"] != "0":
            return 0
        command = _with_own_ranks(command)

    # leanstep goes first, since it refuses a script that takes no steps of its own to count.
    ours = _checked(command, run_once(command, _OURS, command.choice, steps), _OURS)
    taken = ours.steps or steps
    stock = _checked(command, run_once(command, _STOCK, None, taken), _STOCK)
    # A run that has ended by itself may have changed its weights after the last step, as when it
    # loads its best ones. So it is repeated, and stopped at that step.
    if ours.steps and 0 < stock.steps < taken:
        taken = stock.steps
        stock = _checked(command, run_once(command, _STOCK, None, taken), _STOCK)
    if stock.steps and taken < steps:
        ours = _checked(command, run_once(command, _OURS, command.choice, taken), _OURS)

    found = None
    if stock.failure or ours.failure:
        verdict = Verdict(_out_of_memory(stock, ours))
    else:
        found = distance(stock, ours)
        exact = _with_its_formats(command.choice)
        bits = stock.ranks[0].coarsest_bits
        verdict = judge(
            stock,
            ours,
            found,
            partial(
                _control, command, "control of the formats", exact, taken, drops_master_bits=True
            ),
            partial(_control, command, "control of chance", None, taken, nudge_bits=bits),
        )
    text = verdict.text
    if taken < steps:
        text += f" The script ended, or went on to use checkpoints, after {taken} of {steps} steps."
    print(f"\n{report.as_table(stock, ours, found)}\n\n{textwrap.fill(text, 100)}")
    if json_path:
        json_path.write_text(report.as_json(stock, ours, found, verdict), encoding="utf-8")
    if ours.failure:
        return 1
    return _DIFFERS if verdict.differs else 0


def _checked(command: Command, run: Run, optimizer: str) -> Run:
    """The run, unless it has failed for another reason than memory."""
    if run.failure == "refused":
        raise Refusal(run.reason)
    if run.failure in ("failed", "no step"):
        _show_output(run)
        what = "failed" if run.failure == "failed" else "ended without a step"
        raise Refusal(f"{command.name} {what} with {optimizer}")
    return run


def _control(*args: Any, **kwargs: Any) -> Run:
    run = run_once(*args, **kwargs)
    if run.failure:
        _show_output(run)
    return run


def _show_output(run: Run) -> None:
    for line in run.reason.splitlines():
        print(printable(line), file=sys.stderr)


def _with_its_formats(choice: Choice) -> Choice:
    """The same choice with exact state, which is offloaded so that it fits wherever ours did."""
    options = {key: x for key, x in choice.options.items() if key not in _FORMAT_OPTIONS}
    exact = {"moments": "fp32", "master_bits": 32, "offload": True}
    return replace(choice, options=options | exact, weights=None)


def _out_of_memory(stock: Run, ours: Run) -> str:
    if stock.failure and ours.failure:
        return "Both runs ran out of memory. `leanstep fit` tells which options would fit."
    if stock.failure:
        return (
            "The script's own optimizer ran out of memory, and leanstep's did not. To compare "
            "their steps, use a smaller model or batch."
        )
    return "leanstep's optimizer ran out of memory, and the script's own did not."


def _with_own_ranks(command: Command) -> Command:
    """The command for ``torchrun -m leanstep compare``, whose first rank starts each run's own."""
    ranks = os.environ["LOCAL_WORLD_SIZE"]
    if ranks != os.environ["WORLD_SIZE"]:
        raise Refusal("on several machines, put `leanstep compare` before torchrun on each of them")
    for name in [name for name in os.environ if name.startswith("TORCHELASTIC_")]:
        del os.environ[name]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    return command._replace(words=[*torchrun, f"--nproc-per-node={ranks}", *command.words])
