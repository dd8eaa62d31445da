"""Zeros that cost nothing until they are written."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros on the host. They are numpy's, to which the system gives memory only on a write."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(tuple(shape))
