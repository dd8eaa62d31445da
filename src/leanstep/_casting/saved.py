"""A cast weight's state is saved as that of an fp32 weight, since the model saves all its bits.

So a checkpoint has the same tensors whether its weights were cast or not, and loads either way.
"""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from leanstep._casting.weight import CastWeight
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._state.params import ParamInfo


def as_of_fp32_weight(info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
    """The entry to save, without the keys that it has only because its weight is cast."""
    if not isinstance(info.param, CastWeight):
        return entry
    has_rounded_state = any(codec.stochastic for _, codec in info.layout.state.codecs)
    return _without(entry, RESIDUAL_KEYS if has_rounded_state else (*RESIDUAL_KEYS, ROUNDING_ID))


def without_master_bits(state: Mapping[Any, Any], cast: Container[Tensor]) -> dict[Any, Any]:
    """The state for a copy of the optimizer, whose `cast` weights are copied in fp32."""
    return {
        key: _without(entry, RESIDUAL_KEYS) if key in cast else entry
        for key, entry in state.items()
    }


def _without(entry: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in keys}
