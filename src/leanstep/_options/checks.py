"""Checks of single options, from which each rule's `read_rule` is made."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias, TypeGuard

from torch import Tensor

Betas: TypeAlias = tuple[float, float] | tuple[Tensor, Tensor]


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def number(
    value: Any, what: str, low: float = 0, high: float = math.inf, *, above: bool = False
) -> float:
    """Check for a finite number in [low, high), or in (low, high) with `above`, and return it.

    `what` names the option in the error.
    """
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, float | Real):
        raise TypeError(f"Invalid {what}: {value!r}; it must be a number")
    result = float(value)
    is_in_range = low < result < high if above else low <= result < high
    if not (math.isfinite(result) and is_in_range):
        bracket = "(" if above or low == -math.inf else "["
        raise ValueError(f"Invalid {what}: {value}; it must lie in {bracket}{low}, {high})")
    return result


def scheduled(value: Any, name: str, what: str, low: float = 0, high: float = math.inf) -> Any:
    """Like `number`, for an option that may also be a tensor on an accelerator.

    Such a tensor is returned unread, since reading it would wait for the device.
    """
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        if not value.is_cpu:
            return value.detach()
    return number(value, what, low, high)


def flag(group: Mapping[str, Any], name: str) -> bool:
    if isinstance(group[name], Tensor) or group[name] not in (True, False):
        raise TypeError(f"{name} must be True or False, not {group[name]!r}")
    return bool(group[name])


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    if not isinstance(value, str | int) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def read_betas(group: Mapping[str, Any], count: int = 2) -> dict[str, Any]:
    """Check a group's `count` betas, and return them as "beta1", "beta2" and so on."""
    betas = group["betas"]
    if isinstance(betas, str) or not isinstance(betas, Collection) or len(betas) != count:
        what = "a pair of" if count == 2 else count
        raise ValueError(f"betas must be {what} numbers or tensors, not {betas!r}")
    return {
        f"beta{i + 1}": scheduled(beta, f"betas[{i}]", f"beta parameter at index {i}", 0, 1)
        for i, beta in enumerate(betas)
    }


def read_decay(group: Mapping[str, Any]) -> dict[str, Any]:
    return {"weight_decay": scheduled(group["weight_decay"], "weight_decay", "weight_decay value")}


def read_adam_numbers(group: Mapping[str, Any], betas: int = 2) -> dict[str, Any]:
    """Check and return a group's betas, weight decay and eps. `betas` is how many it has."""
    eps = scheduled(group["eps"], "eps", "epsilon value")
    return {**read_betas(group, betas), **read_decay(group), "eps": eps}


def is_on(value: float | Tensor) -> bool:
    """Whether a kernel needs the term that `value` multiplies. A tensor is never taken for zero."""
    return isinstance(value, Tensor) or value != 0
