"""`cast_weights`, and what the launcher needs of it."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from leanstep._casting.refusals import refuse_unsupported
from leanstep._casting.survey import Verdict, can_be_cast, judge
from leanstep._optimizer.base import Optimizer
from leanstep._torch.devices import is_capturing
from leanstep._torch.hooks import remove_hooks
from leanstep._torch.private import never_traced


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

    Make it before a backward pass, and call `finish` after it. It knows the weights only by their
    ids, so that it keeps none alive that sharding has replaced.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._verdicts: dict[int, Verdict] = {}
        self._hooks = [
            param.register_hook(unserializable_hook(partial(_look, self._verdicts, id(param))))
            for group in optimizer.param_groups
            for param in group["params"]
            if param.requires_grad and can_be_cast(param)
        ]
        weakref.finalize(self, remove_hooks, self._hooks)

    def finish(self, optimizer: Optimizer) -> set[Tensor]:
        """Stop watching, and return the weights. There are none if casting would be refused."""
        remove_hooks(self._hooks)
        try:
            refuse_unsupported(optimizer)
        except ValueError:
            return set()
        params = (param for group in optimizer.param_groups for param in group["params"])
        return {param for param in params if self._verdicts.get(id(param)) is Verdict.ROUNDED}


@never_traced
def _look(verdicts: dict[int, Verdict], key: int, grad: Tensor | None) -> None:
    if key not in verdicts and grad is not None and not is_capturing(grad.device):
        verdicts[key] = judge(grad)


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
