"""Finds the saved tensors that are copies or parts of trained weights, as state-dict hooks make."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from leanstep._torch.tensors import bytes_needed

_MARKED_COLUMNS = 8


def parts_of(
    exact: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The exact value of each further weight that is a view of one in `exact`, or has its rows."""
    others = {
        k: x for k, x in weights.items() if k not in exact and x.is_floating_point() and x.numel()
    }
    by_storage, by_first_row = defaultdict(list), defaultdict(list)
    for name, other in others.items():
        by_storage[other.untyped_storage().data_ptr()].append(name)
        by_first_row[_marks(_rows(other)[:1]).item()].append(name)
    for name, value in exact.items() if others else ():
        if not (weight := weights[name]).numel() or weight.is_complex():
            continue
        for key in by_storage[weight.untyped_storage().data_ptr()]:
            if (view := _as_view(others[key], weight, value, key)) is not None:
                yield key, view
        rows = _rows(weight)
        for start, mark in enumerate(_marks(rows).tolist()):
            for key in by_first_row.get(mark, ()):
                own = _rows(others[key])
                run = slice(start, start + len(own))
                if _is_copy(own, rows[run]):
                    yield key, _rows(value)[run].reshape(others[key].shape)


def refuse_rearranged(exact: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Raise if a matrix that would keep its saved values holds a trained one, turned or joined."""
    trained = defaultdict(list)
    for name in exact:
        if (weight := weights[name]).dim() == 2 and weight.numel() and not weight.is_complex():
            trained[_marks(weight[:1]).item()].append(name)
    for key, other in weights.items() if trained else ():
        is_left = key not in exact and other.dim() == 2 and other.is_floating_point()
        for rows in (other, other.T) if is_left and other.numel() else ():
            for start, mark in enumerate(_marks(rows).tolist()):
                for name in trained.get(mark, ()):
                    weight = weights[name]
                    part = rows[start : start + len(weight), : weight.shape[1]]
                    if _is_copy(part, weight):
                        raise ValueError(
                            f"{key!r} holds a rearranged copy of {name!r}; load the checkpoint "
                            "and use master_state_dict()"
                        )


def _is_copy(first: Tensor, second: Tensor) -> bool:
    """Constants, such as fresh gains, are equal without being copies."""
    is_equal = first.dtype == second.dtype and torch.equal(first, second)
    return is_equal and bool(first.min() < first.max())


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)


def _marks(rows: Tensor) -> Tensor:
    """For each row, a number that equal rows share. Integers add up exactly."""
    start = rows[:, :_MARKED_COLUMNS].float().contiguous().view(torch.int32).long()
    return (start * 7 ** torch.arange(start.shape[1])).sum(1)


def _as_view(other: Tensor, weight: Tensor, value: Tensor, name: str) -> Tensor | None:
    """None if the two only lie in one buffer, side by side."""
    (start, stop), (first, last) = _span(weight), _span(other)
    if last <= start or stop <= first:
        return None
    if not (start <= first and last <= stop and other.dtype == weight.dtype):
        raise ValueError(f"{name!r} overlaps a trained weight; load it and use master_state_dict()")
    alike = value.new_empty_strided(weight.shape, weight.stride()).copy_(value)
    return alike.as_strided(other.shape, other.stride(), (first - start) // other.element_size())


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.untyped_storage().data_ptr() + bytes_needed(tensor)
