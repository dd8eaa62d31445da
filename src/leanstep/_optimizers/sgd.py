"""SGD with momentum."""

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._ir.rule import Rule
from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.options import Options, flag, is_on, read_decay, scheduled
from leanstep._optimizers.registry import register
from leanstep._rules import sgd
from leanstep._runtime.settings import Group, Hyperparameters


@register
class SGD(Optimizer):
    """Stochastic gradient descent::

        d = g + weight_decay * w
        u = momentum * u + (1 - dampening) * d     # u = d in the first step
        w = w - lr * (d + momentum * u if nesterov else u)

    Arguments are those of ``torch.optim.SGD``, and `Options`.

    Examples:
        >>> import torch, leanstep
        >>> a, b = (torch.zeros(1, requires_grad=True) for _ in range(2))
        >>> opt = leanstep.SGD([a, b], lr=1.0, momentum=0.9, lr_ratio=[1.0, 0.5])
        >>> (a + b).backward()
        >>> opt.step()
        >>> a.item(), b.item()
        (-1.0, -0.5)
    """

    _neutral_options = {"capturable": False}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, own, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_decay(group) | {
            "momentum": scheduled(group["momentum"], "momentum", "momentum value"),
            "dampening": scheduled(group["dampening"], "dampening", "dampening value", -math.inf),
        }
        rule = sgd.SGD(
            decays=is_on(numbers["weight_decay"]),
            has_momentum=is_on(numbers["momentum"]),
            dampens=is_on(numbers["dampening"]),
            nesterov=flag(group, "nesterov"),
        )
        if rule.nesterov and (rule.dampens or not rule.has_momentum):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        return rule, numbers

    def _for_torch(
        self, state: dict[Any, Any], saved: list[Group], ids: list[list[Any]]
    ) -> dict[str, Any]:
        """torch's SGD counts no steps."""
        entries = {key: {k: x for k, x in own.items() if k != "step"} for key, own in state.items()}
        return super()._for_torch({key: own for key, own in entries.items() if own}, saved, ids)
