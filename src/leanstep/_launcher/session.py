"""Replaces the optimizers that are built in this process."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from _leanstep_startup import VARIABLE
from leanstep._launcher import models, timm, trainer
from leanstep._launcher.bypass import BypassWatch
from leanstep._launcher.choosing import Choice, passing_rule
from leanstep._launcher.errors import end_script_on_refusal, refusal
from leanstep._launcher.hybrid import Replacement
from leanstep._launcher.patches import Patches
from leanstep._launcher.replacer import Replacer
from leanstep._launcher.request import Request, checked_choice
from leanstep._launcher.trial.isolation import unnoticed
from leanstep._launcher.trial.scratch import Call, Original, is_building, path_of
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import OptimizerName

_active: list[Session] = []


def replace_optimizers(
    name: OptimizerName | None = None,
    *,
    replace: Sequence[str] = (),
    weights: str | None = None,
    **options: Any,
) -> Session:
    """Do what ``leanstep run`` does, inside a running process such as a notebook.

    From now on, code that builds an optimizer gets leanstep's. Calling this again replaces the
    earlier call. The handle has ``remove()``, and is a context manager. Optimizers that exist by
    then stay as they are.

    Args:
        name: Another rule to train with, as in `create_optimizer`. Without it, the rule stays.
        replace: Further classes to replace, each as ``"MODULE.CLASS"`` or ``"MODULE.CLASS=NAME"``.
        weights: ``"bf16"`` does what `cast_weights` does.
        **options: The optimizers' options, such as ``moments``.

    Examples:
        >>> import torch, leanstep
        >>> model = torch.nn.Linear(256, 256)
        >>> with leanstep.replace_optimizers(moments="int8"):
        ...     optimizer = torch.optim.AdamW(model.parameters())
        >>> isinstance(optimizer, leanstep.AdamW)
        True
    """
    replaced = [replace] if isinstance(replace, str) else replace
    return Session(checked_choice(name, options, replaced, weights))


def join() -> None:
    """Start what the command has asked for in one of its processes, until that process ends."""
    request = Request.from_json(os.environ[VARIABLE])
    end_script_on_refusal(request.refusal)
    if request.comparison is not None:
        from leanstep._launcher.compare.observer import Observer

        Observer(request.folder, **request.comparison)
    if request.choice is not None:
        Session(request.choice, request)


class Session:
    """What `replace_optimizers` returns. In a ``with`` block, it is removed at the end."""

    def __init__(self, choice: Choice, request: Request | None = None) -> None:
        while _active:
            _active[-1].remove()
        _active.append(self)
        self._request = request
        self._replacer = Replacer(choice, is_for_script=True, on_built=self._on_built)
        self._has_ours = False
        self._watches: weakref.WeakSet[BypassWatch] = weakref.WeakSet()
        self._others: weakref.WeakKeyDictionary[Any, Call | None] = weakref.WeakKeyDictionary()
        """The optimizers that were not replaced and have not stepped, with how each was built."""
        self._has_stepped: weakref.WeakSet[Any] = weakref.WeakSet()

        patches = self._patches = Patches()
        patches.enter_context(register_optimizer_step_pre_hook(self._before_any_step))
        patches.for_subclasses(torch.optim.Optimizer, self._patch_constructor)
        if choice.name:  # Muon needs the model
            models.note_modules(patches)
        for module_name, framework in (
            ("transformers.trainer", trainer),
            ("timm.optim._optim_factory", timm),
        ):
            patches.on_import(module_name, partial(self._patch_framework, framework.patch_for))

    def remove(self) -> None:
        """Let code build its own optimizers again."""
        if self in _active:
            _active.remove(self)
            self._patches.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _patch_framework(self, patch_for: Any, module: Any) -> None:
        self._patches.set(*patch_for(module, self._replacer))

    def _patch_constructor(self, kind: type[Any]) -> None:
        if issubclass(kind, Optimizer) or kind.__module__.startswith("leanstep."):
            return
        construct = kind.__init__

        @wraps(construct)
        def __init__(instance: Any, /, *args: Any, **kwargs: Any) -> None:
            # A subclass calls this too. It has a patch of its own, since it may be another rule.
            if type(instance) is not kind or is_building.get() or self not in _active:
                construct(instance, *args, **kwargs)
                return
            if self._replacer.choice.replaces(kind):
                self._replacer.replace(Call.of(kind, args, kwargs), instance)
            else:
                call = Call.of_other(kind, args, kwargs)
                if kind.__hash__ is not None:
                    self._others[instance] = call.copy()
                construct(instance, *call.args, **call.kwargs)

        self._patches.set(kind, "__init__", __init__)

    def _on_built(self, optimizer: Optimizer, replaced: str) -> None:
        self._note_ours()
        message = (
            f"the script updates its weights without calling the step of its {replaced}, so "
            "leanstep's would never run. Turn off whatever steps them instead, such as a fused "
            "backward pass; the option step_in_backward saves the same memory"
        )
        doubt = (
            f"the script has moved its weights without calling the step of its {replaced}. It "
            "keeps their earlier values, so this is taken for an inner loop"
        )
        watch = BypassWatch(
            optimizer,
            on_bypass=partial(_raise, message),
            on_doubt=partial(self._replacer.announcer.say, doubt),
            on_never_stepped=partial(refusal, message),  # which makes the command fail
        )
        self._watches.add(watch)
        optimizer.register_step_pre_hook(watch.stop)
        optimizer.register_load_state_dict_post_hook(watch.forget)
        if isinstance(optimizer, Replacement):
            optimizer._on_zero_grad = watch.check
            optimizer._on_new_step = watch.on_new_step

    def _note_ours(self) -> None:
        if self._request and not self._has_ours:
            with contextlib.suppress(OSError):  # a process on another machine has no such folder
                self._request.marker.touch()
        self._has_ours = True

    def _before_any_step(self, optimizer: Any, *_: object) -> None:
        """Runs before every step of every optimizer in the process, whether it is ours or not."""
        if optimizer in self._has_stepped:
            return
        self._has_stepped.add(optimizer)
        for watch in list(self._watches):
            watch.stop_if_shared(optimizer)
        call = self._others.pop(optimizer, None)
        announcer = self._replacer.announcer
        if isinstance(optimizer, Optimizer):  # perhaps the script's own, or an unpickled one
            self._note_ours()
            if self._replacer.choice.options and not self._replacer.has_built(optimizer):
                announcer.say(
                    "the script has a leanstep optimizer already, which keeps its options"
                )
        elif any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
            return  # it wraps one of ours
        elif self._has_ours or (call is None and self._request is None):
            announcer.say(f"{path_of(type(optimizer))} is not replaced", start="\n")
        else:
            self._has_stepped.discard(optimizer)
            self._others[optimizer] = call
            raise refusal(self._why_not_replaced(type(optimizer), call))

    def _why_not_replaced(self, kind: type, call: Call | None) -> str:
        path = path_of(kind)
        problem = f"the script was about to train with {path}"
        if call is None:
            return f"{problem}, which it has not constructed but copied or unpickled"
        passing = None
        with contextlib.suppress(Exception):  # then there is nothing to advise
            with unnoticed():
                original = Original.of(call)
            passing = passing_rule(original, self._replacer.trials)
        if passing:
            return (
                f"{problem}, which leanstep does not know. In a short trial it took the steps of "
                f"leanstep's {passing}. Unless its rule changes later on, pass --replace {path}"
            )
        return f"{problem}, and none of leanstep's rules has passed a trial against it"


def _raise(message: str) -> None:
    raise refusal(message)
