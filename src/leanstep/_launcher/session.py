"""Replaces optimizers in one process of ``leanstep run``."""

from __future__ import annotations

import contextlib
import json
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from wrapt import register_post_import_hook

from leanstep._launcher import classes
from leanstep._launcher.announcing import choice_line, memory_lines, say
from leanstep._launcher.patches import PATCHES, Choice, Patch
from leanstep._launcher.startup.sitecustomize import VARIABLE
from leanstep._launcher.stock import Stock, fit_into
from leanstep._optimizer.base import Optimizer
from leanstep._printing import Refusal

_FORMATS = ("moments", "master_bits")
_active: list[Session] = []


class Request(NamedTuple):
    name: str | None
    options: Mapping[str, Any]
    named: Mapping[str, str]
    """leanstep's name for each class that the user has named."""
    marker: str
    """A file that any process makes once it has replaced an optimizer."""


def join() -> None:
    """In a process that the command has started. It lasts until the process ends."""
    Session(Request(*json.loads(os.environ[VARIABLE]))).__enter__()


def _noting(method: Callable[..., None]) -> Callable[..., None]:
    """A method of `nn.Module` that also adds the module to `classes.MODULES`."""

    @wraps(method)
    def noting(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        method(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            classes.MODULES[id(module)] = module

    return noting


class Session(contextlib.ExitStack):
    """Frameworks are patched as the script imports them, since it may have set-up to do first."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request, self._choice = request, Choice(request.name, request.options, self._adopt)
        self._unstepped: weakref.WeakKeyDictionary[Any, Stock] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()
        self._has_replaced = False

    def __enter__(self) -> Session:
        while _active:  # a launcher that runs the command again is overruled by it
            _active.pop().close()
        _active.append(self)
        self.callback(_active.clear)
        self.enter_context(register_optimizer_step_pre_hook(self._before_step))
        chosen = filter(None, (self._request.name, *self._request.named.values()))
        if any(map(classes.needs_model, chosen)):
            for name in ("__init__", "__setstate__"):  # a module is built, copied or unpickled
                self._patch((torch.nn.Module, name, _noting(getattr(torch.nn.Module, name))))
        for kind in {*classes.subclasses(torch.optim.Optimizer)}:
            self._on_class(kind)
        on_class = classmethod(lambda kind: self._on_class(kind))
        self._patch((torch.optim.Optimizer, "__init_subclass__", on_class))
        for name in PATCHES:
            register_post_import_hook(partial(self._on_import, name), name)
        return self

    def _patch(self, patch: Patch) -> None:
        owner, name, value = patch
        is_own = name in vars(owner)
        self.callback(
            *(setattr, owner, name, vars(owner)[name]) if is_own else (delattr, owner, name)
        )
        setattr(owner, name, value)

    def _on_import(self, name: str, module: ModuleType) -> None:
        if self in _active:
            self._patch(PATCHES[name](module, self._choice))

    def _on_class(self, kind: type) -> None:
        same = not issubclass(kind, Optimizer) and classes.same_rule(kind, self._request.named)
        if same:
            self._patch(classes.replacing(kind, same, self._choice))

    def _say(self, line: str, start: str = "") -> None:
        """Some scripts have an optimizer for each parameter."""
        if line not in self._said:
            self._said.add(line)
            say(line, start)

    def _adopt(self, optimizer: Optimizer, stock: Stock) -> None:
        given, self._has_replaced = self._request.options, True
        fit_into(optimizer, stock, given)
        self._unstepped[optimizer] = stock
        self._say(choice_line(optimizer, stock, given))
        optimizer.register_load_state_dict_pre_hook(self._keep_formats)
        optimizer.register_step_post_hook(self._after_step)
        with contextlib.suppress(OSError):  # a process on another machine has no such folder
            Path(self._request.marker).touch()

    def _keep_formats(self, optimizer: Any, state_dict: Mapping[str, Any]) -> None:
        """Before a checkpoint is loaded, which checks the formats along with all else."""
        saved_groups = state_dict.get("param_groups", ())
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
            free = (x for x in _FORMATS if x in saved and x not in self._request.options)
            if kept := {name: saved[name] for name in free if saved[name] != group[name]}:
                group.update(kept)
                listed = ", ".join(f"{name}={value!r}" for name, value in kept.items())
                self._say(f"the checkpoint has {listed}, and the run goes on with that")

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if stock := self._unstepped.get(optimizer):
            classes.refuse_overrides()
            if not any(optimizer.state.values()):  # the model may have been cast meanwhile
                fit_into(optimizer, stock, self._request.options)
        elif not self._has_replaced:
            path = classes.path_of(type(optimizer))
            raise Refusal(
                f"the script was about to train with {path}, which leanstep does not replace. "
                f"If its rule is one of leanstep's, name that as in --replace {path}=adamw"
            )
        elif not any(isinstance(x, Optimizer) for x in (optimizer, *vars(optimizer).values())):
            self._say(f"{classes.path_of(type(optimizer))} is not replaced", start="\n")

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if stock := self._unstepped.pop(optimizer, None):
            for number, line in enumerate(memory_lines(optimizer, stock)):
                self._say(line, start="" if number else "\n")  # a progress bar may hold the line
