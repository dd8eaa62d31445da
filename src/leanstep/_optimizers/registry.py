"""The optimizers that can be asked for by name."""

import pkgutil
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from leanstep._optimizers.base import Optimizer

_Class = TypeVar("_Class", bound=Callable[..., Optimizer])

OptimizerName: TypeAlias = str | type[Optimizer]

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {}
"""By their names in lower case."""
_VARIANTS = {"normuon": ("muon", {"algorithm": "normuon"})}
"""Further names, each with its class's name and the options that it stands for."""


def names() -> list[str]:
    return sorted([*OPTIMIZERS, *_VARIANTS])


def implied_options(name: OptimizerName) -> dict[str, str]:
    return dict(_VARIANTS.get(name.lower(), ("", {}))[1]) if isinstance(name, str) else {}


def register(optimizer_class: _Class) -> _Class:
    OPTIMIZERS[optimizer_class.__name__.lower()] = optimizer_class
    return optimizer_class


def find_optimizer(name: OptimizerName) -> Callable[..., Optimizer]:
    """A class as it is, one of ours by its name, or any by ``"package.module.Class"``."""
    found: object = name
    if isinstance(name, str) and "." in name:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the optimizer {name!r}: {error}") from error
    elif isinstance(name, str):
        found = OPTIMIZERS.get(_VARIANTS.get(name.lower(), (name.lower(), {}))[0])
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(
            f"no optimizer is named {name!r}; choose from {', '.join(names())}, or give "
            "a subclass of leanstep.Optimizer or its full path"
        )
    return found
