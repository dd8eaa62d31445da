"""``leanstep run``: checks the options, and starts the user's script or program."""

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

_SET_BY_THE_SCRIPT = ("lr", "betas", "weight_decay", "loss_scale", "adam_eps")
_RESETS_THE_PATH = re.compile(rb"^[^#\n]*\bPYTHONPATH=(?![^\n]*\$\{?PYTHONPATH)", re.MULTILINE)
"""Matches a line of shell that assigns PYTHONPATH without keeping its old value."""
_LONGEST_SHELL_SCRIPT = 1 << 16
_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def setting(text: str) -> tuple[str, Any]:
    """Parse the argument of ``--set`` for argparse."""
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
    """Run a command, and replace the optimizers that it builds.

    A Python script or module runs in this process. Any other program gets a process of its own.

    Args:
        command: The script, module or program, followed by its arguments.
        is_module: Whether ``-m`` was given.
        name: The value of ``--optimizer``.
        options: The values of ``--set``.
        replaced: The values of ``--replace``.
    """
    script = command[0]
    path = Path(script)
    is_python = is_module or _is_python_script(path)
    with contextlib.ExitStack() as undo:
        undo.callback(vars(sys).update, argv=sys.argv, path=sys.path)
        import_folder = path.resolve().parent if is_python and not is_module else Path.cwd()
        sys.argv = list(command)
        sys.path = [str(import_folder), *sys.path]
        # This needs the new `sys.path`, since `name` may be a class that lies beside the script.
        _check_options(name, options)
        marker = Path(undo.enter_context(tempfile.TemporaryDirectory()), "replaced")
        named = dict(_read_replacement(text, name, path.stem) for text in replaced)
        request = Request(name, options, named, str(marker))
        undo.enter_context(_passing_on(request))
        try:
            if is_python:
                with Session(request):
                    _run_python(script, is_module)
            else:
                _run_program(command)
        except SystemExit as stop:
            if stop.code:
                raise
        if not marker.exists():
            raise Refusal(f"{script} never asked for an optimizer that leanstep replaces")


def _is_python_script(path: Path) -> bool:
    """Whether Python should run this path. A file that is not executable is taken for a script."""
    if (path / "__main__.py").exists() or path.suffix in (".py", ".pyz"):
        return True
    return path.is_file() and not os.access(path, os.X_OK)


def _read_replacement(text: str, name: str | None, script_module: str) -> tuple[str, str]:
    """Parse ``MODULE.CLASS[=NAME]`` into the class's path and the name of leanstep's optimizer.

    Without NAME, the value of ``--optimizer`` is taken, or else the name of the class.
    """
    path, _, replacement = (part.strip() for part in text.partition("="))
    module, _, class_name = path.rpartition(".")
    if not (module and all(map(str.isidentifier, path.split(".")))):
        raise Refusal(f"--replace takes MODULE.CLASS or MODULE.CLASS=NAME, not {text!r}")
    replacement = replacement or name or class_name
    try:
        registry.find_optimizer(replacement)
    except ValueError as error:
        raise Refusal(f"--replace {path}=NAME: {error}") from None
    if module == script_module:  # the script will run under the name `__main__`
        path = f"__main__.{class_name}"
    return path, replacement


def _check_options(name: str | None, options: Mapping[str, Any]) -> None:
    """Refuse bad options now, before the script spends time loading a model.

    Without a `name`, the script may ask for any optimizer, so it is enough that one accepts them.
    """
    likely_name = name or "adamw"
    try:
        registry.find_optimizer(likely_name)
    except ValueError as error:
        raise Refusal(f"--optimizer: {error}") from None
    conflicts = options.keys() & {*_SET_BY_THE_SCRIPT, adams_eps(likely_name)}
    if conflicts:
        key = next(iter(conflicts))
        raise Refusal(f"{key} comes from the script; set it there")
    candidates = [name] if name else registry.names()
    errors = {}
    for candidate in candidates:
        try:
            arguments = framework_options(candidate, {}, options)
            registry.find_optimizer(candidate)([{"params": []}], **arguments)
        except (TypeError, ValueError) as error:
            errors[candidate] = error
        else:
            return
    raise Refusal(f"--set: {errors[likely_name]}")


@contextlib.contextmanager
def _passing_on(request: Request) -> Iterator[None]:
    """Pass the request to every Python process that starts inside the block."""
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


def _run_python(script: str, is_module: bool) -> None:
    """Run a script in this process, as ``python SCRIPT`` or ``python -m SCRIPT`` would."""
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


def _run_program(command: Sequence[str]) -> None:
    """Run a program as a shell would, and exit with its status."""
    program = shutil.which(command[0]) or shutil.which(f"./{command[0]}")
    if program is None:
        raise Refusal(f"there is no script or program {command[0]}; a module needs -m")
    reason = why_unreached(command) or _why_shell_hides(program, command)
    if reason:
        raise Refusal(f"cannot reach {command[0]}: {reason}")
    try:
        process = subprocess.Popen([program, *command[1:]])
    except OSError as error:
        raise Refusal(f"cannot start {command[0]}: {error.strerror}") from None
    status = _wait_forwarding_signals(process)
    # A negative status is the signal that ended the program. Shells report 128 plus its number.
    sys.exit(status if status >= 0 else 128 - status)


def _wait_forwarding_signals(process: subprocess.Popen[bytes]) -> int:
    """Wait for the process to end, and return its status.

    A job scheduler signals only this process, so its signals are forwarded. Ctrl-C is ignored
    here, since the terminal sends it to the program too.
    """
    old_handlers = {}
    for number in signal.Signals:
        if number.name in _FORWARDED_SIGNALS:
            old_handlers[number] = signal.signal(number, lambda sent, _: process.send_signal(sent))
    old_handlers[signal.SIGINT] = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return process.wait()
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def _why_shell_hides(program: str, command: Sequence[str]) -> str | None:
    """Why shell code would hide leanstep from the Python that it starts, or None.

    It searches the command line, and the program and its first argument if they are shell scripts.
    """
    texts = [os.fsencode(" ".join(command))]
    for word in (program, *command[1:2]):
        if not os.path.isfile(word):
            continue
        path = Path(word)
        with path.open("rb") as file:
            text = file.read(_LONGEST_SHELL_SCRIPT)
        if path.suffix == ".sh" or re.match(rb"#!.*sh\b", text):
            texts.append(text)
    if any(map(_RESETS_THE_PATH.search, texts)):
        return "it replaces PYTHONPATH; add :$PYTHONPATH there, or put `leanstep run` after it"
    return None
