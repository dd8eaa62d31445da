"""Finds the script's modules, since an optimizer is given only their parameters."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._frameworks import stack
from leanstep._launcher.patches import Patches

_noted: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""The modules that `note_modules` has seen, by their ids."""


def note_modules(patches: Patches) -> None:
    """From now on, note each module that is built, copied or unpickled."""
    for name in ("__init__", "__setstate__"):
        patches.set(nn.Module, name, _noting(getattr(nn.Module, name)))


def _noting(method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        method(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _noted[id(module)] = module

    return wrapper


def outermost_modules() -> list[nn.Module]:
    """The noted modules that are part of no other, from the oldest to the newest."""
    modules = list(_noted.values())
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def find_model(params: Iterable[Tensor]) -> nn.Module | None:
    """The smallest module that has all these parameters."""
    wanted = set(map(id, params))
    # A notebook may have built its model before it called `replace_optimizers`.
    for find_candidates in (outermost_modules, _modules_of_callers):
        for module in find_candidates():
            if _has_all(module, wanted):
                return _narrowed(module, wanted)
    return None


def _has_all(module: nn.Module, wanted: set[int]) -> bool:
    return wanted <= set(map(id, module.parameters()))


def _narrowed(module: nn.Module, wanted: set[int]) -> nn.Module:
    for child in module.children():
        if _has_all(child, wanted):
            return _narrowed(child, wanted)
    return module


def _modules_of_callers() -> Iterator[nn.Module]:
    """The modules that the running functions hold, in a variable or in an attribute of one."""
    for frame in stack.frames():
        for value in (*frame.f_locals.values(), *frame.f_globals.values()):
            attributes = inspect.getattr_static(value, "__dict__", None) and vars(value)
            for candidate in (value, *(attributes or {}).values()):
                if issubclass(type(candidate), nn.Module):
                    yield candidate
