"""Traces what a step does to one kind of parameter, from its rule and formats."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from leanstep._formats.layout import Layout
from leanstep._formats.noise import ROUNDING_ID, NoiseSource
from leanstep._ir.rule import Observer, Rule, Step, apply_rule
from leanstep._ir.state import State
from leanstep._ir.values import (
    Buffer,
    Level,
    Lines,
    Type,
    Value,
    Variable,
    constant,
    scalar,
    select,
)
from leanstep._schedule.control import LR_RATIO, StepConfig, unscaled_gradient
from leanstep._schedule.groups import group_scalar
from leanstep._transforms.gradients import GradTransform


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """Everything that is compiled into a parameter's kernels.

    Make it with `kernel_spec`, so that equal specs are one object.
    """

    rule: Rule | None
    """None for a parameter without a gradient, which only the observer sees."""
    observer: Observer | None
    hyperparameters: tuple[str, ...]
    functions: tuple[str, ...]
    layout: Layout
    transform: GradTransform
    grad_dtype: torch.dtype
    count: Variable


kernel_spec = cache(KernelSpec)


class Trace(NamedTuple):
    """Everything that a step writes, grouped by extent.

    Sums and work on matrices are still nodes here. `Rounds` cuts the trace at them.
    """

    weight: dict[Buffer, Value]
    elements: dict[Buffer, Value]
    lines: dict[Lines, Value]
    tensor: dict[Variable, Value]
    step: dict[Variable, Value]
    known: dict[Value, Value]
    """Maps the value that the rule assigned to a factored moment to the estimate used instead."""


def step_scalar(key: str) -> str:
    """The name of the scalar through which programs read state of the whole step."""
    return f"step's {key}"


@cache
def trace(spec: KernelSpec, config: StepConfig) -> Trace:
    """Trace the rule and the observer, from decoding what is stored to encoding what is new."""
    layout = spec.layout.state
    weight_format = spec.layout.weight
    rule = spec.rule

    stored = _stored(spec)
    step = _blank_step(spec, config)
    old_state = {
        state: value if value.level is Level.TENSOR else value.to(step.weight.type)
        for state, value in stored.items()
    }
    rounding_id = Variable(ROUNDING_ID, "int64").load()
    noise = NoiseSource(step.count, rounding_id)

    result = Trace({}, {}, {}, {}, {}, {})
    new_weight = step.weight
    new_state: dict[State, Value] = {}
    if rule is not None:
        for moment in rule.moments:
            step.moments[moment] = _with_first_value(moment, old_state[moment], step)
        for state in rule.state:
            step.state[state] = _with_first_value(state, old_state[state], step)
        new_weight, new_state = apply_rule(rule, step)
        result.weight.update(weight_format.encode(new_weight, noise.slot(0)))
        result.tensor[spec.count] = step.count
        new_weight = weight_format.rounded(new_weight, noise.slot(0))
        for factored, codec in layout.estimates.items():
            assigned = new_state[factored]
            # `known` replaces the assigned node everywhere, so the parts are computed from a copy.
            exact = replace(assigned).to(Type.F32)
            parts = [part.to(Type.F32) for part in codec.reduce(exact, step._wide_total, select)]
            result.known[assigned] = codec.expand(*parts).to(assigned.type)
            new_state |= dict(zip(codec.parts(factored), parts, strict=True))

    slots = noise.slots(state for state, _ in layout.codecs)
    if observer := spec.observer:
        observed = {state: old_state[state] for state in observer.state}
        counter = observer.state[0]
        count = old_state[counter] + 1
        observed[counter] = count
        observer.observe(replace(step, state=observed, count=count), new_weight)
        new_state |= observed
        # The observer feeds nothing back into training, so it may share a moment's noise slot.
        slots |= dict.fromkeys(observed, NoiseSource(count, rounding_id).slot(2))

    result.elements.update(layout.only(new_state).encode(new_state, slots))
    for state, value in new_state.items():
        extent = layout.geometry.extent(state)
        if extent in ("row", "column") and value is not old_state[state]:
            result.lines[stored[state].attribute] = value.to(Type.F32)
        elif extent == "tensor":
            result.tensor[Variable(state.key, "float64")] = value.to(Type.F64)
        elif extent == "step":
            result.step[Variable(state.key, "float64")] = value.to(Type.F64)
    return result


def _blank_step(spec: KernelSpec, config: StepConfig) -> Step:
    """The `Step` that the rule is given, with its moments and state still to be filled in."""
    layout = spec.layout.state
    weight = spec.layout.weight.decode()
    grad = unscaled_gradient(spec.grad_dtype, config.loss_scale is not None, weight.type)
    last_count = spec.count.load()
    counter = spec.rule.counted_by if spec.rule else None
    return Step(
        weight=weight,
        grad=spec.transform.apply(grad).to(weight.type),
        moments={},
        state={},
        lr=scalar("lr") * scalar(LR_RATIO),
        count=last_count + 1 if counter is None else scalar(group_scalar(counter.key)),
        _hyperparameters=spec.hyperparameters,
        _functions=spec.functions,
        _estimated=layout.estimates,
        _is_vector=layout.geometry.dims < 2,
        _is_stack=layout.geometry.stack_dims > 0,
        _is_visible=spec.layout.weight.is_visible(),
        _sample_every=spec.rule.sample_every if spec.rule else 1,
        _last_count=last_count,
    )


def _stored(spec: KernelSpec) -> dict[State, Value]:
    """The value of each declaration, as it was before the step."""
    layout = spec.layout.state
    values = {}
    for state in layout.lines:
        values[state] = Lines(state.key, Level[state.per.upper()]).load()
    for state in layout.numbers:
        values[state] = Variable(state.key, "float64").load()
    if spec.rule:
        for state in spec.rule.state:
            if state.per == "step":
                values[state] = scalar(step_scalar(state.key))
            elif state.per == "group":
                values[state] = scalar(group_scalar(state.key))
    estimates = {}
    for state, codec in layout.estimates.items():
        parts = [values[part] for part in codec.parts(state)]
        estimates[state] = codec.expand(*parts)
    return values | layout.decode(estimates)


def _with_first_value(state: State, stored: Value, step: Step) -> Value:
    """Return `state.first` at a parameter's first step, and the stored value afterwards.

    State is always allocated as zeros, so that nothing about it is fixed before its first step.
    """
    if not state.first or state.is_in_groups:
        return stored
    first = step.weight if isinstance(state.first, str) else constant(state.first, stored.type)
    return select(step.last_count == 0, first, stored)
