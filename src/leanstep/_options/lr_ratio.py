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
    """Check a group's `lr_ratio`, and return one number for all its parameters or one for each.

    The numbers are also written back to the group, since a checkpoint can hold neither functions
    nor arrays.
    """
    given = group["lr_ratio"]
    count = len(group["params"])
    if callable(given):
        given = [given(param) for param in group["params"]]
    elif hasattr(given, "tolist"):
        given = given.tolist()
    if not is_sequence(given):
        ratio = number(given, "lr_ratio")
        group["lr_ratio"] = ratio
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
    # A list of floats stays the same object, so that the user can go on editing it in place.
    is_list_of_floats = type(given) is list and set(map(type, given)) == {float}
    if not (is_list_of_floats and given is group["lr_ratio"]):
        group["lr_ratio"] = ratios
    return tuple(ratios)


@dataclass(frozen=True)
class RatioFunction:
    """Wraps a function that is the default `lr_ratio`, so that the optimizer can be copied.

    A function that cannot be pickled is dropped. The groups have its results already, so only a
    group that is added later would miss it.
    """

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
