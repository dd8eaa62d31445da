"""The model, and the skeleton of a training loop into which fragments are put."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 4
LAYERS = 3
SHAPES = {
    **{f"matrix{layer}": (WIDTH, WIDTH) for layer in range(LAYERS)},
    **{f"bias{layer}": (WIDTH,) for layer in range(LAYERS)},
    "gain": (),
}
# A large eps keeps Adam from blowing up the rounding error of a gradient that is nearly zero.
RULES = {
    "sgd": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    "adamw": ("AdamW", {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.1}),
    "amsgrad": ("Adam", {"lr": 0.05, "eps": 1e-2, "amsgrad": True}),
}


class Fragment(NamedTuple):
    action: Callable
    """Takes the `Run` and the `Use`."""
    phase: str
    """When the action is called. See `Run.train`."""
    refusals: dict[str, str]
    """By a mode's name, a pattern for the errors that the fragment explains."""


FRAGMENTS: dict[str, Fragment] = {}


class Use(NamedTuple):
    """A fragment in a loop."""

    fragment: str
    weight: str
    steps: tuple[int, ...]
    """The iterations in which it acts."""


class Loop(NamedTuple):
    """All that decides a loop. Its `repr` can be pasted into a test."""

    uses: tuple[Use, ...]
    rule: str = "sgd"
    steps: int = 4
    groups: int = 1
    dtype: str = "float64"
    bucket: int = 1
    """The elements in a bucket. Small values let the small model act like a large one."""
    waiting_bytes: int = 1 << 28
    """The size above which a gradient counts as too large to wait."""


@dataclass
class Iteration:
    """What fragments have asked of one iteration."""

    micro_batches: int = 1
    declared_micro_batches: int = 0
    """How many of the first micro-batches the loop declares as such to the optimizer."""
    shares_graph: bool = False
    has_closure: bool = False
    needs_step: bool = True
    """If False, the loop leaves out `step` and `zero_grad` where the mode allows that."""
    zero_grad: Callable | None = None
    loss_factor: float = 1.0
    backward_options: dict = field(default_factory=dict)
    not_among_inputs: str | None = None
    """If it names a weight, `backward` gets all other trainable ones as its `inputs`."""
    skipped: set = field(default_factory=set)
    """Pairs of a layer and a micro-batch."""
    checkpoints: dict = field(default_factory=dict)
    """For each layer that has a checkpoint, whether that is reentrant."""
    extras: dict = field(default_factory=partial(defaultdict, list))
    """Further functions of the activations, by layer."""
    penalties: list = field(default_factory=list)
    """Functions that take the loss, and return a term to add."""


class Run:
    """One loop in one mode."""

    def __init__(self, loop, mode):
        self.loop = loop
        self.mode = mode
        self.dtype = mode.dtype(loop)
        self.generator = torch.Generator().manual_seed(0)
        self.weights = {
            name: nn.Parameter(mode.initial_weight(self.random(shape)))
            for name, shape in SHAPES.items()
        }
        self.options = {}
        """Options that only our optimizer has. torch's mode does their work in the loop."""
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        self.unscales = False
        """Whether the loop calls the scaler's `unscale_` itself."""
        self.zeroes_in_place = False
        self.kept = {}
        """What fragments keep between their calls."""
        self.step = 0
        self.now = Iteration()
        self.begun = set()
        """The names of the fragments that have acted."""
        self.seen = []
        """Pairs of a label and a value, which must be the same in every mode."""

    def random(self, shape):
        return torch.randn(shape, generator=self.generator, dtype=self.dtype) * 0.6

    def see(self, label, value):
        if isinstance(value, torch.Tensor):
            value = value.tolist()
        self.seen.append((f"{label} in iteration {self.step}", value))

    def gradients(self):
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def build_optimizer(self, groups):
        name, options = RULES[self.loop.rule]
        self.optimizer = self.mode.optimizer(self, name, groups, options)

    def act(self, phase, always=False):
        for use in self.loop.uses:
            fragment = FRAGMENTS[use.fragment]
            if fragment.phase == phase and (always or self.step in use.steps):
                self.begun.add(use.fragment)
                fragment.action(self, use)

    def train(self):
        self.act("before optimizer", always=True)
        weights = list(self.weights.values())
        count = self.loop.groups
        groups = [{"params": weights[index::count]} for index in range(count)]
        for group in groups[1:]:
            group["lr"] = 0.02
        self.build_optimizer(groups)
        del weights, groups
        self.act("after optimizer", always=True)
        for step in range(self.loop.steps):
            self.step = step
            self.now = Iteration()
            self.act("rebuild")
            self.act("start")
            self._iterate()
            for name, weight in self.weights.items():
                self.see(name, self.mode.exact_weight(self, weight))
            self.act("end")

    def close(self):
        """Free the model and the optimizer. The garbage collector cannot see through hooks."""
        self.weights = self.optimizer = self.kept = self.now = None

    def _iterate(self):
        now = self.now
        is_scaled = self.scaler.is_enabled()
        if not (now.needs_step or is_scaled):
            now.micro_batches = now.declared_micro_batches + 1
            self._passes()
            if self.mode.needs_step(self):
                self.mode.step(self)
            if self.mode.needs_step(self) or self.zeroes_in_place:
                self.optimizer.zero_grad(set_to_none=not self.zeroes_in_place)
            return
        if now.has_closure and not is_scaled:
            self.mode.step(self, self._gradients_for_step)
        else:
            self._gradients_for_step()
            self.mode.step(self)
        self.act("after step")
        if now.zero_grad is None:
            self.optimizer.zero_grad(set_to_none=not self.zeroes_in_place)
        else:
            now.zero_grad()

    def _gradients_for_step(self):
        self._passes()
        if self.unscales:
            self.scaler.unscale_(self.optimizer)
        self.act("before step")

    def _passes(self):
        now = self.now
        loss = None
        for micro_batch in range(now.micro_batches):
            if micro_batch:
                self.act("between passes")
            if loss is None or not now.shares_graph:
                with self.mode.forward_context():
                    loss = self.loss(micro_batch)
            is_last = micro_batch == now.micro_batches - 1
            options = {"retain_graph": now.shares_graph and not is_last} | now.backward_options
            if now.not_among_inputs:
                others = [x for name, x in self.weights.items() if name != now.not_among_inputs]
                options["inputs"] = [weight for weight in others if weight.requires_grad]
            is_declared = micro_batch < now.declared_micro_batches
            with self.mode.accumulating(self) if is_declared else contextlib.nullcontext():
                self.scaler.scale(self.mode.scaled(self, loss)).backward(**options)

    def loss(self, micro_batch):
        hidden = self.random((WIDTH, WIDTH)).requires_grad_()
        for layer in range(LAYERS):
            if (layer, micro_batch) in self.now.skipped:
                continue
            function = partial(self._layer, layer)
            if layer in self.now.checkpoints:
                is_reentrant = self.now.checkpoints[layer]
                hidden = checkpoint(
                    function, hidden, use_reentrant=is_reentrant, preserve_rng_state=False
                )
            else:
                hidden = function(hidden)
        loss = (hidden * (1 + self.weights["gain"]) - 0.5).square().mean()
        for penalty in self.now.penalties:
            loss = loss + penalty(loss)
        return loss * self.now.loss_factor

    def _layer(self, layer, hidden):
        for extra in self.now.extras[layer]:
            hidden = extra(hidden)
        matrix, bias = self.weights[f"matrix{layer}"], self.weights[f"bias{layer}"]
        return nn.functional.linear(hidden, matrix, bias).tanh()
