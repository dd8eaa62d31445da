"""Adam and AdamW."""

from typing import Literal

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
    read_adam_numbers,
)
from leanstep._optimizers.registry import register
from leanstep._rules import adam
from leanstep._runtime.settings import Group, Hyperparameters


@register
class Adam(Optimizer):
    """Adam, whose weight decay is an L2 term in the gradient. Arguments are those of `AdamW`.

    ``decoupled_weight_decay=True`` makes it AdamW, as in torch.
    """

    _neutral_options = {"bias_correction": True, "lazy": False}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        bias_correction: bool = True,
        lazy: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "bias_correction": bias_correction,
            "lazy": lazy,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, own, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group)
        decoupled, decays = flag(group, "decoupled_weight_decay"), is_on(numbers["weight_decay"])
        rule = adam.Adam(
            decays=decays and decoupled,
            is_l2=decays and not decoupled,
            amsgrad=flag(group, "amsgrad"),
            bias_correction=flag(group, "bias_correction"),
        )
        return rule, numbers


@register
class AdamW(Adam):
    """Adam with decoupled weight decay::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w * (1 - lr * weight_decay) - lr * m_hat / (sqrt(v_hat) + eps)

    where ``m_hat = m / (1 - beta1**t)`` and ``v_hat = v / (1 - beta2**t)``.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: How much of each moment a step keeps.
        eps: Added to the denominator.
        weight_decay: The share of a weight that a step at ``lr=1`` removes.
        amsgrad: Divide by the largest ``v`` so far.
        maximize: Climb the gradient.
        bias_correction: If false, ``m_hat = m`` and ``v_hat = v``.
        lazy: With a sparse gradient, touch only the rows that it holds.
        decoupled_weight_decay: Accepted so that `defaults` can be passed back.
        options: See `Options`.

    Examples:
        >>> import torch, leanstep
        >>> model = torch.nn.Linear(256, 256, bias=False, dtype=torch.bfloat16)
        >>> opt = leanstep.AdamW(model.parameters(), moments="int8", master_bits=24)
        >>> model(torch.ones(256, dtype=torch.bfloat16)).sum().backward()
        >>> opt.step()
        >>> round(opt.memory().bytes_per_parameter, 2)
        3.06
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        bias_correction: bool = True,
        lazy: bool = False,
        decoupled_weight_decay: Literal[True] = True,
        **options: Unpack[Options],
    ) -> None:
        if decoupled_weight_decay is not True:
            raise ValueError("AdamW's decoupled_weight_decay must be True; for L2 decay use Adam")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            bias_correction=bias_correction,
            lazy=lazy,
            decoupled_weight_decay=True,
            **options,
        )

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        # As in torch, AdamW stays AdamW after loading Adam's checkpoint.
        group["decoupled_weight_decay"] = True
        return super().read_rule(group)
