"""Decoupled weight decay, which may be cautious (Chen et al., 2025)."""

from dataclasses import dataclass, field

from leanstep._ir.rule import Rule, Step
from leanstep._ir.values import Value, select


@dataclass(frozen=True)
class Decaying(Rule):
    decays: bool = field(kw_only=True)
    cautious: bool = field(default=False, kw_only=True)

    def decayed(self, step: Step, rate: Value, update: Value) -> Value:
        """The weight after its decay. `update` is what the rule will subtract from it."""
        if not self.decays:
            return step.weight
        shrunk = step.weight * (1 - rate * step["weight_decay"])
        return (
            select(_opposes(update, step.weight), step.weight, shrunk) if self.cautious else shrunk
        )

    def with_decay(self, step: Step, direction: Value) -> Value:
        """For a rule that scales the decay along with its direction."""
        if not self.decays:
            return direction
        both = direction + step["weight_decay"] * step.weight
        return select(_opposes(direction, step.weight), direction, both) if self.cautious else both


def _opposes(update: Value, weight: Value) -> Value:
    """By their signs, since the product can underflow."""
    return ((update < 0) & (weight > 0)) | ((update > 0) & (weight < 0))
