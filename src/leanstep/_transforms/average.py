"""A moving average of the weights, for every rule."""

from dataclasses import dataclass

from leanstep.rules import State, Step, Value, select

AVERAGE = State("ema", formats=("int16", "fp32"))
AVERAGE_STEPS = State("ema_step", per="tensor")
AVERAGE_FORMATS = {"fp32": "fp32", "fp16": "int16"}
"""For each ``ema_format``. Fixed point is finer than fp16 for the large weights of a block."""


@dataclass(frozen=True)
class Average:
    """Until its first step, what is stored is an offset from the weight, and normally zero.

    So it starts from whatever the weight is by then, like all state that has taken no step.
    """

    format: str
    state = (AVERAGE_STEPS, AVERAGE)

    def observe(self, step: Step, new_weight: Value) -> None:
        average = step.state[AVERAGE] + step.weight * select(step.count == 1, 1, 0)
        # In fp32 the decay itself would be too coarse.
        step.state[AVERAGE] = average + (1 - step["ema_decay"]) * (new_weight - average)
