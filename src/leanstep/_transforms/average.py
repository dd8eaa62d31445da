"""A moving average of the weights, for every rule."""

from dataclasses import dataclass

from leanstep.rules import State, Step, Value, select

AVERAGE = State("ema", formats=("int16", "fp32"))
AVERAGE_STEPS = State("ema_step", per="tensor")
AVERAGE_FORMATS = {"fp32": "fp32", "fp16": "int16"}
"""The stored format for each ``ema_format``.

"fp16" is stored as 16-bit fixed point, which is finer than fp16 for the large weights of a block.
"""


@dataclass(frozen=True)
class Average:
    """The observer that keeps the average.

    Until its first step, it stores an offset from the weight, which is normally zero. So the
    average starts from whatever the weight is by then, like all state that has taken no step.
    """

    format: str
    state = (AVERAGE_STEPS, AVERAGE)

    def observe(self, step: Step, new_weight: Value) -> None:
        average = step.state[AVERAGE] + step.weight * select(step.count == 1, 1, 0)
        # This form uses only 1 - decay, since the decay itself would be too coarse in fp32.
        step.state[AVERAGE] = average + (1 - step["ema_decay"]) * (new_weight - average)
