"""The sweeps of one kind of parameter, traced from its rule and formats."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from leanstep._formats.factored import NEW_FACTORS, marginal_term
from leanstep._formats.floats import BF16, load_float
from leanstep._formats.layout import Layout
from leanstep._formats.noise import ROUNDING_ID, NoiseSource
from leanstep._formats.weights import GRAD
from leanstep._ir.program import Program
from leanstep._ir.rule import MatrixFunction, Rule, Step, apply_rule
from leanstep._ir.values import Buffer, Type, Value, Variable, constant, scalar
from leanstep._rules.average import EMA_LAG, next_lag
from leanstep._rules.gradients import GradTransform
from leanstep._schedule import control
from leanstep._schedule.control import StepConfig
from leanstep._schedule.stages import MATRIX_SCRATCH, Matrix


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """All that is compiled into a parameter's kernels. Make it with `kernel_spec`."""

    rule: Rule
    hyperparameters: tuple[str, ...]
    layout: Layout
    transform: GradTransform
    grad_dtype: torch.dtype
    count: Variable


kernel_spec = cache(KernelSpec)


class Sweeps(NamedTuple):
    """In the order in which they run."""

    marginals: Program | None
    """For a factored moment."""
    rounds: tuple[Program, ...]
    """One for each round of sums that the rule asks for."""
    update: Program | Matrix


@cache
def trace_rule(spec: KernelSpec, config: StepConfig) -> Sweeps:
    layout, skip, function = spec.layout, config.skip(), spec.rule._matrix_function
    weight = layout.weight.decode()
    grad = _unscaled(spec.grad_dtype, config.loss_scale is not None, weight.type)
    moments = {moment: x.to(weight.type) for moment, x in layout.moments.decode().items()}
    lag = moments.pop(EMA_LAG, None)
    step = Step(
        weight=weight,
        grad=spec.transform.apply(grad).to(weight.type),
        moments=moments,
        lr=scalar("lr") * scalar(control.LR_RATIO),
        count=spec.count.load() + 1,
        _hyperparameters=spec.hyperparameters,
        _is_visible=layout.weight.is_visible(),
        _matrix_result=load_float(MATRIX_SCRATCH.name, torch.bfloat16).to(weight.type)
        if function
        else None,
    )
    new_weight, new_moments = apply_rule(spec.rule, step)

    noise = NoiseSource(step.count, Variable(ROUNDING_ID, "int64").load())
    weight_stores = layout.weight.encode(new_weight, noise.slot(0))
    if lag is not None:
        new_moments[EMA_LAG] = next_lag(
            lag, weight, layout.weight.rounded(new_weight, noise.slot(0))
        )
    moment_stores = layout.moments.encode(new_moments, noise)
    rounds, marginals, known = step._rounds, None, {}
    if layout.moments.factored:  # the rule goes on with the estimate of what it has assigned
        exact = new_moments[layout.moments.factored[0]]
        marginals = Program(marginals=marginal_term(exact))
        known[exact] = NEW_FACTORS.product().to(weight.type)
    sweeps = [Program(sums=sums, skip=skip, known=known) for sums in rounds]
    stores = weight_stores | moment_stores
    if function:
        return Sweeps(marginals, (*sweeps,), _around(function, step, stores, skip))
    if rounds and _can_store_early(layout, moment_stores, weight_stores, rounds[-1]):
        # The update then reads the new moments back, and not the old ones and the gradient.
        sweeps[-1] = Program(moment_stores, rounds[-1], skip=skip, known=known)
        known = known | {value: buffer.load() for buffer, value in moment_stores.items()}
        stores = weight_stores
    return Sweeps(marginals, (*sweeps,), Program(stores, skip=skip, known=known))


def _around(
    function: MatrixFunction, step: Step, stores: dict[Buffer, Value], skip: Value | None
) -> Matrix:
    """What does not need the function's result is stored before it, and so is read only once."""
    late = {b: x for b, x in stores.items() if MATRIX_SCRATCH in Program({b: x}).buffers}
    early = {buffer: x for buffer, x in stores.items() if buffer not in late}
    after, (given,) = Program(late, skip=skip), step._matrix_inputs
    if not early.keys().isdisjoint(after.buffers):
        raise ValueError("after its matrix function, a rule cannot read a moment that it changed")
    nearest = (BF16.to_code(given) + 0x8000) >> 16
    return Matrix(Program(early | {MATRIX_SCRATCH: nearest}, skip=skip), function, after)


def _can_store_early(
    layout: Layout, moments: dict[Buffer, Value], weight: dict[Buffer, Value], sums: Collection[str]
) -> bool:
    """Whether the sweep that takes the last `sums` can already store the moments, without loss."""
    lossless = not any(codec.stochastic for _, codec in layout.moments.codecs)
    stand_ins = {value: constant(0, value.type) for value in moments.values()}
    needs_old_moments = not moments.keys().isdisjoint(Program(weight, known=stand_ins).buffers)
    return lossless and not needs_old_moments and set(sums).isdisjoint(Program(moments).scalars)


def _unscaled(dtype: torch.dtype, unscales: bool, at_least: Type = Type.F32) -> Value:
    grad = load_float(GRAD, dtype)
    if at_least is Type.F64:
        grad = grad.to(Type.F64)
    return grad * (1 / scalar(control.LOSS_SCALE)) if unscales else grad


@cache
def trace_squares(dtype: torch.dtype, unscales: bool, clamps: bool) -> Program:
    """The sums of squares of an unscaled gradient, from which norms and the skip flag follow."""

    def squares(x: Value) -> list[Value]:
        if x.type is not Type.F64:
            return [x.to(Type.F64) ** 2]
        return [x**2, (x * control.RANGE_SHIFT) ** 2, (x * (1 / control.RANGE_SHIFT)) ** 2]

    grad = _unscaled(dtype, unscales)
    plain, clamped = squares(grad), squares(GradTransform(clamps=clamps).clamped(grad))
    sums = dict(zip(control.SQUARES, plain, strict=False)) | {control.FINITE_SUM: plain[-1]}
    return Program(sums=sums | dict(zip(control.CLAMPED_SQUARES, clamped, strict=False)))
