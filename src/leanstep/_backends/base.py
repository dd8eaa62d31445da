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
    """Each array has a row for each job."""

    slices: Integers
    """The fields of a `Slice`."""
    sources: Integers
    """Which of the operands are the job's."""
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
    """For a program with factors. For marginals, a job's rows are its matrices' or part of one."""
    defers_sums: bool = False
    """Whether a run may leave its sums unfinished, to save a kernel if nobody reads them."""

    @classmethod
    def of(cls, program: Program, slices: Sequence[Slice] | Integers, **fields: Any) -> JobTable:
        """For operands in the order of `slices`, and scalars of shape (slices, `all_scalars`)."""
        places = np.arange(len(slices) * len(program.all_scalars)).reshape(len(slices), -1)
        return cls(np.array(slices, dtype=np.int64), np.arange(len(slices)), places, **fields)

    def parts(self, program: Program, parts: Sequence[tuple[int, Slice]]) -> JobTable:
        """A job for each of some parts of these jobs. A part is whole rows, or some of one."""
        chosen, starts = [job for job, _ in parts], {}
        for buffer in program.buffers:
            within = np.array([part.span(buffer)[0] for _, part in parts])
            before = self.starts[buffer.name][chosen] if buffer.name in self.starts else 0
            starts[buffer.name] = before + within * buffer.elements_per_item
        slices = np.array([part.within(Slice(*self.slices[job].tolist())) for job, part in parts])
        shapes = self.factor_shapes
        if program.factors:
            shapes = np.array([FactorShape(*shapes[job]).of_part(part) for job, part in parts])
        own = JobTable(slices, self.sources[chosen], self.places[chosen], starts)
        return replace(own, factor_shapes=shapes)

    @property
    def addressing(self) -> Addressing:
        return Addressing(self.compact, self.transposed)

    def transposing(self, program: Program, names: frozenset[str], matrices: Integers) -> JobTable:
        """With these buffers transposed, unless `program` can take the elements in any order."""
        is_placed = (
            program.blocked or program.factors or any(x.op == "index" for x in program.nodes)
        )
        are_all_alike = names.issuperset(buffer.name for buffer in program.buffers)
        matters = (is_placed or not are_all_alike) and (matrices > 1).any()
        return replace(self, transposed=names, matrices=matrices) if matters else self

    def flattened(self, program: Program) -> JobTable:
        """Slices of consecutive elements as single rows, where `program` cannot tell."""
        slices = self.slices.copy()
        rows, length, _, pitch = slices.T
        is_one_run = (length == pitch) & ((length % BLOCK == 0) | (not program.blocked))
        is_one_run &= program.marginals is None
        joined = np.where(is_one_run, rows, 1)
        for column in (length, pitch):
            column *= joined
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
        """A job that lacks an operand has None."""
        addresses = {
            name: np.array([0 if x is None else x.data_ptr() for x in column], dtype=np.int64)
            for name, column in tensors.items()
        }
        return cls(tensors, addresses)

    def beside(self, other: Operands) -> Operands:
        return Operands({**self.tensors, **other.tensors}, {**self.addresses, **other.addresses})


class Launch(Protocol):
    def run(self, operands: Operands, scalars: Tensor) -> Callable[[], None] | None:
        """`scalars` is a float64 vector on the jobs' `control_device`. Results go there too.

        With `JobTable.defers_sums`, it may return a call that has yet to put them there.
        """


class Backend(Protocol):
    name: str

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        """Compile if need be."""


class UnavailableError(RuntimeError):
    """A back end cannot run here; the message says why."""
