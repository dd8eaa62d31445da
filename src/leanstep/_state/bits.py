"""Wide floats that are saved as integers with the same bits.

Some trainers shrink a checkpoint by casting all fp32 state to fp16, which would destroy scales,
factors and averages. They leave integers alone. Moments that torch has too are saved as torch
saves them.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._formats.layout import scale_key
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._state.params import STEP
from leanstep._torch.private import make_dtensor

INTEGER_OF = {torch.float32: torch.int32, torch.float64: torch.int64}
FLOAT_OF = {integer: wide for wide, integer in INTEGER_OF.items()}
_TORCHS_KEYS = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"})
_SAVED_AS_THEY_ARE = _TORCHS_KEYS | {STEP, ROUNDING_ID, *RESIDUAL_KEYS}
_SCALES_OF_TORCHS = frozenset(map(scale_key, _TORCHS_KEYS))


def may_have_bits(entry: Mapping[str, Any]) -> bool:
    """Whether any of an entry's tensors could be saved as integers. It is quick to tell."""
    return not entry.keys() <= _SAVED_AS_THEY_ARE


def as_integers(entry: Mapping[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """The entry as it is saved, on the same memory. `declared` are the keys of its rule's state."""
    return _viewed(entry, declared, INTEGER_OF)


def as_floats(entry: Mapping[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """The reverse of `as_integers`. An entry that holds floats already stays as it is."""
    return _viewed(entry, declared, FLOAT_OF)


def _viewed(
    entry: Mapping[str, Any], declared: Collection[str], dtypes: Mapping[torch.dtype, torch.dtype]
) -> dict[str, Any]:
    viewed = dict(entry)
    for key in entry.keys() - _SAVED_AS_THEY_ARE:
        value = entry[key]
        # A scale counts even if the rule has stopped using its codes.
        is_ours = key in declared or key in _SCALES_OF_TORCHS
        if is_ours and _can_view(value) and value.dtype in dtypes:
            viewed[key] = _view(value, dtypes[value.dtype])
    return viewed


def _can_view(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _view(tensor: Any, dtype: torch.dtype) -> Tensor:
    local = local_part(tensor).detach().resolve_neg().view(dtype)
    if not is_dtensor(tensor):
        return local
    return make_dtensor(local, tensor.device_mesh, tensor.placements, tensor.shape)  # type: ignore[no-any-return]
