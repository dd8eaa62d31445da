"""Sparse gradients, as distinct sorted rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from leanstep._kernel.views import real_shape, real_view


def as_sparse_rows(grad: Tensor, name: str) -> Tensor:
    """`grad` as a real, coalesced COO tensor that is sparse in dim 0 alone."""
    indices, values = grad._indices(), real_view(grad._values())
    # torch builds sparse tensors without checking their indices, or the claim of being coalesced.
    for dim, along in enumerate(indices if indices.numel() else ()):
        low, high = (int(bound) for bound in along.aminmax())
        if low < 0 or high >= grad.shape[dim]:
            raise IndexError(
                f"the sparse gradient of {name} has index {low if low < 0 else high} in dimension "
                f"{dim}, which has size {grad.shape[dim]}"
            )
    shape = real_shape(grad)
    if len(indices) > 1:
        rows, place = indices[0].unique(return_inverse=True)
        filled = values.new_zeros(len(rows), *shape[1:])
        values = filled.index_put_((place, *indices[1:]), values, accumulate=True)
        indices = rows[None]
    ascending = bool((indices[0].diff() > 0).all())
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=ascending, check_invariants=False
    ).coalesce()


def dense_span(rows: Tensor, start: int, stop: int) -> Tensor:
    """Row-major positions `start` to `stop` of what `as_sparse_rows` returned."""
    ids, width = rows.indices()[0], math.prod(rows.shape[1:])
    first, last = start // width, -(-stop // width)
    low, high = torch.searchsorted(ids, ids.new_tensor([first, last])).tolist()
    dense = rows.values().new_zeros(last - first, width)
    dense[ids[low:high] - first] = rows.values()[low:high].reshape(high - low, width)
    return dense.view(-1)[start - first * width : stop - first * width]
