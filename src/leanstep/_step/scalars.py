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
    """Names come in runs. Each run is a matrix, with a row for each tensor or group, or just one.

    `counts` has the number of rows for each `Scope`.
    """

    def __init__(
        self, runs: Iterable[tuple[Scope, Names]], counts: Sequence[int], device: torch.device
    ) -> None:
        self._counts, size = counts, 0
        self._layout: dict[str, tuple[int, int, Scope]] = {}
        for scope, names in runs:
            self._layout |= {name: (at, len(names), scope) for at, name in enumerate(names, size)}
            size += counts[scope] * len(names)
        self.values = torch.zeros(size, dtype=torch.float64, device=device)
        self._filled: dict[Names, object] = {}
        self._is_in_graph = False

    def of_step(self, name: str) -> Tensor | None:
        """A view of one number, if there is such a scalar."""
        return self.values[self._layout[name][0]] if name in self._layout else None

    def matrix(self, names: Names) -> Tensor:
        """A view of neighbouring names of one run."""
        start, width, scope = self._layout[names[0]]
        return self.values.as_strided((self._counts[scope], len(names)), (width, 1), start)

    def places(self, names: Names, owners: Integers) -> Integers:
        """Where each job finds `names`. `owners` has each job's row for each `Scope`."""
        layout = np.array([self._layout[name] for name in names], dtype=np.int64).reshape(-1, 3)
        starts, widths, scopes = layout.T
        return starts + owners[:, scopes] * widths

    def fill(self, names: Names, rows: Sequence[Sequence[float | Tensor]]) -> None:
        """Host numbers are sent when they change. Tensors are copied where they are, unread."""
        has_tensors = not {*map(type, chain.from_iterable(rows))} <= {float, int}
        numbers = rows
        if has_tensors:
            numbers = [[math.nan if isinstance(x, Tensor) else x for x in row] for row in rows]
        # A graph brings its own numbers, and any replay may have overwritten ours with them.
        self._is_in_graph |= is_capturing(self.values.device)
        if self._is_in_graph or numbers != self._filled.get(names):
            upload_into(self.matrix(names), numbers)
            self._filled[names] = numbers
        for index, row in enumerate(rows) if has_tensors else ():
            for column, x in enumerate(row):
                if isinstance(x, Tensor):
                    self.matrix(names)[index, column].copy_(x.detach().reshape(()))
