"""Runs a rule beside its package, on the gradients of a regression that the package trains."""

from functools import cache
from typing import NamedTuple

import torch

from support.common import LEAN, PLAIN, build, drift, in_training, normal, weights_of
from support.references import reference

SHAPES = [(32, 128), (32, 128), (32,)]
"""The matrices are just large enough for int8. The second group has the last two tensors."""
WEIGHT_SIZE = 0.02
OUTLIERS = [(0, 5), (7, 3), (7, 90), (7, 91)]
"""One block has a lone outlier, and another has three of different sizes."""
OUTLIER_SIZES = [1e5, 1e5, -1e3, 30]


class Case(NamedTuple):
    lr: float
    size: float
    """The root mean square of the first gradients, roughly."""
    steps: int = 100
    pattern: str = "steady"
    """Besides "steady": the second matrix's gradients are "late" or "rare", or the first's have
    "outliers" at one step."""
    second_rate: float = 0.5
    """The second group's rate over the first's."""

    def __str__(self):
        return f"{self.pattern}-lr{self.lr:g}-g{self.size:g}-{self.steps}"


class PlainLamb(torch.optim.Optimizer):
    """The formula of LAMB's paper, since the class follows no one package."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                count, m, v = self.state[weight].get("all", (0, 0, 0))
                count += 1
                m = 0.9 * m + 0.1 * weight.grad
                v = 0.999 * v + 0.001 * weight.grad**2
                self.state[weight]["all"] = count, m, v
                update = m / (1 - 0.9**count) / ((v / (1 - 0.999**count)).sqrt() + 1e-6)
                update += group["weight_decay"] * weight
                weight -= group["lr"] * weight.norm() / update.norm() * update


def options_for(rule, case):
    """The options of the class, and those of its second group.

    They give each rule steps of about AdamW's size, so that rounding the weights costs all alike.
    """
    options = {"lr": case.lr, "weight_decay": 0.01}
    second = {"lr": case.lr * case.second_rate, "weight_decay": 0.0}
    if rule == "Prodigy":  # it finds its own rate, which its package needs equal in all groups
        options |= {"lr": 1.0, "d0": min(case.lr, 1e-4), "use_bias_correction": True}
        del second["lr"]
    elif rule == "SGD":
        options = {"lr": case.lr / case.size / 10, "momentum": 0.9}
        second = {"lr": options["lr"] * case.second_rate, "nesterov": True}
    elif rule == "Lamb":  # its rate is a share of the weights' size, and stays in the range
        options["lr"] = min(case.lr / WEIGHT_SIZE, 1e-2)
        second["lr"] = options["lr"] * case.second_rate
    elif rule == "Adam":  # its decay is part of the gradient
        options["weight_decay"] *= case.size
    elif rule == "Adafactor":
        options |= {"relative_step": False, "scale_parameter": False}
    elif rule == "AdamWScheduleFree":
        options["warmup_steps"] = case.steps // 4
    elif rule == "Muon":
        options["adjust_lr_fn"] = "match_rms_adamw"
    elif rule == "StableAdamW":
        options["eps"] = 1e-8
    return options, second


def _gradients(weights, case, step):
    """Those of a robust regression with noisy targets, rounded so that bf16 holds them."""
    x = normal((64, 128), step)
    target = x[:, :32] * 0.3 + normal((64, 32), step + 10**6)
    first, second, bias = (weight.detach() for weight in weights)
    errors = [(x @ first.T - target).tanh(), (x @ second.T + bias + target).tanh()]
    grads = [errors[0].T @ x, errors[1].T @ x, errors[1].sum(0)]
    grads = [grad * (case.size / 5) for grad in grads]
    if case.pattern == "outliers" and step == case.steps // 10:
        for place, size in zip(OUTLIERS, OUTLIER_SIZES, strict=True):
            grads[0][place] = size * case.size
    grads = [grad.bfloat16() for grad in grads]
    is_early = case.pattern == "late" and step < case.steps * 0.6
    if is_early or (case.pattern == "rare" and step % 7 != 3):
        grads[1] = None
    return grads


def start():
    return [(normal(shape, 77 + n) * WEIGHT_SIZE).bfloat16() for n, shape in enumerate(SHAPES)]


def _groups(rule, dtype, second):
    weights = [torch.nn.Parameter(weight.to(dtype)) for weight in start()]
    if rule == "Muon":  # it takes only matrices
        return weights, [{"params": weights[:1]}, {"params": weights[1:2], **second}]
    return weights, [{"params": weights[:1]}, {"params": weights[1:], **second}]


@cache
def run(rule, case, storages=(PLAIN, LEAN)):
    """The package's optimizer, and ours in each storage, after the same gradients."""
    options, second = options_for(rule, case)
    package = PlainLamb if rule == "Lamb" else reference(rule)
    weights, groups = _groups(rule, torch.float32, second)
    optimizers = [in_training(package(groups, **options))]
    for storage in storages:
        groups = _groups(rule, storage.dtype, second)[1]
        optimizers.append(build(rule, groups, **options, **storage.options))
    for step in range(case.steps):
        grads = _gradients(weights, case, step)
        for optimizer in optimizers:
            for weight, grad in zip(weights_of(optimizer), grads, strict=False):
                weight.grad = None if grad is None else grad.to(weight.dtype, copy=True)
            optimizer.step()
    for optimizer in optimizers:
        if hasattr(optimizer, "eval"):
            optimizer.eval()
    return optimizers


def distances(package, ours):
    """For each tensor, its distance from the package's as a share of the package's move."""
    triples = zip(weights_of(ours), weights_of(package), start(), strict=False)
    return [drift(ours.master_weight(own), theirs, first) for own, theirs, first in triples]


def distance_beside_outliers(package, ours):
    """Like `distances`, for the other weights of the blocks that have outliers."""
    is_beside = torch.zeros(SHAPES[0], dtype=torch.bool)
    for row, _ in OUTLIERS:
        is_beside[row] = True
    for place in OUTLIERS:
        is_beside[place] = False
    tensors = ours.master_weight(weights_of(ours)[0]), weights_of(package)[0], start()[0]
    return drift(*(tensor[is_beside] for tensor in tensors))
