"""What a back end is given, and what it provides.

A *job* is one run of a program, on a slice of a parameter. A launch runs many jobs. It is prepared
from a table that holds no tensor, and gets the tensors anew at each run, so it keeps none alive.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._ir.program import Program

Integers: TypeAlias = NDArray[np.int64]

ROW_IDS = "row ids"
"""The operand that lists the rows to visit: int64, distinct, one for each row of the slice."""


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

    def flattened(self) -> JobTable:
        """Slices of consecutive elements as single rows, for a program that is not blocked."""
        slices = self.slices.copy()
        rows, length, _, pitch = slices.T
        joined = np.where(length == pitch, rows, 1)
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


class Launch(Protocol):
    def run(self, operands: Operands, scalars: Tensor) -> None:
        """`scalars` is a float64 vector on the jobs' `control_device`. Results go there too."""


class Backend(Protocol):
    name: str

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        """Compile if need be."""


class UnavailableError(RuntimeError):
    """A back end cannot run here; the message says why."""
