"""Sparse gradients, as distinct sorted rows."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._torch.private import sparse_parts
from leanstep._torch.tensors import real_shape, real_view


def as_sparse_rows(grad: Tensor, name: str) -> Tensor:
    """`grad` as a real, coalesced COO tensor that is sparse in dim 0 alone."""
    indices, values = sparse_parts(grad)
    values = real_view(values)
    # torch builds sparse tensors without checking their indices, or the claim of being coalesced.
    if indices.numel():
        for dim, dim_indices in enumerate(indices):
            low, high = map(int, dim_indices.aminmax())
            if low < 0 or high >= grad.shape[dim]:
                raise IndexError(
                    f"the sparse gradient of {name} has index {low if low < 0 else high} in "
                    f"dimension {dim}, which has size {grad.shape[dim]}"
                )
    shape = real_shape(grad)
    if len(indices) > 1:
        rows, place = indices[0].unique(return_inverse=True)
        filled = values.new_zeros(len(rows), *shape[1:])
        values = filled.index_put_((place, *indices[1:]), values, accumulate=True)
        indices = rows[None]
    # The bound keeps the sort keys of `_sum_repeated_rows` within int64.
    sums_with_numpy = values.is_cpu and 0 < len(values) * shape[0] < 2**62
    if sums_with_numpy:
        indices, values = _sum_repeated_rows(indices.clone().numpy()[0], values)
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=sums_with_numpy, check_invariants=False
    ).coalesce()


def _sum_repeated_rows(ids: NDArray[np.int64], values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct row ids in order, and the sum of the values of each.

    This is what `coalesce` does, in a third of its time on a CPU, as numpy sorts with vector code.
    """
    # Each key holds an id above its position, so one plain sort also yields the permutation.
    bits = len(ids).bit_length()
    keys = np.sort(ids << bits | np.arange(len(ids)))
    ids = keys >> bits
    order = keys & ((1 << bits) - 1)
    is_first = np.concatenate([[True], ids[1:] != ids[:-1]])
    rows = values.index_select(0, torch.from_numpy(order[is_first]))
    repeats = np.flatnonzero(~is_first)
    if len(repeats):
        # A repeat's row is its sorted position, minus the number of repeats up to and including it.
        places = torch.from_numpy(repeats - np.arange(1, len(repeats) + 1))
        rows.index_add_(0, places, values.index_select(0, torch.from_numpy(order[repeats])))
    return torch.from_numpy(ids[is_first][None]), rows


def dense_span(rows: Tensor, start: int, stop: int) -> Tensor:
    """The dense elements from row-major position `start` to `stop` of sparse `rows`.

    `rows` must be a result of `as_sparse_rows`.
    """
    if stop - start == rows.numel():
        return rows.to_dense().view(-1)
    ids = rows.indices()[0]
    width = math.prod(rows.shape[1:])
    first = start // width
    last = -(-stop // width)
    low, high = torch.searchsorted(ids, ids.new_tensor([first, last])).tolist()
    dense = rows.values().new_zeros(last - first, width)
    dense[ids[low:high] - first] = rows.values()[low:high].reshape(high - low, width)
    return dense.view(-1)[start - first * width : stop - first * width]
