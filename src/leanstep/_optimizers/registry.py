"""The optimizers that can be asked for by name."""

from collections.abc import Callable
from typing import TypeVar

from leanstep._optimizers.base import Optimizer

_Class = TypeVar("_Class", bound=Callable[..., Optimizer])

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {}
"""By their names in lower case."""


def register(optimizer_class: _Class) -> _Class:
    OPTIMIZERS[optimizer_class.__name__.lower()] = optimizer_class
    return optimizer_class


def find_optimizer(name: str) -> Callable[..., Optimizer]:
    if not isinstance(name, str) or name.lower() not in OPTIMIZERS:
        known = ", ".join(sorted(OPTIMIZERS))
        raise ValueError(f"no optimizer is named {name!r}; choose from {known}")
    return OPTIMIZERS[name.lower()]
