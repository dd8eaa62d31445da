"""Runs the `Factor` stage, and takes a batch's factors from the state and back."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Integers, Operands
from leanstep._backends.slices import FactorShape
from leanstep._distributed.agreement import Agreement, Collective
from leanstep._formats.factored import factor_keys
from leanstep._runtime.rows import Row
from leanstep._state.factors import FactoredParam, FactorScratch


class BatchFactors:
    """The arrays and lists have an item for each of `job_count` jobs: first those of `rows`."""

    def __init__(
        self, rows: Sequence[Row], job_count: int, skip: Tensor | None, agreement: Agreement
    ) -> None:
        self._skip, self._agreement = skip, agreement
        self.shapes: Integers = np.array([FactorShape()] * job_count)
        self.slices: Integers = np.zeros((job_count, 4), dtype=np.int64)
        """By the rows of the matrices, for the marginals."""
        self.tensors: dict[str, list[Any]] = defaultdict(lambda: [None] * job_count)
        self._scratches: list[tuple[FactorScratch, list[tuple[str, int]]]] = []

        on_device = defaultdict[torch.device, dict[int, tuple[str, FactoredParam]]](dict)
        for place, row in enumerate(rows):
            if factored := row.spec.layout.moments.factored:
                param = FactoredParam(factored[1], row.shape, row.sharding)
                on_device[row.bucket.device][place] = factored[0].key, param
                self.slices[place] = param.by_rows
        for device, own in on_device.items():
            scratch = FactorScratch([param for _, param in own.values()], device)
            keys = [(key, place) for place, (name, _) in own.items() for key in factor_keys(name)]
            self._scratches.append((scratch, keys))
            self.shapes[list(own)] = scratch.shapes
            for name, tensors in scratch.operands.items():
                for place, tensor in zip(own, tensors, strict=True):
                    self.tensors[name][place] = tensor
        self.addresses = {
            name: np.array([0 if x is None else x.data_ptr() for x in tensors], dtype=np.int64)
            for name, tensors in self.tensors.items()
        }
        self.collectives = [
            Collective(group, items.device, len(items))
            for scratch, _ in self._scratches
            for group, items in scratch.shared.items()
        ]

    def read(self, operands: Operands) -> None:
        for scratch, keys in self._scratches:
            scratch.read([operands.tensors[key][place] for key, place in keys])

    def complete(self, operands: Operands) -> None:
        for scratch, _ in self._scratches:
            scratch.complete(self._agreement.all_reduce)

    def write(self, operands: Operands) -> None:
        for scratch, keys in self._scratches:
            if self._skip is not None:
                scratch.keep_old(self._skip > 0)
            scratch.write([operands.tensors[key][place] for key, place in keys])
