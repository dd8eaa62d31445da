"""The passes of a step, traced from a rule and a layout."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from leanstep._formats.floats import load_float
from leanstep._formats.layout import Layout
from leanstep._formats.noise import NoiseSource
from leanstep._kernel.program import Program
from leanstep._rules.base import Rule, Step
from leanstep._vocabulary import Buffer, Type, Value, clamp, constant, maximum, scalar, select

GRAD = "grad"

# The scalars that a plan supplies, beside each group's hyperparameters.
STEPS_TAKEN = "steps_taken"
LR_RATIO = "lr_ratio"
UNSCALE = "unscale"
GRAD_NORM = "grad_norm"
SKIP = "skip"

RANGE_SHIFT = 2.0**600
"""fp64 gradients are also summed times and over this, since their squares may leave fp64."""


@dataclass(frozen=True)
class Treatment:
    """What happens to a gradient before the rule sees it, in this order."""

    unscales: bool = False
    clamps: bool = False
    clips: bool = False
    rescales: bool = False
    may_skip: bool = False


@dataclass(frozen=True)
class Recipe:
    """All that is compiled in. Tensors with the same recipe share their launches."""

    rule: Rule
    layout: Layout
    grad_dtype: torch.dtype
    treatment: Treatment


class Passes(NamedTuple):
    statistics: Program
    """Sums of squares of the unscaled gradient, then of the clamped one if it is clamped. Each is
    one sum, or for fp64 three: as it is, shifted up and shifted down by `RANGE_SHIFT`."""
    totals: Program | None
    """The whole-tensor sums that the rule asks for."""
    total_names: tuple[str, ...]
    update: Program


@cache
def trace(recipe: Recipe) -> Passes:
    layout, treatment = recipe.layout, recipe.treatment
    weight = layout.weight.decode()
    grad = _treated(recipe.grad_dtype, treatment, weight.type)
    moments = {m: value.to(weight.type) for m, value in layout.moments.decode().items()}
    step = Step(weight, grad, moments, scalar("lr") * scalar(LR_RATIO), scalar(STEPS_TAKEN) + 1)
    new_weight = recipe.rule.update(step)

    noise = NoiseSource(step.count)
    weight_stores = layout.weight.encode(new_weight, noise.slot(0))
    moment_stores = layout.moments.encode(step.moments, noise)
    skip = scalar(SKIP) > 0 if treatment.may_skip else None
    sums = tuple(step.sums.values())
    if sums and _can_store_early(layout, moment_stores, weight_stores, step.sums):
        # The update then reads the new moments back, and not the old ones and the gradient.
        totals = Program(moment_stores, sums, skip)
        known = {value: buffer.load() for buffer, value in moment_stores.items()}
        update = Program(weight_stores, skip=skip, known=known)
    else:
        totals = Program(sums=sums, skip=skip)
        update = Program(weight_stores | moment_stores, skip=skip)
    return Passes(
        statistics=_statistics(recipe.grad_dtype, treatment.unscales, treatment.clamps),
        totals=totals if sums else None,
        total_names=tuple(step.sums),
        update=update,
    )


def _can_store_early(
    layout: Layout,
    moments: dict[Buffer, Value],
    weight: dict[Buffer, Value],
    totals: Collection[str],
) -> bool:
    """Whether the pass that takes the sums can already store the moments, without loss."""
    lossless = not any(codec.stochastic for _, codec in layout.moments.codecs)
    stand_ins = {value: constant(0, value.type) for value in moments.values()}
    needs_old_moments = not moments.keys().isdisjoint(Program(weight, known=stand_ins).buffers)
    return lossless and not needs_old_moments and set(totals).isdisjoint(Program(moments).scalars)


def _unscaled(dtype: torch.dtype, unscales: bool, at_least: Type = Type.F32) -> Value:
    grad = load_float(GRAD, dtype)
    if at_least is Type.F64:
        grad = grad.to(Type.F64)
    return grad * scalar(UNSCALE) if unscales else grad


def _clamped(grad: Value) -> Value:
    return clamp(grad, scalar("min_grad_value"), scalar("max_grad_value"))


def _treated(dtype: torch.dtype, treatment: Treatment, type: Type) -> Value:
    grad = _unscaled(dtype, treatment.unscales, type)
    if treatment.clamps:
        grad = _clamped(grad)
    if treatment.clips:
        limit = scalar("max_grad_norm")
        factor = limit / maximum(scalar(GRAD_NORM), limit)
        # For huge gradients the factor is too small for fp32, so it is applied in two parts.
        part = select(factor < 2.0**-100, 2.0**-64, constant(1, Type.F64))
        grad = grad * part * (factor / part)
    if treatment.rescales:
        grad = grad * scalar("rescale_grad")
    return grad.to(type)


@cache
def _statistics(dtype: torch.dtype, unscales: bool, clamps: bool) -> Program:
    grad = _unscaled(dtype, unscales)
    terms = []
    for x in (grad, _clamped(grad)) if clamps else (grad,):
        terms += [x, x * RANGE_SHIFT, x * (1 / RANGE_SHIFT)] if x.type is Type.F64 else [x]
    return Program(sums=[term.to(Type.F64) * term.to(Type.F64) for term in terms])
