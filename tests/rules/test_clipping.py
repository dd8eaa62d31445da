"""Clipping by norm and by value, seen through SGD: Adam is nearly blind to a gradient's scale."""

import pytest
import torch
from support.common import (
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    build,
    each_rule,
    filled,
    make_weights,
    normal,
    set_gradients,
    train,
    weights_of,
)

import leanstep


def applied(groups, dtype=torch.float32, lr=1.0, **options):
    """The gradients that the rule saw, flattened, and the norm reported.

    Each group's "params" lists gradients, for which weights are made.
    """

    def weight_with(values):
        grad = torch.as_tensor(values, dtype=dtype)
        weight = filled(grad.shape, 0.0, dtype)
        weight.grad = grad
        return weight

    groups = [{**group, "params": [weight_with(g) for g in group["params"]]} for group in groups]
    optimizer = leanstep.SGD(groups, lr=lr, **options)
    optimizer.step()
    assert not optimizer.last_step.skipped
    masters = [optimizer.master_weight(weight).flatten() for weight in weights_of(optimizer)]
    norm = optimizer.last_step.grad_norm
    return (-torch.cat(masters)).tolist(), None if norm is None else float(norm)


def close_to(expected, rel=1e-6):
    return pytest.approx(expected, rel=rel, abs=0)


@pytest.mark.parametrize(
    ("scope", "expected"),
    [("global", [6 / 13, 8 / 13, 24 / 13]), ("group", [1.2, 1.6, 2]), ("tensor", [2, 2, 2])],
)
def test_scope_decides_what_a_norm_covers(backend, scope, expected):
    groups = [{"params": [[3.0], [4.0]]}, {"params": [[12.0]]}]
    seen, norm = applied(groups, max_grad_norm=2, clip_scope=scope, backend=backend)
    assert seen == close_to(expected)
    assert norm == close_to(13)


def test_a_group_that_does_not_clip_is_not_counted(backend):
    groups = [{"params": [[3.0, 4.0]]}, {"params": [[12.0]], "max_grad_norm": None}]
    seen, norm = applied(groups, max_grad_norm=1, backend=backend)
    assert seen == close_to([0.6, 0.8, 12])
    assert norm == close_to(5)


def test_groups_share_the_global_norm_but_keep_their_own_limits(backend):
    groups = [{"params": [[3.0]], "max_grad_norm": 1}, {"params": [[4.0]], "max_grad_norm": 2.5}]
    assert applied(groups, backend=backend)[0] == close_to([0.6, 2])


@pytest.mark.parametrize("scope", ["global", "group", "tensor"])
def test_zero_and_empty_gradients_clip_to_themselves(backend, scope):
    groups = [{"params": [[0.0, 0.0], []]}, {"params": []}]
    assert applied(groups, max_grad_norm=1, clip_scope=scope, backend=backend) == ([0, 0], 0)


def test_a_norm_below_the_limit_changes_no_bit(backend):
    clipped = train(build("SGD", make_weights(), max_grad_norm=1e3, backend=backend), 3)
    assert_same_run(clipped, train(build("SGD", make_weights(), backend=backend), 3))


def test_norm_is_none_when_nothing_needs_it(backend):
    assert applied([{"params": [[3.0, 4.0]]}], backend=backend) == ([3, 4], None)


def test_an_infinite_limit_only_measures(backend):
    seen, norm = applied([{"params": [[3.0, 4.0]]}], max_grad_norm=torch.inf, backend=backend)
    assert (seen, norm) == ([3, 4], 5)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(1.0, [-1, 0.5, 1]), ((-0.25, 2.0), [-0.25, 0.5, 2]), ((1.0, 2.0), [1, 1, 2])],
)
def test_clamp(backend, limit, expected):
    seen, _ = applied([{"params": [[-3.0, 0.5, 4.0]]}], max_grad_value=limit, backend=backend)
    assert seen == expected


def test_a_clamp_that_excludes_zero_counts_only_real_elements(backend):
    # Lanes past the end of a tensor read as zero, and must not be clamped into the norm.
    options = {"max_grad_value": (3.0, 4.0), "max_grad_norm": 1, "backend": backend}
    assert applied([{"params": [[0.0, 9.0]]}], **options)[0] == close_to([0.6, 0.8])


def test_order_is_unscale_clamp_clip_rescale(backend):
    options = {"loss_scale": 8, "max_grad_value": 4, "max_grad_norm": 1, "rescale_grad": 10}
    seen, _ = applied([{"params": [[24.0, 800.0]]}], backend=backend, **options)
    assert seen == close_to([6, 8])


def test_clamp_comes_before_maximize_and_decay(backend):
    weight = filled((2,), 8.0)
    weight.grad = torch.tensor([-3.0, 3.0])
    options = {"max_grad_value": (-1, 2), "maximize": True, "weight_decay": 0.5}
    leanstep.SGD([weight], lr=1, backend=backend, **options).step()
    assert weight.tolist() == [3, 6]


