"""Python runs this as it starts, in the processes that ``leanstep run`` is to reach.

leanstep.pth reaches every Python in which leanstep is installed. This is for the others: one that
finds leanstep on PYTHONPATH joins the command too, and one that lacks it must not train.
"""

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _WithoutLeanstep:
    """An import finder for a Python that lacks leanstep. It exits when torch is imported."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "torch":
            sys.exit(
                f"leanstep: {sys.executable} is about to use torch; install leanstep there too"
            )


def _run_hidden() -> None:
    """Run the `sitecustomize` module that this one hides, such as Debian's, if there is one."""
    others = [path for path in sys.path if os.path.abspath(path) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _start() -> None:
    try:
        import _leanstep_startup

        _leanstep_startup.start()
    except ImportError:
        sys.meta_path.insert(0, _WithoutLeanstep)


if __name__ == "sitecustomize":
    _run_hidden()
    if "LEANSTEP_RUN" in os.environ:
        _start()
