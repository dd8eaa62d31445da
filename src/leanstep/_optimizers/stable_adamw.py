"""StableAdamW."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._ir.rule import Rule
from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.options import (
    Betas,
    Options,
    flag,
    is_on,
    number,
    read_adam_numbers,
)
from leanstep._optimizers.registry import register
from leanstep._rules import adam
from leanstep._runtime.settings import Group, Hyperparameters


@register
class StableAdamW(Optimizer):
    """AdamW whose rate falls, for each tensor, when the gradient outgrows the second moment::

        a = lr / max(1, sqrt(mean(g**2 / max(v_hat, eps**2))))
        w = w * (1 - a * weight_decay) - a * m_hat / (sqrt(v_hat) + eps)

    Args:
        decouple_lr: Divide the decay by ``max_lr``, so that only the schedule's shape scales it.
        max_lr: By default ``lr``.

    The other arguments are those of `AdamW`, in the order of ``optimi.StableAdamW``.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if decouple_lr and max_lr is None:
            max_lr = number(lr, "learning rate")
        own: Group = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "eps": eps}
        own |= {"decouple_lr": decouple_lr, "max_lr": max_lr, "maximize": maximize}
        super().__init__(params, own, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group)
        if flag(group, "decouple_lr"):
            largest = number(group["max_lr"], "max_lr", above=True)
            numbers["weight_decay"] = number(numbers["weight_decay"], "weight_decay") / largest
        return adam.StableAdamW(decays=is_on(numbers["weight_decay"])), numbers
