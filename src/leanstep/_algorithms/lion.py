"""Lion (Chen et al., 2023): step along the sign of a blend of momentum and gradient."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, is_on, read_betas, read_decay
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import Decaying, Moment, Rule, Step, Value, select

EXP_AVG = Moment("exp_avg")


@dataclass(frozen=True)
class LionRule(Decaying):
    moments = (EXP_AVG,)

    def update(self, step: Step) -> Value:
        beta1, beta2 = step["beta1"], step["beta2"]
        m = step.moments[EXP_AVG]
        blend = beta1 * m + (1 - beta1) * step.grad
        step.moments[EXP_AVG] = beta2 * m + (1 - beta2) * step.grad
        sign = select(blend > 0, 1, select(blend < 0, -1, blend))
        return self.decayed(step, step.lr, sign) - step.lr * sign


@register(
    # Many of torch's optimizers have betas as Lion has, but all of those have eps too.
    Family(
        signature=frozenset({"betas"}),
        never_has=frozenset({"eps"}),
        bitsandbytes_moments=(EXP_AVG.key,),
    ),
    replaces=[
        r"bitsandbytes\.optim\.\w+\.(Paged)?Lion(8bit|32bit)?",
        r"timm\.optim\.lion\.Lion",
    ],
)
class Lion(Optimizer):
    """Steps by the sign of a blend of momentum and gradient, and keeps one moment::

        w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    The arguments are those of `AdamW`.

    Examples:
        >>> import torch, leanstep
        >>> w = torch.zeros(2, requires_grad=True)
        >>> opt = leanstep.Lion([w], lr=0.5)
        >>> w.grad = torch.tensor([3.0, -0.01])
        >>> opt.step()
        >>> w.tolist()
        [-0.5, 0.5]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_betas(group) | read_decay(group)
        return LionRule(decays=is_on(numbers["weight_decay"])), numbers
