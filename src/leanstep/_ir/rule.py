"""What a rule is given, and what it must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, Protocol, TypeAlias

from leanstep._ir.state import Moment, State
from leanstep._ir.values import (
    INT_MIN,
    Level,
    Type,
    Value,
    constant,
    element_index,
    scalar,
    select,
    sqrt,
)

Over: TypeAlias = Literal["row", "column", "matrix", "tensor", "all"]

SIZES = {"row": "row length", "column": "column length", "tensor": "tensor size"}
"""The scalars with the number of elements in each. Spaces set them apart from a rule's."""
SHORTEST_SIDE = 32  # along a shorter one, too few elements share a mean

_SUM_LEVELS = {"row": Level.ROW, "column": Level.COLUMN, "matrix": Level.MATRIX}


@dataclass(frozen=True)
class Step:
    """One element's step. A rule reads it, assigns what it keeps, and returns the new weight.

    Attributes:
        weight: The master weight.
        grad: The gradient, after unscaling, clipping and ``maximize``.
        moments: The decoded value of each of the rule's moments. Every one must be assigned.
        state: The value of all else that the rule declares. What is not assigned stays.
        lr: The learning rate, times ``lr_ratio``.
        count: The number of this step for this tensor, from 1.
    """

    weight: Value
    grad: Value
    moments: dict[Moment, Value]
    state: dict[State, Value]
    lr: Value
    count: Value
    _hyperparameters: Collection[str]
    _functions: Collection[str] = ()
    _estimated: Collection[State] = ()
    _is_vector: bool = False
    _is_stack: bool = False
    _is_visible: Value | None = None
    """For a weight with master bits, whether the model sees anything but zero."""
    _sample_every: int = 1
    _sums_of_all: list[Value] = field(default_factory=list)

    def __getitem__(self, name: str) -> Value:
        """One of the numbers that `Optimizer.read_rule` gave with the rule."""
        if name not in self._hyperparameters:
            known = ", ".join(map(repr, self._hyperparameters))
            raise ValueError(f"the rule reads step[{name!r}], but its group gives only {known}")
        return scalar(name)

    def total(self, x: Value | float, over: Over = "tensor") -> Value:
        """The sum of `x` over elements, on all ranks. Each round of sums costs one more sweep.

        Args:
            x: What each element adds.
            over: The elements of this one's ``"row"``, ``"column"``, ``"matrix"`` or ``"tensor"``,
                or of ``"all"`` tensors that take the step.
        """
        total = self._wide_total(x, over)
        return total if total.level <= Level.TENSOR else total.to(self.weight.type)

    def mean(self, x: Value | float, over: Over = "tensor") -> Value:
        """The mean of `x` over the same elements as in `total`."""
        over = "tensor" if over == "matrix" and not self._is_stack else over  # a faster sweep
        mean = self._wide_total(x, over) / self._wide_total(1, over)
        return mean if mean.level <= Level.TENSOR else mean.to(self.weight.type)

    def norm(self, x: Value) -> Value:
        """The L2 norm of `x` over the whole parameter."""
        if x is self.weight and self._is_visible is not None:
            x = select(self._is_visible, x, 0)  # stale master bits must not pass for a size
        return sqrt(self.total(x.to(Type.F64) ** 2))

    def _wide_total(self, x: Value | float, over: Over) -> Value:
        """In fp64. Sums are nodes, at which the schedule later cuts the trace into stages."""
        if over not in (*_SUM_LEVELS, "tensor", "all"):
            raise ValueError(f"a sum runs over a row, column, matrix, tensor or all, not {over!r}")
        terms = x.to(Type.F64) if isinstance(x, Value) else constant(x, Type.F64)
        if self._is_vector and over in _SUM_LEVELS:  # which is a single row
            return terms if over == "column" else self._wide_total(terms, "tensor")
        if terms.level <= Level.TENSOR and over != "all":
            sides = ("row", "column") if over == "matrix" else (over,)
            for side in sides:
                terms = terms * scalar(SIZES[side])
            return terms
        if terms.level < Level.ELEMENT:  # a sweep needs something to read
            terms = select(self.weight > 0, 0, constant(0, Type.F32)).to(Type.F64) + terms
        # Ranks and groups know a sum over all tensors by its place among the rule's.
        place = len(self._sums_of_all) if over == "all" else None
        total = Value("sum", Type.F64, (terms,), place, _SUM_LEVELS.get(over, Level.TENSOR))
        self._sums_of_all.extend([total] * (over == "all"))
        return total

    def on_matrices(self, function: str, x: Value, *state: State, counted: bool = False) -> Value:
        """`x` after work on whole matrices, in the precision of bf16.

        Args:
            function: The name under which `Optimizer.read_rule` gave the function. That changes its
                arguments in place. The first is a bf16 tensor of shape (matrices, rows, columns).
            x: The elements of the matrices.
            state: State for each row or column that only the function changes. It gets each in
                fp32, of shape (matrices, rows, 1) or (matrices, 1, columns).
            counted: Also give it each matrix's `count`, last, in fp32 of shape (matrices, 1, 1).
        """
        if function not in self._functions:
            raise ValueError(f"the rule calls {function!r}, but its group gives no such function")
        if self._is_vector:
            raise ValueError("its rule works on matrices, and it has fewer than two dimensions")
        for own in state:
            if own not in self.state or own.per not in ("row", "column") or own.first:
                raise ValueError(
                    f"{own.key!r} must be declared for each row or column, and start at zero"
                )
        result = Value(
            "matrices", Type.F32, (x.to(Type.F32),), (function, state, counted), Level.ELEMENT
        )
        return result.to(self.weight.type)

    @property
    def is_sampled(self) -> Value:
        """Whether `Rule.sample_every` divides the element's row-major position in its parameter."""
        index = element_index()
        unsigned = (index ^ INT_MIN).to(Type.F64) - INT_MIN
        quotient = (unsigned * (1 / self._sample_every) + 0.5).to(Type.I32)
        return (quotient * self._sample_every == index) | (
            constant(self._sample_every, Type.I32) == 1
        )

    def is_estimated(self, moment: Moment) -> bool:
        """Whether the moment is factored here, and so can lie far below an element's own value."""
        return moment in self._estimated


