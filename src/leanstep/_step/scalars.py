"""The float64 vector through which stages pass each other numbers."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Integers
from leanstep._schedule.stages import Scope
from leanstep._torch.devices import is_capturing, upload_into

Names = tuple[str, ...]


class Scalars:
    """Holds the vector `values`, and knows where in it each named scalar lies.

    The names come in `runs`, and each run is stored as a matrix. That has a column for each name,
    and a row for each tensor, a row for each group, or one row for the whole step, as the run's
    scope says. `counts` has the number of rows for each `Scope`.
    """

    def __init__(
        self, runs: Iterable[tuple[Scope, Names]], counts: Sequence[int], device: torch.device
    ) -> None:
        self._counts = counts
        self._layout: dict[str, tuple[int, int, Scope]] = {}
        """For each name: its place in the first row, the width of its matrix, and its scope."""
        size = 0
        for scope, names in runs:
            for column, name in enumerate(names):
                self._layout[name] = (size + column, len(names), scope)
            size += counts[scope] * len(names)
        self.values = torch.zeros(size, dtype=torch.float64, device=device)
        self._filled: dict[Names, object] = {}
        """The numbers that `fill` last uploaded for each run."""
        self._is_in_graph = False

    def of_step(self, name: str) -> Tensor | None:
        """A view of a scalar of the whole step, or None if there is none of that name."""
        return self.values[self._layout[name][0]] if name in self._layout else None

    def matrix(self, names: Names) -> Tensor:
        """A view of the columns for `names`, which must be neighbours in one run."""
        start, width, scope = self._layout[names[0]]
        return self.values.as_strided((self._counts[scope], len(names)), (width, 1), start)

    def places(self, names: Names, owners: Integers) -> Integers:
        """Where in `values` each job finds `names`. `owners` has each job's row in each `Scope`."""
        layout = np.array([self._layout[name] for name in names], dtype=np.int64).reshape(-1, 3)
        starts, widths, scopes = layout.T
        return starts + owners[:, scopes] * widths

    def fill(self, names: Names, rows: Sequence[Sequence[float | Tensor]]) -> None:
        """Set the columns for `names` to `rows`.

        Python numbers are uploaded only when they have changed. Tensors are copied on the device,
        so that nothing waits to read them.
        """
        # This runs at every step, and `map` keeps the loop over the numbers in C.
        types = {*map(type, chain.from_iterable(rows))}
        has_tensors = not types <= {float, int}
        numbers = rows
        if has_tensors:
            numbers = [[math.nan if isinstance(x, Tensor) else x for x in row] for row in rows]
        # Each replay of a CUDA graph writes the numbers that it captured, so once there is a graph,
        # `values` may no longer hold what was last uploaded.
        self._is_in_graph |= is_capturing(self.values.device)
        if self._is_in_graph or numbers != self._filled.get(names):
            upload_into(self.matrix(names), numbers)
            self._filled[names] = numbers
        if not has_tensors:
            return
        for index, row in enumerate(rows):
            for column, value in enumerate(row):
                if isinstance(value, Tensor):
                    self.matrix(names)[index, column].copy_(value.detach().reshape(()))
