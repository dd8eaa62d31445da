"""Gives the modules of examples/ and tests/ by their names, since those folders are no packages."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(name)
