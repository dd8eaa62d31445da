"""Prodigy (Mishchenko and Defazio, 2024): Adam, with a step size `d` that it estimates."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, flag, is_on, number, read_adam_numbers
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import (
    Decaying,
    Moment,
    Rule,
    State,
    Step,
    Value,
    finite,
    maximum,
    minimum,
    select,
    sqrt,
)

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
EXP_AVG = Moment("exp_avg", scaled_by=EXP_AVG_SQ)
GRADIENT_SUM = Moment("s", formats=("fp32", "bf16", "fp16", "int8"))  # int4 would be all noise
START = State("p0", first="weight", formats=("weight",))
NUMERATOR = State("d_numerator", per="step")
DENOMINATOR = State("d_denom", per="step")
STEPS = State("k", per="step", first=0)


@dataclass(frozen=True)
class ProdigyRule(Decaying):
    d0: float
    has_momentum: bool
    is_l2: bool
    bias_correction: bool
    safeguards_warmup: bool
    sample_every: int = 1

    @property
    def moments(self) -> tuple[Moment, ...]:
        if self.has_momentum:
            return (EXP_AVG, EXP_AVG_SQ, GRADIENT_SUM)
        return (EXP_AVG_SQ, GRADIENT_SUM)

    @property
    def state(self) -> tuple[State, ...]:
        return (self._d, self._d_max, self._d_hat, NUMERATOR, DENOMINATOR, STEPS, START)

    @property
    def _d(self) -> State:
        return State("d", per="step", first=self.d0)

    @property
    def _d_max(self) -> State:
        return State("d_max", per="step", first=self.d0)

    @property
    def _d_hat(self) -> State:
        return State("d_hat", per="step", first=self.d0)

    def update(self, step: Step) -> Value:
        moments = step.moments
        d = step.state[self._d]
        count = step.state[STEPS] + 1
        grad = step.grad
        if self.is_l2:
            grad = grad + step["weight_decay"] * step.weight
        rate = d * step.lr
        is_moving = step.lr > 0
        if self.bias_correction:
            rate = rate * sqrt(1 - step["beta2"] ** count) / (1 - step["beta1"] ** count)
        # A warm-up begins at a rate of zero. All averages then stand still.
        beta1 = select(is_moving, step["beta1"], 1)
        beta2 = select(is_moving, step["beta2"], 1)
        beta3 = select(is_moving, step["beta3"], 1)
        m = d * grad
        v = moments[EXP_AVG_SQ] = beta2 * moments[EXP_AVG_SQ] + (1 - beta2) * m * m
        if self.has_momentum:
            m = moments[EXP_AVG] = beta1 * moments[EXP_AVG] + (1 - beta1) * m

        grad = finite(grad)
        if self.sample_every > 1:
            grad = select(step.is_sampled, grad, 0)
            step.state[START] = select(step.is_sampled, step.state[START], step.weight)
        share = d / self.d0 * (select(is_moving, d, 0) if self.safeguards_warmup else rate)
        s = moments[GRADIENT_SUM] = beta3 * moments[GRADIENT_SUM] + share * grad
        progress = finite(grad * (step.state[START] - step.weight)) * (d / self.d0 * rate)
        size = abs(s) * select(is_moving, 1, 0)
        total_size = step.total(size, "all")
        self._estimate(step, step.total(progress, "all"), total_size)

        # The update needs the new `d`, so it takes a second sweep.
        new_d = step.state[self._d]
        if not self.has_momentum:
            m = new_d / d * m
        rate = select(total_size > 0, rate, 0)
        update = rate * m / (sqrt(v) + new_d * step["eps"])
        return self.decayed(step, rate, update) - update

    def _estimate(self, step: Step, progress: Value, size: Value) -> None:
        """Updates `d` and its averages from sums over all parameters, unless `size` is zero."""
        state = step.state
        d = state[self._d]
        numerator = step["beta3"] * state[NUMERATOR] + progress
        estimate = step["d_coef"] * numerator / size
        d_max = maximum(state[self._d_max], estimate)
        # The first estimate above `d0` is taken whole, whatever the growth rate.
        base = select(d == self.d0, maximum(d, estimate), d)
        new_values = {
            self._d: minimum(d_max, base * step["growth_rate"]),
            self._d_max: d_max,
            self._d_hat: estimate,
            NUMERATOR: numerator,
            DENOMINATOR: size,
            STEPS: state[STEPS] + 1,
        }
        for key, new in new_values.items():
            state[key] = select(size > 0, new, state[key])


def _from_prodigyopt(entry: dict[str, Any], group: Group) -> None:
    """Converts a parameter's state from prodigyopt's form to leanstep's, in place.

    prodigyopt keeps flat samples, and a single 0 for a weight that began as zeros.
    """
    like = entry[EXP_AVG_SQ.key]
    for key in (GRADIENT_SUM.key, START.key):
        samples = entry[key]
        entry[key] = like.new_zeros(like.shape)
        entry[key].view(-1)[:: group.get("slice_p", 1)] = samples
    entry["step"] = max(entry["step"], 1)  # prodigyopt sets `p0` before it counts a step


@register(
    Family(
        signature=frozenset({"d_coef", "safeguard_warmup"}),
        from_package=_from_prodigyopt,
    ),
    replaces=[r"prodigyopt\.prodigy\.Prodigy"],
)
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
        defaults = {
            "lr": lr,
            "betas": betas,
            "beta3": beta3,
            "eps": eps,
            "d0": d0,
            "weight_decay": weight_decay,
            "decouple": decouple,
            "d_coef": d_coef,
            "use_bias_correction": use_bias_correction,
            "safeguard_warmup": safeguard_warmup,
            "growth_rate": growth_rate,
            "fsdp_in_use": fsdp_in_use,
            "slice_p": slice_p,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group)
        beta3 = group["beta3"]
        growth = group["growth_rate"]
        if beta3 is None:
            beta3 = math.sqrt(number(numbers["beta2"], "beta2"))
        numbers |= {
            "beta3": number(beta3, "beta3", 0, 1),
            "d_coef": number(group["d_coef"], "d_coef", above=True),
            "growth_rate": growth if growth == math.inf else number(growth, "growth_rate", 1),
        }
        if type(group["slice_p"]) is not int or not 0 < group["slice_p"] < 2**31:
            raise ValueError(f"slice_p must be a positive integer, not {group['slice_p']!r}")
        decoupled = flag(group, "decouple")
        decays = is_on(numbers["weight_decay"])
        rule = ProdigyRule(
            d0=number(group["d0"], "d0", above=True),
            has_momentum=is_on(numbers["beta1"]),
            is_l2=decays and not decoupled,
            bias_correction=flag(group, "use_bias_correction"),
            safeguards_warmup=flag(group, "safeguard_warmup"),
            sample_every=group["slice_p"],
            decays=decays and decoupled,
        )
        return rule, numbers
