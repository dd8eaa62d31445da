"""Changes to other code's classes and modules, which can be undone."""

import contextlib
import pathlib
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

from _leanstep_startup import when_imported


class Patches(contextlib.ExitStack):
    """Closing it undoes every patch."""

    _is_closed = False

    def set(self, owner: Any, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a function to `wrapper`, with that function as the first argument."""
        function = getattr(owner, name)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(function, *args, **kwargs)

        self.set(owner, name, call)

    def wrap_everywhere(self, function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        """`wrap` a function under all its names so far, as after ``from os import remove``."""
        for owner in _importers():
            for name, value in _names_of(owner):
                if value is function:
                    self.wrap(owner, name, wrapper)

    def on_import(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        """Patch a module once it is imported. A script may have to set things up before that."""

        def hook(module: ModuleType) -> None:
            if not self._is_closed:  # an import hook cannot be removed
                patch(module)

        when_imported(name, hook)

    def for_subclasses(self, base: type[Any], patch: Callable[[type], object]) -> None:
        """Patch the subclasses that exist now, and each later one as it is defined."""
        # By id, since a hybrid class is equal to its original.
        for kind in {id(kind): kind for kind in _subclasses(base)}.values():
            patch(kind)

        def __init_subclass__(kind: type, /, **keywords: Any) -> None:
            super(base, kind).__init_subclass__(**keywords)  # type: ignore[misc]
            patch(kind)

        self.set(base, "__init_subclass__", classmethod(__init_subclass__))

    def close(self) -> None:
        self._is_closed = True
        super().close()


def _importers() -> Iterator[Any]:
    """What may hold a function of another module. Python's own import machinery is left out."""
    for name, module in list(sys.modules.items()):
        is_native = name in sys.builtin_module_names and name != "builtins"
        if type(module) is ModuleType and not is_native:
            yield module
    if sys.version_info < (3, 11):  # its pathlib keeps the functions of `os` in this object
        yield pathlib._normal_accessor


def _names_of(owner: Any) -> list[tuple[str, object]]:
    return [*vars(type(owner)).items(), *vars(owner).items()]


def _subclasses(kind: type[object]) -> Iterator[type]:
    """The direct and indirect subclasses. One with several bases may come more than once."""
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
