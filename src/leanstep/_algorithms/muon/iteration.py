"""The Newton-Schulz iteration, on a batch of matrices.

A step multiplies X by a polynomial of R = X Xᵀ. For a wide matrix, several steps are taken on the
small R alone, and X is multiplied by their product (Zhang, Amsel, Chen and Dao, 2026). Rounding
gives R negative eigenvalues, which those steps inflate. So R is computed anew after at most three
steps, or two in bf16.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from leanstep._torch.releases import cpu_multiplies_bf16

Coefficients = tuple[float, float, float]

LR_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_PUBLISHED = (  # Amsel, Persson, Musco and Gower, 2025
    (8.156555, -22.483293, 15.878770),
    (4.042930, -2.808917, 0.500018),
    (3.891668, -2.772484, 0.506065),
    (3.285754, -2.368129, 0.464490),
    (2.346541, -1.709783, 0.423236),
)
_FIRST_STEP = [k / 1.02 ** (2 * n + 1) for n, k in enumerate(_PUBLISHED[0])]
POLAR_EXPRESS = (_FIRST_STEP, *_PUBLISHED[1:])
"""The published coefficients, with the first step taken on X / 1.02 to leave room for rounding."""
_GRAM_FROM = 1.25  # the ratio of the sides above which steps on the small R save work
_STRIP = 192  # how many rows of a symmetric product a CPU computes at a time


@dataclass(frozen=True)
class Orthogonalize:
    """Muon's function of matrices. The fields are the options of a group."""

    steps: tuple[Coefficients, ...]
    eps: float
    adjust_lr: str
    split: tuple[int, ...] | None
    beta2: float = 0
    """How much of its rows' average squares a step of NorMuon keeps."""

    def __call__(self, matrices: Tensor, row_squares: Tensor | None = None) -> None:
        """Orthogonalize and scale each matrix, in place. Only NorMuon passes `row_squares`."""
        dtype = iteration_dtype(matrices.device)
        heights = list(self.split or [matrices.shape[1]])
        with torch.autocast(matrices.device.type, enabled=False):
            for number, part in enumerate(matrices.split(heights, 1)):
                x = newton_schulz(_normalized(part, self.eps).to(dtype), self.steps)
                scale: Tensor | float = LR_ADJUSTMENTS[self.adjust_lr](*part.shape[1:])
                if row_squares is not None:
                    scale = scale * self._row_factors(x, row_squares.split(heights, 1)[number])
                torch.mul(x, scale, out=part)

    def _row_factors(self, x: Tensor, row_squares: Tensor) -> Tensor:
        """Update NorMuon's `row_squares` in place, and return a factor for each row of `x`.

        The factors divide each row by the root of its average square, and keep the matrix's norm.
        """
        norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32)
        row_squares.lerp_(norms.square() / x.shape[2], 1 - self.beta2)
        factors = 1 / (row_squares.sqrt() + 1e-8)
        norm_before = torch.linalg.vector_norm(norms, dim=1, keepdim=True)
        norm_after = torch.linalg.vector_norm(norms * factors, dim=1, keepdim=True)
        return torch.mul(factors, norm_before / norm_after.clamp_(torch.finfo(torch.float32).tiny))

    def scratch_bytes(self, count: int, rows: int, columns: int, device: torch.device) -> int:
        """The memory that a call on `count` matrices takes.

        Each needs a copy in fp32, two iterates, and the small matrices of one polynomial.
        """
        size = iteration_dtype(device).itemsize
        return count * ((4 + 2 * size) * rows * columns + 6 * size * min(rows, columns) ** 2)


@cache
def iteration_dtype(device: torch.device) -> torch.dtype:
    """The fastest dtype on `device` that is exact enough for the iteration."""
    if device.type != "cpu":
        # AMD's MI200 flushes fp16's subnormals, which are most of a large normalized matrix.
        return torch.bfloat16 if torch.version.hip else torch.float16
    # A CPU without bf16 instructions emulates them slowly.
    return torch.bfloat16 if cpu_multiplies_bf16() else torch.float32


def _normalized(matrices: Tensor, eps: float) -> Tensor:
    """Each matrix in fp32, divided by its norm or by `eps`, whichever is larger.

    A matrix is first divided by its largest magnitude, so that no square leaves the range of fp32.
    """
    tiny = torch.finfo(torch.float32).tiny
    x = matrices.float()
    largest = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True))
    largest.clamp_(tiny)
    norm = x.div_(largest).norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    return x.div_(torch.maximum(norm, eps / largest).clamp_(tiny))


def newton_schulz(x: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    """The batch of matrices `x`, after a step with each of these triples of coefficients."""
    if not steps:
        return x
    is_tall = x.shape[1] > x.shape[2]
    for start, stop in pairwise([*_restarts(x, len(steps)), len(steps)]):
        wide = x.mT if is_tall else x
        factor, k0 = _polynomial(_symmetric(wide, wide.mT), steps[start:stop])
        if is_tall:
            x = torch.baddbmm(x, x, factor, beta=k0)
        else:
            x = torch.baddbmm(x, factor, x, beta=k0)
    return x


def _restarts(x: Tensor, count: int) -> Sequence[int]:
    """The numbers of the iteration's steps that begin by computing the Gram matrix R anew.

    The iteration has `count` steps, and `x` is its batch of matrices.
    """
    short, long = sorted(x.shape[1:])
    if long <= _GRAM_FROM * short:
        return range(count)
    if x.dtype == torch.bfloat16:
        # The rounding errors of bf16 average out only in a large matrix.
        return range(0, count, 2 if short >= _STRIP else 1)
    return [0, *range(2, count, 3)]


def _polynomial(gram: Tensor, steps: Sequence[Coefficients]) -> tuple[Tensor, float]:
    """The matrix Q and the number k such that `steps` turn X into k X + Q X. `gram` is R."""
    k0, k1, k2 = steps[0]
    z = _symmetric(gram, gram, k1, k2)  # a step multiplies X by k0 + z, where z = k1 R + k2 R²
    if len(steps) == 1:
        return z, k0
    product = z.clone()
    product.diagonal(dim1=1, dim2=2).add_(k0)
    for following in steps[1:]:
        gram = _symmetric(z, _symmetric(z, gram, k0), k0)  # R after the previous step
        k0, k1, k2 = following
        z = _symmetric(gram, gram, k1, k2)
        product = _symmetric(z, product, k0)
    return product, 0.0


def _symmetric(left: Tensor, right: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """`beta * right + alpha * left @ right`, for operands that make it symmetric.

    A CPU computes only the upper part of a large result, in strips of rows, and mirrors it.
    """
    size = left.shape[1]
    strips = size // _STRIP if left.is_cpu else 1
    is_only_product = not beta and alpha == 1
    if strips < 2:
        if is_only_product:
            return left @ right
        return right.baddbmm(left, right, beta=beta, alpha=alpha)
    bounds = [size * number // strips for number in range(strips + 1)]
    result = left.new_empty(len(left), size, size)
    # One matrix at a time, since bmm would copy each strip.
    for a, b, matrix in zip(left, right, result, strict=True):
        for start, stop in pairwise(bounds):
            rows = a[start:stop]
            columns = b[:, start:]
            if is_only_product:
                strip = torch.mm(rows, columns)
            else:
                strip = b[start:stop, start:].addmm(rows, columns, beta=beta, alpha=alpha)
            matrix[start:stop, start:] = strip
            matrix[stop:, start:stop] = strip[:, stop - start :].T
    return result
