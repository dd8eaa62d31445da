"""LAMB (You et al., 2020): Adam's direction, scaled by a trust ratio for each tensor."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._algorithms.adam import AdamFamily, adam_direction
from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, flag, is_on, number, read_adam_numbers
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import Rule, Step, Value, minimum, select


@dataclass(frozen=True)
class LambRule(AdamFamily):
    adapts: bool
    bias_correction: bool

    def update(self, step: Step) -> Value:
        direction = adam_direction(step, step.grad, 1.0, bias_correction=self.bias_correction)
        direction = self.with_decay(step, direction)
        lr = step.lr
        if self.adapts:
            weight_norm = minimum(step.norm(step.weight), step["max_weight_norm"])
            direction_norm = step.norm(direction)
            defined = (weight_norm > 0) & (direction_norm > 0)
            lr = lr * select(defined, weight_norm / direction_norm, 1)
        return step.weight - lr * direction


# bitsandbytes' LAMB follows another formula, and so is not replaced.
@register(Family(signature=frozenset({"betas", "eps", "max_weight_norm", "always_adapt"})))
class Lamb(Optimizer):
    """Adam's direction, with each tensor's step sized by its own norm::

        u = m_hat / (sqrt(v_hat) + eps) + weight_decay * w
        r = min(norm(w), max_weight_norm) / norm(u)     # 1 if either norm is 0
        w = w - lr * r * u

    Args:
        max_weight_norm: Caps the weight's norm in the trust ratio. 0 sets the ratio to 1.
        always_adapt: If false, a group without weight decay has a ratio of 1.

    The other arguments are those of `AdamW`.

    Examples:
        >>> import torch, leanstep
        >>> w = torch.full((4,), 10.0, requires_grad=True)
        >>> opt = leanstep.Lamb([w], lr=0.1)
        >>> w.sum().backward()
        >>> opt.step()
        >>> round(w[0].item(), 4)
        9.0
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        bias_correction: bool = True,
        max_weight_norm: float | None = None,
        always_adapt: bool = True,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "max_weight_norm": max_weight_norm,
            "always_adapt": always_adapt,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group)
        if group["max_weight_norm"] in (None, math.inf):
            cap = math.inf
        else:
            cap = number(group["max_weight_norm"], "max_weight_norm")
        decays = is_on(numbers["weight_decay"])
        rule = LambRule(
            decays=decays,
            adapts=(flag(group, "always_adapt") or decays) and cap > 0,
            bias_correction=flag(group, "bias_correction"),
        )
        return rule, numbers | {"max_weight_norm": cap}
