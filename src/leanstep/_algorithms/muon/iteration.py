"""The Newton-Schulz iteration, on a batch of matrices.

A step multiplies X by a polynomial of R = X Xᵀ. For a wide matrix, several steps are taken on the
small R alone, and X is multiplied by their product (Zhang, Amsel, Chen and Dao, 2026). Rounding
gives R negative eigenvalues, which those steps inflate, so R is made anew after at most three, or
in bf16 two.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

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
POLAR_EXPRESS = ([k / 1.02 ** (2 * n + 1) for n, k in enumerate(_PUBLISHED[0])], *_PUBLISHED[1:])
"""With the first step taken on X / 1.02, which leaves room for rounding."""
_GRAM_FROM = 1.25  # columns over rows, beyond which the small matrix saves work
_STRIP = 192  # rows of a symmetric product taken at a time


@dataclass(frozen=True)
class Orthogonalize:
    steps: tuple[Coefficients, ...]
    eps: float
    adjust_lr: str
    split: tuple[int, ...] | None
    beta2: float = 0
    """How much of its rows' average squares a step of NorMuon keeps."""

    def __call__(self, matrices: Tensor, row_squares: Tensor | None = None) -> None:
        dtype, heights = iteration_dtype(matrices.device), list(self.split or [matrices.shape[1]])
        with torch.autocast(matrices.device.type, enabled=False):
            for number, part in enumerate(matrices.split(heights, 1)):
                x = newton_schulz(_normalized(part, self.eps).to(dtype), self.steps)
                scale: Tensor | float = LR_ADJUSTMENTS[self.adjust_lr](*part.shape[1:])
                if row_squares is not None:
                    scale = scale * self._evening(x, row_squares.split(heights, 1)[number])
                torch.mul(x, scale, out=part)

    def _evening(self, x: Tensor, row_squares: Tensor) -> Tensor:
        """Advances the averages, and gives a factor for each row that keeps the matrix's norm."""
        norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32)
        row_squares.lerp_(norms.square() / x.shape[2], 1 - self.beta2)
        factors = 1 / (row_squares.sqrt() + 1e-8)
        before, after = (
            torch.linalg.vector_norm(y, dim=1, keepdim=True) for y in (norms, norms * factors)
        )
        return torch.mul(factors, before / after.clamp_(torch.finfo(torch.float32).tiny))

    def scratch_bytes(self, count: int, rows: int, columns: int, device: torch.device) -> int:
        """A copy in fp32, two iterates, and the small matrices of one polynomial."""
        size = iteration_dtype(device).itemsize
        return count * ((4 + 2 * size) * rows * columns + 6 * size * min(rows, columns) ** 2)


@cache
def iteration_dtype(device: torch.device) -> torch.dtype:
    """The fastest that is exact enough. A CPU without bf16 instructions emulates them slowly."""
    if device.type != "cpu":
        # AMD's MI200 flushes fp16's subnormals, which are most of a large normalized matrix.
        return torch.bfloat16 if torch.version.hip else torch.float16
    has = torch.cpu.get_capabilities()
    return torch.bfloat16 if has.get("avx512_bf16") or has.get("amx_bf16") else torch.float32


def _normalized(matrices: Tensor, eps: float) -> Tensor:
    """Over their largest element first, so that no square leaves the range of fp32."""
    x, tiny = matrices.float(), torch.finfo(torch.float32).tiny
    top = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True)).clamp_(tiny)
    norm = x.div_(top).norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    return x.div_(torch.maximum(norm, eps / top).clamp_(tiny))


def newton_schulz(x: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    is_tall = x.shape[1] > x.shape[2]
    for start, stop in pairwise([*_restarts(x, len(steps)), len(steps)] if steps else []):
        wide = x.mT if is_tall else x
        factor, k0 = _polynomial(_symmetric(wide, wide.mT), steps[start:stop])
        x = torch.baddbmm(x, *((x, factor) if is_tall else (factor, x)), beta=k0)
    return x


def _restarts(x: Tensor, count: int) -> Sequence[int]:
    """The steps before which R is made anew."""
    short, long = sorted(x.shape[1:])
    if long <= _GRAM_FROM * short:
        return range(count)
    if x.dtype == torch.bfloat16:  # whose errors average out only in a large matrix
        return range(0, count, 2 if short >= _STRIP else 1)
    return [0, *range(2, count, 3)]


def _polynomial(gram: Tensor, steps: Sequence[Coefficients]) -> tuple[Tensor, float]:
    """Q and k, such that `steps` turn X into k X + Q X."""
    k0, k1, k2 = steps[0]
    z = _symmetric(gram, gram, k1, k2)
    if len(steps) == 1:
        return z, k0
    product = z.clone()
    product.diagonal(dim1=1, dim2=2).add_(k0)
    for following in steps[1:]:
        gram = _symmetric(z, _symmetric(z, gram, k0), k0)
        k0, k1, k2 = following
        z = _symmetric(gram, gram, k1, k2)
        product = _symmetric(z, product, k0)
    return product, 0.0


def _symmetric(left: Tensor, right: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """beta right + alpha left right, which is symmetric. A CPU computes only the upper part."""
    size = left.shape[1]
    strips = size // _STRIP if left.is_cpu else 1

    is_plain = not beta and alpha == 1
    if strips < 2:
        return left @ right if is_plain else right.baddbmm(left, right, beta=beta, alpha=alpha)
    result = left.new_empty(len(left), size, size)
    for a, b, matrix in zip(left, right, result, strict=True):  # bmm would copy each strip
        for start, stop in pairwise(size * strip // strips for strip in range(strips + 1)):
            factors, added = (a[start:stop], b[:, start:]), b[start:stop, start:]
            strip = (
                torch.mm(*factors) if is_plain else added.addmm(*factors, beta=beta, alpha=alpha)
            )
            matrix[start:stop, start:] = strip
            matrix[stop:, start:stop] = strip[:, stop - start :].T
    return result
