"""The buckets whose bookkeeping is on one device, and the table of their per-tensor scalars."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._backends.base import Feed
from leanstep._backends.transfer import is_capturing, upload
from leanstep._formats.noise import ROUNDING_ID
from leanstep._kernel.bucket import Bucket
from leanstep._kernel.member import STEP, Hyperparameters
from leanstep._kernel.passes import LR_RATIO, STEPS_TAKEN
from leanstep._kernel.program import Program


class Site:
    """The table has a row for each scalar's name, and a column for each parameter."""

    def __init__(
        self,
        device: torch.device,
        buckets: Sequence[Bucket],
        state: Mapping[Tensor, Any],
        hyperparameter_names: Sequence[str],
    ) -> None:
        self.device, self.buckets = device, buckets
        self.members = members = [work.member for bucket in buckets for work in bucket.works]
        used = [name for b in buckets for program in b.launches for name in program.scalars]
        names = list(dict.fromkeys([*hyperparameter_names, *used]))
        self._table = torch.zeros(len(names), len(members), dtype=torch.float64, device=device)
        self._rows = dict(zip(names, self._table, strict=True))
        self._hyperparameter_rows = self._table[: len(hyperparameter_names)]
        self._groups = upload([member.group for member in members], torch.int64, device)
        self._numbers: list[list[float]] = []
        self._by_group = self._table.new_empty(0)
        self._is_in_graph = False

        self._columns = dict(
            zip(buckets, self._table.split([len(b.works) for b in buckets], dim=1), strict=True)
        )
        self._program_rows = {
            program: upload([names.index(name) for name in program.scalars], torch.int64, device)
            for bucket in buckets
            for program in bucket.launches
        }
        self._row_numbers = {name: number for number, name in enumerate(names)}
        entries = [state[member.param] for member in members]
        self.put(LR_RATIO, upload([member.lr_ratio for member in members], torch.float64, device))
        if ROUNDING_ID in self._rows:
            ids = [int(entry.get(ROUNDING_ID, 0)) for entry in entries]
            self.put(ROUNDING_ID, upload(ids, torch.float64, device))

        # Each parameter's count becomes a view of one vector, which a single operation advances.
        distinct = {id(entry): entry for entry in entries}
        self._steps = torch.stack([entry[STEP] for entry in distinct.values()])
        for entry, count in zip(distinct.values(), self._steps, strict=True):
            entry[STEP] = count
        self._step_places: Tensor | None = None
        if len(distinct) < len(entries):  # a parameter with seams has several columns
            places = {key: place for place, key in enumerate(distinct)}
            self._step_places = upload([places[id(e)] for e in entries], torch.int64, device)

    def put(self, name: str, value: Tensor) -> None:
        """Set a scalar for all parameters, or for each, if any program reads it."""
        if name in self._rows:
            self._rows[name].copy_(value)

    def put_for(self, bucket: Bucket, name: str, values: Tensor) -> None:
        self._columns[bucket][self._row_numbers[name]] = values

    def begin(self, groups: Sequence[Hyperparameters]) -> None:
        numbers = [[0.0 if isinstance(x, Tensor) else x for x in g.values()] for g in groups]
        # A graph brings its own numbers, and any replay may have overwritten the table with them.
        self._is_in_graph |= is_capturing(self.device)
        stale = self._is_in_graph or numbers != self._numbers
        if stale:
            self._numbers, self._by_group = numbers, upload(numbers, torch.float64, self.device)
        for group, column, tensor in _device_tensors(groups):
            self._by_group[group, column].copy_(tensor.reshape(()))
            stale = True
        if stale:
            self._hyperparameter_rows.copy_(self._by_group.index_select(0, self._groups).T)
        places = self._step_places
        self.put(STEPS_TAKEN, self._steps if places is None else self._steps[places])

    def run(self, bucket: Bucket, program: Program, feed: Feed) -> Tensor | None:
        scalars = self._columns[bucket].index_select(0, self._program_rows[program])
        return bucket.launches[program].run(scalars, feed)

    def count_step(self, skip: Tensor | None) -> None:
        """`skip` is one flag, or one for each parameter."""
        self._steps += 1 if skip is None else ~skip.to(self.device)


def _device_tensors(groups: Sequence[Hyperparameters]) -> Iterator[tuple[int, int, Tensor]]:
    for group, values in enumerate(groups):
        for column, value in enumerate(values.values()):
            if isinstance(value, Tensor):
                yield group, column, value
