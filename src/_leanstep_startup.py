"""Brings leanstep into the Python processes that ``leanstep run`` starts.

Python calls `start` as it starts up, through leanstep.pth, if the command's variable is set. This
module is outside the package because that imports torch, which must wait until the script does.
"""

import importlib
import inspect
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

VARIABLE = "LEANSTEP_RUN"
"""The environment variable that carries the command's options."""
_FOLDER = os.path.join(
    os.path.dirname(os.path.abspath(__file__)), "leanstep", "_launcher", "startup"
)
"""Its ``sitecustomize`` module reaches a Python that has no leanstep.pth."""
_PATCHED_MODULES = (
    *("transformers.trainer", "transformers.modeling_utils", "accelerate.accelerator"),
    *("timm.optim._optim_factory", "safetensors.torch"),
    *("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"),
)
"""The modules outside torch that the launcher may patch.

One of them may be the first to import torch, and so be half-imported when the session starts. Only
a hook that was set before its import began can tell when that ends.
"""
_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


@cache  # both leanstep.pth and that module may call it
def start() -> None:
    """Arrange for a session to start when the program imports torch or leanstep."""
    from wrapt import register_post_import_hook, wrap_function_wrapper

    def join(_: object) -> None:
        importlib.import_module("leanstep._launcher.session").join()

    for name in set(_PATCHED_MODULES) - sys.modules.keys():
        _waiting[name] = []
        register_post_import_hook(partial(_run_waiting, name), name)
    register_post_import_hook(join, "leanstep")
    register_post_import_hook(lambda _: importlib.import_module("leanstep"), "torch")
    # Inheritance is not enough, since launchers may build a new environment for their processes.
    wrap_function_wrapper("subprocess", "Popen.__init__", _start_process)
    wrap_function_wrapper("os", "execve", _start_process)  # `os.execvpe` and the like call it


def when_imported(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with a module once its import is complete, which may be at once."""
    from wrapt import register_post_import_hook

    if name in _waiting:
        _waiting[name].append(hook)
    else:
        register_post_import_hook(hook, name)


def _run_waiting(name: str, module: ModuleType) -> None:
    for hook in _waiting.pop(name):
        hook(module)


def with_request(environment: Mapping[str, str], request: str) -> dict[str, str]:
    """A copy of an environment, in which every Python gets a request unless it has one already."""
    # An empty entry stands for the working folder, unless it is the only one.
    joined = environment.get("PYTHONPATH")
    paths = joined.split(os.pathsep) if joined else []
    other_paths = [path for path in paths if path != _FOLDER]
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
