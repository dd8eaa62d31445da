"""What a rule is given, and what it must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar, Literal, Protocol, TypeAlias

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
"""The names of the scalars that hold the number of elements in a row, a column and the tensor.

The names contain spaces so that they cannot clash with a rule's hyperparameters.
"""
SHORTEST_SIDE = 32  # along a shorter side of a matrix, too few elements would share a mean

_SUM_LEVELS = {"row": Level.ROW, "column": Level.COLUMN, "matrix": Level.MATRIX}


@dataclass(frozen=True)
class Step:
    """One element's step. A rule reads it, assigns what it keeps, and returns the new weight.

    Attributes:
        weight: The master weight.
        grad: The gradient, after unscaling, clipping and ``maximize``.
        moments: The decoded value of each of the rule's moments. Every one must be assigned.
        state: The value of each of the rule's other declarations. One that is not assigned keeps
            its value.
        lr: The learning rate, times ``lr_ratio``.
        count: The number of this step, from 1: for this tensor, or by `Rule.counted_by`.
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
    """For a weight with master bits, whether the 16 bits that the model sees are not zero."""
    _sample_every: int = 1
    _sums_of_all: list[Value] = field(default_factory=list)
    _last_count: Value | None = None

    @property
    def last_count(self) -> Value:
        """The `count` of this tensor's previous step, or 0 at its first."""
        return self.count - 1 if self._last_count is None else self._last_count

    def __getitem__(self, name: str) -> Value:
        """One of the hyperparameters that `Optimizer.read_rule` returned with the rule."""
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
        if over == "matrix" and not self._is_stack:
            over = "tensor"  # the same elements, and a faster sweep
        mean = self._wide_total(x, over) / self._wide_total(1, over)
        return mean if mean.level <= Level.TENSOR else mean.to(self.weight.type)

    def norm(self, x: Value) -> Value:
        """The L2 norm of `x` over the whole parameter."""
        if x is self.weight and self._is_visible is not None:
            # A weight that was zeroed from outside may keep stale master bits. They must not count.
            x = select(self._is_visible, x, 0)
        return sqrt(self.total(x.to(Type.F64) ** 2))

    def _wide_total(self, x: Value | float, over: Over) -> Value:
        """Like `total`, but the result stays in fp64.

        A sum is recorded as a node, at which the schedule later cuts the trace into stages.
        """
        if over not in (*_SUM_LEVELS, "tensor", "all"):
            raise ValueError(f"a sum runs over a row, column, matrix, tensor or all, not {over!r}")
        terms = x.to(Type.F64) if isinstance(x, Value) else constant(x, Type.F64)
        if self._is_vector and over in _SUM_LEVELS:  # a vector counts as a single row
            return terms if over == "column" else self._wide_total(terms, "tensor")
        if terms.level <= Level.TENSOR and over != "all":
            # All terms are equal, so their sum is a product and needs no sweep.
            sides = ("row", "column") if over == "matrix" else (over,)
            for side in sides:
                terms = terms * scalar(SIZES[side])
            return terms
        if terms.level < Level.ELEMENT:
            # A sweep needs a buffer to read, so add a zero that depends on the weight.
            terms = select(self.weight > 0, 0, constant(0, Type.F32)).to(Type.F64) + terms
        if over != "all":
            return Value("sum", Type.F64, (terms,), None, _SUM_LEVELS.get(over, Level.TENSOR))
        # Ranks and groups identify a sum over all tensors by its position among the rule's.
        position = len(self._sums_of_all)
        total = Value("sum", Type.F64, (terms,), position, Level.TENSOR)
        self._sums_of_all.append(total)
        return total

    def on_matrices(self, function: str, x: Value, *state: State, counted: bool = False) -> Value:
        """Apply a torch function to the whole matrices of `x`. The result has bf16's precision.

        Args:
            function: The name under which `Optimizer.read_rule` returned the function. The function
                changes its arguments in place. The first is a bf16 tensor of shape
                (matrices, rows, columns).
            x: The elements of the matrices.
            state: State for each row or column that only the function changes. Each is passed in
                fp32, with shape (matrices, rows, 1) or (matrices, 1, columns).
            counted: Whether to pass each matrix's `count` as the last argument, in fp32 with shape
                (matrices, 1, 1).
        """
        if function not in self._functions:
            raise ValueError(f"the rule calls {function!r}, but its group gives no such function")
        if self._is_vector:
            raise ValueError("its rule works on matrices, and it has fewer than two dimensions")
        for item in state:
            if item not in self.state or item.per not in ("row", "column") or item.first:
                raise ValueError(
                    f"{item.key!r} must be declared for each row or column, and start at zero"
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
        is_multiple = quotient * self._sample_every == index
        samples_all = constant(self._sample_every, Type.I32) == 1
        return is_multiple | samples_all

    def is_estimated(self, moment: Moment) -> bool:
        """Whether this parameter's `moment` is factored.

        The estimate that the rule then reads can lie far below an element's true value.
        """
        return moment in self._estimated


class Rule(ABC):
    """The base class of update rules.

    A rule is a frozen dataclass. Its fields choose the structure of the formula, and it reads its
    hyperparameters by name from the `Step`. If it has a field ``cautious``, the option
    ``cautious_decay`` sets that field to True.

    Attributes:
        sample_every: See `Step.is_sampled`.
        counted_by: State of the group whose value is `Step.count`. By default each tensor counts
            the steps in which it had a gradient.
    """

    sample_every: int = 1
    counted_by: ClassVar[State | None] = None
    _kept_on_host: ClassVar[tuple[str, ...]] = ()
    """The keys of state that stays on the host. A rule that has any of it must take no step."""

    @property
    def needs_lr(self) -> bool:
        """Whether a learning rate is required. If not, ``lr`` may be None, which counts as 1."""
        return True

    @property
    def moments(self) -> tuple[Moment, ...]:
        """The averages over gradients that the rule keeps."""
        return ()

    @property
    def state(self) -> tuple[State, ...]:
        """Everything that the rule keeps besides its moments."""
        return ()

    @abstractmethod
    def update(self, step: Step) -> Value:
        """Assign ``step.moments`` and ``step.state``, and return the new weight."""

    def advance(self, step: Step) -> None:  # noqa: B027
        """Assign the group's state in ``step.state``. `update` then reads the new values.

        It runs once in each step, even if no tensor of the group has a gradient. It may read that
        state, ``step[name]`` and ``step.lr``, which here is without ``lr_ratio``.
        """

    def for_shape(self, shape: Sequence[int]) -> Rule:
        """Return the rule for a parameter of this unsharded shape, or raise ValueError."""
        return self

    def stack_dims(self, shape: Sequence[int]) -> int:
        """How many leading dimensions index a stack of matrices. The next one indexes their rows.

        By default a parameter is a stack only if it has three dimensions, of which the last two are
        at least 32.
        """
        return int(len(shape) == 3 and min(shape[1:]) >= SHORTEST_SIDE)

    def leave_estimate(self, step: Step) -> None:  # noqa: B027
        """Called when a factored moment becomes a full one. It may assign ``step.moments``."""

    @property
    def rests_without_gradient(self) -> bool:
        """Whether a zero gradient changes nothing, so that a sparse step may skip absent rows."""
        return False


class Observer(Hashable, Protocol):
    """Keeps state about a weight without changing it, at every step, even without a gradient."""

    @property
    def state(self) -> tuple[State, ...]:
        """The observer's state. The first item is its step count, which the schedule advances."""

    @property
    def format(self) -> str:
        """The format of the observer's state, used in place of the group's ``moments``."""

    def observe(self, step: Step, new_weight: Value) -> None: ...


def declared(rule: Rule) -> tuple[State, ...]:
    return (*rule.moments, *rule.state)


def check_rule(rule: object) -> None:
    """Raise for those mistakes in a rule that can be found without tracing it."""
    if not isinstance(rule, Rule):
        raise TypeError(f"read_rule must give an instance of a Rule, not {rule!r}")
    if type(rule).__hash__ in (None, object.__hash__):  # kernels are found by their rule's value
        raise TypeError(f"{type(rule).__name__} must be a @dataclass(frozen=True)")
    _check_declarations(rule)


@lru_cache(maxsize=256)
def _check_declarations(rule: Rule) -> None:
    name = type(rule).__name__
    for attribute, kind in (("moments", Moment), ("state", State)):
        items = getattr(rule, attribute)
        if not (isinstance(items, tuple) and all(type(item) is kind for item in items)):
            raise TypeError(
                f"{name}.{attribute} must be a tuple of {kind.__name__} objects, not {items!r}"
            )
    for moment in rule.moments:
        if moment.scaled_by not in (None, *rule.moments):
            raise ValueError(f"{name} scales {moment.key!r} by a moment that it does not keep")
    counter = rule.counted_by
    if counter is not None and not (counter in rule.state and counter.per == "group"):
        raise ValueError(f"{name}.counted_by must be among its state, with per='group'")


def advance_group(rule: Rule, step: Step) -> dict[State, Value]:
    """Trace `Rule.advance`, and return the group's new state. Raises if the rule made a mistake."""
    name = type(rule).__name__
    of_group = set(step.state)
    try:
        rule.advance(step)
    except KeyError as error:
        raise ValueError(f"{name}.advance reads {error}, which is no state of the group") from error
    if step.state.keys() != of_group or step.moments or step._sums_of_all:
        raise ValueError(f"{name}.advance may use no state but the group's, and no sum")
    return {state: _checked_result(name, state.key, value) for state, value in step.state.items()}


def apply_rule(rule: Rule, step: Step) -> tuple[Value, dict[State, Value]]:
    """Trace the rule, and return the new weight and state. Raises if the rule made a mistake."""
    name = type(rule).__name__
    before = _state_and_moments(step)
    try:
        weight = rule.update(step)
    except KeyError as error:
        raise ValueError(
            f"{name} reads {error}, which is not among its moments or state"
        ) from error
    after = _state_and_moments(step)
    undeclared = after.keys() - before.keys()
    if undeclared:
        state = next(iter(undeclared))
        raise ValueError(f"{name} assigns {state!r}, which is not among its moments or state")
    for state, old in before.items():
        if isinstance(state, Moment) and after.get(state) is old:
            raise ValueError(f"{name} never assigns step.moments for {state.key!r}")
        if state.per == "group" and after.get(state) is not old:
            raise ValueError(f"{name} must assign {state.key!r} in advance(), not in update()")
        level = _checked_result(name, state.key, after.get(state)).level
        is_other_side = {level, old.level} == {Level.ROW, Level.COLUMN}
        if state.per != "element" and (level > old.level or is_other_side):
            raise ValueError(f"{name} gives {state.key!r} more than one value for a {state.per}")
    return _checked_result(name, "weight", weight).to(step.weight.type), after


def _state_and_moments(step: Step) -> dict[State, Value]:
    return dict([*step.state.items(), *step.moments.items()])


def _checked_result(rule: str, key: str, result: object) -> Value:
    if not (isinstance(result, Value) and result.type in (Type.F32, Type.F64)):
        found = result.type.value if isinstance(result, Value) else repr(result)
        raise TypeError(f"{rule} must give a traced float for the new {key}, not {found}")
    return result


def rule_name(rule: object) -> str:
    """The name of a rule in messages and tables. A built-in one has its optimizer's name."""
    kind = type(rule)
    is_built_in = kind.__module__.startswith("leanstep.")
    return kind.__name__.removesuffix("Rule") if is_built_in else kind.__name__
