"""Notices a script that trains its weights without calling leanstep's step.

Scripts change weights between a backward pass and a step for many good reasons: they load, clamp or
perturb them, or climb the gradient as SAM does. Only an update moves them down the gradient.

An inner loop does that too, so a script that has kept its earlier weights may return to them.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from leanstep._launcher.kept_weights import tensors_of_script
from leanstep._torch.devices import is_capturing
from leanstep._torch.hooks import remove_hooks
from leanstep._torch.parameters import is_ordinary_tensor
from leanstep._torch.private import autograd_engine, never_traced

_TENSORS = 16
_ELEMENTS = 512
"""How many tensors are watched, and how many elements of each."""
_MOST_PASSES = 100
"""After so many backward passes without any update, the optimizer is taken to be idle."""
_LEAST_SHARE = 0.65
_LEAST_DEVIATIONS = 4
"""An update takes at least this share of the changed elements downhill.

That must also be so many standard deviations more than chance would.
"""


def _sample(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    places = torch.arange(0, count, count // _ELEMENTS + 1, device=tensor.device)
    return tensor.detach().take(places).float()


class BypassWatch:
    """Watches some weights until the optimizer's next step, for signs that they train without it.

    Args:
        optimizer: leanstep's optimizer.
        on_bypass: Called if they do.
        on_doubt: Called instead if that may be an inner loop.
        on_never_stepped: Called after that, if the optimizer's life ends without a step.
    """

    def __init__(
        self,
        optimizer: Any,
        on_bypass: Callable[[], None],
        on_doubt: Callable[[], None],
        on_never_stepped: Callable[[], object],
    ) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._on_bypass = on_bypass
        self._on_doubt = on_doubt
        self._on_never_stepped = on_never_stepped
        self._awaited_step: weakref.finalize[Any, Any] | None = None
        self._has_scripts_step = False
        self._hooks: list[RemovableHandle] = []
        self._places: dict[int, tuple[int, int]] = {}
        """Each watched weight's group and position, by its id.

        The weights are not held, since sharding replaces them, and not even weakly, which would
        keep torch from swapping them.
        """
        self._samples: dict[int, tuple[Tensor, Tensor]] = {}
        """By a weight's id: its values, and the sum of its gradients since."""
        self._passes = self._downhill = self._changed = 0
        self._task: int | None = None
        self._assigned_steps: list[object] = []
        weakref.finalize(self, remove_hooks, self._hooks)
        self._start(optimizer)

    def _start(self, optimizer: Any) -> None:
        self.stop()
        candidates = [
            (param, (number, position))
            for number, group in enumerate(optimizer.param_groups)
            for position, param in enumerate(group["params"])
            if is_ordinary_tensor(param) and param.requires_grad and param.is_leaf
        ]
        for param, place in candidates[:: len(candidates) // _TENSORS + 1]:
            self._places[id(param)] = place
            hook = partial(_on_gradient, weakref.ref(self), id(param))
            self._hooks.append(param.register_hook(unserializable_hook(hook)))

    def stop(self, *_: object) -> None:
        remove_hooks(self._hooks)
        self._places = {}
        self.forget()
        if self._awaited_step:
            self._awaited_step.detach()

    def forget(self, *_: object) -> None:
        """Drop the evidence so far, as when a checkpoint is loaded."""
        self._samples.clear()
        self._passes = self._downhill = self._changed = 0

    def stop_if_shared(self, other: Any) -> None:
        """Stop if an optimizer that is about to step has any of the same weights."""
        params = (param for group in other.param_groups for param in group["params"])
        if self._places and not self._places.keys().isdisjoint(map(id, params)):
            self.stop()

    def on_new_step(self, optimizer: Any, step: object) -> None:
        """Watch again once ``optimizer.step`` is assigned, unless that function was seen before."""
        function: Any = getattr(step, "__func__", step)
        code = getattr(function, "__code__", type(function))
        if code not in self._assigned_steps:
            self._assigned_steps.append(code)
            # A scheduler assigns a mere wrapper.
            wraps_ours = inspect.unwrap(function) is inspect.unwrap(type(optimizer).step)
            self._has_scripts_step |= not wraps_ours
            self._start(optimizer)

    def _weight(self, key: int) -> Tensor | None:
        """The watched weight with this id, unless it has left its place."""
        optimizer = self._optimizer()
        if optimizer is None or key not in self._places:
            return None
        number, position = self._places[key]
        with contextlib.suppress(IndexError):
            param: Tensor = optimizer.param_groups[number]["params"][position]
            if id(param) == key:
                return param
        return None

    def note_gradient(self, key: int, grad: Tensor) -> None:
        engine = autograd_engine()
        if self._task != engine.current_task():  # the first gradient of this pass
            self._task = engine.current_task()
            self._passes += 1
            self.check()
            engine.queue_callback(partial(self.check, is_end_of_pass=True))
        param = self._weight(key)
        if param is None:
            return
        if key in self._samples:
            self._samples[key][1].add_(_sample(grad))
        else:
            self._samples[key] = _sample(param), _sample(grad)

    def check(self, is_end_of_pass: bool = False) -> None:
        """Look at what has become of the weights since their gradients arrived."""
        if not self._samples:
            return
        optimizer = self._optimizer()
        if optimizer is None or optimizer._in_backward is not None or self._passes > _MOST_PASSES:
            self.stop()
            return
        moved = []
        for key, (before, grad) in list(self._samples.items()):
            param = self._weight(key)
            now = None if param is None else _sample(param)
            if (
                param is None
                or now is None
                or now.shape != before.shape
                or now.device != before.device
            ):
                del self._samples[key]
                continue
            agreement = (now - before).sign() * grad.sign()
            downhill, uphill = torch.stack([agreement < 0, agreement > 0]).sum(1).tolist()
            if downhill or uphill:
                del self._samples[key]
                moved.append((param.shape, before))
                self._downhill += downhill
                self._changed += downhill + uphill
        excess = 2 * self._downhill - self._changed
        is_chance = excess < _LEAST_DEVIATIONS * math.sqrt(self._changed)
        if self._downhill <= _LEAST_SHARE * self._changed or is_chance:
            return
        # An inner loop moves the weights neither during a backward pass nor in place of `step`.
        if is_end_of_pass or self._has_scripts_step or not _are_kept(moved):
            self.stop()
            self._on_bypass()
        else:
            remove_hooks(self._hooks)
            self.forget()
            self._awaited_step = weakref.finalize(optimizer, self._on_never_stepped)
            self._on_doubt()


def _are_kept(samples: Iterable[tuple[torch.Size, Tensor]]) -> bool:
    """Whether the script has, for each shape and sample, a tensor that matches both."""
    missing = list(samples)
    for tensor in tensors_of_script():
        if is_ordinary_tensor(tensor) and _has_values(tensor):
            missing = [
                (shape, sample)
                for shape, sample in missing
                if shape != tensor.shape or not _sample(tensor).to(sample.device).equal(sample)
            ]
            if not missing:
                return True
    return False


def _has_values(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_floating_point() and not tensor.is_meta


@never_traced
def _on_gradient(weak_watch: weakref.ref[BypassWatch], key: int, grad: Tensor | None) -> None:
    watch = weak_watch()
    is_plain = type(grad) is Tensor and grad.layout is torch.strided and grad.is_floating_point()
    if watch and grad is not None and is_plain and not is_capturing(grad.device):
        watch.note_gradient(key, grad)
