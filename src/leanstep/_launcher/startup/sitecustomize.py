"""Python runs this as it starts, in the processes that ``leanstep run`` is to reach.

It imports neither torch nor leanstep before the program imports one of them.
"""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, MutableMapping, Sequence
from itertools import pairwise
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
VARIABLE = "LEANSTEP_RUN"
"""The environment variable that carries the command's options."""


def pass_on(environment: MutableMapping[str, str], request: str) -> None:
    """Edit an environment so that a Python started with it runs this file and gets the request."""
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    other_paths = [path for path in paths if path and path != _FOLDER]
    environment.setdefault(VARIABLE, request)
    environment["PYTHONPATH"] = os.pathsep.join([_FOLDER, *other_paths])


def why_unreached(command: Any) -> str | None:
    """Why the Python that this command starts would not run this file, or None."""
    if isinstance(command, str | bytes):
        words = os.fsdecode(command).split()
    elif isinstance(command, Sequence):
        words = [os.fsdecode(word) for word in command]
    else:
        return None
    if not (words and os.path.basename(words[0]).startswith("python")):
        return None
    for previous, word in pairwise(words):
        if previous in ("-W", "-X"):
            continue  # the word is that option's value
        if not word.startswith("-") or word[1:2] in ("c", "m"):
            break  # Python's own options end here
        # -I and -E ignore PYTHONPATH, and -S skips `site`. They may follow other letters, except
        # W and X, which take the rest of the word as their value.
        if re.match(r"-[a-zA-VYZ]*[IES]", word):
            return f"python {word} skips the start-up code that brings in leanstep"
    return None


def reach_new_processes() -> None:
    """Wrap the functions that start a process, so that they pass the request on.

    Inheritance is not enough, since launchers often build a new environment for their processes.
    An audit hook would see those processes too, but would make every `id()` call run Python code.
    """
    from wrapt import wrap_function_wrapper

    if not hasattr(os.execve, "__wrapped__"):
        wrap_function_wrapper("subprocess", "Popen.__init__", _start_process)
        for name in ("execv", "execve"):  # every `os.exec*` function calls one of these
            wrap_function_wrapper("os", name, _start_process)


def _start_process(start: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Call `start`, which is `Popen.__init__` or an exec, with the request in its environment."""
    request = os.environ.get(VARIABLE)
    if request:
        arguments = dict(zip(inspect.signature(start).parameters, args, strict=False)) | kwargs
        environment = arguments.get("env")
        if environment is None:
            pass_on(os.environ, request)
        elif isinstance(environment, MutableMapping):
            pass_on(environment, request)
        reason = why_unreached(arguments.get("args", arguments.get("argv")))
        if reason:
            print(f"leanstep: a process is not reached: {reason}", file=sys.stderr)
    return start(*args, **kwargs)


class _WithoutLeanstep:
    """An import finder for a Python that lacks leanstep. It exits when torch is imported."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "torch":
            sys.exit(
                f"leanstep: {sys.executable} is about to use torch; install leanstep there too"
            )


def _start() -> None:
    """Arrange for a session to start when the program imports torch or leanstep."""
    if not (importlib.util.find_spec("leanstep") and importlib.util.find_spec("wrapt")):
        sys.meta_path.insert(0, _WithoutLeanstep)
        return
    from wrapt import register_post_import_hook

    def join(_: object) -> None:
        importlib.import_module("leanstep._launcher.session").join()

    reach_new_processes()
    register_post_import_hook(join, "leanstep")
    register_post_import_hook(lambda _: importlib.import_module("leanstep"), "torch")


def _run_hidden() -> None:
    """Run the `sitecustomize` module that this one hides, such as Debian's, if there is one."""
    others = [path for path in sys.path if os.path.abspath(path) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_hidden()
    if VARIABLE in os.environ:
        _start()
