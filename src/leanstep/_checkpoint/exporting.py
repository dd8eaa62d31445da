"""State in the form that torch's own optimizers load."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint.groups import HEADER_KEYS
from leanstep._ir.rule import declared
from leanstep._options.plain import is_same, plain_options
from leanstep._schedule.control import INITIAL_COUNTERS
from leanstep._state.convert import decoded
from leanstep._state.params import STEP, ParamInfo

_ACT_ON_UPDATES = ("lr_ratio", "max_grad_norm", "max_grad_value", "rescale_grad", "loss_scale")


def exported_state(infos: Sequence[ParamInfo], state: Mapping[Tensor, Any]) -> dict[int, Any]:
    exported = {}
    for info in infos:
        entry = state.get(info.param)
        # torch takes missing state to mean that a parameter has yet to take its first step.
        if entry and int(entry[STEP]):
            own = decoded(info, entry, declared(info.rule))
            exported[info.index] = {STEP: exported_step(entry[STEP]), **own}
    return exported


def exported_step(count: Tensor) -> Tensor:
    """torch's multi-tensor steps take only floats."""
    return count.to("cpu", torch.float32 if count <= 2**24 else torch.float64)


def exported_groups(
    groups: Sequence[Mapping[str, Any]], ids: Sequence[list[Any]], not_in_torch: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """`not_in_torch` has leanstep's own options, each with the value at which it does nothing."""
    lost = [
        name
        for name in (*_ACT_ON_UPDATES, "bias_correction", "lazy", "ema_decay", "cautious_decay")
        if name in not_in_torch
        and any(
            not is_same(group.get(name, not_in_torch[name]), not_in_torch[name]) for group in groups
        )
    ]
    if lost:
        warnings.warn(
            f"torch's optimizers have no {', '.join(lost)}, so the run will go on without",
            stacklevel=3,
        )
    dropped = {*not_in_torch, *INITIAL_COUNTERS, *HEADER_KEYS, "params"}
    kept = ({key: value for key, value in group.items() if key not in dropped} for group in groups)
    return [
        copy.deepcopy(plain_options(group)) | {"params": own}
        for group, own in zip(kept, ids, strict=True)
    ]
