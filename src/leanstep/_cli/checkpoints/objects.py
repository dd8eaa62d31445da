"""Carries a file's Python objects from reading to writing, without importing or calling anything.

Checkpoints hold arguments, paths, NumPy's numbers and the like beside their tensors. In place of
each class or function that ``weights_only`` does not know, torch is given a subclass of `Sealed`.
"""

import pickle
import re
import types
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, ClassVar

import torch

from leanstep._printing import is_out_of_memory

_MOST_CLASSES = 100
_SEAL = "leanstep_seal"
"""The attribute in which an `OrderedDict` has the `Sealed` of the kind of dict that it replaces."""


class Unreadable(Exception):
    """A file holds an object that cannot be sealed. The argument is the name of its class."""


class _RecordsCalls(type):
    """Notes that a file calls a class. It may instead only allocate the object, with `__new__`."""

    saved_name: str
    """The full name of the class or function that a class stands in for."""

    def __repr__(cls) -> str:
        return f"<class '{cls.saved_name}'>"  # by which torch's errors name it

    def __call__(cls, *arguments: Any) -> Any:
        made = super().__call__(*arguments)
        sealed = made if isinstance(made, Sealed) else getattr(made, _SEAL)
        sealed.is_called = True
        return made


class Sealed(metaclass=_RecordsCalls):
    """An object of a class that was not imported. It only records how the file would build it."""

    saved_name: ClassVar[str] = "Sealed"
    has_items: ClassVar[bool] = False
    """Whether it is a kind of dict. torch fills only its own kinds, so it is given one of those."""
    arguments: tuple[Any, ...]
    is_called = False
    state: Any = None

    def __new__(cls, *arguments: Any) -> Any:
        sealed = super().__new__(cls)
        sealed.arguments = arguments
        if not cls.has_items:
            return sealed
        items: OrderedDict[Any, Any] = OrderedDict()
        setattr(items, _SEAL, sealed)
        return items

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __deepcopy__(self, memo: object) -> "Sealed":
        return self


def load(file: Path | IO[bytes], mmap: bool = False) -> Any:
    """`torch.load` to the CPU with ``weights_only``, and with unknown objects sealed."""
    stand_ins: dict[str, type[Sealed]] = {}
    while True:
        if not isinstance(file, Path):
            file.seek(0)
        try:
            with torch.serialization.safe_globals([(x, name) for name, x in stand_ins.items()]):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
        except Exception as error:
            if not _adapt(stand_ins, error):
                raise


def _adapt(stand_ins: dict[str, type[Sealed]], error: Exception) -> bool:
    """Add or change the stand-in that torch's error asks for, and return whether there is one.

    torch stops at the first class that it does not know. Raises `Unreadable` if a stand-in failed.
    """
    message = str(error)
    if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", message)):
        name = named[1] if "." in named[1] else f"builtins.{named[1]}"
        if name in stand_ins or len(stand_ins) == _MOST_CLASSES:
            raise Unreadable(name) from None
        stand_ins[name] = type(
            name.rpartition(".")[2], (Sealed,), {"saved_name": name, "__module__": __name__}
        )
        return True
    blamed = [name for name in stand_ins if f"'{name}'" in message]
    if "SETITEM" in message and blamed and not stand_ins[blamed[0]].has_items:
        stand_ins[blamed[0]].has_items = True
        return True
    if stand_ins and not (isinstance(error, OSError) or is_out_of_memory(error)):
        raise Unreadable(", ".join(blamed or stand_ins)) from None
    return False


_PythonPickler: Any = pickle._Pickler


class _Pickler(_PythonPickler):  # type: ignore[misc]
    """Writes sealed objects as they were read. The C pickler cannot write a name that it lacks."""

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        is_sealed_dict = type(value) is OrderedDict and isinstance(vars(value).get(_SEAL), Sealed)
        if id(value) in self.memo:
            super().save(value, save_persistent_id)
        elif isinstance(value, _RecordsCalls) and issubclass(value, Sealed):
            module, _, short_name = value.saved_name.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{short_name}\n".encode())
            self.memoize(value)
        elif isinstance(value, Sealed):
            self._save_sealed(value, value, {}, value.state)
        elif is_sealed_dict:
            attributes = dict(vars(value))
            sealed = attributes.pop(_SEAL)
            self._save_sealed(value, sealed, value, attributes or None)
        else:
            super().save(value, save_persistent_id)

    def _save_sealed(
        self, value: object, sealed: Sealed, items: dict[Any, Any], state: object
    ) -> None:
        """Write the instructions that make `value`, fill it with `items` and give it `state`."""
        self.save(type(sealed))
        self.save(sealed.arguments)
        self.write(pickle.REDUCE if sealed.is_called else pickle.NEWOBJ)
        if id(value) in self.memo:  # its own arguments refer to it, and have made it already
            self.write(pickle.POP)
            self.save(value)
            return
        self.memoize(value)
        for key, item in items.items():
            self.save(key)
            self.save(item)
            self.write(pickle.SETITEM)
        if state is not None:
            self.save(state)
            self.write(pickle.BUILD)


def sealed_in(content: object) -> str | None:
    """The name of a sealed class that is used in these containers or their attributes, if any."""
    pending = [content]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, Sealed | _RecordsCalls):
            return value.saved_name
        if id(value) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += value.values()
        if isinstance(value, dict | list | tuple | set):
            pending += value
        pending += getattr(value, "__dict__", {}).values()
    return None


def save(content: object, file: IO[bytes]) -> None:
    """`torch.save`, which writes sealed objects as they were read."""
    if sealed_in(content) is None:
        torch.save(content, file)
        return
    module = types.ModuleType("sealed_pickle")
    vars(module)["Pickler"] = _Pickler
    torch.save(content, file, pickle_module=module)
