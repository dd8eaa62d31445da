"""Adafactor (Shazeer and Stern, 2018), as transformers has it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from leanstep._rules.decay import Decaying
from leanstep._rules.sums import finite
from leanstep.rules import Moment, Rule, State, Step, Value, maximum, minimum, select, sqrt

EXP_AVG, EXP_AVG_SQ = Moment("exp_avg"), Moment("exp_avg_sq", second=True)
ROWS, COLUMNS = State("exp_avg_sq_row", per="row"), State("exp_avg_sq_col", per="column")
RMS = State("RMS", per="tensor")
_TINY = 1e-37
_SMALL_SIDE = 32


def _factors(
    grad: Any, rows: Any, columns: Any, kept: Any, eps: Any, mean: Callable[..., Any]
) -> Any:
    """The columns' mean squares, and the rows' over their own mean: their product estimates v."""
    v = kept * (rows * columns) + (1 - kept) * (grad * grad + eps)
    return mean(v, "row") / mean(v, "matrix") + _TINY, mean(v, "column")


@dataclass(frozen=True)
class Adafactor(Decaying):
    has_momentum: bool
    scales: bool
    schedule: Literal["given", "relative", "relative with warm-up"]
    shape: Literal["vector", "matrices", "small matrices"] = "matrices"

    @property
    def needs_lr(self) -> bool:
        return self.schedule == "given"

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (*[EXP_AVG] * self.has_momentum, *[EXP_AVG_SQ] * (self.shape == "vector"))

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
        grad, eps, kept = step.grad, step["eps1"], 1 - step.count ** step["decay_rate"]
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
            return step.total(x, over) / step.total(1, over)  # all three in one sweep

        rows, columns = _factors(usable, step.state[ROWS], step.state[COLUMNS], kept, eps, mean)
        step.state.update({ROWS: rows, COLUMNS: columns})
        return grad * ((1 / sqrt(rows)) * (1 / sqrt(columns)))


def _rms(step: Step, x: Value) -> Value:
    return step.norm(finite(x)) / sqrt(maximum(step.total(1), 1))


@dataclass(frozen=True)
class Normalize:
    """Advances the factors of a batch of small matrices, and divides by their roots."""

    decay_rate: float
    eps: float

    def __call__(self, grads: Tensor, rows: Tensor, columns: Tensor, counts: Tensor) -> None:
        def mean(x: Tensor, over: str) -> Tensor:
            return x.mean({"row": [2], "column": [1], "matrix": [1, 2]}[over], keepdim=True)

        grad, kept = grads.float(), 1 - counts**self.decay_rate
        new_rows, new_columns = _factors(grad, rows, columns, kept, self.eps, mean)
        grads.copy_(
            grad.mul_(rows.copy_(new_rows).rsqrt()).mul_(columns.copy_(new_columns).rsqrt())
        )

    def scratch_bytes(self, count: int, rows: int, columns: int, device: object) -> int:
        return count * 16 * (rows * columns + rows + columns)
