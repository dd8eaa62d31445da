"""StableAdamW (Wortsman et al., 2023)."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._algorithms.adam import EXP_AVG_SQ, AdamFamily, adam_direction
from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, flag, is_on, number, read_adam_numbers
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import Rule, Step, Value, finite, maximum, sqrt


@dataclass(frozen=True)
class StableAdamWRule(AdamFamily):
    """A tensor's rate falls when its gradient outgrows the second moment."""

    def update(self, step: Step) -> Value:
        direction = adam_direction(step, step.grad, 1.0, bias_correction=True)
        v_hat = step.moments[EXP_AVG_SQ] * (1 / (1 - step["beta2"] ** step.count))
        mean = step.mean(finite(step.grad**2 / maximum(v_hat, step["eps"] ** 2)))
        rate = step.lr / maximum(sqrt(mean), 1)
        return self.decayed(step, rate, direction) - rate * direction


@register(Family(signature=frozenset({"betas", "decouple_lr"})))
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
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            "eps": eps,
            "decouple_lr": decouple_lr,
            "max_lr": max_lr,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group)
        if flag(group, "decouple_lr"):
            max_lr = number(group["max_lr"], "max_lr", above=True)
            numbers["weight_decay"] = number(numbers["weight_decay"], "weight_decay") / max_lr
        return StableAdamWRule(decays=is_on(numbers["weight_decay"])), numbers
