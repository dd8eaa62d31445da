"""What a step decides from its gradients: norms, the skip flag and the loss scale."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from leanstep._formats.floats import load_float
from leanstep._formats.weights import GRAD
from leanstep._ir.program import Program
from leanstep._ir.values import (
    Type,
    Value,
    Variable,
    is_finite,
    maximum,
    minimum,
    scalar,
    select,
    sqrt,
)
from leanstep._schedule.stages import Scope, summed_name
from leanstep._transforms.gradients import CLIP_NORM, GradTransform

CLIP_SCOPES = {"global": Scope.STEP, "group": Scope.GROUP, "tensor": Scope.TENSOR}

# The names of scalars contain spaces so that they cannot clash with a rule's hyperparameters.
# A step is given these:
LOSS_SCALE = "loss scale"
FOUND_INF = "found inf"
LR_RATIO = "lr ratio"
# A step reports these:
SKIP = "skip flag"
GRAD_NORM = "grad norm"

RANGE_SHIFT = 2.0**600
"""The squares of fp64 gradients may underflow or overflow fp64. So such gradients are also summed
after multiplying ("up") and after dividing ("down") them by this factor."""
SQUARES = ("squares", "squares up", "squares down")
CLAMPED_SQUARES = tuple(f"clamped {name}" for name in SQUARES)
FINITE_SUM = "finite sum"
"""The name of a sum that is finite if and only if the gradient is."""
MEASURES = (*SQUARES, *CLAMPED_SQUARES, FINITE_SUM)

INITIAL_COUNTERS = {
    "dynamic_scale": 2.0**16,
    "steps_at_scale": 0,
    "skipped_steps": 0,
    "skips_in_a_row": 0,
    "skips_at_lowest_scale": 0,
}
GROWTH_INTERVAL = 2000
LOWEST_SCALE = 1.0
HIGHEST_SCALE = 2.0**24


@dataclass(frozen=True)
class StepConfig:
    """The options of the whole optimizer that decide the stages."""

    clip_scope: Scope | None
    """The scope of the norm by which gradients are clipped, or None if no group clips."""
    checks: bool
    """Whether a gradient that is not finite skips the step."""
    loss_scale: Literal["fixed", "dynamic", "GradScaler"] | None

    @property
    def measures(self) -> bool:
        return self.checks or self.clip_scope is not None

    def measures_gradient(self, transform: GradTransform) -> bool:
        return self.checks or transform.clips

    @property
    def may_skip(self) -> bool:
        return self.checks or self.loss_scale == "GradScaler"

    def skip(self) -> Value | None:
        return scalar(SKIP) > 0 if self.may_skip else None


@cache
def trace_decisions(config: StepConfig, scope: Scope) -> Program | None:
    """The program that makes the decisions of one scope, or None if that scope has none."""
    outputs: dict[str | Variable, Value] = {}
    if scope is config.clip_scope:
        outputs[CLIP_NORM] = _norm(CLAMPED_SQUARES, scope)
    if scope is Scope.STEP and config.measures:
        outputs[GRAD_NORM] = _norm(SQUARES, scope)
    if scope is Scope.STEP and config.may_skip:
        overflow = ~is_finite(scalar(summed_name(FINITE_SUM, scope)))
        skip = scalar(FOUND_INF) != 0 if config.loss_scale == "GradScaler" else overflow
        if config.checks:
            skip = skip | overflow
        outputs |= {SKIP: skip, **_next_counters(skip, config.loss_scale == "dynamic")}
    return Program(outputs=outputs) if outputs else None


@cache
def trace_tensor_norm() -> Program:
    """The program that computes each gradient's norm. It runs when a user asks, not in a step."""
    return Program(outputs={GRAD_NORM: _norm(SQUARES, Scope.TENSOR)})


def _norm(names: tuple[str, ...], scope: Scope) -> Value:
    """The norm from three sums of squares: the plain one, unless it underflowed or overflowed."""
    plain, up, down = (sqrt(scalar(summed_name(name, scope))) for name in names)
    # Gradients of narrower dtypes leave the shifted sums at zero, since their squares fit fp64.
    norm = select(plain < 2.0**-450, up / RANGE_SHIFT, plain)
    return select((plain == math.inf) & (down > 0), down * RANGE_SHIFT, norm)


def _next_counters(skip: Value, is_dynamic: bool) -> dict[str | Variable, Value]:
    """The new values of the loss scale and of the counters of skipped steps."""
    variables = [Variable(name, "float64") for name in INITIAL_COUNTERS]
    scale, steps_at_scale, skipped, in_a_row, at_lowest = (x.load() for x in variables)
    if is_dynamic:
        at_lowest = select(skip, at_lowest + (scale <= LOWEST_SCALE).to(Type.F64), 0)
        grows = steps_at_scale + 1 >= GROWTH_INTERVAL
        grown = select(grows, minimum(scale * 2, HIGHEST_SCALE), scale)
        scale = select(skip, maximum(scale / 2, LOWEST_SCALE), grown)
        steps_at_scale = select(skip | grows, 0, steps_at_scale + 1)
    skipped = select(skip, skipped + 1, skipped)
    in_a_row = select(skip, in_a_row + 1, 0)
    return dict(zip(variables, (scale, steps_at_scale, skipped, in_a_row, at_lowest), strict=True))


def unscaled_gradient(dtype: torch.dtype, unscales: bool, at_least: Type = Type.F32) -> Value:
    grad = load_float(GRAD, dtype)
    if at_least is Type.F64:
        grad = grad.to(Type.F64)
    return grad * (1 / scalar(LOSS_SCALE)) if unscales else grad


@cache
def trace_squares(dtype: torch.dtype, unscales: bool, clamps: bool) -> Program:
    """The sums of squares of an unscaled gradient, from which norms and the skip flag follow."""
    grad = unscaled_gradient(dtype, unscales)
    return Program(sums=sums_of_squares(grad, GradTransform(clamps=clamps).clamped(grad)))


def sums_of_squares(grad: Value, clamped_grad: Value) -> dict[str, Value]:
    """The terms of the `MEASURES`. Those that only fp64 needs are left out for other dtypes."""

    def squares(x: Value) -> list[Value]:
        if x.type is not Type.F64:
            return [x.to(Type.F64) ** 2]
        return [x**2, (x * RANGE_SHIFT) ** 2, (x * (1 / RANGE_SHIFT)) ** 2]

    plain = squares(grad)
    clamped = squares(clamped_grad)
    sums = dict(zip(SQUARES, plain, strict=False)) | {FINITE_SUM: plain[-1]}
    return sums | dict(zip(CLAMPED_SQUARES, clamped, strict=False))
