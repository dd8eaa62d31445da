"""Muon (Jordan et al., 2024): step along the momentum with its singular values set near 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from leanstep.rules import Decaying, Moment, Rule, State, Step, Value, select

# moments="factored" is accepted for the sake of the optimizer's AdamW groups. It leaves a first
# moment such as this one as it is.
MOMENTUM_BUFFER = Moment("momentum_buffer", formats=(*Moment.formats, "factored"))
ROW_SQUARES = State("row_squares", per="row")


@dataclass(frozen=True)
class Muon(Decaying):
    nesterov: bool
    stacked: bool | None
    split: tuple[int, ...] | None
    moments = (MOMENTUM_BUFFER,)

    def for_shape(self, shape: Sequence[int]) -> Rule:
        if len(shape) < 2:
            raise ValueError(
                "is no matrix, so Muon cannot take it. Put it into a group with algorithm='adamw', "
                "as leanstep.create_optimizer(model, 'muon') does"
            )
        if len(shape) == 3 and self.stacked is None:
            raise ValueError(
                "may be a stack of matrices or a convolution: set stacked=True or stacked=False"
            )
        rows = shape[self.stack_dims(shape)]
        if self.split and sum(self.split) != rows:
            raise ValueError(f"has {rows} rows, but split={self.split} does not add up to it")
        return self

    def stack_dims(self, shape: Sequence[int]) -> int:
        return len(shape) - 2 if self.stacked else 0

    def update(self, step: Step) -> Value:
        momentum = step["momentum"]
        grad_term = (1 - momentum) * step.grad
        buffer = momentum * step.moments[MOMENTUM_BUFFER] + grad_term
        step.moments[MOMENTUM_BUFFER] = buffer
        x = grad_term + momentum * buffer if self.nesterov else buffer
        # One inf or NaN would spread over the whole matrix, so the iteration gets 0 in its place.
        # As under any other rule, only the weight that has that gradient becomes NaN.
        direction = step.on_matrices("orthogonalize", select(abs(x) < 1e38, x, 0), *self.state)
        direction = select(abs(step.grad) < math.inf, direction, math.nan)
        return self.decayed(step, step.lr, direction) - step.lr * direction


@dataclass(frozen=True)
class NorMuon(Muon):
    """NorMuon (Li et al., 2025) also evens out the rows of the update, by their average squares."""

    state = (ROW_SQUARES,)
