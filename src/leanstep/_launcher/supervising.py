"""Runs a program as a child that behaves, to the outside, as if it were this process."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from leanstep._printing import Refusal

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SIGNALS = [number for number in signal.Signals if number.name in _PASSED_ON]


def start(command: Sequence[str], **options: object) -> "subprocess.Popen[bytes]":
    is_batch_file = sys.platform == "win32" and command[0].lower().endswith((".bat", ".cmd"))
    line = " ".join(map(_quoted_for_cmd, command)) if is_batch_file else command
    try:
        return subprocess.Popen(line, **options)  # type: ignore[call-overload,no-any-return]
    except OSError as error:
        raise Refusal(f"cannot start {command[0]}: {error.strerror}") from None


def _quoted_for_cmd(word: str) -> str:
    """A batch file's arguments pass through cmd.exe, which would act on a bare & or >."""
    if word and not re.search(r'[\s"&|<>^()]', word):
        return word
    trailing_backslashes = len(word) - len(word.rstrip("\\"))  # they would escape the last quote
    return '"' + word.replace('"', '""') + "\\" * trailing_backslashes + '"'


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the program's exit status, or the negative number of the signal that ended it."""
    if sys.platform == "win32":  # where every process of the console gets Ctrl-C
        with _handling([signal.SIGINT], lambda _: None):
            return start(command, env=environment).wait()
    with _witness() as tell:
        process = start(command, env=environment, close_fds=False)
        tell(process.pid)
        with _handling(_SIGNALS, tell):
            return process.wait()


def end_by_signal(number: int) -> NoReturn:
    """End this process as the program was ended, since shells and schedulers tell that apart."""
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)


@contextlib.contextmanager
def _witness() -> Iterator[Callable[[int], None]]:
    """Start witness.py, and give the function that writes a number to it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # which a new process inherits
    try:
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("witness.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def tell(number: int) -> None:
        with contextlib.suppress(BrokenPipeError):  # it has seen that the script has ended
            witness.stdin.write(b"%d\n" % number)  # type: ignore[union-attr]

    with witness:
        try:
            yield tell
        finally:
            witness.kill()


@contextlib.contextmanager
def _handling(numbers: Sequence[int], handle: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda sent, _: handle(sent)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
