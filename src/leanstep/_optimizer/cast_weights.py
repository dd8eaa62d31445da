"""`cast_weights`, and what the launcher needs of it."""

from typing import Any

import torch
from torch import nn

from leanstep._casting.survey import Survey, Verdict
from leanstep._optimizer.base import Optimizer

_BYTES_IN_FP32 = 4 + 2 + 4
"""An fp32 weight, autocast's copy of it, and its gradient."""


def cast_weights(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Keep in bf16 the fp32 weights that bf16 autocast would round at every pass.

    Their other bits become the optimizer's master bits, and their gradients are in bf16. The
    script goes on reading, writing, copying and saving their fp32 values. The first backward pass
    shows which weights these are, and they are cast after it.

    Args:
        model: The model, in fp32.
        optimizer: One of leanstep's optimizers, with the model's parameters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    _unwrapped(optimizer)._casting.start(model)


def cast_weights_of(optimizer: torch.optim.Optimizer) -> None:
    """`cast_weights` for a caller without the model, which is found at its first forward pass."""
    _unwrapped(optimizer)._casting.start(None)


class CastEstimate:
    """Finds out what casting an optimizer's weights would save, and changes nothing.

    Make it before a backward pass, and call `finish` after it.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._survey = Survey()
        self._master_bits: dict[torch.Tensor, int] = {}
        for group in optimizer.param_groups:
            self._survey.watch(group["params"])
            self._master_bits |= dict.fromkeys(group["params"], group["master_bits"])

    def finish(self) -> int:
        """Stop watching, and return the bytes. They are 0 if bf16 autocast rounded no weight."""
        saved = 0
        for param, verdict in self._survey.verdicts.items():
            if verdict is Verdict.ROUNDED:
                bytes_when_cast = self._master_bits[param] // 8 + 2
                saved += param.numel() * (_BYTES_IN_FP32 - bytes_when_cast)
        self._survey.unwatch(self._survey.verdicts)
        self._master_bits.clear()
        return saved


def _unwrapped(optimizer: Any) -> Optimizer:
    """leanstep's optimizer, which Accelerate, Lightning or ZeRO may have wrapped."""
    inner = optimizer
    while inner is not None and not isinstance(inner, Optimizer):
        inner = getattr(inner, "optimizer", None) or getattr(inner, "optim", None)
    if inner is None:
        raise TypeError(
            "only leanstep's optimizers can keep a cast weight's other bits, and not "
            f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        )
    return inner
