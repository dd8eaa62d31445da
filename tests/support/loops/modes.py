"""The ways to run a loop.

To add one, derive a class from `Ours` and put an instance in `MODES`. A mode with 16-bit weights,
for example, would override `forward_context`, `exact_weight` and `tolerance`. It may bring an
`oracle` of its own. The errors that it may raise are named by the fragments that explain them.
"""

import contextlib

import torch
from torch import nn

import leanstep
from leanstep._optimizer.cast_weights import cast_weights_of


class Torch:
    """torch's optimizer, with the work of our further options done in the loop."""

    name = "torch"
    options = {}  # noqa: RUF012

    def dtype(self, loop):
        return getattr(torch, loop.dtype)

    def initial_weight(self, values):
        return values

    def optimizer(self, run, name, groups, options):
        return getattr(torch.optim, name)(groups, **options)

    def forward_context(self):
        return contextlib.nullcontext()

    def scaled(self, run, loss):
        return loss * run.options.get("loss_scale", 1)

    def accumulating(self, run):
        return contextlib.nullcontext()

    def needs_step(self, run):
        return True

    def step(self, run, closure=None):
        if closure is not None:
            closure()
        # Our options leave `.grad` as it is, so here they work on copies.
        weights = [weight for group in run.optimizer.param_groups for weight in group["params"]]
        originals = {weight: weight.grad for weight in weights if weight.grad is not None}
        if not (run.options and originals):
            _step_with_scaler(run)
            return
        for weight, grad in originals.items():
            weight.grad = grad.detach() / run.options.get("loss_scale", 1)
        if "max_grad_value" in run.options:
            nn.utils.clip_grad_value_(originals, run.options["max_grad_value"])
        if "max_grad_norm" in run.options:
            nn.utils.clip_grad_norm_(originals, run.options["max_grad_norm"])
        run.optimizer.step()
        for weight, grad in originals.items():
            weight.grad = grad

    def exact_weight(self, run, weight):
        return weight


def _step_with_scaler(run):
    run.scaler.step(run.optimizer)
    run.scaler.update()


class Ours(Torch):
    name = "plain"
    oracle = Torch()
    least_share = 1.0
    """The share of the loops that must run to their end."""
    refuses_like = None
    """The name under which fragments list the mode's refusals, if that is not its own."""
    left_out = ()
    """The fragments to which the manual gives another meaning in this mode than torch does."""

    def tolerance(self, loop):
        is_exact = loop.dtype == "float64" and all(
            use.fragment != "own_norm_clip"  # torch's clip adds 1e-6 to the norm
            for use in loop.uses
        )
        return 1e-8 if is_exact else 2e-4

    def optimizer(self, run, name, groups, options):
        return getattr(leanstep, name)(groups, **options, **run.options, **self.options)

    def scaled(self, run, loss):
        return run.optimizer.scale(loss)

    def step(self, run, closure=None):
        if closure is None:
            _step_with_scaler(run)
        else:
            run.optimizer.step(closure)


class OffloadGradients(Ours):
    name = "offload_gradients"
    options = {"offload_gradients": True}  # noqa: RUF012
    least_share = 0.95


class StepInBackward(Ours):
    name = "step_in_backward"
    options = {"step_in_backward": True}  # noqa: RUF012
    least_share = 0.5
    # An applied gradient is used up, so the loop need not zero it, and cannot add to it.
    left_out = ("never_zero",)

    def accumulating(self, run):
        if self.needs_step(run):
            return contextlib.nullcontext()
        return run.optimizer.step_in_backward().accumulate()

    def needs_step(self, run):
        # An option that is switched on in the groups acts from the next step() on.
        optimizer = run.optimizer
        return not (optimizer.param_groups[0]["step_in_backward"] and optimizer._in_backward)


class OffloadAndStepInBackward(StepInBackward):
    name = "both"
    refuses_like = StepInBackward.name
    options = OffloadGradients.options | StepInBackward.options


class UnderAutocast(Torch):
    def dtype(self, loop):
        return torch.float32

    def forward_context(self):
        return torch.autocast("cpu", torch.bfloat16)


class CastWeights(Ours, UnderAutocast):
    name = "cast_weights"
    oracle = UnderAutocast()

    def tolerance(self, loop):
        """The last bit of a weight can change how a product rounds, by 0.4% of it."""
        return 0.01

    def optimizer(self, run, name, groups, options):
        optimizer = super().optimizer(run, name, groups, options)
        cast_weights_of(optimizer)
        return optimizer


MODES = {
    mode.name: mode
    for mode in (
        Ours(),
        OffloadGradients(),
        StepInBackward(),
        OffloadAndStepInBackward(),
        CastWeights(),
    )
}
