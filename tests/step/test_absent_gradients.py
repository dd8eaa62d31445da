"""Parameters that have a gradient in some steps only, as experts and dropped layers do."""

import random
from unittest import mock

import pytest
import torch
from support.common import (
    MATRIX,
    assert_same_run,
    build_stored,
    each_rule,
    gradient,
    make_weights,
    plain_and_lean,
    weights_of,
)

import leanstep
from leanstep._step.kinds import ParamKind
from leanstep._step.plan import Plan

SHAPES = [MATRIX, (7,), (3, 5), (2,)]


def train_some(optimizer, steps=8, before_step=lambda: None):
    choices = random.Random(0)
    for step in range(steps):
        for weight in weights_of(optimizer):
            weight.grad = gradient(weight, step) if step == 0 or choices.random() < 0.5 else None
        before_step()
        optimizer.step()
    return optimizer


def test_they_follow_torch(backend):
    ours = train_some(leanstep.AdamW(make_weights(SHAPES), lr=0.1, backend=backend))
    theirs = train_some(torch.optim.AdamW(make_weights(SHAPES), lr=0.1, foreach=False))
    torch.testing.assert_close(weights_of(ours), weights_of(theirs))
    for mine, other in zip(weights_of(ours), weights_of(theirs), strict=True):
        assert ours.state[mine]["step"] == theirs.state[other]["step"]


@each_rule
@plain_and_lean
def test_a_kept_plan_gives_what_a_new_one_would(rule, storage):
    kept, renewed = (
        build_stored(rule, storage, "cpu", SHAPES, max_grad_norm=0.5) for _ in range(2)
    )
    train_some(kept)
    train_some(
        renewed,
        before_step=lambda: setattr(
            renewed, "_plan", Plan(renewed._manager, renewed._ranks.agreement, renewed._step_state)
        ),
    )
    assert_same_run(kept, renewed)
    assert kept.last_step.grad_norm == pytest.approx(renewed.last_step.grad_norm, rel=1e-12)


def test_each_kind_of_parameter_is_checked_once():
    with mock.patch.object(ParamKind, "of", wraps=ParamKind.of) as kinds_made:
        train_some(leanstep.AdamW(make_weights(SHAPES * 3)), steps=20)
    assert kinds_made.call_count == len(SHAPES)


def test_an_absent_weight_is_left_out_of_everything(backend):
    absent, present = weights = make_weights([(4,), (2,)])
    optimizer = leanstep.SGD(weights, max_grad_norm=1.0, backend=backend)
    train_some(optimizer, steps=1)
    with torch.no_grad():
        absent.fill_(torch.inf)
    version = absent._version
    absent.grad, present.grad = None, torch.tensor([3.0, 4.0])
    optimizer.step()
    assert (optimizer.last_step.skipped, optimizer.last_step.grad_norm) == (False, 5.0)
    assert absent._version == version

    before = present.detach().clone()
    present.grad[0] = torch.nan
    optimizer.step()
    assert optimizer.last_step.skipped
    assert torch.equal(present, before)
