"""``lr_ratio``, which may be a number, a list with one for each parameter, or a function."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from leanstep._frameworks.checks import flattened_by
from leanstep._options.checks import is_sequence, number


def read_lr_ratios(group: dict[str, Any]) -> tuple[float, ...]:
    """Also writes the numbers back, since a checkpoint can hold neither functions nor arrays."""
    given, count = group["lr_ratio"], len(group["params"])
    if callable(given):
        given = [given(param) for param in group["params"]]
    elif hasattr(given, "tolist"):
        given = given.tolist()
    if not is_sequence(given):
        group["lr_ratio"] = ratio = number(given, "lr_ratio")
        return (ratio,)
    if len(given) not in (1, count):
        if framework := flattened_by(group["params"]):
            raise ValueError(
                f"{framework} joins a group's parameters, so lr_ratio must be one number"
            )
        raise ValueError(
            f"lr_ratio has {len(given)} values, but needs 1 or one for each of the group's {count} "
            "parameters"
        )
    ratios = [number(ratio, "lr_ratio") for ratio in given]
    if type(given) is not list or given is not group["lr_ratio"] or {*map(type, given)} != {float}:
        group["lr_ratio"] = ratios
    return tuple(ratios)


@dataclass(frozen=True)
class RatioFunction:
    """A default `lr_ratio` in a copy of the optimizer. The groups have its results already."""

    function: Callable[[Tensor], float] | None

    def __call__(self, param: Tensor) -> float:
        if self.function is None:
            raise ValueError(
                "the function lr_ratio could not be pickled; give the new group its own"
            )
        return self.function(param)

    def __deepcopy__(self, memo: object) -> RatioFunction:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return RatioFunction, (None,)
        return RatioFunction, (self.function,)