class Rule(ABC):
    """A frozen dataclass whose fields choose the formula's structure; its numbers come by name.

    One that has a field ``cautious`` gets True there from the option ``cautious_decay``.

    Attributes:
        sample_every: See `Step.is_sampled`.
    """

    sample_every: int = 1

    @property
    def needs_lr(self) -> bool:
        """If not, a group's ``lr`` may be None and counts as 1."""
        return True

    @property
    def moments(self) -> tuple[Moment, ...]:
        """The averages over gradients that it keeps."""
        return ()

    @property
    def state(self) -> tuple[State, ...]:
        """All else that it keeps."""
        return ()

    @abstractmethod
    def update(self, step: Step) -> Value:
        """Assign ``step.moments`` and ``step.state``, and return the new weight."""

    def for_shape(self, shape: Sequence[int]) -> Rule:
        """The rule for a parameter of this whole shape. It may refuse one by a ValueError."""
        return self

    def stack_dims(self, shape: Sequence[int]) -> int:
        """How many leading dimensions count matrices. The next one counts their rows.

        By default only three dimensions are a stack, and only if the last two are at least 32.
        """
        return int(len(shape) == 3 and min(shape[1:]) >= SHORTEST_SIDE)

    def leave_estimate(self, step: Step) -> None:  # noqa: B027
        """May assign ``step.moments`` when a factored moment is converted to a full one."""

    @property
    def rests_without_gradient(self) -> bool:
        """Whether a zero gradient changes nothing, so that absent rows need no visit."""
        return False


class Observer(Hashable, Protocol):
    """Keeps state about a weight without changing it, at every step, even without a gradient."""

    @property
    def state(self) -> tuple[State, ...]:
        """The first is its own count of steps, which the schedule advances."""

    @property
    def format(self) -> str:
        """It stands in for the group's ``moments``."""

    def observe(self, step: Step, new_weight: Value) -> None: ...


def declared(rule: Rule) -> tuple[State, ...]:
    return (*rule.moments, *rule.state)


def check_rule(rule: object) -> None:
    """What can be told before tracing."""
    if not isinstance(rule, Rule):
        raise TypeError(f"read_rule must give an instance of a Rule, not {rule!r}")
    if type(rule).__hash__ in (None, object.__hash__):  # kernels are found by their rule's value
        raise TypeError(f"{type(rule).__name__} must be a @dataclass(frozen=True)")
    _check_declarations(rule)


@lru_cache(maxsize=256)
def _check_declarations(rule: Rule) -> None:
    name = type(rule).__name__
    for what, kind in (("moments", Moment), ("state", State)):
        own = getattr(rule, what)
        if not (isinstance(own, tuple) and all(type(x) is kind for x in own)):
            raise TypeError(
                f"{name}.{what} must be a tuple of {kind.__name__} objects, not {own!r}"
            )
    for moment in rule.moments:
        if moment.scaled_by not in (None, *rule.moments):
            raise ValueError(f"{name} scales {moment.key!r} by a moment that it does not keep")


def apply_rule(rule: Rule, step: Step) -> tuple[Value, dict[State, Value]]:
    """The new weight and state. Raises if the rule made a mistake."""
    before, name = dict([*step.state.items(), *step.moments.items()]), type(rule).__name__
    try:
        weight = rule.update(step)
    except KeyError as error:
        raise ValueError(
            f"{name} reads {error}, which is not among its moments or state"
        ) from error
    after = dict([*step.state.items(), *step.moments.items()])
    for state in after.keys() - before.keys():
        raise ValueError(f"{name} assigns {state!r}, which is not among its moments or state")
    for state, old in before.items():
        if isinstance(state, Moment) and after.get(state) is old:
            raise ValueError(f"{name} never assigns step.moments for {state.key!r}")
        level = _checked_result(name, state.key, after.get(state)).level
        is_other_side = {level, old.level} == {Level.ROW, Level.COLUMN}
        if state.per != "element" and (level > old.level or is_other_side):
            raise ValueError(f"{name} gives {state.key!r} more than one value for a {state.per}")
    return _checked_result(name, "weight", weight).to(step.weight.type), after


def _checked_result(rule: str, key: str, result: object) -> Value:
    if not (isinstance(result, Value) and result.type in (Type.F32, Type.F64)):
        found = result.type.value if isinstance(result, Value) else repr(result)
        raise TypeError(f"{rule} must give a traced float for the new {key}, not {found}")
    return result


def rule_name(rule: object) -> str:
    """What messages and tables call a rule. A built-in one goes by its optimizer's name."""
    kind = type(rule)
    is_built_in = kind.__module__.startswith("leanstep.")
    return kind.__name__.removesuffix("Rule") if is_built_in else kind.__name__
