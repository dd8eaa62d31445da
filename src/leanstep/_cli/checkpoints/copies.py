"""Finds the saved tensors that are copies or parts of trained weights, as state-dict hooks make."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from leanstep._torch.tensors import bytes_needed

_HASHED_COLUMNS = 8


def parts_of(
    exact: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The name and exact value of each weight that is a view of a trained one, or a copy of rows.

    `exact` has the exact values of the trained weights, and `weights` has all saved values.
    """
    others = {
        name: weight
        for name, weight in weights.items()
        if name not in exact and weight.is_floating_point() and weight.numel()
    }
    if not others:
        return
    by_storage = defaultdict(list)
    by_first_row = defaultdict(list)
    for name, other in others.items():
        by_storage[other.untyped_storage().data_ptr()].append(name)
        by_first_row[_row_hashes(_rows(other)[:1]).item()].append(name)
    for name, value in exact.items():
        weight = weights[name]
        if not weight.numel() or weight.is_complex():
            continue
        for other_name in by_storage[weight.untyped_storage().data_ptr()]:
            view = _as_view(others[other_name], weight, value, other_name)
            if view is not None:
                yield other_name, view
        rows = _rows(weight)
        for start, row_hash in enumerate(_row_hashes(rows).tolist()):
            for other_name in by_first_row.get(row_hash, ()):
                other_rows = _rows(others[other_name])
                run = slice(start, start + len(other_rows))
                if _is_copy(other_rows, rows[run]):
                    yield other_name, _rows(value)[run].reshape(others[other_name].shape)


def refuse_rearranged(exact: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Raise if a matrix that has no exact value holds a trained one, transposed or concatenated."""
    by_first_row = defaultdict(list)
    for name in exact:
        weight = weights[name]
        if weight.dim() == 2 and weight.numel() and not weight.is_complex():
            by_first_row[_row_hashes(weight[:1]).item()].append(name)
    if not by_first_row:
        return
    for other_name, other in weights.items():
        is_matrix = other.dim() == 2 and other.is_floating_point() and other.numel() > 0
        if other_name in exact or not is_matrix:
            continue
        for rows in (other, other.T):
            for start, row_hash in enumerate(_row_hashes(rows).tolist()):
                for name in by_first_row.get(row_hash, ()):
                    weight = weights[name]
                    part = rows[start : start + len(weight), : weight.shape[1]]
                    if _is_copy(part, weight):
                        raise ValueError(
                            f"{other_name!r} holds a rearranged copy of {name!r}; load the "
                            "checkpoint and use master_state_dict()"
                        )


def _is_copy(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal and not constant.

    Constant ones, such as the gains of fresh norm layers, are equal without being copies.
    """
    is_equal = first.dtype == second.dtype and torch.equal(first, second)
    return is_equal and bool(first.min() < first.max())


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)


def _row_hashes(rows: Tensor) -> Tensor:
    """A hash of each row's first values. It sums their bits as integers, which add up exactly."""
    bits = rows[:, :_HASHED_COLUMNS].float().contiguous().view(torch.int32).long()
    return (bits * 7 ** torch.arange(bits.shape[1])).sum(1)


def _as_view(other: Tensor, weight: Tensor, value: Tensor, name: str) -> Tensor | None:
    """The same view of `value` that `other` is of `weight`, whose storage it shares.

    Returns None if the two only lie side by side in that storage.
    """
    weight_start, weight_stop = _span(weight)
    other_start, other_stop = _span(other)
    if other_stop <= weight_start or weight_stop <= other_start:
        return None
    is_inside = weight_start <= other_start and other_stop <= weight_stop
    if not (is_inside and other.dtype == weight.dtype):
        raise ValueError(f"{name!r} overlaps a trained weight; load it and use master_state_dict()")
    like_weight = value.new_empty_strided(weight.shape, weight.stride()).copy_(value)
    offset = (other_start - weight_start) // other.element_size()
    return like_weight.as_strided(other.shape, other.stride(), offset)


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address of the tensor's first byte, and the address after its last."""
    return tensor.data_ptr(), tensor.untyped_storage().data_ptr() + bytes_needed(tensor)
