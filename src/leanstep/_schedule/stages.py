"""The kinds of stage that a step is a list of. They pass each other named scalars."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

from leanstep._ir.program import Program
from leanstep._ir.rule import MatrixFunction
from leanstep._ir.values import Buffer, Storage


class Scope(IntEnum):
    """What a scalar has one value for."""

    TENSOR = 0
    GROUP = 1
    STEP = 2


def summed_name(name: str, scope: Scope) -> str:
    """The scalar that has a tensor's sum `name`, added up over `scope`."""
    return name if scope is Scope.TENSOR else f"{name} of the {scope.name.lower()}"


@dataclass(frozen=True)
class Sweep:
    """Runs `program` over the elements of the tensors that have one of these kernel specs."""

    program: Program
    specs: frozenset[object]


@dataclass(frozen=True)
class Control:
    """Runs `program` once for the step, for each group, or for each tensor of `specs`."""

    program: Program
    scope: Scope
    specs: frozenset[object]


@dataclass(frozen=True)
class Reduce:
    """Completes sums: a tensor's over its shards, and a wider scope's from the one below."""

    names: tuple[str, ...]
    scope: Scope
    spans_partitions: bool = False
    """Whether the ranks that hold other parameters add theirs."""
    only_groups: Mapping[tuple[str, ...], tuple[int, ...]] | None = None
    """For a run of `names`, the groups that count towards the step's sum if not all do."""


@dataclass(frozen=True)
class Factor:
    """Completes the marginals of all tensors over their shards, and makes new factors of them."""


@dataclass(frozen=True)
class Matrix:
    """For a batch of matrices at a time: one sweep fills the scratch, and another reads it back."""

    before: Program
    function: MatrixFunction
    after: Program
    specs: frozenset[object] = frozenset()


MATRIX_SCRATCH = Buffer("matrix scratch", Storage.I16)
"""bf16: it has the range of fp32, and half its bytes to exchange between ranks."""

Stage: TypeAlias = Sweep | Control | Reduce | Factor | Matrix
