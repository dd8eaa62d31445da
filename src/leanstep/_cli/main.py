"""Parses the command line, and turns a refusal into one line and an exit status."""

import argparse
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from leanstep._cli.bench import bench
from leanstep._cli.checkpoints.converting import convert
from leanstep._cli.checkpoints.exporting import export
from leanstep._cli.checkpoints.inspecting import inspect
from leanstep._cli.fit import fit, memory_size
from leanstep._formats.moments import MOMENT_FORMATS
from leanstep._launcher.command import Command, run
from leanstep._launcher.compare.command import compare
from leanstep._launcher.values import setting
from leanstep._optimizer import registry
from leanstep._options.shared import read_moments
from leanstep._printing import Refusal, printable
from leanstep._version import VERSION

# Exit statuses. The last two are what a shell reports for SIGINT and SIGPIPE.
REFUSED = 1
NOT_FINITE = 3
INTERRUPTED = 130
PIPE_CLOSED = 141

_CHECKPOINT = "a file written by torch.save, a distributed checkpoint, or a Trainer's folder"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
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
        fit(arguments.model, arguments.memory, arguments.ranks, arguments.optimizer)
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="leanstep",
        allow_abbrev=False,  # or a script's own argument could be taken for an ambiguous one
        description="Train with leanstep's optimizers, time them, and work on their checkpoints.",
    )
    parser.add_argument("--version", action="version", version=f"leanstep {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        has_script = name in ("run", "compare")
        return commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=not has_script
        )

    _add_run_arguments(command("run", "run an unedited training script or command with leanstep"))
    _add_compare_arguments(
        command("compare", "run a script for some steps with its own optimizer and with leanstep's")
    )
    _add_fit_arguments(command("fit", "tell which options fit a model into a device's memory"))
    _add_bench_arguments(command("bench", "time each setting beside torch, and show its memory"))
    _add_inspect_arguments(command("inspect", "show formats, bytes, steps and non-finite state"))
    _add_convert_arguments(
        command("convert", "store a checkpoint in today's format, with other moments, or for torch")
    )
    _add_export_arguments(command("export", "write the model at master precision, as safetensors"))
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--optimizer",
        metavar="NAME",
        help=f"{', '.join(registry.names())}, or package.module.Class (default: the kind that "
        "the script asks for)",
    )
    add(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of the optimizer, such as moments=int8; may be repeated",
    )
    add(
        "--replace",
        action="append",
        default=[],
        metavar="MODULE.CLASS[=NAME]",
        help="a further class to replace, if a trial finds its rule among leanstep's, or finds "
        "that it is NAME's; may be repeated",
    )
    add(
        "--weights",
        dest="cast",
        choices=["bf16"],
        help="keep in bf16, with master bits, the fp32 weights that autocast rounds anyway",
    )
    add("-m", action="store_true", help="COMMAND begins with a module, as for python -m")
    add(
        "words",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="a Python file, or a program such as trl or torchrun, and its arguments",
    )
    parser.set_defaults(parser=parser)


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=_positive(int), default=20, help="of each run (default: 20)")
    add("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    _add_run_arguments(parser)


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face folder or name; no weights are loaded")
    add("--memory", type=memory_size, required=True, help="of each device, such as 24GB")
    add("--ranks", type=_positive(int), default=1, help="that FSDP2 shards over (default: 1)")
    add("--optimizer", default="adamw", metavar="NAME", help="as for run (default: adamw)")


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="cpu", help="such as cuda or cuda:1 (default: cpu)")
    add("--millions", type=_positive(float), help="of parameters (default: distilgpt2's 82)")
    add("--rounds", type=_positive(int), default=10, help="timed steps of each (default: 10)")
    add("--threads", type=_positive(int), help="on the CPU (default: torch's choice)")


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="CHECKPOINT", help=_CHECKPOINT)
    add("--tensors", action="store_true", help="give each parameter a line")


def _add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    exclusive = parser.add_mutually_exclusive_group()
    add("source", type=Path, metavar="IN", help=_CHECKPOINT)
    add("target", type=Path, metavar="OUT", help="replaced only once it is whole; may be IN")
    exclusive.add_argument(
        "--to", choices=["torch"], help="state for torch's own class, with nothing of leanstep's"
    )
    exclusive.add_argument(
        "--moments",
        type=_moments,
        metavar="FORMAT",
        help=f"one of {', '.join(MOMENT_FORMATS)}, or FIRST,SECOND; SECOND may be factored",
    )
    add(
        "--weights",
        type=Path,
        metavar="FILE",
        help="the model's weights, to tell the shapes of int4 moments if IN has none",
    )


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="CHECKPOINT", help=_CHECKPOINT)
    add("target", type=Path, metavar="OUT", help="a .safetensors file; for a folder, a new folder")
    add("--ema", action="store_true", help="write the weight average instead")
    add("--weights", type=Path, metavar="FILE", help="the model's weights, if saved elsewhere")
    add(
        "--in-order",
        action="store_true",
        help="for state without names: each group had its parameters in the model's order",
    )


def _positive(kind: type[float]) -> Callable[[str], float]:
    """An argparse type for a finite `int` or `float` above zero."""

    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    positive_number.__name__ = kind.__name__  # argparse names the type in its errors
    return positive_number


def _moments(text: str) -> tuple[str, str]:
    """Parse the argument of ``--moments``, which is one format or FIRST,SECOND."""
    text = text.lower()
    try:
        return read_moments(text.split(",") if "," in text else text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
