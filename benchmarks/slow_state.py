"""What each format does to slowly moving state, over a run long enough for its slowest average.

A small GPT trains in fp32. Copies of its optimizer follow it on the same gradients, each with one
piece of state in another format. Errors are shares of the state's size, and of the weights' path.
"""

from dataclasses import dataclass, replace

import torch
from harness.checkout import tiny_gpt
from harness.report import parse_rows

import leanstep
from leanstep.rules import Moment, Rule

# For each rule: its options, the steps that its slowest average needs, and the state to try.
RULES = {
    "Prodigy": ({}, 6_000, "s", ("fp16", "bf16", "int8", "int4")),
    "AdamWScheduleFree": ({"lr": 1e-4}, 6_000, "z", ("int16", "bf16", "int8")),
    "AdEMAMix": ({"lr": 1e-4}, 30_000, "exp_avg_slow", ("fp16", "bf16", "int8", "int4")),
}


@dataclass(frozen=True)
class Forced(Rule):
    """`rule`, with `key` in `format` whether or not it allows that, and all else in fp32."""

    rule: Rule
    key: str
    format: str

    def _forced(self, state):
        plain = {"scaled_by": None} if isinstance(state, Moment) else {}
        return replace(state, formats=(self.format if state.key == self.key else "fp32",), **plain)

    @property
    def moments(self):
        return tuple(map(self._forced, self.rule.moments))

    @property
    def state(self):
        return tuple(map(self._forced, self.rule.state))

    @property
    def counted_by(self):
        return self.rule.counted_by

    def advance(self, step):
        self.rule.advance(step)

    def update(self, step):
        moments = {x: step.moments[self._forced(x)] for x in self.rule.moments}
        state = {x: step.state[self._forced(x)] for x in self.rule.state}
        weight = self.rule.update(replace(step, moments=moments, state=state))
        step.moments.update({self._forced(x): value for x, value in moments.items()})
        step.state.update({self._forced(x): value for x, value in state.items()})
        return weight


def follower(name: str, model: torch.nn.Module, format: str) -> leanstep.Optimizer:
    options, _, key, _ = RULES[name]

    class Follower(getattr(leanstep, name)):
        def read_rule(self, group):
            rule, numbers = super().read_rule(group)
            return Forced(rule, key, format), numbers

    optimizer = Follower(model.parameters(), moments="int4", **options)
    getattr(optimizer, "train", tuple)()
    return optimizer


def measure(name: str) -> None:
    _, steps, key, formats = RULES[name]
    start, *models = (tiny_gpt.TinyGPT(layers=1, width=64) for _ in range(len(formats) + 2))
    optimizers = [follower(name, *x) for x in zip(models, ("fp32", *formats), strict=True)]
    batches = tiny_gpt.Corpus(tiny_gpt.load_text()).batches(size=2)
    for _ in range(steps):
        models[0].zero_grad()
        models[0](next(batches)).backward()
        for model, optimizer in zip(models, optimizers, strict=True):
            for weight, leader in zip(model.parameters(), models[0].parameters(), strict=True):
                weight.grad = leader.grad
            optimizer.step()

    def matrices(tensors) -> torch.Tensor:
        return torch.cat([x.detach().flatten() for x in tensors if x.dim() == 2])

    paths = [matrices(x.parameters()) - matrices(start.parameters()) for x in models]
    entries = (x.export_state_dict()["state"].values() for x in optimizers)
    states = [matrices(entry[key] for entry in own) for own in entries]
    for format, path, state in zip(formats, paths[1:], states[1:], strict=True):
        errors = (
            (x - exact).norm() / exact.norm() for x, exact in ((state, states[0]), (path, paths[0]))
        )
        print(f"{name:<19}{key:<14}{format:<7}", *(f"{x:12.2%}" for x in errors), flush=True)


def main() -> None:
    rows = parse_rows(__doc__, RULES).rows
    torch.set_num_threads(1)
    print(f"{'Rule':<19}{'State':<14}{'Format':<7}", f"{'Its error':>12}", f"{'In weights':>12}")
    for name in rows:
        measure(name)


if __name__ == "__main__":
    main()
