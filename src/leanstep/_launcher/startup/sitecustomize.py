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
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
VARIABLE = "LEANSTEP_RUN"
"""In the environment, it carries the command's options."""


def pass_on(environment: MutableMapping[str, str], request: str) -> None:
    paths = [x for x in environment.get("PYTHONPATH", "").split(os.pathsep) if x and x != _FOLDER]
    environment.setdefault(VARIABLE, request)
    environment["PYTHONPATH"] = os.pathsep.join([_FOLDER, *paths])


def why_unreached(command: Any) -> str | None:
    words = os.fsdecode(command).split() if isinstance(command, str | bytes) else command
    words = [*map(os.fsdecode, words)] if isinstance(words, Sequence) else []
    if words and os.path.basename(words[0]).startswith("python"):
        for word in words[1:]:
            if not word.startswith("-") or word[1:2] in ("c", "m"):
                break
            if re.match(r"-[a-zA-VYZ]*[IES]", word):
                return f"python {word} skips the start-up code that brings in leanstep"
    return None


def reach_new_processes() -> None:
    """Launchers often give their processes an environment of their own making.

    An audit hook would see them too, but would make every `id()` of the run call Python.
    """
    from wrapt import wrap_function_wrapper

    if not hasattr(os.execve, "__wrapped__"):
        wrap_function_wrapper("subprocess", "Popen.__init__", _start_process)
        for name in ("execv", "execve"):  # which all of `os.exec*` end in
            wrap_function_wrapper("os", name, _start_process)


def _start_process(start: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if request := os.environ.get(VARIABLE):
        given = dict(zip(inspect.signature(start).parameters, args, strict=False)) | kwargs
        if isinstance(environment := given.get("env"), MutableMapping | None):
            pass_on(os.environ if environment is None else environment, request)
        if reason := why_unreached(given.get("args", given.get("argv"))):
            print(f"leanstep: a process is not reached: {reason}", file=sys.stderr)
    return start(*args, **kwargs)


class _WithoutLeanstep:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "torch":
            sys.exit(
                f"leanstep: {sys.executable} is about to use torch; install leanstep there too"
            )


def _start() -> None:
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
    """This file hides any other of its name, such as Debian's."""
    others = [path for path in sys.path if os.path.abspath(path) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_hidden()
    if VARIABLE in os.environ:
        _start()
