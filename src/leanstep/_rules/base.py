"""What a rule is given, and what it must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from leanstep._vocabulary import Type, Value, scalar, sqrt


@dataclass(frozen=True)
class Moment:
    """A running average that a rule keeps for each element, under torch's key for it."""

    key: str
    second: bool = False
    """An average of squares, so never negative."""
    scaled_by: Moment | None = None
    """The second moment whose root the rule divides this one by."""


@dataclass
class Step:
    """One element's step. A rule reads it, assigns new `moments` and returns the new weight."""

    weight: Value
    grad: Value
    moments: dict[Moment, Value]
    lr: Value
    count: Value
    """The number of this step for this tensor, from 1."""
    sums: dict[str, Value] = field(default_factory=dict)

    def __getitem__(self, hyperparameter: str) -> Value:
        return scalar(hyperparameter)

    def total(self, x: Value) -> Value:
        """The sum of `x` over the whole parameter. It costs one more pass."""
        name = f"sum{len(self.sums)}"
        self.sums[name] = x.to(Type.F64)
        return scalar(name)

    def norm(self, x: Value) -> Value:
        wide = x.to(Type.F64)
        return sqrt(self.total(wide * wide))


class Rule(ABC):
    """A frozen dataclass whose fields choose the formula's structure; its numbers come by name."""

    @property
    @abstractmethod
    def moments(self) -> tuple[Moment, ...]: ...

    @abstractmethod
    def update(self, step: Step) -> Value: ...

    @property
    def rests_without_gradient(self) -> bool:
        """Whether a zero gradient changes nothing, so that absent rows need no visit."""
        return False
