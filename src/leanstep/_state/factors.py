"""The factors of many parameters side by side, where kernels read them and add up their marginals.

So a few tensor operations, and one collective for each dimension of the mesh, serve all of them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from leanstep._backends.devices import control_device, upload
from leanstep._backends.slices import FactorShape, Slice
from leanstep._compat import copy_all
from leanstep._distributed.sharding import Sharding
from leanstep._formats.factored import NEW_FACTORS, OLD_FACTORS, Factored
from leanstep._ir.values import MARGINALS

_ALIGNMENT = 16  # items, so that vectors of them do not straddle cache lines


class FactoredParam(NamedTuple):
    codec: Factored
    shape: tuple[int, ...]
    """Of the whole parameter."""
    sharding: Sharding | None

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.sharding.local_shape if self.sharding else self.shape

    @property
    def by_rows(self) -> Slice:
        """This rank's elements, as a job for their marginals."""
        count, height, width = self.codec.matrices(self.local_shape)
        return Slice.whole((count * height, width))


class FactorScratch:
    """Each parameter has a run for the rows of each matrix, and one for all its columns."""

    def __init__(self, params: Sequence[FactoredParam], device: torch.device) -> None:
        self.shapes: list[FactorShape] = []
        runs: list[tuple[int, bool, int]] = []  # length, whether of rows, and the whole height
        sizes, spans, shared = [], [], defaultdict[ProcessGroup, list[range]](list)
        totals, start = defaultdict[ProcessGroup, list[int]](list), 0
        for param in params:
            count, height, width = param.codec.matrices(param.local_shape)
            whole_height = param.codec.matrices(param.shape)[1]
            columns_at = _aligned(count * height)
            size = columns_at + _aligned(count * width)
            rows = range(start, start + count * height)
            columns = range(start + columns_at, start + columns_at + count * width)
            for mesh_dim, dim in param.sharding.cut_dims.items() if param.sharding else ():
                if param.sharding and dim >= param.codec.column_dim:
                    group = param.sharding.mesh.get_group(mesh_dim)
                    shared[group].append(columns if dim == param.codec.column_dim else rows)
                    totals[group] += range(len(runs), len(runs) + count)
            runs += [
                *[(height, True, whole_height)] * count,
                (size - len(rows), False, whole_height),
            ]
            self.shapes.append(FactorShape(columns_at, height, width))
            sizes.append(size)
            spans += [rows, columns]
            start += size

        home = control_device(device)
        self._old, self._new = torch.zeros(2, start, dtype=torch.float32, device=device)
        self._sums = torch.zeros(start + len(runs), dtype=torch.float64, device=home)
        """The marginals, and then the total of each run."""
        self._lengths, is_of_rows, heights = upload(np.array(runs).T.copy(), torch.int64, home)
        self._is_of_rows, self._heights = is_of_rows.bool(), heights.double()
        flat = {OLD_FACTORS: self._old, NEW_FACTORS: self._new, MARGINALS: self._sums[:start]}
        self.operands = {key.name: tensor.split(sizes) for key, tensor in flat.items()}
        self._views = [
            [x[span.start : span.stop] for span in spans] for x in (self._old, self._new)
        ]
        self.shared = {
            group: upload(
                np.concatenate(
                    [
                        *(np.arange(x.start, x.stop) for x in own),
                        np.array(totals[group], dtype=np.int64) + start,
                    ]
                ),
                torch.int64,
                home,
            )
            for group, own in shared.items()
        }
        """For each group of ranks, the sums of which each has a part."""

    def read(self, factors: Sequence[Tensor]) -> None:
        """`factors` has each parameter's rows and then its columns."""
        copy_all(
            [view.view(x.shape) for view, x in zip(self._views[0], factors, strict=True)],
            list(factors),
        )
        self._sums.zero_()

    def complete(self, add_up: Callable[[Tensor, ProcessGroup], Tensor]) -> None:
        """From the marginals of this rank's elements to the new factors."""
        marginals, totals = self._sums.split([len(self._new), len(self._lengths)])
        totals.copy_(
            torch.segment_reduce(marginals, "sum", lengths=self._lengths, unsafe=True, initial=0)
        )
        for group, items in self.shared.items():
            self._sums[items] = add_up(self._sums[items], group)
        mean = torch.where(totals > 0, totals / self._heights, 1)
        divisors = torch.where(self._is_of_rows, mean, self._heights)
        self._new.copy_(
            marginals / divisors.repeat_interleave(self._lengths, output_size=len(marginals))
        )

    def keep_old(self, condition: Tensor) -> None:
        torch.where(condition.to(self._new.device), self._old, self._new, out=self._new)

    def write(self, factors: Sequence[Tensor]) -> None:
        copy_all(
            list(factors),
            [view.view(x.shape) for view, x in zip(self._views[1], factors, strict=True)],
        )


def _aligned(items: int) -> int:
    return items + -items % _ALIGNMENT
