"""bitsandbytes' registry of options for single parameters, and the checkpoints of its rules."""

import sys
from collections.abc import Iterator
from typing import Any

from leanstep._checkpoint.foreign import quantized_adam
from leanstep._checkpoint.identity import FAMILIES, Family
from leanstep._launcher.errors import refusal


def overridden_bits() -> dict[int, int]:
    """The bits that were registered for single parameters' state, by the parameters' ids.

    StableEmbedding registers 32. Raises for an override that would change the steps.
    """
    bits = {}
    for param_id, config in _overrides():
        others = config.keys() - {"optim_bits", "min_8bit_size", "is_paged"}
        if others:
            raise refusal(
                f"the script overrides {min(others)} through bitsandbytes' GlobalOptimManager; "
                "leanstep takes that from a parameter group"
            )
        if "optim_bits" in config:
            bits[param_id] = config["optim_bits"]
    return bits


def _overrides() -> Iterator[tuple[int, dict[str, Any]]]:
    module = sys.modules.get("bitsandbytes.optim")
    if module:
        manager = module.GlobalOptimManager.get_instance()
        yield from manager.pid2config.items()
        for owner, name, config in manager.module_weight_config_triple:
            yield id(getattr(owner, name)), config


def read_checkpoint(optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any] | None:
    """A hook before loading. bitsandbytes' files do not name their rule, but the script has."""
    keys = FAMILIES.get(type(optimizer).__name__.lower(), Family()).bitsandbytes_moments
    return quantized_adam.from_bitsandbytes(state_dict, keys, optimizer.defaults) if keys else None
