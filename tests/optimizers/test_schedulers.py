"""Hyper-parameters that change from step to step are followed, without compiling again."""

import pytest
import torch
from support.common import LEAN, assert_close_weights, build_stored, each_rule, make_weights, train
from torch.optim import lr_scheduler

import leanstep
from leanstep._backends.cpu.jit import compile_kernel

STEPS = 8


def by_hand(optimizer):
    def advance():
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 0.7

    return advance


def in_place(optimizer):
    lr = optimizer.param_groups[0]["lr"] = torch.tensor(0.1, dtype=torch.float64)
    return lambda: lr.mul_(0.7)


SCHEDULES = {
    "warm-up from zero": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step / STEPS).step,
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.2, total_steps=STEPS + 1).step,
    "cosine to zero": lambda opt: lr_scheduler.CosineAnnealingLR(opt, STEPS // 2).step,
    "by hand": by_hand,
    "tensor in place": in_place,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
def test_schedule_is_followed_as_by_torch(backend, rule, tensor_lr, schedule):
    def run(optimizer_class, **options):
        lr = torch.tensor(0.1, dtype=torch.float64) if tensor_lr else 0.1
        options |= {"momentum": 0.9} if rule == "SGD" else {}
        optimizer = optimizer_class(make_weights(), lr=lr, weight_decay=0.1, **options)
        advance = SCHEDULES[schedule](optimizer)
        for step in range(STEPS):
            train(optimizer, 1, start=step)
            advance()
        return optimizer

    ours = run(getattr(leanstep, rule), backend=backend)
    assert_close_weights(ours, run(getattr(torch.optim, rule), foreach=False))


def test_tensor_betas_changed_in_place_are_followed(backend):
    def run(optimizer_class, **options):
        betas = tuple(torch.tensor(beta, dtype=torch.float64) for beta in (0.9, 0.99))
        optimizer = optimizer_class(make_weights(), lr=0.1, betas=betas, **options)
        for step in range(4):
            train(optimizer, 1, start=step).param_groups[0]["betas"][step % 2].mul_(0.8)
        return optimizer

    assert_close_weights(
        run(leanstep.AdamW, backend=backend), run(torch.optim.AdamW, foreach=False)
    )


@each_rule
def test_new_values_and_shapes_compile_nothing(rule):
    options = {"weight_decay": 0.1, "max_grad_norm": 1.0, "loss_scale": 2.0}
    optimizer = train(build_stored(rule, LEAN, "cpu", **options), 1)
    compiled = compile_kernel.cache_info().misses
    assert compiled > 0

    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=STEPS)
    for step, lr in enumerate([None, None, 0.0, 1.0, torch.tensor(0.3)]):
        if lr is not None:
            optimizer.param_groups[0].update(lr=lr, weight_decay=0.2, max_grad_norm=step)
        train(optimizer, 1, start=step)
        if lr is None:
            scheduler.step()
    shapes = [(40, 257), (11,), (3, 5)]
    train(build_stored(rule, LEAN, "cpu", shapes, lr_ratio=[1, 2, 3], seed=9, **options), 2)
    assert compile_kernel.cache_info().misses == compiled


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_momentum_that_passes_through_zero_keeps_its_buffer(backend, dampening):
    def run(optimizer):
        for step, momentum in enumerate([0, 0.9, 0.5, 0, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            train(optimizer, 1, start=step)
        return optimizer

    options = {"lr": 0.1, "dampening": dampening}
    ours = run(leanstep.SGD(make_weights(), backend=backend, **options))
    assert_close_weights(ours, run(torch.optim.SGD(make_weights(), foreach=False, **options)))
