"""Finds what a class's step does besides moving the weights, since a script may rely on that."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from leanstep._launcher.trial.isolation import unnoticed
from leanstep._launcher.trial.recording import gradient, keep_only
from leanstep._launcher.trial.scratch import Original, Scratch, small_shape, small_twin
from leanstep._options.plain import ATOMS

_NOT_THE_CLASSES_OWN = {"state", "param_groups", "defaults", "grad_scale", "found_inf"}
"""Attributes that torch sets on any optimizer, and that leanstep's follows too."""
_ITEMS_COMPARED = 4


class Habits(NamedTuple):
    clears_gradients: Literal["to none", "to zero"] | None = None
    """If it does, the script needs no `zero_grad`."""
    survives_nan: bool = False
    """Whether a gradient of NaN leaves its weights and its state finite."""
    read_attributes: frozenset[str] = frozenset()
    """The attributes of the optimizer that a step reads, and does not change."""
    written_attributes: frozenset[str] = frozenset()


def find_habits(original: Original) -> Habits:
    """Step one twin of each kind. A class that cannot be tried shows no habits."""
    kinds: dict[Hashable, Tensor] = {}
    for number, group in enumerate(original.groups):
        for param in group["params"]:
            marks = repr(original.marks.get(id(param)))
            kinds.setdefault((number, small_shape(param), marks), param)
    if kinds:
        with unnoticed(), contextlib.suppress(Exception):
            scratch = Scratch(original.call, small_twin)
            return _habits_of(scratch.optimizer, list(map(scratch.twin, kinds.values())))
    return Habits()


def _habits_of(optimizer: Any, twins: list[Tensor]) -> Habits:
    keep_only(optimizer, twins, set())
    if hasattr(optimizer, "train"):  # a schedule-free rule
        optimizer.train()
    for twin in twins:
        twin.grad = gradient(twin.shape, 0, 1.0).to(twin, copy=True)
    before = _fingerprints(optimizer)
    with _noting_reads(optimizer) as read:
        optimizer.step()
    after = _fingerprints(optimizer)
    written = {name for name in after if name not in before or after[name] != before[name]}

    grads = [twin.grad for twin in twins]
    clears: Literal["to none", "to zero"] | None = None
    if all(grad is None for grad in grads):
        clears = "to none"
    elif not any(grad is not None and grad.any() for grad in grads):
        clears = "to zero"
    read = {name for name in read - written if _is_own(name)}
    return Habits(clears, _survives_nan(optimizer, twins), frozenset(read), frozenset(written))


def _is_own(name: str) -> bool:
    is_torchs = hasattr(torch.optim.Optimizer, name) or name.startswith("_optimizer_")
    return not is_torchs and name not in _NOT_THE_CLASSES_OWN


@contextlib.contextmanager
def _noting_reads(optimizer: Any) -> Iterator[set[str]]:
    names: set[str] = set()
    look_up: Any = type(optimizer).__getattribute__

    def __getattribute__(instance: Any, name: str) -> Any:
        if instance is optimizer:
            names.add(name)
        return look_up(instance, name)

    with mock.patch.object(type(optimizer), "__getattribute__", __getattribute__):
        yield names


def _fingerprints(optimizer: Any) -> dict[str, Any]:
    return {name: _fingerprint(value) for name, value in vars(optimizer).items() if _is_own(name)}


def _fingerprint(value: Any) -> Any:
    """Something cheap that changes when the value does, even in place."""
    if type(value) in ATOMS:
        return repr(value)  # which is equal for NaN too
    if isinstance(value, Tensor):
        return id(value), repr(value.tolist()) if value.numel() == 1 else None
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value), [_fingerprint(item) for item in value[:_ITEMS_COMPARED]]
    return id(value)


def _survives_nan(optimizer: Any, twins: list[Tensor]) -> bool:
    for twin in twins:
        twin.grad = torch.full_like(twin, torch.nan)
    try:
        optimizer.step()
    except Exception:  # then the script does not live through such a gradient either
        return False
    state = [value for twin in twins for value in optimizer.state.get(twin, {}).values()]
    return all(value.isfinite().all() for value in (*twins, *state) if isinstance(value, Tensor))
