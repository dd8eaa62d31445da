"""The stages that make up a step. They pass each other named scalars and operands."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from leanstep._ir.program import Program
from leanstep._ir.state import State
from leanstep._ir.values import Buffer, Storage


class Scope(IntEnum):
    """Whether a scalar has one value for each tensor, one for each group, or one for the step."""

    TENSOR = 0
    GROUP = 1
    STEP = 2


def summed_name(name: str, scope: Scope) -> str:
    """The name of the scalar that holds the per-tensor sum `name`, added up over `scope`."""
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
    """A sweep that sums over each row, column and matrix. The shards' sums are then added up."""
    SWEEP = 4
    """Runs once for each element."""
    FLAT_SWEEP = 5
    """A sweep over operands that lie in memory in the same order, whichever that is."""
    EACH_TENSOR = 6
    EACH_GROUP = 7
    ONCE = 8


class MatrixWork(NamedTuple):
    """A call of a torch function, which runs on one batch of matrices at a time.

    The sweep `before` fills the scratch, the function changes it, and the sweep `after` reads it.
    """

    before: Program
    function: str
    state: tuple[State, ...]
    counted: bool
    after: Program


MATRIX_SCRATCH = Buffer("matrix scratch", Storage.I16)
"""The scratch holds bf16, which has the range of fp32 and half the bytes to send between ranks."""


class Stage(NamedTuple):
    action: Action
    work: Mapping[Any, Any]
    """The program, or the `MatrixWork`, for each kernel spec or group spec that has any."""
    name: str = ""
    """For `LINE_SUMS`, the name under which later programs read the sums."""


class Reduce(NamedTuple):
    """A stage that adds up partial sums.

    A tensor's sum is added up over its shards, a group's over its tensors, and the step's over its
    groups.
    """

    names: tuple[str, ...]
    scope: Scope
    spans_partitions: bool = False
    """Whether to add the sums of the ranks that hold other parameters."""
    only_groups: Mapping[tuple[str, ...], tuple[int, ...]] | None = None
    """For some consecutive `names`, the groups that count towards the step's sum, if not all do."""
