"""The control programs of a step: norms, the skip flag, the loss scale and counts."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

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
from leanstep._rules.gradients import CLIP_NORM
from leanstep._schedule.stages import Scope, summed_name

CLIP_SCOPES = {"global": Scope.STEP, "group": Scope.GROUP, "tensor": Scope.TENSOR}

# The scalars that a step is given, and those that it reports. Spaces set them apart from a rule's.
LOSS_SCALE, FOUND_INF, LR_RATIO = "loss scale", "found inf", "lr ratio"
SKIP, GRAD_NORM = "skip flag", "grad norm"

RANGE_SHIFT = 2.0**600
"""fp64 gradients are also summed times and over this, since their squares may leave fp64."""
SQUARES = ("squares", "squares up", "squares down")
CLAMPED_SQUARES = tuple(f"clamped {name}" for name in SQUARES)
FINITE_SUM = "finite sum"
"""A sum that is finite just if the gradient is."""

INITIAL_COUNTERS = {
    "dynamic_scale": 2.0**16,
    "steps_at_scale": 0,
    "skipped_steps": 0,
    "skips_in_a_row": 0,
    "skips_at_lowest_scale": 0,
}
GROWTH_INTERVAL = 2000
LOWEST_SCALE, HIGHEST_SCALE = 1.0, 2.0**24


@dataclass(frozen=True)
class StepConfig:
    """The options of the whole optimizer that decide the stages."""

    clip_scope: Scope | None
    """None if no group clips."""
    checks: bool
    """Whether a gradient that is not finite skips the step."""
    loss_scale: Literal["fixed", "dynamic", "GradScaler"] | None

    @property
    def measures(self) -> bool:
        return self.checks or self.clip_scope is not None

    @property
    def may_skip(self) -> bool:
        return self.checks or self.loss_scale == "GradScaler"

    def skip(self) -> Value | None:
        return scalar(SKIP) > 0 if self.may_skip else None


@cache
def trace_decisions(config: StepConfig, scope: Scope) -> Program | None:
    """What is decided for each tensor, for each group or for the step, if anything."""
    outputs: dict[str | Variable, Value] = {}
    if scope is config.clip_scope:
        outputs[CLIP_NORM] = _norm(CLAMPED_SQUARES, scope)
    if scope is Scope.STEP and config.measures:
        outputs[GRAD_NORM] = _norm(SQUARES, scope)
    if scope is Scope.STEP and config.may_skip:
        overflow = ~is_finite(scalar(summed_name(FINITE_SUM, scope)))
        skip = overflow if config.loss_scale != "GradScaler" else scalar(FOUND_INF) != 0
        skip = skip | overflow if config.checks else skip
        outputs |= {SKIP: skip, **_next_counters(skip, config.loss_scale == "dynamic")}
    return Program(outputs=outputs) if outputs else None


@cache
def trace_tensor_norm() -> Program:
    """No step waits for it: it runs when a user asks."""
    return Program(outputs={GRAD_NORM: _norm(SQUARES, Scope.TENSOR)})


def _norm(names: tuple[str, ...], scope: Scope) -> Value:
    plain, up, down = (sqrt(scalar(summed_name(name, scope))) for name in names)
    # Narrower gradients leave the shifted sums at zero: their squares fit fp64.
    norm = select(plain < 2.0**-450, up / RANGE_SHIFT, plain)
    return select((plain == math.inf) & (down > 0), down * RANGE_SHIFT, norm)


def _next_counters(skip: Value, is_dynamic: bool) -> dict[str | Variable, Value]:
    variables = [Variable(name, "float64") for name in INITIAL_COUNTERS]
    scale, steady, total, in_a_row, at_lowest = (variable.load() for variable in variables)
    if is_dynamic:
        at_lowest = select(skip, at_lowest + (scale <= LOWEST_SCALE).to(Type.F64), 0)
        grows = steady + 1 >= GROWTH_INTERVAL
        grown = select(grows, minimum(scale * 2, HIGHEST_SCALE), scale)
        scale = select(skip, maximum(scale / 2, LOWEST_SCALE), grown)
        steady = select(skip | grows, 0, steady + 1)
    skips = select(skip, total + 1, total), select(skip, in_a_row + 1, 0)
    return dict(zip(variables, (scale, steady, *skips, at_lowest), strict=True))


@cache
def trace_count(count: Variable, config: StepConfig) -> Program:
    skip, taken = config.skip(), count.load()
    return Program(outputs={count: taken + 1 if skip is None else select(skip, taken, taken + 1)})
