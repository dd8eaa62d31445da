"""The arguments of the ``leanstep`` command, and its entry point.

This module is outside the package because that imports torch, which takes seconds. Help and
mistakes of usage are answered without it.
"""

import argparse
import math
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# Only the help shows these. A test keeps them equal to the package's own lists.
OPTIMIZER_NAMES = (
    "adafactor",
    "adam",
    "adamw",
    "adamwschedulefree",
    "ademamix",
    "lamb",
    "lion",
    "muon",
    "normuon",
    "prodigy",
    "qadam",
    "sgd",
    "stableadamw",
)
MOMENT_FORMATS = ("fp32", "bf16", "fp16", "int8", "int4")

_CHECKPOINT = "a file written by torch.save, a distributed checkpoint, or a Trainer's folder"


class Readers(NamedTuple):
    """The functions that read those values which only the package understands."""

    setting: Callable[[str], object] = str
    memory_size: Callable[[str], object] = str
    moments: Callable[[str], object] = str


def main() -> int:
    exit_on_help_or_mistake()
    from leanstep._cli.main import main as run_command

    return run_command()


def exit_on_help_or_mistake() -> None:
    build_parser(Readers()).parse_args()


def exit_early_under_python_m() -> None:
    """`exit_on_help_or_mistake`, if the module that ``python -m`` is looking for is leanstep."""
    module_option = sys.orig_argv[-len(sys.argv)]  # such as "leanstep" or "-umleanstep"
    if re.fullmatch(r"(-\w*m)?leanstep", module_option):
        exit_on_help_or_mistake()


def build_parser(readers: Readers) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="leanstep",
        allow_abbrev=False,  # or a script's own argument could be taken for an ambiguous one
        description="Train with leanstep's optimizers, time them, and work on their checkpoints.",
    )
    parser.add_argument("--version", action="version", version=f"leanstep {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        has_script = name in ("run", "compare")
        return commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=not has_script
        )

    run = command("run", "run an unedited training script or command with leanstep")
    _add_run_arguments(run, readers)
    compare = command(
        "compare", "run a script for some steps with its own optimizer and with leanstep's"
    )
    _add_compare_arguments(compare, readers)
    fit = command("fit", "tell which options fit a model into a device's memory")
    _add_fit_arguments(fit, readers)
    _add_bench_arguments(command("bench", "time each setting beside torch, and show its memory"))
    _add_inspect_arguments(command("inspect", "show formats, bytes, steps and non-finite state"))
    convert = command(
        "convert", "store a checkpoint in the current format, with other moments, or for torch"
    )
    _add_convert_arguments(convert, readers)
    _add_export_arguments(command("export", "write the model at master precision, as safetensors"))
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser, readers: Readers) -> None:
    add = parser.add_argument
    add(
        "--optimizer",
        metavar="NAME",
        help=f"{', '.join(OPTIMIZER_NAMES)}, or package.module.Class (default: the kind that "
        "the script asks for)",
    )
    add(
        "--set",
        type=readers.setting,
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


def _add_compare_arguments(parser: argparse.ArgumentParser, readers: Readers) -> None:
    add = parser.add_argument
    add("--steps", type=_positive(int), default=20, help="of each run (default: 20)")
    add("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    _add_run_arguments(parser, readers)


def _add_fit_arguments(parser: argparse.ArgumentParser, readers: Readers) -> None:
    add = parser.add_argument
    add("source", metavar="MODEL", help="a Hugging Face folder or name; no weights are loaded")
    add("--memory", type=readers.memory_size, required=True, help="of each device, such as 24GB")
    add("--ranks", type=_positive(int), default=1, help="that FSDP2 shards over (default: 1)")
    add("--optimizer", default="adamw", metavar="NAME", help="as for run (default: adamw)")
    add("--tokens", type=_positive(int), metavar="N", help="in a sequence; adds the activations")
    add("--batch-size", type=_positive(int), default=1, metavar="N", help="of a rank (default: 1)")
    add("--lora", type=_positive(int), metavar="RANK", help="train an adapter on the linear layers")
    add("--load-in-4bit", action="store_true", help="store those layers in 4 bits, as QLoRA does")
    add("--json", action="store_true", help="print the figures as JSON")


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


def _add_convert_arguments(parser: argparse.ArgumentParser, readers: Readers) -> None:
    add = parser.add_argument
    exclusive = parser.add_mutually_exclusive_group()
    add("source", type=Path, metavar="IN", help=_CHECKPOINT)
    add("target", type=Path, metavar="OUT", help="replaced only once it is whole; may be IN")
    exclusive.add_argument(
        "--to", choices=["torch"], help="state for torch's own class, with nothing of leanstep's"
    )
    exclusive.add_argument(
        "--moments",
        type=readers.moments,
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


def _version() -> str:
    file = Path(__file__).with_name("leanstep") / "_version.py"
    return str(runpy.run_path(str(file))["VERSION"])
