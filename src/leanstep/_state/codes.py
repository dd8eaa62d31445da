"""Scaled moments in `optimizer.state`, which refuse to be taken for the values they stand for."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from leanstep._formats.layout import StateLayout, scale_key
from leanstep._ir.state import divisor_of
from leanstep._torch.private import plain_tensors

# Functions that move, cut or describe a tensor, and so mean the same for codes as for values.
_KEEPS_CODES = {
    *("__get__", "__getitem__", "clone", "contiguous", "cpu", "cuda", "detach", "flatten"),
    *("narrow", "permute", "pin_memory", "reshape", "t", "to", "transpose", "view", "view_as"),
}
# Functions that run on codes as on any tensor, and whose results are not guarded.
_IGNORES_VALUES = {
    *("__set__", "__len__", "__repr__", "__format__", "__dir__", "__eq__", "__ne__", "eq", "ne"),
    *("all", "any", "allclose", "bool", "count_nonzero", "equal", "isclose", "isfinite", "isinf"),
    *("isnan", "data_ptr", "dim", "element_size", "get_device", "nelement", "numel", "numpy"),
    *("size", "storage", "storage_offset", "stride", "tolist", "untyped_storage", "record_stream"),
    *("detach_", "requires_grad_", "resize_", "set_", "share_memory_", "broadcast", "recv", "send"),
    "__array__",
}
# Functions that write in place, which is allowed only where they set codes to zero.
_WRITES = {
    *("__setitem__", "__imul__", "constant_", "copy_", "fill_", "index_fill_", "masked_fill_"),
    *("mul_", "zero_"),
}
_PICKS_ELEMENTS = {"__getitem__", "__setitem__", "index_fill_", "masked_fill_", "narrow"}


class Codes(Tensor):
    """The codes of a scaled moment.

    They can be moved, copied and set to zero. Any other operation raises, and changes nothing.
    """

    whole: Codes | None = None
    """The tensor that this is a view of."""
    dependent: weakref.ref[Tensor] | None = None
    """The first moment that is stored relative to this second one."""
    is_packed = False
    """Whether an item holds several elements, so that no index means what it would for torch."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        kwargs = kwargs or {}
        first, *rest = chain(args, kwargs.values())
        if name in ("_foreach_zero_", "_foreach_copy_"):
            # Each tensor goes through the checks below, with its source if this is a copy.
            for tensor, *source in zip(first, *rest[:1], strict=True):
                getattr(tensor, name.removeprefix("_foreach_"))(*source)
            return first
        with plain_tensors():
            if (
                name in _IGNORES_VALUES
                or name.startswith(("is_", "new_"))
                or name.endswith("_like")
                or (name == "type" and not rest)
            ):
                return func(*args, **kwargs)
            if name == "copy_" and first.dtype == rest[0].dtype and not _is_part(first):
                return func(*args, **kwargs)
            is_masked = name in ("mul_", "__imul__") and isinstance(rest[0], Tensor)
            if getattr(first, "is_packed", False) and (name in _PICKS_ELEMENTS or is_masked):
                raise _refusal(name)
            if isinstance(first, Codes) and name in _WRITES:
                return first._write_zeros(name, lambda: func(*args, **kwargs))
            # Rows that are picked by a mask or a list would part from their scales.
            picks_rows = name == "__getitem__" and not _is_basic_index(args[1])
            if isinstance(first, Codes) and name in _KEEPS_CODES and not picks_rows:
                result = func(*args, **kwargs)
                if result is first or not isinstance(result, Tensor):
                    return result
                if result.dtype == first.dtype:
                    return first._guard(result)
                if name == "view":  # a view as another dtype gives the raw bits
                    return result
        raise _refusal(name)

    def _guard(self, result: Tensor) -> Codes:
        """Turn a view or a copy of these codes into `Codes` too."""
        codes = result.as_subclass(Codes)
        codes.is_packed = self.is_packed
        if result.untyped_storage() is self.untyped_storage():
            codes.whole = self if self.whole is None else self.whole
        return codes

    def _write_zeros(self, name: str, write: Callable[[], object]) -> object:
        """Run `write`, but undo it and raise if it has changed a code to anything but zero.

        Where a code has changed, the dependent first moment must be zero too.
        """
        whole = self if self.whole is None else self.whole
        before = whole.clone()
        dependent = whole.dependent() if whole.dependent else None
        result = write()
        changed = whole != before
        for codes in (whole, dependent):
            if codes is None or codes.shape != changed.shape:
                continue
            if (changed & (codes != 0)).any():
                whole.copy_(before)
                raise _refusal(name)
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def guard_codes(entry: dict[str, Any], layout: StateLayout) -> None:
    """Make an entry's scaled moments `Codes`, and link each second moment to its dependent."""
    for state, codec in layout.codecs:
        if state.key in entry and scale_key(state.key) in entry:
            if not isinstance(entry[state.key], Codes):
                entry[state.key] = entry[state.key].as_subclass(Codes)
            entry[state.key].is_packed = codec.storage.bits < 8
    for state, _ in layout.codecs:
        divisor = divisor_of(state)
        if divisor is None:
            continue
        first = entry.get(state.key)
        second = entry.get(divisor.key)
        if isinstance(second, Codes) and isinstance(first, Codes) and not first.is_floating_point():
            second.dependent = weakref.ref(first)


def plain(value: Any) -> Any:
    """Codes as an ordinary tensor on the same memory, and anything else as it is."""
    if not isinstance(value, Codes):
        return value
    with plain_tensors():
        return value.detach()


def _is_part(tensor: Tensor) -> bool:
    """Whether the tensor is a view of only part of a moment's codes.

    Codes that are copied into such a view would be read with scales that are not theirs.
    """
    whole = getattr(tensor, "whole", None)
    return whole is not None and whole.numel() != tensor.numel()


def _is_basic_index(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or isinstance(part, int | slice) for part in parts)


def _refusal(name: str) -> RuntimeError:
    return RuntimeError(  # an operator would swallow a TypeError's message
        f"{name} cannot work on this tensor: it holds a compact moment's codes, not its values. "
        "Read or edit moments inside `with optimizer.decoded_state(param) as state:`, or forget "
        "them with optimizer.reset_state()"
    )
