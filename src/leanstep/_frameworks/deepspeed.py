"""DeepSpeed, which joins each group into one flat tensor and steps one group at a time."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._frameworks import stack
from leanstep._ir.rule import rule_name
from leanstep._ir.state import FACTORED

if TYPE_CHECKING:
    from leanstep._schedule.rounds import Rounds
    from leanstep._state.params import ParamInfo
    from leanstep._step.settings import Settings

NAME = "DeepSpeed"
_FLATTENING_MODULES = (
    "deepspeed.runtime.zero.",
    "deepspeed.runtime.bf16_optimizer",
    "deepspeed.runtime.fp16.fused_optimizer",
)


def has_flattened(params: Sequence[Tensor]) -> bool:
    """Whether these are DeepSpeed's flat pieces. Only those of stage 3 carry a mark."""
    if "deepspeed" not in sys.modules:
        return False
    has_mark = any(hasattr(param, "ds_shape") for param in params)
    return has_mark or stack.is_running(_FLATTENING_MODULES)


def whole_shape(param: Tensor) -> Sequence[int]:
    """The shape that a parameter has in the forward pass. Stage 3 leaves it empty otherwise."""
    return getattr(param, "ds_shape", param.shape)


def refuse_piece(settings: Settings, info: ParamInfo, rounds: Rounds) -> None:
    """Raise for any option that would be wrong on a flat piece, even on a single rank."""
    step, config = settings.step, info.config
    needs_whole_tensors = (
        rounds.tensor_sums or rounds.needs_all_tensors or info.rule_depends_on_shape
    )
    refused = {
        "loss_scale: set fp16 in its configuration": step.loss_scale,
        "max_grad_norm: set gradient_clipping in its configuration": step.clip_scope is not None,
        "skip_nonfinite": step.checks,
        "a factored moment": FACTORED in config.moments,
        "ema_decay": config.observer,
        "accum_dtype: set grad_accum_dtype in its configuration": config.accum_dtype,
        f"{rule_name(info.rule)}, which needs whole tensors": needs_whole_tensors,
        # It shows the optimizer one group at a time, so the groups' counts would be mixed up.
        f"{rule_name(info.rule)}, which counts steps by group": settings.has_group_state,
    }
    for what, is_used in refused.items():
        if is_used:
            raise ValueError(
                f"{NAME} gives the optimizer flat pieces of whole groups, so it cannot use {what}"
            )
