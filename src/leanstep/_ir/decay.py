"""Decoupled weight decay, which may be cautious (Chen et al., 2025)."""

from dataclasses import dataclass, field

from leanstep._ir.rule import Rule, Step
from leanstep._ir.values import Value, select


@dataclass(frozen=True)
class Decaying(Rule):
    """A base class for rules with decoupled weight decay, by ``step["weight_decay"]``.

    Attributes:
        decays: Whether there is any decay.
        cautious: Whether to leave out the decay where the update moves a weight away from zero.
    """

    decays: bool = field(kw_only=True)
    cautious: bool = field(default=False, kw_only=True)

    def decayed(self, step: Step, rate: Value, update: Value) -> Value:
        """The weight after its decay. `update` is what the rule will subtract from it."""
        if not self.decays:
            return step.weight
        shrunk = step.weight * (1 - rate * step["weight_decay"])
        if not self.cautious:
            return shrunk
        return select(_opposes(update, step.weight), step.weight, shrunk)

    def with_decay(self, step: Step, direction: Value) -> Value:
        """`direction` plus the decay term, for a rule that scales the two together."""
        if not self.decays:
            return direction
        with_decay = direction + step["weight_decay"] * step.weight
        if not self.cautious:
            return with_decay
        return select(_opposes(direction, step.weight), direction, with_decay)


def _opposes(update: Value, weight: Value) -> Value:
    """Whether the two have opposite signs. Testing their product would fail where it underflows."""
    return ((update < 0) & (weight > 0)) | ((update > 0) & (weight < 0))
