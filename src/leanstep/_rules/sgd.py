"""SGD with momentum, as torch defines it."""

from dataclasses import dataclass

from leanstep.rules import Moment, Rule, Step, Value, select

MOMENTUM_BUFFER = Moment("momentum_buffer")


@dataclass(frozen=True)
class SGD(Rule):
    decays: bool
    has_momentum: bool
    dampens: bool
    nesterov: bool

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (MOMENTUM_BUFFER,) if self.has_momentum else ()

    @property
    def rests_without_gradient(self) -> bool:
        return not (self.decays or self.has_momentum)

    def update(self, step: Step) -> Value:
        direction = step.grad
        if self.decays:
            direction = direction + step["weight_decay"] * step.weight
        if self.has_momentum:
            push = direction
            if self.dampens:
                push = push * select(step.count == 1, 1, 1 - step["dampening"])
            velocity = step["momentum"] * step.moments[MOMENTUM_BUFFER] + push
            step.moments[MOMENTUM_BUFFER] = velocity
            direction = direction + step["momentum"] * velocity if self.nesterov else velocity
        return step.weight - step.lr * direction
