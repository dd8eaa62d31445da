"""Prodigy."""

import math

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
from leanstep._rules import prodigy
from leanstep._runtime.settings import Group, Hyperparameters


@register
class Prodigy(Optimizer):
    """AdamW that estimates its own step size ``d``, which every group shows as ``group["d"]``::

        d = max(d, d_coef * average(g . (w0 - w)) / sum(abs(average(g))))
        w = w * (1 - d * lr * weight_decay) - d * lr * m / (sqrt(v) + eps)

    Args:
        lr: Multiplies ``d``. Leave it at 1, under a schedule if you like.
        beta3: How much of the estimate's averages a step keeps. By default the root of ``beta2``.
        decouple: If false, the decay is an L2 term in the gradient.
        use_bias_correction: Correct the moments as Adam does.
        safeguard_warmup: Keep the low rates of a warm-up from inflating the estimate.
        d0: The first ``d``.
        d_coef: Multiplies the estimate.
        growth_rate: The most by which a step multiplies ``d``.
        fsdp_in_use: Accepted, and changes nothing: sums always cover all shards.
        slice_p: Estimate from every p-th element alone. Here that saves no memory.

    The other arguments are those of `AdamW`.

    Examples:
        >>> import torch, leanstep
        >>> w = torch.ones(4, requires_grad=True)
        >>> opt = leanstep.Prodigy([w])
        >>> for _ in range(200):
        ...     opt.zero_grad()
        ...     w.square().sum().backward()
        ...     opt.step()
        >>> bool(w.abs().max() < 0.01), opt.param_groups[0]["d"] > 0.01
        (True, True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own: Group = {"lr": lr, "betas": betas, "beta3": beta3, "eps": eps, "d0": d0}
        own |= {"weight_decay": weight_decay, "decouple": decouple, "d_coef": d_coef}
        own |= {"use_bias_correction": use_bias_correction, "safeguard_warmup": safeguard_warmup}
        own |= {"growth_rate": growth_rate, "fsdp_in_use": fsdp_in_use, "slice_p": slice_p}
        super().__init__(params, own | {"maximize": maximize}, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers, beta3, growth = read_adam_numbers(group), group["beta3"], group["growth_rate"]
        beta3 = math.sqrt(number(numbers["beta2"], "beta2")) if beta3 is None else beta3
        numbers |= {
            "beta3": number(beta3, "beta3", 0, 1),
            "d_coef": number(group["d_coef"], "d_coef", above=True),
            "growth_rate": growth if growth == math.inf else number(growth, "growth_rate", 1),
        }
        if type(group["slice_p"]) is not int or not 0 < group["slice_p"] < 2**31:
            raise ValueError(f"slice_p must be a positive integer, not {group['slice_p']!r}")
        decoupled, decays = flag(group, "decouple"), is_on(numbers["weight_decay"])
        rule = prodigy.Prodigy(
            d0=number(group["d0"], "d0", above=True),
            has_momentum=is_on(numbers["beta1"]),
            is_l2=decays and not decoupled,
            bias_correction=flag(group, "use_bias_correction"),
            safeguards_warmup=flag(group, "safeguard_warmup"),
            sample_every=group["slice_p"],
            decays=decays and decoupled,
        )
        return rule, numbers
