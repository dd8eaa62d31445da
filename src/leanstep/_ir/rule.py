"""What a rule is given, and what it must provide."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from leanstep._ir.program import Program
from leanstep._ir.values import Type, Value, scalar, select, sqrt


@dataclass(frozen=True)
class Moment:
    """A value that a rule keeps for each element. It starts at zero.

    Attributes:
        key: Its key in the state. With torch's own, torch's checkpoints load.
        second: Whether it is an average of squares, and so never negative. It then gets the second
            format of ``moments``.
        scaled_by: The second moment whose root the rule divides this one by. Integer formats then
            store the quotient, which is more accurate.
    """

    key: str
    second: bool = False
    scaled_by: Moment | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.key, str) and self.key.isidentifier()):
            raise ValueError(f"a moment's key must be a Python name, not {self.key!r}")
        divisor = self.scaled_by
        if divisor is not None and (self.second or not getattr(divisor, "second", False)):
            raise ValueError(f"{self.key!r} must be a first moment, and scaled_by a second Moment")


class MatrixFunction(Protocol):
    """Work on whole matrices, which no elementwise program can do."""

    def stack_dims(self, shape: Sequence[int]) -> int:
        """How many leading dimensions count matrices. Raises ValueError for an unfit shape."""

    def __call__(self, matrices: Tensor) -> None:
        """In place, on a batch of shape (matrices, rows, columns)."""


@dataclass(frozen=True)
class Step:
    """One element's step. A rule reads it, assigns new `moments` and returns the new weight.

    Attributes:
        weight: The master weight.
        grad: The gradient, after unscaling, clipping and ``maximize``.
        moments: The decoded value of each of the rule's moments. Every one must be assigned.
        lr: The learning rate, times ``lr_ratio``.
        count: The number of this step for this tensor, from 1.
    """

    weight: Value
    grad: Value
    moments: dict[Moment, Value]
    lr: Value
    count: Value
    _hyperparameters: Collection[str]
    _is_visible: Value | None = None
    """For a weight with master bits, whether the model sees anything but zero."""
    _rounds: list[dict[str, Value]] = field(default_factory=list)
    """The sums asked for, by name. Each is in the first round after all those that it reads."""
    _matrix_result: Value | None = None
    _matrix_inputs: list[Value] = field(default_factory=list)

    def _through_matrices(self, x: Value) -> Value:
        """`x` after the rule's `_matrix_function`, in the precision of bf16."""
        if self._matrix_result is None or self._matrix_inputs:
            raise ValueError("a rule with a matrix function, and no other, applies it once")
        self._matrix_inputs.append(x.to(Type.F32))
        return self._matrix_result

    def __getitem__(self, name: str) -> Value:
        """One of the numbers that `Optimizer.read_rule` gave with the rule."""
        if name not in self._hyperparameters:
            known = ", ".join(map(repr, self._hyperparameters))
            raise ValueError(f"the rule reads step[{name!r}], but its group gives only {known}")
        return scalar(name)

    def total(self, x: Value) -> Value:
        """The sum of `x` over the whole parameter. Each round of sums costs one more sweep."""
        if not isinstance(x, Value):
            raise TypeError(f"only a traced value can be summed, not {x!r}")
        terms = x.to(Type.F64)
        read = Program(sums={"": terms}).scalars
        number = max(
            (n + 1 for n, sums in enumerate(self._rounds) if sums.keys() & read), default=0
        )
        if number == len(self._rounds):
            self._rounds.append({})
        name = f"sum {len(self._rounds[number])} of round {number}"
        self._rounds[number][name] = terms
        return scalar(name)

    def norm(self, x: Value) -> Value:
        """The L2 norm of `x` over the whole parameter, by `total`."""
        # Beside weights that a user has zeroed, stale master bits must not pass for a size.
        wide = (
            select(self._is_visible, x, 0)
            if x is self.weight and self._is_visible is not None
            else x
        ).to(Type.F64)
        return sqrt(self.total(wide * wide))


class Rule(ABC):
    """A frozen dataclass whose fields choose the formula's structure; its numbers come by name."""

    @property
    @abstractmethod
    def moments(self) -> tuple[Moment, ...]:
        """What it keeps for each element."""

    @abstractmethod
    def update(self, step: Step) -> Value:
        """Assign each of ``step.moments``, and return the new weight."""

    @property
    def rests_without_gradient(self) -> bool:
        """Whether a zero gradient changes nothing, so that absent rows need no visit."""
        return False

    def _for_factors(self) -> Rule:
        """The rule to use where the second moment may be factored."""
        raise ValueError(
            f"{type(self).__name__} cannot have a 'factored' moment; Adam, AdamW and Lamb can"
        )

    @property
    def _matrix_function(self) -> MatrixFunction | None:
        return None


def check_rule(rule: object) -> None:
    """What can be told before tracing."""
    if not isinstance(rule, Rule):
        raise TypeError(f"read_rule must give an instance of a Rule, not {rule!r}")
    name, moments = type(rule).__name__, rule.moments
    # Kernels are found by their rule, so one that equals only itself would be compiled again.
    if not isinstance(rule, Hashable) or rule != copy.copy(rule):
        raise TypeError(f"{name} must be a @dataclass(frozen=True)")
    if not (isinstance(moments, tuple) and all(isinstance(x, Moment) for x in moments)):
        raise TypeError(f"{name}.moments must be a tuple of Moment objects, not {moments!r}")
    for moment in moments:
        if moment.scaled_by not in (None, *moments):
            raise ValueError(f"{name} scales {moment.key!r} by a moment that it does not keep")


def apply_rule(rule: Rule, step: Step) -> tuple[Value, dict[Moment, Value]]:
    """The new weight and moments, in the weight's type. Raises if the rule made a mistake."""
    before, name = dict(step.moments), type(rule).__name__
    try:
        weight = rule.update(step)
    except KeyError as error:
        raise ValueError(f"{name} reads {error}, which is not among its moments") from error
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
