"""What a back end is given, and what it provides.

A *job* is one run of a program, on a slice of a parameter. A launch runs many jobs. It is prepared
from a table that holds no tensor, and gets the tensors anew at each run, so it keeps none alive.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._backends.slices import FactorShape, Slice
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, Buffer

Integers: TypeAlias = NDArray[np.int64]

ROW_IDS = "row ids"
"""The operand that lists the rows to visit: int64, distinct, one for each row of the slice."""


class Addressing(NamedTuple):
    """What a kernel must know of its jobs when it is compiled. The fields are a `JobTable`'s."""

    compact: frozenset[str] = frozenset()
    transposed: frozenset[str] = frozenset()

    def transposed_buffers(self, program: Program) -> list[Buffer]:
        return [buffer for buffer in program.buffers if buffer.name in self.transposed]


@dataclass(frozen=True)
class JobTable:
    """Describes the jobs of a launch. Each array has a row for each job."""

    slices: Integers
    """The fields of a `Slice`."""
    sources: Integers
    """The index of the job's tensor in each sequence of `Operands`."""
    places: Integers
    """Where each of the program's `all_scalars` lies among the launch's scalars."""
    starts: Mapping[str, Integers] = field(default_factory=dict)
    """By buffer, the element of the operand at which the job begins, if not the first."""
    compact: frozenset[str] = frozenset()
    """If not empty, jobs have `ROW_IDS`, and these buffers hold just the listed rows."""
    transposed: frozenset[str] = frozenset()
    """These buffers hold a job's elements as a run of matrices, each one column after column."""
    matrices: Integers = field(default_factory=lambda: np.ones((1, 2), dtype=np.int64))
    """The height and the width of those matrices. With a height of 1, nothing is transposed."""
    factor_shapes: Integers = field(default_factory=lambda: np.array([FactorShape()]))
    """The fields of a `FactorShape`, for a program with factors.

    If the program has marginals, a job must be whole rows of its matrices, or part of one row.
    """
    defers_sums: bool = False
    """Whether a run may leave its sums unfinished, to save a kernel if nobody reads them."""

    @classmethod
    def of(cls, program: Program, slices: Sequence[Slice] | Integers, **fields: Any) -> JobTable:
        """Make a table with one job for each slice.

        The operands must be in the order of `slices`, and the scalars must have the shape
        (slices, `all_scalars`).
        """
        places = np.arange(len(slices) * len(program.all_scalars)).reshape(len(slices), -1)
        return cls(np.array(slices, dtype=np.int64), np.arange(len(slices)), places, **fields)

    def parts(self, program: Program, parts: Sequence[tuple[int, Slice]]) -> JobTable:
        """Make a table whose jobs are parts of these jobs.

        Each of `parts` is the number of a job and a slice of that job. The slice must be whole
        rows, or part of one row.
        """
        chosen = [job for job, _ in parts]
        starts = {}
        for buffer in program.buffers:
            first_items = np.array([part.span(buffer)[0] for _, part in parts])
            job_starts = self.starts[buffer.name][chosen] if buffer.name in self.starts else 0
            starts[buffer.name] = job_starts + first_items * buffer.elements_per_item
        slices = np.array([part.within(Slice(*self.slices[job].tolist())) for job, part in parts])
        shapes = self.factor_shapes
        if program.factors:
            shapes = np.array([FactorShape(*shapes[job]).of_part(part) for job, part in parts])
        return JobTable(
            slices, self.sources[chosen], self.places[chosen], starts, factor_shapes=shapes
        )

    @property
    def addressing(self) -> Addressing:
        return Addressing(self.compact, self.transposed)

    def transposing(self, program: Program, names: frozenset[str], matrices: Integers) -> JobTable:
        """Mark the buffers in `names` as transposed, unless the order of elements cannot matter."""
        uses_positions = (
            program.blocked or program.factors or any(node.op == "index" for node in program.nodes)
        )
        are_all_transposed = names.issuperset(buffer.name for buffer in program.buffers)
        order_matters = uses_positions or not are_all_transposed
        if order_matters and (matrices > 1).any():
            return replace(self, transposed=names, matrices=matrices)
        return self

    def flattened(self, program: Program) -> JobTable:
        """Join the consecutive rows of each slice into one row, where that changes no result."""
        slices = self.slices.copy()
        rows, length, _, pitch = slices.T  # views, through which `slices` is changed below
        is_one_run = (length == pitch) & ((length % BLOCK == 0) | (not program.blocked))
        is_one_run &= program.marginals is None
        joined = np.where(is_one_run, rows, 1)
        length *= joined
        pitch *= joined
        rows //= np.maximum(joined, 1)
        return replace(self, slices=slices)


class Operands(NamedTuple):
    """The tensors of one run and their addresses, by the name of a buffer or variable.

    The caller vouches that each is on the device, gapless, of the right dtype and large enough.
    While no tensor moves it may pass the same `addresses` object, and a launch then skips them.
    """

    tensors: Mapping[str, Sequence[Tensor]]
    addresses: Mapping[str, Integers]

    @classmethod
    def of(cls, tensors: Mapping[str, Sequence[Any]]) -> Operands:
        """Look up the tensors' addresses. A job that lacks an operand has None in its place."""
        addresses = {
            name: np.array([0 if x is None else x.data_ptr() for x in column], dtype=np.int64)
            for name, column in tensors.items()
        }
        return cls(tensors, addresses)

    def beside(self, other: Operands) -> Operands:
        """Merge two sets of operands. Where both have a name, `other` wins."""
        return Operands({**self.tensors, **other.tensors}, {**self.addresses, **other.addresses})


class Launch(Protocol):
    def run(self, operands: Operands, scalars: Tensor) -> Callable[[], None] | None:
        """Run all jobs.

        `scalars` is a float64 vector on the jobs' `control_device`, and also gets the results. With
        `JobTable.defers_sums`, this may return a function that must be called to write the sums.
        """


class Backend(Protocol):
    name: str

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        """Return a launch of `program` over `jobs`, compiling its kernel if need be."""


class UnavailableError(RuntimeError):
    """A back end cannot run here; the message says why."""
