"""A step with a non-finite gradient is skipped whole, and visibly."""

import math

import pytest
import torch
from support.common import (
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    each_rule_and_storage,
    make_weights,
    set_gradients,
    train,
    unchanged,
    weights_of,
)

import leanstep


def overflow(optimizer, value=math.inf):
    set_gradients(optimizer, 99)
    weights_of(optimizer)[-1].grad.view(-1)[-1] = value
    optimizer.step()


@each_rule_and_storage
def test_skipped_steps_leave_no_trace(backend, rule, storage):
    guarded = build_stored(rule, storage, backend, skip_nonfinite=True)
    overflow(guarded)
    assert_same_bits(weights_of(guarded), make_weights(dtype=storage.dtype))
    train(guarded, 3)
    with unchanged(guarded):
        overflow(guarded)
    train(guarded, 2, start=3)
    assert guarded.skipped_steps == 2
    assert_same_run(guarded, train(build_stored(rule, storage, backend), 5))


def test_a_skipped_first_step_does_not_use_up_sgds_undamped_one(backend):
    options = {"lr": 0.1, "dampening": 0.5, "skip_nonfinite": True, "backend": backend}
    guarded = build("SGD", make_weights(), **options)
    overflow(guarded)
    assert_same_run(train(guarded, 2), train(build("SGD", make_weights(), **options), 2))


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize(
    "options",
    [
        {"skip_nonfinite": True},
        {"skip_nonfinite": True, "max_grad_value": 1.0},
        {"max_grad_norm": 1.0},
        {"max_grad_norm": 1.0, "max_grad_value": 1.0},
        {"max_grad_norm": 1.0, "clip_scope": "tensor"},
        {"max_grad_norm": 1.0, "clip_scope": "group"},
        {"loss_scale": 4.0},
    ],
    ids=lambda options: "+".join(map(str, options.items())),
)
def test_one_skip_is_reported_across_groups(backend, options, value):
    groups = [{"params": [weight]} for weight in make_weights()]
    optimizer = build("SGD", groups, backend=backend, **options)
    assert not train(optimizer, 1).last_step.skipped
    with unchanged(optimizer):
        overflow(optimizer, value)
    assert optimizer.last_step.skipped
    assert not train(optimizer, 1).last_step.skipped
    assert optimizer.skipped_steps == 1


def test_overflow_in_a_group_that_does_not_clip_skips_too(backend):
    first, second = make_weights()
    groups = [{"params": [first], "max_grad_norm": 1.0}, {"params": [second]}]
    optimizer = train(build("SGD", groups, backend=backend), 1)
    with unchanged(optimizer):
        overflow(optimizer)
    assert optimizer.last_step.skipped


@pytest.mark.parametrize("position", [0, 15, 16, 127, 65535, 65536, 70000])
def test_overflow_is_found_at_any_position(backend, position):
    (weight,) = make_weights([(70001,)])
    optimizer = leanstep.SGD([weight], skip_nonfinite=True, backend=backend)
    weight.grad = torch.ones_like(weight)
    weight.grad[position] = math.nan
    optimizer.step()
    assert optimizer.last_step.skipped


@pytest.mark.parametrize(
    "options", [{}, {"max_grad_value": 1.0}, {"loss_scale": 4.0, "skip_nonfinite": False}], ids=str
)
def test_without_the_guard_nan_reaches_the_weight_as_in_torch(backend, options):
    optimizer = build("SGD", make_weights(), backend=backend, **options)
    overflow(optimizer, math.nan)
    assert not optimizer.last_step.skipped
    assert weights_of(optimizer)[-1].isnan().tolist() == [False] * 6 + [True]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_endless_overflow_warns_and_then_raises(backend):
    optimizer = train(build("SGD", make_weights([(3,)]), skip_nonfinite=True, backend=backend), 1)
    for _ in range(9):
        overflow(optimizer)
    train(optimizer, 1)
    with unchanged(optimizer):
        for _ in range(9):
            overflow(optimizer)
        with pytest.warns(RuntimeWarning, match="10"):
            for _ in range(90):
                overflow(optimizer)
        with pytest.raises(FloatingPointError, match="100"):
            overflow(optimizer)
    assert not train(optimizer, 1).last_step.skipped


def test_count_of_skips_is_saved():
    optimizer = build("SGD", make_weights(), skip_nonfinite=True)
    overflow(optimizer)
    resumed = build("SGD", make_weights(), skip_nonfinite=True)
    resumed.load_state_dict(optimizer.state_dict())
    overflow(resumed)
    assert (optimizer.skipped_steps, resumed.skipped_steps) == (1, 2)
