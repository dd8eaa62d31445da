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
    """What the user asked of ``leanstep run``. Child processes get it as JSON."""

    name: str | None
    """The value of ``--optimizer``."""
    options: Mapping[str, Any]
    """The values of ``--set``."""
    named: Mapping[str, str]
    """The name of leanstep's optimizer for each class that the user gave to ``--replace``."""
    marker: str
    """The path of a file that any process creates once it has replaced an optimizer."""


def join() -> None:
    """Start a session in a child process of the command. It lasts until the process ends."""
    Session(Request(*json.loads(os.environ[VARIABLE]))).__enter__()


def _noting(method: Callable[..., None]) -> Callable[..., None]:
    """Wrap a method of `nn.Module`, so that it also adds the module to `classes.MODULES`."""

    @wraps(method)
    def noting(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        method(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            classes.MODULES[id(module)] = module

    return noting


class Session(contextlib.ExitStack):
    """Patches this process to build leanstep's optimizers, and undoes the patches on exit.

    A framework is patched only when the script imports it, since the script may have to set things
    up before that import.
    """

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request
        self._choice = Choice(request.name, request.options, self._adopt)
        self._unstepped: weakref.WeakKeyDictionary[Any, Stock] = weakref.WeakKeyDictionary()
        """Our optimizers that have not stepped yet, each with the one that it replaces."""
        self._said: set[str] = set()
        self._has_replaced = False

    def __enter__(self) -> Session:
        # If a launcher under `leanstep run` starts `leanstep run` again, the inner command wins.
        while _active:
            _active.pop().close()
        _active.append(self)
        self.callback(_active.clear)
        self.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._note_modules_if_needed()
        self._patch_optimizer_classes()
        for name in PATCHES:
            register_post_import_hook(partial(self._on_import, name), name)
        return self

    def _note_modules_if_needed(self) -> None:
        """Keep track of the script's modules, if a chosen optimizer will need the model."""
        chosen = (self._request.name, *self._request.named.values())
        if any(classes.needs_model(name) for name in chosen if name):
            for method in ("__init__", "__setstate__"):  # a module is built, copied or unpickled
                self._patch((torch.nn.Module, method, _noting(getattr(torch.nn.Module, method))))

    def _patch_optimizer_classes(self) -> None:
        """Patch the classes that exist now, and each later one as it is defined."""
        for kind in set(classes.subclasses(torch.optim.Optimizer)):
            self._on_class(kind)
        on_class = classmethod(lambda kind: self._on_class(kind))
        self._patch((torch.optim.Optimizer, "__init_subclass__", on_class))

    def _patch(self, patch: Patch) -> None:
        """Set an attribute of a class until the session ends."""
        owner, name, value = patch
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _on_import(self, name: str, module: ModuleType) -> None:
        if self in _active:  # an import hook cannot be removed, so it may outlive the session
            self._patch(PATCHES[name](module, self._choice))

    def _on_class(self, kind: type) -> None:
        if issubclass(kind, Optimizer):
            return
        equivalent = classes.same_rule(kind, self._request.named)
        if equivalent:
            self._patch(classes.replacing(kind, equivalent, self._choice))

    def _say(self, line: str, start: str = "") -> None:
        """Print a line only once, since some scripts have an optimizer for each parameter."""
        if line not in self._said:
            self._said.add(line)
            say(line, start)

    def _adopt(self, optimizer: Optimizer, stock: Stock) -> None:
        """Choose the formats of a new optimizer, announce it, and record the replacement."""
        self._has_replaced = True
        given = self._request.options
        fit_into(optimizer, stock, given)
        self._unstepped[optimizer] = stock
        self._say(choice_line(optimizer, stock, given))
        optimizer.register_load_state_dict_pre_hook(self._keep_formats)
        optimizer.register_step_post_hook(self._after_step)
        with contextlib.suppress(OSError):  # a process on another machine has no such folder
            Path(self._request.marker).touch()

    def _keep_formats(self, optimizer: Any, state_dict: Mapping[str, Any]) -> None:
        """Take over the formats of a checkpoint, except those that the user has set.

        This runs before the checkpoint is loaded, so loading checks them along with all else.
        """
        saved_groups = state_dict.get("param_groups", ())
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
            kept = {}
            for name in _FORMATS:
                is_ours_to_choose = name not in self._request.options
                if name in saved and is_ours_to_choose and saved[name] != group[name]:
                    kept[name] = saved[name]
            if kept:
                group.update(kept)
                listed = ", ".join(f"{name}={value!r}" for name, value in kept.items())
                self._say(f"the checkpoint has {listed}, and the run goes on with that")

    def _before_step(self, optimizer: Any, *_: object) -> None:
        """Runs before every step of every optimizer in the process, whether it is ours or not."""
        stock = self._unstepped.get(optimizer)
        if stock:
            classes.refuse_overrides()
            if not any(optimizer.state.values()):
                # Choose the formats again, since the model may have been cast meanwhile.
                fit_into(optimizer, stock, self._request.options)
        elif not self._has_replaced:
            path = classes.path_of(type(optimizer))
            raise Refusal(
                f"the script was about to train with {path}, which leanstep does not replace. "
                f"If its rule is one of leanstep's, name that as in --replace {path}=adamw"
            )
        elif not any(isinstance(x, Optimizer) for x in (optimizer, *vars(optimizer).values())):
            # It is neither one of ours nor a wrapper around one.
            self._say(f"{classes.path_of(type(optimizer))} is not replaced", start="\n")

    def _after_step(self, optimizer: Any, *_: object) -> None:
        """Report the memory after an optimizer's first step."""
        stock = self._unstepped.pop(optimizer, None)
        if stock:
            for index, line in enumerate(memory_lines(optimizer, stock)):
                # Begin on a new line, since a progress bar may be using the current one.
                self._say(line, start="\n" if index == 0 else "")
