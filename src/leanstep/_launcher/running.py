"""``leanstep run``."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from leanstep._launcher.session import Request, Session
from leanstep._launcher.startup.sitecustomize import (
    VARIABLE,
    pass_on,
    reach_new_processes,
    why_unreached,
)
from leanstep._launcher.values import read_setting
from leanstep._optimizer import registry
from leanstep._optimizer.building import adams_eps, framework_options
from leanstep._printing import Refusal

_SCRIPTS_OWN = ("lr", "betas", "weight_decay", "loss_scale", "adam_eps")
_RESETS_THE_PATH = re.compile(rb"^[^#\n]*\bPYTHONPATH=(?![^\n]*\$\{?PYTHONPATH)", re.MULTILINE)
_LONGEST_SHELL_SCRIPT = 1 << 16


def setting(text: str) -> tuple[str, Any]:
    try:
        return read_setting(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(
    command: Sequence[str],
    is_module: bool,
    name: str | None,
    options: Mapping[str, Any],
    replaced: Sequence[str],
) -> None:
    """A Python script or module runs in this process, and any other program in its own."""
    script, path = command[0], Path(command[0])
    is_python = is_module or (path / "__main__.py").exists() or path.suffix in (".py", ".pyz")
    is_python = is_python or (path.is_file() and not os.access(path, os.X_OK))
    with contextlib.ExitStack() as undo:
        undo.callback(vars(sys).update, argv=sys.argv, path=sys.path)
        first = path.resolve().parent if is_python and not is_module else Path.cwd()
        sys.argv, sys.path = list(command), [str(first), *sys.path]
        _check_options(name, options)  # a class of the user's may lie beside the script
        marker = Path(undo.enter_context(tempfile.TemporaryDirectory()), "replaced")
        named = dict(_named_class(text, name, path.stem) for text in replaced)
        undo.enter_context(_passed_on(request := Request(name, options, named, str(marker))))
        try:
            if is_python:
                with Session(request):
                    _execute(script, is_module)
            else:
                _launch(command)
        except SystemExit as stop:
            if stop.code:
                raise
        if not marker.exists():
            raise Refusal(f"{script} never asked for an optimizer that leanstep replaces")


def _named_class(text: str, name: str | None, script: str) -> tuple[str, str]:
    path, _, own = (part.strip() for part in text.partition("="))
    module, _, kind = path.rpartition(".")
    if not (module and all(map(str.isidentifier, path.split(".")))):
        raise Refusal(f"--replace takes MODULE.CLASS or MODULE.CLASS=NAME, not {text!r}")
    try:
        registry.find_optimizer(own := own or name or kind)
    except ValueError as error:
        raise Refusal(f"--replace {path}=NAME: {error}") from None
    return f"__main__.{kind}" if module == script else path, own


def _check_options(name: str | None, options: Mapping[str, Any]) -> None:
    """Before the script loads a model. Until it asks, any of the optimizers may be meant."""
    try:
        registry.find_optimizer(name or "adamw")
    except ValueError as error:
        raise Refusal(f"--optimizer: {error}") from None
    for key in options.keys() & {*_SCRIPTS_OWN, adams_eps(name or "adamw")}:
        raise Refusal(f"{key} comes from the script; set it there")
    errors = {}
    for candidate in [name] if name else registry.names():
        try:
            own = framework_options(candidate, {}, options)
            registry.find_optimizer(candidate)([{"params": []}], **own)
        except (TypeError, ValueError) as error:
            errors[candidate] = error
        else:
            return
    raise Refusal(f"--set: {errors[name or 'adamw']}")


@contextlib.contextmanager
def _passed_on(request: Request) -> Iterator[None]:
    """To every Python process that starts meanwhile."""
    before = {key: os.environ[key] for key in (VARIABLE, "PYTHONPATH") if key in os.environ}
    os.environ[VARIABLE] = json.dumps(request)
    pass_on(os.environ, os.environ[VARIABLE])
    reach_new_processes()
    try:
        yield
    finally:
        for key in (VARIABLE, "PYTHONPATH"):
            os.environ.pop(key, None)
        os.environ.update(before)


def _execute(script: str, is_module: bool) -> None:
    """As ``python SCRIPT`` or ``python -m SCRIPT`` would."""
    if not is_module:
        if not Path(script).exists():
            raise Refusal(f"there is no script {script}; a module needs -m")
        runpy.run_path(os.path.abspath(script), run_name="__main__")
        return
    try:
        found = importlib.util.find_spec(script)
    except ImportError as error:
        raise Refusal(f"cannot import {script}: {error}") from None
    if found is None:
        raise Refusal(f"there is no module {script}")
    runpy.run_module(script, run_name="__main__", alter_sys=True)


def _launch(command: Sequence[str]) -> None:
    """As a shell would."""
    if (program := shutil.which(command[0]) or shutil.which(f"./{command[0]}")) is None:
        raise Refusal(f"there is no script or program {command[0]}; a module needs -m")
    if reason := why_unreached(command) or _why_shell_hides(program, command):
        raise Refusal(f"cannot reach {command[0]}: {reason}")
    try:
        process = subprocess.Popen([program, *command[1:]])
    except OSError as error:
        raise Refusal(f"cannot start {command[0]}: {error.strerror}") from None
    # Ctrl-C reaches the program by itself. A scheduler signals only this process.
    passed = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")]
    before = {x: signal.signal(x, lambda number, _: process.send_signal(number)) for x in passed}
    before[signal.SIGINT] = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        status = process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    sys.exit(status if status >= 0 else 128 - status)


def _why_shell_hides(program: str, command: Sequence[str]) -> str | None:
    texts = [os.fsencode(" ".join(command))]
    for path in (Path(word) for word in (program, *command[1:2]) if os.path.isfile(word)):
        with path.open("rb") as file:
            text = file.read(_LONGEST_SHELL_SCRIPT)
        texts += [text] * bool(path.suffix == ".sh" or re.match(rb"#!.*sh\b", text))
    if any(map(_RESETS_THE_PATH.search, texts)):
        return "it replaces PYTHONPATH; add :$PYTHONPATH there, or put `leanstep run` after it"
    return None
