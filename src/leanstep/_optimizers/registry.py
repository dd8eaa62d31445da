"""The optimizers that can be asked for by name."""

import pkgutil
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from leanstep._optimizers.base import Optimizer

_Class = TypeVar("_Class", bound=Callable[..., Optimizer])

OptimizerName: TypeAlias = str | type[Optimizer]

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {}
"""By their names in lower case."""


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
        found = OPTIMIZERS.get(name.lower())
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(
            f"no optimizer is named {name!r}; choose from {', '.join(sorted(OPTIMIZERS))}, or give "
            "a subclass of leanstep.Optimizer or its full path"
        )
    return found
