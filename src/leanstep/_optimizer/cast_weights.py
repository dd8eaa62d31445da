"""`cast_weights`, and what the launcher needs of it."""

from typing import Any

import torch
from torch import nn

from leanstep._casting.refusals import refuse_unsupported
from leanstep._casting.survey import Survey, Verdict
from leanstep._optimizer.base import Optimizer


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
    """Finds out which of an optimizer's weights could be cast, and changes nothing.

    Make it before a backward pass, and call `finish` after it.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._survey = Survey()
        for group in optimizer.param_groups:
            self._survey.watch(param for param in group["params"] if param.requires_grad)

    def finish(self, optimizer: Optimizer) -> set[torch.Tensor]:
        """Stop watching, and return the weights. There are none if casting would be refused."""
        verdicts = self._survey.verdicts
        rounded = {param for param, verdict in verdicts.items() if verdict is Verdict.ROUNDED}
        self._survey.unwatch(verdicts)
        try:
            refuse_unsupported(optimizer)
        except ValueError:
            return set()
        return rounded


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
