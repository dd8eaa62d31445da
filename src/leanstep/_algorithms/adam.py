"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, flag, is_on, read_adam_numbers
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import (
    Decaying,
    Moment,
    Rule,
    Step,
    Value,
    clamp,
    finite,
    maximum,
    minimum,
    select,
    sqrt,
)

EXP_AVG_SQ = Moment("exp_avg_sq", second=True, formats=(*Moment.formats, "factored"))
EXP_AVG = Moment("exp_avg", scaled_by=EXP_AVG_SQ)
# A maximum keeps the largest rounding error of `v` too, which in 4 bits would halve the steps.
MAX_EXP_AVG_SQ = Moment("max_exp_avg_sq", second=True, formats=("fp32", "bf16", "fp16", "int8"))
_AMSGRAD_EXP_AVG_SQ = replace(EXP_AVG_SQ, formats=(*MAX_EXP_AVG_SQ.formats, "factored"))
_AMSGRAD_EXP_AVG = replace(EXP_AVG, scaled_by=_AMSGRAD_EXP_AVG_SQ)
_AMSGRAD_MOMENTS = (_AMSGRAD_EXP_AVG, _AMSGRAD_EXP_AVG_SQ, MAX_EXP_AVG_SQ)


def adam_direction(
    step: Step,
    grad: Value,
    gain: Value | float,
    *,
    bias_correction: bool,
    amsgrad: bool = False,
    kept: Sequence[Value] = (),
    eps_hat: bool = False,
) -> Value:
    """Advance the moments and return `gain * m / (sqrt(v) + eps)`.

    `kept` has the factors of the two old moments, if those are not the betas.
    """
    beta1, beta2 = step["beta1"], step["beta2"]
    kept1, kept2 = kept or (beta1, beta2)
    first = _AMSGRAD_EXP_AVG if amsgrad else EXP_AVG
    second = _AMSGRAD_EXP_AVG_SQ if amsgrad else EXP_AVG_SQ
    m = step.moments[first] = kept1 * step.moments[first] + (1 - beta1) * grad
    v = step.moments[second] = kept2 * step.moments[second] + (1 - beta2) * grad * grad
    if amsgrad:
        v = step.moments[MAX_EXP_AVG_SQ] = maximum(v, step.moments[MAX_EXP_AVG_SQ])
    if step.is_estimated(second):
        v = v * _shortfall(step, grad, v)
    eps = step["eps"]
    limit = abs(gain * largest_step(beta1, beta2, step.count))
    if bias_correction:
        # Correcting the gain and eps, and not each m and v, saves work for every element.
        root_correction = sqrt(1 - beta2**step.count)
        gain = gain * root_correction / (1 - beta1**step.count)
        if not eps_hat:
            eps = eps * root_correction
    direction = gain * m / (sqrt(v) + eps)
    return clamp(direction, -limit, limit) if step.is_estimated(second) else direction


def _shortfall(step: Step, grad: Value, v: Value) -> Value:
    """The factor by which to raise an estimated `v` that a spike in its matrix has pushed down.

    This is Adafactor's clip of the update. The matrix's mean of `grad**2 / v_hat` is near 1 with an
    exact `v`. Ordinary runs stay below 2, and are left alone. Above that the factor grows quickly,
    until it brings the mean back to 1.2.
    """
    ratio = grad * grad / v
    mean = step.mean(finite(ratio), "matrix") * (1 - step["beta2"] ** step.count)
    return maximum(minimum(mean / 1.2, mean * mean / 4), 1)


def largest_step(beta1: Value, beta2: Value, count: Value) -> Value:
    """The most that `m / sqrt(v)` can be with an exact `v`. An estimated `v` sets no such limit."""
    terms = select(beta1**2 < beta2, beta2 / (beta2 - beta1**2), count)
    return maximum((1 - beta1) * sqrt(terms / (1 - beta2)), 1)


class AdamFamily(Decaying):
    @property
    def moments(self) -> tuple[Moment, ...]:
        return (EXP_AVG, EXP_AVG_SQ)

    def leave_estimate(self, step: Step) -> None:
        """Clamps `m` when an estimated `v` gives way to an exact one.

        Steps were bounded while `v` was estimated, and go on without the bound. So `m` keeps only
        as much as a bounded step used.
        """
        beta1, beta2 = step["beta1"], step["beta2"]
        count = step.count
        correction = maximum((1 - beta1**count) / sqrt(1 - beta2**count), 1)
        first, second, *_ = self.moments
        limit = sqrt(step.moments[second]) * (largest_step(beta1, beta2, count) * correction)
        step.moments[first] = clamp(step.moments[first], -limit, limit)


@dataclass(frozen=True)
class AdamRule(AdamFamily):
    is_l2: bool
    amsgrad: bool
    bias_correction: bool
    eps_hat: bool = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return _AMSGRAD_MOMENTS if self.amsgrad else (EXP_AVG, EXP_AVG_SQ)

    def update(self, step: Step) -> Value:
        grad = step.grad
        if self.is_l2:
            grad = grad + step["weight_decay"] * step.weight
        update = adam_direction(
            step,
            grad,
            step.lr,
            bias_correction=self.bias_correction,
            amsgrad=self.amsgrad,
            eps_hat=self.eps_hat,
        )
        return self.decayed(step, step.lr, update) - update


@register(
    Family(
        signature=frozenset({"betas", "eps", "amsgrad"}),
        switches=frozenset({"lazy", "bias_correction"}),
    ),
    replaces=[r"torch\.optim\.\w+\.Adam", r"torchao\.[\w.]+\._?Adam(8bit|4bit|Fp8)?"],
)
class Adam(Optimizer):
    """Adam, whose weight decay is an L2 term in the gradient. Arguments are those of `AdamW`.

    ``decoupled_weight_decay=True`` makes it AdamW, as in torch.
    """

    _neutral_options = {"bias_correction": True, "lazy": False, "eps_hat": False}  # noqa: RUF012
    _later_options = {"eps_hat": False}  # noqa: RUF012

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
        eps_hat: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "bias_correction": bias_correction,
            "lazy": lazy,
            "decoupled_weight_decay": decoupled_weight_decay,
            "eps_hat": eps_hat,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group)
        decoupled = flag(group, "decoupled_weight_decay")
        decays = is_on(numbers["weight_decay"])
        rule = AdamRule(
            decays=decays and decoupled,
            is_l2=decays and not decoupled,
            amsgrad=flag(group, "amsgrad"),
            bias_correction=flag(group, "bias_correction"),
            eps_hat=flag(group, "eps_hat"),
        )
        return rule, numbers


@register(
    replaces=[
        r"torch\.optim\.\w+\.AdamW",
        r"bitsandbytes\.optim\.\w+\.(Paged)?AdamW?(8bit|32bit)?",  # its Adam decays as AdamW does
        r"torchao\.[\w.]+\._?AdamW(8bit|4bit|Fp8)?",
        r"timm\.optim\.adamw\.AdamW(Legacy)?",
    ]
)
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
        eps_hat: Add ``eps`` to the root of ``v`` before its bias correction, as Keras does.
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
        eps_hat: bool = False,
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
            eps_hat=eps_hat,
            **options,
        )

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        # As in torch, AdamW stays AdamW after loading Adam's checkpoint.
        group["decoupled_weight_decay"] = True
        return super().read_rule(group)
