"""The values of options as plain Python, which can be compared, and saved for `weights_only`."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

ATOMS = frozenset({type(None), bool, int, float, str})
"""The types whose values are plain already, and cannot change in place."""


def plain_value(value: Any) -> Any:
    """A config library's or numpy's value as Python's own, which `weights_only` can load."""
    if isinstance(value, Enum):
        return plain_value(value.value)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, Mapping):
        return {plain_value(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        items = map(plain_value, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return value


def plain_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a group with the `plain_value` of everything but its parameters."""
    return {
        key: value if key == "params" or type(value) in ATOMS else plain_value(value)
        for key, value in group.items()
    }


def named_dtype(value: Any) -> Any:
    """The dtype that "fp32", "float32" or "torch.float32" stands for; other values stay."""
    if not isinstance(value, str):
        return value
    name = value.lower().removeprefix("torch.").replace("fp", "float").replace("bf16", "bfloat16")
    dtype = vars(torch).get(name)
    return dtype if isinstance(dtype, torch.dtype) else value


def is_same(first: Any, second: Any) -> bool:
    """Whether two values of an option mean the same."""
    return first is second or bool(_meaning(first) == _meaning(second))


def _meaning(value: Any) -> Any:
    """An option's value in a form to compare. A sequence of equal items counts as that item."""
    value = value.tolist() if isinstance(value, Tensor) else plain_value(value)
    if not isinstance(value, list | tuple):
        return value
    items = [_meaning(item) for item in value]
    if items and all(item == items[0] for item in items):
        return items[0]
    return items
