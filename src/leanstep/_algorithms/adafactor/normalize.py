"""The function of whole matrices that Adafactor applies to stacks of small ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._algorithms.adafactor.rule import next_factors
from leanstep._ir.matrices import mean_along
from leanstep.rules import sqrt

_CACHED_ELEMENTS = 1 << 17  # temporaries of this size stay in a CPU's cache


@dataclass(frozen=True)
class Normalize:
    """Advances the factors of a batch of small matrices, and divides by their roots."""

    decay_rate: float
    eps: float

    def __call__(self, *batch: Tensor) -> None:
        """Takes the gradients, the factors of the rows and of the columns, and the step counts."""
        count, height, width = batch[0].shape
        if batch[0].is_cpu:
            count = max(1, _CACHED_ELEMENTS // (height * width))
        for grads, rows, columns, counts in zip(*(x.split(count) for x in batch), strict=True):
            results = _normalized(grads.float(), rows, columns, self._kept(counts), self.eps)
            for tensor, result in zip((grads, rows, columns), results, strict=True):
                tensor.copy_(result)

    def compiled(self, run_formula: Callable[..., None], *batch: Tensor) -> None:
        """Like a call, with the same bits, but through the CPU back end's `run_formula`."""
        counts = batch[-1]
        lengths = [len(counts)]
        if not torch.equal(*counts.aminmax()):
            lengths = counts.unique_consecutive(return_counts=True)[1].tolist()
        for *alike, equal_counts in zip(*(x.split(lengths) for x in batch), strict=True):
            run_formula(_normalized, alike, (self._kept(equal_counts[0]).item(), self.eps))

    def _kept(self, counts: Tensor) -> Tensor:
        if counts.is_cpu:
            counts = counts.double()  # the last bit of a power depends on the processor
        return (1 - counts**self.decay_rate).float()

    def scratch_bytes(self, count: int, rows: int, columns: int, device: object) -> int:
        return count * 16 * (rows * columns + rows + columns)


def _normalized(grads: Any, rows: Any, columns: Any, kept: Any, eps: Any) -> tuple[Any, ...]:
    """The directions and the new factors of a batch, from tensors or from traced values."""

    def mean(x: Any, over: str) -> Any:
        for dim in {"row": [2], "column": [1], "matrix": [2, 1]}[over]:
            x = mean_along(x, dim)
        return x

    def inverse_root(x: Any) -> Any:
        return x.rsqrt() if isinstance(x, Tensor) else 1 / np.frompyfunc(sqrt, 1, 1)(x)

    rows, columns = next_factors(grads, rows, columns, kept, eps, mean)
    directions = grads * inverse_root(rows)
    directions *= inverse_root(columns)
    return directions, rows, columns
