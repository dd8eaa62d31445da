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
from leanstep._transforms.gradients import GradTransform


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """All that is compiled into a parameter's kernels. Make it with `kernel_spec`."""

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
    """All that a step writes, by extent. Sums and work on matrices are still nodes in it."""

    weight: dict[Buffer, Value]
    elements: dict[Buffer, Value]
    lines: dict[Lines, Value]
    tensor: dict[Variable, Value]
    step: dict[Variable, Value]
    known: dict[Value, Value]
    """For a value that the rule assigned to an estimated moment, the estimate to go on with."""


def step_scalar(key: str) -> str:
    """The scalar through which programs read state of the whole step."""
    return f"step's {key}"


@cache
def trace(spec: KernelSpec, config: StepConfig) -> Trace:
    layout, rule, stored = spec.layout.state, spec.rule, _stored(spec)
    weight = spec.layout.weight.decode()
    grad = unscaled_gradient(spec.grad_dtype, config.loss_scale is not None, weight.type)
    step = Step(
        weight=weight,
        grad=spec.transform.apply(grad).to(weight.type),
        moments={},
        state={},
        lr=scalar("lr") * scalar(LR_RATIO),
        count=spec.count.load() + 1,
        _hyperparameters=spec.hyperparameters,
        _functions=spec.functions,
        _estimated=layout.estimates,
        _is_vector=layout.geometry.dims < 2,
        _is_stack=layout.geometry.stack_dims > 0,
        _is_visible=spec.layout.weight.is_visible(),
        _sample_every=rule.sample_every if rule else 1,
    )
    values = {x: v if v.level is Level.TENSOR else v.to(weight.type) for x, v in stored.items()}
    rounding_id = Variable(ROUNDING_ID, "int64").load()
    noise = NoiseSource(step.count, rounding_id)
    result, new_weight, new = Trace({}, {}, {}, {}, {}, {}), weight, dict[State, Value]()
    if rule is not None:
        step.moments.update({x: _from_first(x, values[x], step) for x in rule.moments})
        step.state.update({x: _from_first(x, values[x], step) for x in rule.state})
        new_weight, new = apply_rule(rule, step)
        result.weight.update(spec.layout.weight.encode(new_weight, noise.slot(0)))
        result.tensor[spec.count] = step.count
        new_weight = spec.layout.weight.rounded(new_weight, noise.slot(0))
        for moment, codec in layout.estimates.items():
            exact = replace(new[moment]).to(Type.F32)  # a copy, which the estimate leaves alone
            parts = [x.to(Type.F32) for x in codec.reduce(exact, step._wide_total, select)]
            result.known[new[moment]] = codec.expand(*parts).to(new[moment].type)
            new |= dict(zip(codec.parts(moment), parts, strict=True))
    slots = noise.slots(state for state, _ in layout.codecs)
    if observer := spec.observer:
        state = {x: values[x] for x in observer.state}
        state[observer.state[0]] = count = values[observer.state[0]] + 1
        observer.observe(replace(step, state=state, count=count), new_weight)
        new |= state
        # It feeds nothing back, so it can do with a slot that a moment has too.
        slots |= dict.fromkeys(state, NoiseSource(count, rounding_id).slot(2))

    result.elements.update(layout.only(new).encode(new, slots))
    for state_, value in new.items():
        extent, old = layout.geometry.extent(state_), stored[state_]
        if extent in ("row", "column") and value is not values[state_]:
            result.lines[old.attribute] = value.to(Type.F32)
        elif extent in ("tensor", "step"):
            getattr(result, extent)[Variable(state_.key, "float64")] = value.to(Type.F64)
    return result


def _stored(spec: KernelSpec) -> dict[State, Value]:
    """The value of each declaration, as it was before the step."""
    layout = spec.layout.state
    values = {x: Lines(x.key, Level[x.per.upper()]).load() for x in layout.lines}
    values |= {x: Variable(x.key, "float64").load() for x in layout.numbers}
    own = spec.rule.state if spec.rule else ()
    values |= {x: scalar(step_scalar(x.key)) for x in own if x.per == "step"}
    estimates = {
        state: codec.expand(*(values[part] for part in codec.parts(state)))
        for state, codec in layout.estimates.items()
    }
    return values | layout.decode(estimates)


def _from_first(state: State, stored: Value, step: Step) -> Value:
    """A parameter's state is allocated as zeros, so that it binds nothing before its first step."""
    if not state.first or state.per == "step":
        return stored
    first = step.weight if isinstance(state.first, str) else constant(state.first, stored.type)
    return select(step.count == 1, first, stored)
