"""Prodigy and NorMuon, written on `leanstep.rules` alone.

Prodigy keeps state for the whole step and sums over all tensors. NorMuon keeps state for each row
inside its work on whole matrices.
"""

import math
from dataclasses import dataclass

import torch

import leanstep
from leanstep.rules import Moment, Rule, State, maximum, minimum, select, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
EXP_AVG = Moment("exp_avg", scaled_by=EXP_AVG_SQ)
S = Moment("s")
START = State("p0", first="weight", formats=("weight",))
NUMERATOR = State("d_numerator", per="step")


@dataclass(frozen=True)
class ProdigyRule(Rule):
    """Adam, with a step size `d` that it estimates (Mishchenko and Defazio, 2024)."""

    d0: float
    moments = (EXP_AVG, EXP_AVG_SQ, S)

    @property
    def state(self):
        return *(State(key, per="step", first=self.d0) for key in ("d", "d_max")), NUMERATOR, START

    def update(self, step):
        (d_key, d_max_key, *_), state, moments = self.state, step.state, step.moments
        beta1, beta2, beta3, grad, d = (
            step["beta1"],
            step["beta2"],
            step["beta3"],
            step.grad,
            state[d_key],
        )
        rate = d * step.lr
        m = moments[EXP_AVG] = beta1 * moments[EXP_AVG] + (1 - beta1) * d * grad
        v = moments[EXP_AVG_SQ] = beta2 * moments[EXP_AVG_SQ] + (1 - beta2) * d * d * grad * grad
        s = moments[S] = beta3 * moments[S] + d / self.d0 * rate * grad

        progress = step.total(d / self.d0 * rate * grad * (state[START] - step.weight), "all")
        state[NUMERATOR] = beta3 * state[NUMERATOR] + progress
        size = step.total(abs(s), "all")
        estimate = select(size > 0, state[NUMERATOR] / size, 0)
        state[d_max_key] = maximum(state[d_max_key], estimate)
        grown = select(d == self.d0, maximum(d, estimate), d) * step["growth_rate"]
        state[d_key] = minimum(state[d_max_key], grown)
        # With the old `d` beside eps, the update needs neither sum, and all is one sweep.
        weight = step.weight * (1 - rate * step["weight_decay"])
        return weight - rate * m / (sqrt(v) + d * step["eps"])


class Prodigy(leanstep.Optimizer):
    def __init__(
        self,
        params,
        lr=1.0,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0,
        d0=1e-6,
        growth_rate=1e300,
        **options,
    ):
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own | {"d0": d0, "growth_rate": growth_rate}, options)

    def read_rule(self, group):
        beta1, beta2 = group["betas"]
        numbers = {name: group[name] for name in ("eps", "weight_decay", "growth_rate")}
        numbers |= {"beta1": beta1, "beta2": beta2, "beta3": math.sqrt(beta2)}
        return ProdigyRule(group["d0"]), numbers


MOMENTUM = Moment("momentum_buffer")
ROW_SQUARES = State("row_squares", per="row")


@dataclass(frozen=True)
class Normalize:
    """Orthogonalizes each matrix, and evens out its rows by their average squares."""

    beta2: float

    def __call__(self, matrices, row_squares):
        x = matrices.float()
        x /= x.norm(dim=(1, 2), keepdim=True).clamp(1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        row_squares.lerp_(x.square().mean(2, keepdim=True), 1 - self.beta2)
        even = x / (row_squares.sqrt() + 1e-8)
        before, after = (y.norm(dim=(1, 2), keepdim=True) for y in (x, even))
        matrices.copy_(even * (before / after.clamp(torch.finfo(x.dtype).tiny)))


@dataclass(frozen=True)
class NorMuonRule(Rule):
    """Muon with a second moment for each row (Li et al., 2025)."""

    moments = (MOMENTUM,)
    state = (ROW_SQUARES,)

    def update(self, step):
        push = (1 - step["momentum"]) * step.grad
        buffer = step.moments[MOMENTUM] = step["momentum"] * step.moments[MOMENTUM] + push
        direction = step.on_matrices("normalize", push + step["momentum"] * buffer, ROW_SQUARES)
        scale = sqrt(maximum(step.total(1, "column") / step.total(1, "row"), 1))
        return step.weight - step.lr * scale * direction


class NorMuon(leanstep.Optimizer):
    def __init__(self, params, lr=0.02, momentum=0.95, beta2=0.95, **options):
        super().__init__(params, {"lr": lr, "momentum": momentum, "beta2": beta2}, options)

    def read_rule(self, group):
        return NorMuonRule(), {
            "momentum": group["momentum"],
            "normalize": Normalize(group["beta2"]),
        }
