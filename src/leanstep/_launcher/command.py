"""``leanstep run``: checks the options, and starts the user's script or program."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from _leanstep_startup import VARIABLE, interpreter_flags, why_unreached, with_request
from leanstep._launcher import supervising
from leanstep._launcher.choosing import Choice
from leanstep._launcher.request import Request, checked_choice
from leanstep._printing import Refusal


class Command(NamedTuple):
    """What the user wants to run, and with which optimizer."""

    name: str
    """The script, module or program, as the user typed it."""
    words: list[str]
    """The program to start, and its arguments."""
    choice: Choice

    @classmethod
    def checked(
        cls,
        typed: Sequence[str],
        is_module: bool,
        name: str | None,
        options: Mapping[str, Any],
        replaced: Sequence[str],
        weights: str | None,
    ) -> Command:
        """Refuse all that can be known to be wrong before anything runs.

        Args:
            typed: The script, module or program, followed by its arguments.
            is_module: Whether ``-m`` was given.
            name: The value of ``--optimizer``.
            options: The values of ``--set``.
            replaced: The values of ``--replace``.
            weights: The value of ``--weights``.
        """
        script = typed[0]
        path = Path(script)
        is_script = not is_module and _is_python_script(path)
        # `name` may be a class that lies beside the script.
        import_folder = path.resolve().parent if is_script else Path.cwd()
        with mock.patch.object(sys, "path", [str(import_folder), *sys.path]):
            choice = checked_choice(name, options, replaced, weights)
            if is_module:
                _refuse_missing_module(script)
        python = [sys.executable, *interpreter_flags(sys.orig_argv)]
        if is_module:
            return cls(script, [*python, "-m", *typed], choice)
        if is_script:
            if not path.exists():
                raise Refusal(f"there is no script {script}; a module needs -m")
            return cls(script, [*python, *typed], choice)
        program = shutil.which(script) or shutil.which(f"./{script}")
        if program is None:
            raise Refusal(f"there is no script or program {script}; a module needs -m")
        return cls(script, [program, *typed[1:]], choice)

    def environment(self, request: Request) -> dict[str, str]:
        """The environment in which every Python that the program starts gets the request."""
        environment = with_request({**os.environ, VARIABLE: request.to_json()}, "")
        reason = why_unreached(self.words, environment)
        if reason:
            raise Refusal(f"cannot reach {self.name}: {reason}")
        return environment

    def never_asked(self) -> Refusal:
        return Refusal(f"{self.name} never asked for an optimizer that leanstep replaces")


def run(command: Command) -> int:
    """Run a command in a process of its own, with its optimizers replaced. Returns its status."""
    with tempfile.TemporaryDirectory() as folder:
        if VARIABLE in os.environ:  # under another `leanstep run`, which also waits for word
            folder = Request.from_json(os.environ[VARIABLE]).folder
        request = Request(command.choice, folder)
        status = supervising.run_to_end(command.words, command.environment(request))
        has_replaced, has_refused = request.marker.exists(), request.refusal.exists()
    if status < 0:
        supervising.end_by_signal(-status)
    if status == 0 and has_refused:  # a shell script has gone on after it
        return 1
    if status == 0 and not has_replaced:
        raise command.never_asked()
    return status


def _is_python_script(path: Path) -> bool:
    """Whether Python should run this path. A file that is not executable is taken for a script."""
    if (path / "__main__.py").exists() or path.suffix in (".py", ".pyz"):
        return True
    return path.is_file() and not os.access(path, os.X_OK)


def _refuse_missing_module(name: str) -> None:
    """Only the outermost package is looked for, since finding more would import it here."""
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise Refusal(f"there is no module {package or name}")
