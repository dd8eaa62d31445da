"""Rules that torch lacks, against their formulas written out in float64 numpy."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support.common import (
    DRIFT,
    MATRIX,
    drift,
    each_moment_format,
    filled,
    gradient,
    make_weights,
    train,
)

import leanstep

STEPS = 6
each_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def adam_directions(grads, betas, eps, bias_correction):
    b1, b2 = betas
    m = v = 0.0
    for t, g in enumerate(grads, start=1):
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        c1, c2 = (1 - b1**t, 1 - b2**t) if bias_correction else (1, 1)
        yield (m / c1) / (np.sqrt(v / c2) + eps)


def adamw(p, grads, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, bias_correction=True):
    for direction in adam_directions(grads, betas, eps, bias_correction):
        p = p * (1 - lr * weight_decay) - lr * direction
    return p


def lamb(
    p,
    grads,
    lr,
    betas=(0.9, 0.999),
    eps=1e-6,
    weight_decay=0.01,
    bias_correction=True,
    max_weight_norm=None,
    always_adapt=True,
):
    adapts = max_weight_norm != 0 and (always_adapt or weight_decay != 0)
    for direction in adam_directions(grads, betas, eps, bias_correction):
        update = direction + weight_decay * p
        weight_norm, update_norm = math.hypot(*p.flat), math.hypot(*update.flat)
        ratio = 1.0
        if adapts and weight_norm > 0 and update_norm > 0:
            ratio = min(weight_norm, max_weight_norm or math.inf) / update_norm
        p = p - lr * ratio * update
    return p


def lion(p, grads, lr, betas=(0.9, 0.99), weight_decay=0.0):
    b1, b2 = betas
    m = 0.0
    for g in grads:
        p = p * (1 - lr * weight_decay) - lr * np.sign(b1 * m + (1 - b1) * g)
        m = b2 * m + (1 - b2) * g
    return p


def predict(formula, weights, prepare=lambda grads: grads):
    """Where `formula` takes each weight on the gradients of `train`."""
    steps = [
        prepare([gradient(w, step, i).double().numpy() for i, w in enumerate(weights)])
        for step in range(STEPS)
    ]
    return [
        torch.tensor(formula(weight.detach().double().numpy().copy(), grads))
        for weight, grads in zip(weights, zip(*steps, strict=True), strict=True)
    ]


def assert_ends_at(weights, expected):
    tolerance = 50 * torch.finfo(weights[0].dtype).eps
    ends = [weight.detach().double() for weight in weights]
    torch.testing.assert_close(ends, expected, rtol=tolerance, atol=tolerance)


@each_float
@pytest.mark.parametrize(
    ("rule", "formula", "options"),
    [
        ("AdamW", adamw, {"bias_correction": False, "eps": 0.01}),
        ("Lamb", lamb, {}),
        ("Lamb", lamb, {"betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.3}),
        ("Lamb", lamb, {"weight_decay": 0}),
        ("Lamb", lamb, {"weight_decay": 0, "always_adapt": False}),
        ("Lamb", lamb, {"always_adapt": False}),
        ("Lamb", lamb, {"max_weight_norm": 10.0}),
        ("Lamb", lamb, {"max_weight_norm": 0}),
        ("Lamb", lamb, {"bias_correction": False, "max_weight_norm": 10.0, "weight_decay": 0}),
        ("Lion", lion, {}),
        ("Lion", lion, {"betas": (0.5, 0.8), "weight_decay": 0.3}),
    ],
    ids=lambda value: "" if callable(value) else str(value),
)
def test_rule_follows_its_formula(backend, dtype, rule, formula, options):
    weights = [*make_weights([(20, 33), (7,), ()], dtype), filled((5,), 0.0, dtype)]
    expected = predict(partial(formula, lr=0.05, **options), weights)
    train(getattr(leanstep, rule)(weights, lr=0.05, backend=backend, **options), STEPS)
    assert_ends_at(weights, expected)


def test_graphcores_lamb_recipe_with_a_scaled_loss_and_clipping(backend):
    def clip(grads):
        norm = math.sqrt(sum((g**2).sum() for g in grads))
        return [g / max(1.0, norm) for g in grads]

    weights = make_weights([MATRIX, (33,), (130,)])
    common = {"lr": 0.05, "eps": 1e-3, "bias_correction": False, "max_weight_norm": 10.0}
    decayed_bias_norm = [{}, {"weight_decay": 0, "max_weight_norm": 0}, {"weight_decay": 0}]
    expected = [
        predict(partial(lamb, **(common | own)), weights, clip)[index]
        for index, own in enumerate(decayed_bias_norm)
    ]
    groups = [{"params": [w], **own} for w, own in zip(weights, decayed_bias_norm, strict=True)]
    options = {"moments": ("fp16", "fp32"), "loss_scale": 512, "max_grad_norm": 1.0}
    starts = [weight.detach().clone() for weight in weights]
    train(leanstep.Lamb(groups, backend=backend, **common, **options), STEPS, scale=512)
    for triple in zip(weights, expected, starts, strict=True):
        assert drift(*triple) < DRIFT["fp16"]


@each_moment_format
def test_lamb_moves_a_weight_by_lr_times_its_norm_in_every_format(backend, moments):
    (weight,) = make_weights([(70, 1000)])
    optimizer = leanstep.Lamb([weight], lr=0.05, moments=moments, backend=backend)
    for step in range(3):
        before = weight.detach().double()
        train(optimizer, 1, start=step)
        moved = (weight.detach().double() - before).norm() / before.norm()
        assert moved.item() == pytest.approx(0.05, rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e30),
        (torch.float32, 1e-30),
        (torch.float64, 1e150),
        (torch.float64, 1e-150),
        *(
            pytest.param(
                torch.float64,
                size,
                marks=pytest.mark.xfail(
                    strict=True, reason="a documented limit: the squares leave float64"
                ),
            )
            for size in (1e200, 1e-200)
        ),
    ],
    ids=str,
)
def test_lambs_norms_are_right_for_any_finite_weights(backend, dtype, size):
    weight = filled((40,), size, dtype)
    weight.grad = torch.ones_like(weight)
    leanstep.Lamb([weight], lr=0.25, weight_decay=0, backend=backend).step()
    assert weight.tolist() == pytest.approx([0.75 * size] * 40, rel=1e-6, abs=0)


@pytest.mark.parametrize("rule", ["Lamb", "Lion"])
def test_zero_gradients_without_decay_move_nothing(backend, rule):
    weights = make_weights()
    train(getattr(leanstep, rule)(weights, lr=0.1, weight_decay=0, backend=backend), 2, scale=0)
    torch.testing.assert_close(weights, make_weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("moments", "agreeing"), [("bf16", 0.99), ("fp16", 0.99), ("int8", 0.97), ("int4", 0.7)]
)
def test_lion_in_compact_formats_takes_mostly_the_same_signs(backend, moments, agreeing):
    weights = make_weights([MATRIX])
    (expected,) = predict(partial(lion, lr=0.05), weights)
    train(leanstep.Lion(weights, lr=0.05, moments=moments, backend=backend), STEPS)
    assert ((weights[0] - expected).abs() < 1e-4).float().mean() > agreeing


def test_eps_hat_is_added_before_the_bias_correction():
    """At the first step `v` is 0.01 g², so the update is g / (|g| + 10 eps)."""
    weight = torch.zeros(1, dtype=torch.float64)
    optimizer = leanstep.AdamW([weight], lr=1.0, betas=(0.9, 0.99), eps=0.1, eps_hat=True)
    weight.grad = torch.full_like(weight, 3.0)
    optimizer.step()
    assert weight.item() == pytest.approx(-0.75)
    with pytest.raises(ValueError, match="have no eps_hat"):
        optimizer.export_state_dict()
