"""Adafactor's update rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from leanstep.rules import (
    Decaying,
    Moment,
    Rule,
    State,
    Step,
    Value,
    finite,
    maximum,
    minimum,
    select,
    sqrt,
)

EXP_AVG = Moment("exp_avg")
EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
ROWS = State("exp_avg_sq_row", per="row")
COLUMNS = State("exp_avg_sq_col", per="column")
RMS = State("RMS", per="tensor")
_TINY = 1e-37
_SMALL_SIDE = 32

RateSchedule = Literal["given", "relative", "relative with warm-up"]


def next_factors(
    grad: Any, rows: Any, columns: Any, kept: Any, eps: Any, mean: Callable[..., Any]
) -> Any:
    """Returns the new factors of the rows and of the columns, whose product estimates `v`.

    A column's factor is its mean square. A row's is its mean square over that of the whole matrix.
    The arguments are either traced values or tensors, and `mean` must suit them.
    """
    v = kept * (rows * columns) + (1 - kept) * (grad * grad + eps)
    return mean(v, "row") / mean(v, "matrix") + _TINY, mean(v, "column")


@dataclass(frozen=True)
class AdafactorRule(Decaying):
    has_momentum: bool
    scales: bool
    schedule: RateSchedule
    shape: Literal["vector", "matrices", "small matrices"] = "matrices"

    @property
    def needs_lr(self) -> bool:
        return self.schedule == "given"

    @property
    def moments(self) -> tuple[Moment, ...]:
        first = (EXP_AVG,) if self.has_momentum else ()
        second = (EXP_AVG_SQ,) if self.shape == "vector" else ()
        return (*first, *second)

    @property
    def state(self) -> tuple[State, ...]:
        return (RMS,) if self.shape == "vector" else (RMS, ROWS, COLUMNS)

    def for_shape(self, shape: Sequence[int]) -> Rule:
        # A convolution has nearly as many rows and columns as elements. Sums over all of them at
        # once would take more scratch than the model takes memory, so they go a batch at a time.
        if len(shape) > 2 and min(shape[-2:]) < _SMALL_SIDE:
            return replace(self, shape="small matrices")
        return self if len(shape) > 1 else replace(self, shape="vector")

    def stack_dims(self, shape: Sequence[int]) -> int:
        return len(shape) - 2

    def update(self, step: Step) -> Value:
        rate = step.lr
        if self.schedule != "given":
            ceiling = 1e-2 if self.schedule == "relative" else 1e-6 * step.count
            rate = rate * minimum(1 / sqrt(step.count), ceiling)
        if self.scales:
            size = step.state[RMS] = _rms(step, step.weight)
            rate = rate * maximum(size, step["eps2"])
        direction = self._direction(step)
        update = rate / maximum(_rms(step, direction) / step["clip_threshold"], 1) * direction
        if self.has_momentum:
            update = step["beta1"] * step.moments[EXP_AVG] + (1 - step["beta1"]) * update
            step.moments[EXP_AVG] = update
        return self.decayed(step, rate, update) - update

    def _direction(self, step: Step) -> Value:
        grad = step.grad
        eps = step["eps1"]
        kept = 1 - step.count ** step["decay_rate"]
        if self.shape == "vector":
            v = kept * step.moments[EXP_AVG_SQ] + (1 - kept) * (grad * grad + eps)
            step.moments[EXP_AVG_SQ] = v
            return grad / sqrt(v)
        is_usable = abs(grad) < 1e18  # an inf or NaN square would cost a row and a column
        usable = select(is_usable, grad, 0)
        if self.shape == "small matrices":
            direction = step.on_matrices("normalize", usable, ROWS, COLUMNS, counted=True)
            return select(is_usable, direction, math.nan)

        def mean(x: Value, over: Any) -> Value:
            return step.total(x, over) / step.total(1, over)  # one sweep takes all three means

        rows, columns = next_factors(usable, step.state[ROWS], step.state[COLUMNS], kept, eps, mean)
        step.state.update({ROWS: rows, COLUMNS: columns})
        return grad * ((1 / sqrt(rows)) * (1 / sqrt(columns)))


def _rms(step: Step, x: Value) -> Value:
    return step.norm(finite(x)) / sqrt(maximum(step.total(1), 1))
