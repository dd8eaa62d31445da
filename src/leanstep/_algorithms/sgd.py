"""SGD with momentum, as torch defines it."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import flag, is_on, read_decay, scheduled
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import Moment, Rule, Step, Value, select

MOMENTUM_BUFFER = Moment("momentum_buffer")


@dataclass(frozen=True)
class SGDRule(Rule):
    decays: bool
    has_momentum: bool
    dampens: bool
    nesterov: bool

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (MOMENTUM_BUFFER,) if self.has_momentum else ()

    @property
    def rests_without_gradient(self) -> bool:
        return not (self.decays or self.has_momentum)

    def update(self, step: Step) -> Value:
        direction = step.grad
        if self.decays:
            direction = direction + step["weight_decay"] * step.weight
        if self.has_momentum:
            push = direction
            if self.dampens:
                push = push * select(step.count == 1, 1, 1 - step["dampening"])
            velocity = step["momentum"] * step.moments[MOMENTUM_BUFFER] + push
            step.moments[MOMENTUM_BUFFER] = velocity
            direction = direction + step["momentum"] * velocity if self.nesterov else velocity
        return step.weight - step.lr * direction


@register(
    Family(
        signature=frozenset({"momentum", "dampening", "nesterov"}),
        bitsandbytes_moments=(MOMENTUM_BUFFER.key,),
    ),
    replaces=[r"torch\.optim\.\w+\.SGD", r"bitsandbytes\.optim\.\w+\.(Paged)?SGD(8bit|32bit)?"],
)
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
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_decay(group) | {
            "momentum": scheduled(group["momentum"], "momentum", "momentum value"),
            "dampening": scheduled(group["dampening"], "dampening", "dampening value", -math.inf),
        }
        rule = SGDRule(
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
        """Leave out the step counts, which torch's SGD lacks, and entries with nothing else."""
        entries = {}
        for param_id, entry in state.items():
            without_step = {key: value for key, value in entry.items() if key != "step"}
            if without_step:
                entries[param_id] = without_step
        return super()._for_torch(entries, saved, ids)
