"""Muon (Jordan et al., 2024): step along the momentum with its singular values set near 1."""

from __future__ import annotations

from dataclasses import dataclass

from leanstep._ir.rule import MatrixFunction
from leanstep._rules.sgd import MOMENTUM_BUFFER
from leanstep.rules import Moment, Rule, Step, Value


@dataclass(frozen=True)
class Muon(Rule):
    decays: bool
    nesterov: bool
    orthogonalize: MatrixFunction

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (MOMENTUM_BUFFER,)

    @property
    def _matrix_function(self) -> MatrixFunction:
        return self.orthogonalize

    def update(self, step: Step) -> Value:
        momentum = step["momentum"]
        push = (1 - momentum) * step.grad
        buffer = step.moments[MOMENTUM_BUFFER] = momentum * step.moments[MOMENTUM_BUFFER] + push
        direction = step._through_matrices(push + momentum * buffer if self.nesterov else buffer)
        weight = step.weight * (1 - step.lr * step["weight_decay"]) if self.decays else step.weight
        return weight - step.lr * direction

    def _for_factors(self) -> Rule:
        return self  # the option is then meant for the AdamW groups
