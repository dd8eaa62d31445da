"""How a replacement is refused."""

import contextlib
import sys
from pathlib import Path

from leanstep._printing import Refusal, printable

_reason_file: Path | None = None


class NotReplaced(Refusal, ValueError):
    """The script would not train as it should with leanstep's optimizer."""


def end_script_on_refusal(reason_file: Path) -> None:
    """From now on, a refusal ends this process with one line, which is also written to the file."""
    global _reason_file
    _reason_file = reason_file


def refusal(message: str) -> BaseException:
    """The exception to raise.

    Under ``leanstep run`` it is one that ``except Exception`` does not catch, since a script that
    went on would train in a way that the user has not asked for.
    """
    if _reason_file is None:
        return NotReplaced(message)
    print(f"\nleanstep: {printable(message)}", file=sys.stderr, flush=True)
    with contextlib.suppress(OSError):  # a process on another machine has no such folder
        _reason_file.write_text(message, encoding="utf-8")
    return SystemExit(1)
