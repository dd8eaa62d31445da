"""Runs the gradient clip of a Hugging Face ``Trainer`` inside the fused step.

That spares a pass that rewrites every gradient, and the rounding of 16-bit gradients in it.
"""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leanstep._algorithms.qadam.optimizer import QAdam
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.core import LentClip
from leanstep._torch.private import flattened_by, has_step_hooks, is_called_by_stock_trainer

_SMALLEST_LIMIT = 0.01  # torch adds 1e-6 to the norm, which would show below this
_PLAIN_HOSTS = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP")
_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


class FusedClip:
    """Takes the place of the ``clip_grad_norm_`` of the trainer's accelerator."""

    def __init__(self, trainer: Any, optimizer: Optimizer) -> None:
        accelerator = trainer.accelerator
        clip = accelerator.clip_grad_norm_
        self._clip: Any = clip._clip if isinstance(clip, FusedClip) else clip
        self._trainer, self._optimizer = weakref.proxy(trainer), weakref.ref(optimizer)
        accelerator.clip_grad_norm_ = self

    def __call__(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        optimizer = self._optimizer()
        if not (optimizer and norm_type == 2 and self._is_same(optimizer, params, max_norm)):
            return self._clip(params, max_norm, norm_type)
        self._trainer.accelerator.unscale_gradients()
        # Trainer reads the norm only after the step, to log it.
        norm = torch.full((), math.nan, device=params[0].device)
        optimizer._lent_clip = LentClip(max_norm, norm)
        return norm

    def _is_same(self, optimizer: Optimizer, params: list[Tensor], max_norm: float) -> bool:
        trainer, groups = self._trainer, optimizer.param_groups
        own = [param for group in groups for param in group["params"]]
        is_seen = has_step_hooks(optimizer) or any(
            not getattr(type(callback), event).__module__.startswith("transformers.")
            for callback in trainer.callback_handler.callbacks
            for event in _EVENTS
        )
        return (
            max_norm >= _SMALLEST_LIMIT
            and not is_seen
            and is_called_by_stock_trainer(trainer)
            and getattr(trainer.optimizer, "optimizer", None) is optimizer
            and trainer.accelerator.distributed_type.value in _PLAIN_HOSTS
            and not (flattened_by(own[:1]) or isinstance(optimizer, QAdam))
            and not (optimizer._in_backward or optimizer._partition.is_partial)
            and all(x["max_grad_norm"] is x["max_grad_value"] is None for x in groups)
            and groups[0]["clip_scope"] == "global"
            and _with_gradients(params) == _with_gradients(own)
        )


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.grad is not None}
