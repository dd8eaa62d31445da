"""The stages for state that belongs to a parameter group, such as its count of steps.

The new values go into scalars before any sweep, and into the state only after the last. So a step
that is refused on the way has changed nothing.
"""

from typing import NamedTuple

from leanstep._ir.program import Program
from leanstep._ir.rule import Rule, Step, advance_group
from leanstep._ir.state import State
from leanstep._ir.values import Type, Value, Variable, constant, scalar, select
from leanstep._schedule.control import StepConfig
from leanstep._schedule.stages import Action, Stage


class GroupSpec(NamedTuple):
    """Everything that is compiled into a group's programs."""

    rule: Rule
    hyperparameters: tuple[str, ...]


def group_scalar(key: str) -> str:
    """The name of the scalar through which programs read a group's state."""
    return f"group's {key}"


def group_variable(key: str) -> Variable:
    """The variable that keeps a group's state. Its name differs from that of any tensor's state."""
    return Variable(f"stored group's {key}", "float64")


def group_stages(
    specs: tuple[GroupSpec, ...], config: StepConfig, advances: bool
) -> tuple[list[Stage], list[Stage]]:
    """The stages that come before the rules' sweeps, and those that come after them.

    Without `advances`, an earlier part of the same step has advanced the state already.
    """
    before: dict[Program, list[GroupSpec]] = {}
    after: dict[Program, list[GroupSpec]] = {}
    for spec in specs:
        states = [state for state in spec.rule.state if state.per == "group"]
        if not states:
            continue
        values = {state: group_variable(state.key).load() for state in states}
        if advances:
            values = _advanced(spec, values)
            after.setdefault(_storing(states, config), []).append(spec)
        outputs = {group_scalar(state.key): value for state, value in values.items()}
        before.setdefault(Program(outputs=outputs).unique(), []).append(spec)
    return _stages(before), _stages(after)


def _advanced(spec: GroupSpec, old: dict[State, Value]) -> dict[State, Value]:
    zero = constant(0, Type.F64)
    step = Step(zero, zero, {}, dict(old), scalar("lr"), zero, spec.hyperparameters)
    return advance_group(spec.rule, step)


def _storing(states: list[State], config: StepConfig) -> Program:
    """The program that stores the new values, unless the step is skipped."""
    skip = config.skip()
    outputs = {}
    for state in states:
        variable = group_variable(state.key)
        new = scalar(group_scalar(state.key))
        outputs[variable] = new if skip is None else select(skip, variable.load(), new)
    return Program(outputs=outputs).unique()


def _stages(specs_by_program: dict[Program, list[GroupSpec]]) -> list[Stage]:
    return [
        Stage(Action.EACH_GROUP, dict.fromkeys(specs, program))
        for program, specs in specs_by_program.items()
    ]
