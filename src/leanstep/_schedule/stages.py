"""The stages that a step is a list of. They pass each other named scalars and operands."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from leanstep._ir.program import Program
from leanstep._ir.state import State
from leanstep._ir.values import Buffer, Storage


class Scope(IntEnum):
    """What a scalar has one value for."""

    TENSOR = 0
    GROUP = 1
    STEP = 2


def summed_name(name: str, scope: Scope) -> str:
    """The scalar that has a tensor's sum `name`, added up over `scope`."""
    return name if scope is Scope.TENSOR else f"{name} of the {scope.name.lower()}"


class Action(IntEnum):
    """What a stage does with its programs. Within a round, stages run in this order."""

    LINES = 0
    """Runs once for each row and column, and writes factors for sweeps to read, or state."""
    SPILL = 1
    """A sweep that stores values for a later stage, in memory that lasts for the step."""
    MATRICES = 2
    """Runs a torch function on batches of whole matrices, between two sweeps."""
    LINE_SUMS = 3
    """A sweep that sums over each row, column and matrix, which is completed over the shards."""
    SWEEP = 4
    """Runs once for each element."""
    FLAT_SWEEP = 5
    """A sweep over operands that lie in memory in the same order, whichever that is."""
    EACH_TENSOR = 6
    EACH_GROUP = 7
    ONCE = 8


class MatrixWork(NamedTuple):
    """For a batch of matrices at a time: one sweep fills the scratch, and another reads it back."""

    before: Program
    function: str
    state: tuple[State, ...]
    counted: bool
    after: Program


MATRIX_SCRATCH = Buffer("matrix scratch", Storage.I16)
"""bf16: it has the range of fp32, and half its bytes to exchange between ranks."""


class Stage(NamedTuple):
    action: Action
    work: Mapping[Any, Any]
    """The program, or the `MatrixWork`, for each kernel spec that has any."""
    name: str = ""
    """That of the sums, for `LINE_SUMS`."""


class Reduce(NamedTuple):
    """Completes sums: a tensor's over its shards, and a wider scope's from the one below."""

    names: tuple[str, ...]
    scope: Scope
    spans_partitions: bool = False
    """Whether the ranks that hold other parameters add theirs."""
    only_groups: Mapping[tuple[str, ...], tuple[int, ...]] | None = None
    """For a run of `names`, the groups that count towards the step's sum if not all do."""
