"""LAMB (You et al., 2020): Adam's direction, scaled by a trust ratio for each tensor."""

from dataclasses import dataclass

from leanstep._rules.adam import AdamFamily, adam_direction
from leanstep.rules import Step, Value, minimum, select


@dataclass(frozen=True)
class Lamb(AdamFamily):
    adapts: bool
    bias_correction: bool

    def update(self, step: Step) -> Value:
        direction = adam_direction(step, step.grad, 1.0, bias_correction=self.bias_correction)
        direction = self.with_decay(step, direction)
        lr = step.lr
        if self.adapts:
            weight_norm = minimum(step.norm(step.weight), step["max_weight_norm"])
            direction_norm = step.norm(direction)
            defined = (weight_norm > 0) & (direction_norm > 0)
            lr = lr * select(defined, weight_norm / direction_norm, 1)
        return step.weight - lr * direction