@pytest.mark.parametrize(
    ("dtype", "unit", "limit"),
    [
        (torch.float16, 2.0**13, 1.0),
        (torch.bfloat16, 2.0**125, 1.0),
        (torch.float32, 2.0**125, 1.0),
        (torch.float32, 2.0**125, 1e-10),
        (torch.float32, 2.0**-100, 2.0**-100),
        (torch.float64, 2.0**1000, 1.0),
        (torch.float64, 2.0**-1000, 2.0**-1000),
    ],
    ids=str,
)
def test_norms_are_right_for_any_finite_gradient(backend, dtype, unit, limit):
    groups = [{"params": [[3 * unit] * 64, [4 * unit] * 64]}]
    seen, norm = applied(groups, dtype, max_grad_norm=limit, backend=backend)
    assert norm == close_to(40 * unit)
    assert seen == close_to([0.075 * limit] * 64 + [0.1 * limit] * 64, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_largest_finite_gradients_are_not_taken_for_an_overflow(backend, dtype):
    largest = torch.finfo(dtype).max
    groups = [{"params": [[largest] * 4]}]
    seen, _ = applied(groups, dtype, lr=2**-10, skip_nonfinite=True, backend=backend)
    assert seen == [largest / 1024] * 4


def test_norm_of_many_elements_does_not_lose_the_small_ones(backend):
    grad = normal((300_001,), 0) * 1e-2
    grad[0] = 100
    _, norm = applied([{"params": [grad]}], max_grad_norm=1, backend=backend)
    assert norm == close_to(grad.double().norm().item(), rel=1e-7)


def test_one_norm_covers_weights_of_every_dtype(backend):
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
    weights = [filled((4,), 0.0, dtype) for dtype in dtypes]
    for weight in weights:
        weight.grad = torch.full_like(weight, 2.0)
    optimizer = leanstep.SGD(weights, lr=1, max_grad_norm=1, backend=backend)
    optimizer.step()
    assert [weight.tolist() for weight in weights] == [[-0.25] * 4] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_equals_clip_grad_norm_and_then_torchs_step(backend, dtype):
    options = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1}
    ours = leanstep.SGD(make_weights(dtype=dtype), max_grad_norm=20, backend=backend, **options)
    theirs = torch.optim.SGD(make_weights(dtype=dtype), foreach=False, **options)
    for step, scale in enumerate([1.0, 0.01, 30.0]):
        train(ours, 1, step, scale)
        set_gradients(theirs, step, scale)
        norm = torch.nn.utils.clip_grad_norm_(weights_of(theirs), 20)
        theirs.step()
        assert float(ours.last_step.grad_norm) == close_to(norm.item(), rel=1e-5)
    assert_close_weights(ours, theirs)


@each_rule
def test_a_step_never_changes_the_gradients(backend, rule):
    options = {"loss_scale": 8, "max_grad_value": 0.1, "max_grad_norm": 1, "rescale_grad": 3}
    optimizer = build(rule, make_weights(), weight_decay=0.1, backend=backend, **options)
    for step in range(2):
        set_gradients(optimizer, step)
        grads = [weight.grad for weight in weights_of(optimizer)]
        before = [(grad.clone(), grad._version) for grad in grads]
        optimizer.step()
        assert_same_bits([(w.grad, w.grad._version) for w in weights_of(optimizer)], before)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1), (torch.float64, 1e200)])
def test_each_tensors_norm_is_reported_unscaled_and_before_clipping(dtype, size):
    weights = {name: torch.zeros(2, dtype=dtype, requires_grad=True) for name in "abc"}
    optimizer = leanstep.AdamW(weights.items(), max_grad_norm=0.1, loss_scale=2.0)
    assert optimizer.last_step.grad_norms is None
    optimizer.scale(torch.ones(()))
    weights["a"].grad = torch.tensor([6.0, 8.0], dtype=dtype) * size
    weights["c"].grad = torch.tensor([0.0, 2.0], dtype=dtype) * size
    optimizer.step()
    kept = optimizer.last_step
    weights["a"].grad[0] = torch.inf
    optimizer.step()
    assert kept.grad_norms == pytest.approx({"a": 5 * size, "c": size})
    assert optimizer.last_step.grad_norms == pytest.approx({"a": torch.inf, "c": size})


@pytest.mark.parametrize("in_backward", [False, True])
def test_norms_go_by_index_without_names_and_cover_what_was_measured(in_backward):
    a, b, c = (torch.zeros(4, requires_grad=True) for _ in range(3))
    groups = [{"params": [a]}, {"params": [b, c], "max_grad_norm": 1.0}]
    optimizer = leanstep.SGD(groups, clip_scope="tensor", skip_nonfinite=False)
    if in_backward:
        optimizer.step_in_backward()
    (a + 2 * b + 3 * c).sum().backward()
    optimizer.step()
    assert optimizer.last_step.grad_norms == {1: 4.0, 2: 6.0}
