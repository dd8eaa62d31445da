"""What a rule is given, and what it must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from leanstep._ir.program import Program
from leanstep._ir.values import Type, Value, scalar, select, sqrt


@dataclass(frozen=True)
class Moment:
    """A running average that a rule keeps for each element, under torch's key for it."""

    key: str
    second: bool = False
    """An average of squares, so never negative."""
    scaled_by: Moment | None = None
    """The second moment whose root the rule divides this one by."""


class MatrixFunction(Protocol):
    """Work on whole matrices, which no elementwise program can do."""

    def stack_dims(self, shape: Sequence[int]) -> int:
        """How many leading dimensions count matrices. Raises ValueError for an unfit shape."""

    def __call__(self, matrices: Tensor) -> None:
        """In place, on a batch of shape (matrices, rows, columns)."""


@dataclass(frozen=True)
class Step:
    """One element's step. A rule reads it, assigns new `moments` and returns the new weight."""

    weight: Value
    grad: Value
    moments: dict[Moment, Value]
    lr: Value
    count: Value
    """The number of this step for this tensor, from 1."""
    hyperparameters: Collection[str]
    is_visible: Value | None = None
    """For a weight with master bits, whether the model sees anything but zero."""
    rounds: list[dict[str, Value]] = field(default_factory=list)
    """The sums asked for, by name. Each is in the first round after all those that it reads."""
    matrix_result: Value | None = None
    matrix_inputs: list[Value] = field(default_factory=list)

    def through_matrices(self, x: Value) -> Value:
        """`x` after the rule's `matrix_function`, in the precision of bf16."""
        if self.matrix_result is None or self.matrix_inputs:
            raise ValueError("a rule with a matrix_function, and no other, applies it once")
        self.matrix_inputs.append(x.to(Type.F32))
        return self.matrix_result

    def __getitem__(self, name: str) -> Value:
        if name not in self.hyperparameters:
            known = ", ".join(map(repr, self.hyperparameters))
            raise ValueError(f"the rule reads step[{name!r}], but its group gives only {known}")
        return scalar(name)

    def total(self, x: Value) -> Value:
        """The sum of `x` over the whole parameter. Each round of sums costs one more sweep."""
        terms = x.to(Type.F64)
        read = Program(sums={"": terms}).scalars
        number = max((n + 1 for n, sums in enumerate(self.rounds) if sums.keys() & read), default=0)
        if number == len(self.rounds):
            self.rounds.append({})
        name = f"sum {len(self.rounds[number])} of round {number}"
        self.rounds[number][name] = terms
        return scalar(name)

    def norm(self, x: Value) -> Value:
        # Beside weights that a user has zeroed, stale master bits must not pass for a size.
        wide = (
            select(self.is_visible, x, 0) if x is self.weight and self.is_visible is not None else x
        ).to(Type.F64)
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

    @property
    def matrix_function(self) -> MatrixFunction | None:
        return None


def apply_rule(rule: Rule, step: Step) -> tuple[Value, Mapping[Moment, Value]]:
    """The new weight and moments, in the weight's type. Raises if the rule made a mistake."""
    before, name = dict(step.moments), type(rule).__name__
    weight = rule.update(step)
    for moment, value in step.moments.items():
        if moment not in before:
            raise ValueError(f"{name} assigns {moment!r}, which is not among its moments")
        if value is before[moment]:
            raise ValueError(f"{name} never assigns step.moments for {moment.key!r}")
    results = {"weight": weight} | {moment.key: step.moments.get(moment) for moment in before}
    for key, result in results.items():
        if not (isinstance(result, Value) and result.type in (Type.F32, Type.F64)):
            found = result.type.value if isinstance(result, Value) else repr(result)
            raise TypeError(f"{name} must give a traced float for the new {key}, not {found}")
    type_ = step.weight.type
    return weight.to(type_), {moment: value.to(type_) for moment, value in step.moments.items()}
