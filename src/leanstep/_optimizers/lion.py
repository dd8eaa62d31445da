"""Lion."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._ir.rule import Rule
from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.options import Betas, Options, is_on, read_betas, read_decay
from leanstep._optimizers.registry import register
from leanstep._rules import lion
from leanstep._runtime.settings import Group, Hyperparameters


@register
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
        own = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, own, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_betas(group) | read_decay(group)
        return lion.Lion(decays=is_on(numbers["weight_decay"])), numbers
