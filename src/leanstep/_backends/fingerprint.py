"""Tells, cheaply enough for every step, whether tensors are still of the kinds that were checked.

A fingerprint is a 64-bit digest of all that decides whether a kernel can take a tensor: dtype,
device, layout, shape, strides, and whether it has its memory. It leaves out values and address.
"""

from __future__ import annotations

import importlib
import warnings
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._backends.base import Integers, UnavailableError
from leanstep._torch.private import sparse_parts
from leanstep._torch.tensors import address_of, why_unreadable

if TYPE_CHECKING:
    from leanstep._backends.cpu.fingerprint import CompiledLoop


def fingerprint(objects: list[Any]) -> Integers:
    """Return two rows: each object's fingerprint, and its address if it is a dense tensor.

    Both are 0 for None. The compiled loop handles what it can, and Python handles the rest.
    """
    result = np.zeros((2, len(objects)), dtype=np.int64)
    loop = compiled_loop()
    if loop is None:
        remaining = [place for place, item in enumerate(objects) if item is not None]
        if any(isinstance(item, Tensor) and item.is_cuda for item in objects):
            _tell_of_missing_llvmlite()
    else:
        declined_count = loop(objects, result)
        if not declined_count:
            return result
        remaining = np.flatnonzero(result[0] == loop.DECLINED).tolist()
    for place in remaining:
        item = objects[place]
        is_dense = isinstance(item, Tensor) and not (is_lazy(item) or why_unreadable(item))
        if is_dense and loop and _is_plain(item) and loop.admit(item):
            return fingerprint(objects)  # the loop has just learnt to handle this kind of tensor
        address = address_of(item) if is_dense else 0
        result[:, place] = hash(repr(_kind(item))), address
    return result


def _is_plain(tensor: Tensor) -> bool:
    return (tensor.is_cpu or tensor.is_cuda) and not (tensor.is_conj() or tensor.is_neg())


def _kind(item: object) -> tuple[object, ...]:
    """The facts from which Python computes an object's fingerprint."""
    if not isinstance(item, Tensor):
        return (type(item),)
    if is_lazy(item) or item.is_nested:
        return type(item), item.is_nested
    kind = item.dtype, item.device, item.shape
    if item.is_sparse:
        return *kind, item.sparse_dim(), why_unreadable(sparse_parts(item)[1])
    if reason := why_unreadable(item):
        return *kind, reason
    return *kind, (item.stride(), item.is_conj(), item.is_neg())


@cache
def compiled_loop() -> CompiledLoop | None:
    try:
        from leanstep._backends.cpu.fingerprint import CompiledLoop

        return CompiledLoop()
    except (ImportError, OSError):
        return None  # llvmlite is missing; choosing the CPU's back end warns of that
    except UnavailableError as error:
        _warn_of_slow_checks(error)
        return None


@cache  # so that a process is told once
def _tell_of_missing_llvmlite() -> None:
    """Warn if llvmlite is missing. A GPU's back end does not need it, and so would not warn."""
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        _warn_of_slow_checks(f"llvmlite cannot be loaded ({error})")


def _warn_of_slow_checks(reason: object) -> None:
    warnings.warn(
        f"leanstep checks tensors from Python, which slows steps on many small ones: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
