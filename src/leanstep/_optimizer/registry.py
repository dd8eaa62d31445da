"""The built-in optimizers, and the names and other libraries' classes that stand for them."""

import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from leanstep._checkpoint.identity import FAMILIES, Family
from leanstep._optimizer.base import Optimizer

_Class = TypeVar("_Class", bound=Callable[..., Optimizer])

OptimizerName: TypeAlias = str | type[Optimizer]

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {}
"""The classes, by their names in lower case."""
_VARIANTS: dict[str, tuple[str, Mapping[str, Any]]] = {}
"""Further names, each with its class's name and the options that it stands for."""
_REPLACED: dict[str, str] = {}
"""Patterns for the full paths of other libraries' classes, each with our class's name."""


def register(
    family: Family | None = None,
    *,
    replaces: Sequence[str] = (),
    variants: Mapping[str, Mapping[str, Any]] | None = None,
) -> Callable[[_Class], _Class]:
    """Make a built-in class known to `create_optimizer`, to checkpoints and to the command.

    Args:
        family: How to recognize and read the class's files.
        replaces: Patterns for the full paths of other libraries' classes that have the same rule.
        variants: Further names for the class, each with the options that it stands for.
    """

    def add(optimizer_class: _Class) -> _Class:
        name = optimizer_class.__name__.lower()
        OPTIMIZERS[name] = optimizer_class
        if family is not None:
            FAMILIES[name] = family
        _REPLACED.update(dict.fromkeys(replaces, optimizer_class.__name__))
        for variant, options in (variants or {}).items():
            _VARIANTS[variant] = (name, options)
        return optimizer_class

    return add


def names() -> list[str]:
    """Every name that stands for a built-in optimizer, sorted."""
    return sorted([*OPTIMIZERS, *_VARIANTS])


def implied_options(name: OptimizerName) -> dict[str, Any]:
    """The options that a name such as "normuon" stands for."""
    if isinstance(name, str) and name.lower() in _VARIANTS:
        return dict(_VARIANTS[name.lower()][1])
    return {}


def replacement_for(path: str) -> str | None:
    """The name of our class with the same rule as the class at `path`, if there is one."""
    for pattern, name in _REPLACED.items():
        if re.fullmatch(pattern, path):
            return name
    return None


def find_optimizer(name: OptimizerName) -> Callable[..., Optimizer]:
    """The class for a built-in name, for a path such as ``"package.module.Class"``, or a class."""
    found: object = name
    if isinstance(name, str) and "." in name:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the optimizer {name!r}: {error}") from error
    elif isinstance(name, str):
        key = name.lower()
        if key in _VARIANTS:
            key, _ = _VARIANTS[key]
        found = OPTIMIZERS.get(key)
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(
            f"no optimizer is named {name!r}; choose from {', '.join(names())}, or give "
            "a subclass of leanstep.Optimizer or its full path"
        )
    return found
