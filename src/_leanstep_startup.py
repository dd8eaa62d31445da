"""Brings leanstep into the Python processes that ``leanstep run`` starts.

Python calls `start` as it starts up, through leanstep.pth, if the command's variable is set. This
module is outside the package because that imports torch, which must wait until the script does.
"""

import importlib
import inspect
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

VARIABLE = "LEANSTEP_RUN"
"""The environment variable that carries the command's options."""
_FOLDER = os.path.join(
    os.path.dirname(os.path.abspath(__file__)), "leanstep", "_launcher", "startup"
)
"""Its ``sitecustomize`` module reaches a Python that has no leanstep.pth."""


@cache  # both leanstep.pth and that module may call it
def start() -> None:
    """Arrange for a session to start when the program imports torch or leanstep."""
    from wrapt import register_post_import_hook, wrap_function_wrapper

    def join(_: object) -> None:
        importlib.import_module("leanstep._launcher.session").join()

    register_post_import_hook(join, "leanstep")
    register_post_import_hook(lambda _: importlib.import_module("leanstep"), "torch")
    # Inheritance is not enough, since launchers may build a new environment for their processes.
    wrap_function_wrapper("subprocess", "Popen.__init__", _start_process)
    wrap_function_wrapper("os", "execve", _start_process)  # `os.execvpe` and the like call it


def with_request(environment: Mapping[str, str], request: str) -> dict[str, str]:
    """A copy of an environment, in which every Python gets a request unless it has one already."""
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    other_paths = [path for path in paths if path and path != _FOLDER]
    return {
        VARIABLE: request,
        **environment,
        "PYTHONPATH": os.pathsep.join([_FOLDER, *other_paths]),
    }


def _start_process(start: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Call `start`, which is `Popen.__init__` or `os.execve`, with the request passed on."""
    call = inspect.signature(start).bind(*args, **kwargs)
    environment = call.arguments.get("env")
    if VARIABLE in os.environ and isinstance(environment, Mapping):
        decoded = {os.fsdecode(key): os.fsdecode(value) for key, value in environment.items()}
        call.arguments["env"] = with_request(decoded, os.environ[VARIABLE])
    return start(*call.args, **call.kwargs)


def why_unreached(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """Why the Python that this command starts would not call `start`, or None."""
    if not os.path.basename(command[0]).startswith("python"):
        return None
    flags = interpreter_flags(command)
    check = f"import sys; sys.exit({__name__!r} not in sys.modules)"
    if flags and subprocess.run([command[0], *flags, "-c", check], env=environment).returncode == 1:
        return f"python {' '.join(flags)} skips the start-up code that brings in leanstep"
    return None


def interpreter_flags(command: Sequence[str]) -> list[str]:
    """The words of a command that are options for Python itself."""
    flags: list[str] = []
    for word in command[1:]:
        is_value = bool(flags) and flags[-1] in ("-W", "-X")
        if not is_value and (not word.startswith("-") or word[1:2] in ("c", "m", "-", "")):
            break
        flags.append(word)
    return flags
