"""How a replacement is refused."""

import contextlib
import re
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


def in_users_terms(message: str) -> str:
    """The message as it is under the command, and elsewhere with keywords in place of flags."""
    if _reason_file is not None:
        return message
    message = re.sub(r"--replace ([\w.]*\w)(?![\w.=])", r'replace=["\1"]', message)
    message = re.sub(r"--set (\w+)=([a-z]\w*)", _as_keyword, message)
    message = message.replace("--weights bf16", 'weights="bf16"')
    return message.replace("--set ", "")


def _as_keyword(flag: re.Match[str]) -> str:
    name, value = flag.groups()
    return f"--set {name}=True" if value == "true" else f'--set {name}="{value}"'


def refusal(message: str) -> BaseException:
    """The exception to raise.

    Under ``leanstep run`` it is one that ``except Exception`` does not catch, since a script that
    went on would train in a way that the user has not asked for.
    """
    if _reason_file is None:
        return NotReplaced(in_users_terms(message))
    print(f"\nleanstep: {printable(message)}", file=sys.stderr, flush=True)
    with contextlib.suppress(OSError):  # a process on another machine has no such folder
        _reason_file.write_text(message, encoding="utf-8")
    return SystemExit(1)
