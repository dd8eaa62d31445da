"""Runs a command, and turns a refusal into one line and an exit status."""

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields

from _leanstep_command import Readers, build_parser
from leanstep._cli.bench import bench
from leanstep._cli.checkpoints.converting import convert
from leanstep._cli.checkpoints.exporting import export
from leanstep._cli.checkpoints.inspecting import inspect
from leanstep._cli.fit.command import Question, fit, memory_size
from leanstep._launcher.command import Command, run
from leanstep._launcher.compare.command import compare
from leanstep._launcher.values import setting
from leanstep._options.shared import read_moments
from leanstep._printing import Refusal, printable

# Exit statuses. The last two are what a shell reports for SIGINT and SIGPIPE.
REFUSED = 1
NOT_FINITE = 3
INTERRUPTED = 130
PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser(Readers(setting, memory_size, _moments)).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may not fit the output's encoding, which for a pipe on Windows is a code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _cleaning_up_when_stopped():
            status = _run_command(arguments)
        sys.stdout.flush()
    except Refusal as refusal:
        return _refuse(refusal)
    except MemoryError:
        print("leanstep: there is not enough memory", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python flushes once more at exit, which would fail
        # again unless the output goes nowhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    return status


@contextmanager
def _cleaning_up_when_stopped() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit` inside the block, so that clean-up code runs.

    By default they end Python at once, which would leave a partial file. A signal that is ignored
    or already has a handler is left alone.
    """
    numbers = []
    if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                numbers.append(number)
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _refuse(refusal: Refusal) -> int:
    line = " ".join(str(refusal).splitlines())
    print(f"leanstep: {printable(line)}", file=sys.stderr)
    return REFUSED


def _users_command(arguments: argparse.Namespace) -> Command:
    """The script or program that ``run`` or ``compare`` is to start."""
    # A "--" before the script ends our options. One after it is the script's own.
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        arguments.parser.error("the following arguments are required: COMMAND")
    options = dict(arguments.set)
    return Command.checked(
        words, arguments.m, arguments.optimizer, options, arguments.replace, arguments.cast
    )


def _run_command(arguments: argparse.Namespace) -> int:
    """Do the command, and return its exit status."""
    if arguments.command == "run":
        return run(_users_command(arguments))
    if arguments.command == "compare":
        return compare(_users_command(arguments), arguments.steps, arguments.json)
    if arguments.command == "bench":
        bench(arguments.device, arguments.millions, arguments.rounds, arguments.threads)
    elif arguments.command == "fit":
        asked = {field.name: getattr(arguments, field.name) for field in fields(Question)}
        fit(Question(**asked), arguments.json)
    elif arguments.command == "convert":
        convert(
            arguments.source,
            arguments.target,
            arguments.moments,
            bool(arguments.to),
            arguments.weights,
        )
    elif arguments.command == "export":
        export(
            arguments.source, arguments.target, arguments.weights, arguments.in_order, arguments.ema
        )
    else:
        is_finite = inspect(arguments.file, arguments.tensors)
        if not is_finite:
            return NOT_FINITE
    return 0


def _moments(text: str) -> tuple[str, str]:
    """Parse the argument of ``--moments``, which is one format or FIRST,SECOND."""
    text = text.lower()
    try:
        return read_moments(text.split(",") if "," in text else text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
