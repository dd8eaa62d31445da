"""Compact formats keep what naive low-precision optimizers lose."""

import copy
import math

import pytest
import torch
from support.common import (
    DRIFT,
    LEAN,
    MATRIX,
    MOMENTS,
    Storage,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    decoded,
    drift,
    each_moment_format,
    filled,
    gradient,
    make_weights,
    normal,
    train,
    weights_of,
)

import leanstep

# Adam's step never exceeds (1 - b1) / sqrt((1 - b2) * (1 - b1**2 / b2)) times lr.
LARGEST_STEP = 7.3

each_master_width = pytest.mark.parametrize(
    "storage",
    [
        Storage(torch.bfloat16, "fp32", 32),
        LEAN,
        Storage(torch.bfloat16, "bf16", 16),
        Storage(torch.float16, "fp32", 16),
    ],
    ids=str,
)
each_random_rounding = pytest.mark.parametrize(
    "storage",
    [
        Storage(torch.bfloat16, "fp32", 16),
        Storage(torch.float16, "fp32", 24),
        *(Storage(torch.float32, moments) for moments in MOMENTS[1:]),
    ],
    ids=str,
)


def each_format_with_int4_limit(reason):
    """The limits of four bits are listed in docs/formats.md."""
    limit = pytest.param("int4", marks=pytest.mark.xfail(strict=True, reason=reason))
    return pytest.mark.parametrize("moments", [*(m for m in MOMENTS if m != "int4"), limit])


def adam(params, **options):
    return leanstep.AdamW(params, weight_decay=0, **options)


def mean_after_1000_steps(storage, grad, **options):
    weight = filled((256, 256), 1.0, storage.dtype)
    weight.grad = torch.full_like(weight, grad)
    optimizer = leanstep.AdamW([weight], **storage.options, **options)
    for _ in range(1000):
        optimizer.step()
    return optimizer.master_weight(weight).double().mean().item()


@pytest.mark.long_run
@each_master_width
def test_steps_below_the_weights_resolution_add_up(backend, storage):
    mean = mean_after_1000_steps(storage, 1.0, lr=1e-4, weight_decay=0, backend=backend)
    assert mean == pytest.approx(0.9, abs=1e-3)


@pytest.mark.long_run
@pytest.mark.parametrize("master_bits", [32, 24, 16])
def test_decay_below_the_weights_resolution_adds_up(backend, master_bits):
    storage = Storage(torch.bfloat16, "fp32", master_bits)
    mean = mean_after_1000_steps(storage, 0.0, lr=1e-3, weight_decay=0.1, backend=backend)
    assert mean == pytest.approx(0.9048, abs=1e-3)


@pytest.mark.long_run
@each_format_with_int4_limit("codes are a factor of 4 apart in such a block")
def test_second_moment_keeps_decaying(backend, moments):
    weight = filled((128, 128), 0.0)
    optimizer = adam([weight], moments=moments, backend=backend)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.grad[:, 1:] = 0
    for _ in range(1000):
        optimizer.step()
    others = decoded(optimizer, "exp_avg_sq")[:, 1:]
    assert others.mean().item() == pytest.approx(3.68e-4, rel=0.03)


@pytest.mark.long_run
def test_int4_second_moment_decays_to_within_a_code(backend):
    weight = filled((128, 128), 0.0)
    optimizer = adam([weight], moments="int4", backend=backend)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.grad[:, 1:] = 0
    for _ in range(1000):
        optimizer.step()
    assert 3.68e-4 / 1.5 < decoded(optimizer, "exp_avg_sq")[:, 1:].mean() < 3.68e-4 * 1.5


@each_format_with_int4_limit("gradients in one block differ by more than 2^14")
def test_fp16_gradients_neither_underflow_nor_overflow(backend, moments):
    lr = 2**-6
    weight = filled((32, 128), 1.0, torch.float16)
    weight.grad = torch.tensor([0, 1e-4, 1, 6e4], dtype=torch.float16).repeat(32, 32)
    optimizer = adam([weight], lr=lr, moments=moments, backend=backend)
    idle = weight.grad == 0

    optimizer.step()
    moved = 1 - optimizer.master_weight(weight)
    torch.testing.assert_close(moved, lr * (~idle).float(), rtol=1e-3, atol=0)

    for _ in range(9):
        optimizer.step()
    moved = 1 - optimizer.master_weight(weight)
    assert moved.isfinite().all()
    assert (moved[idle] == 0).all()
    for column in (1, 2, 3):
        mean = moved[:, column::4].mean().item()
        assert mean == pytest.approx(10 * lr, rel=max(DRIFT[moments], 1e-3))


def largest_step(optimizer, gradients):
    (weight,) = weights_of(optimizer)
    largest = 0.0
    for grad in gradients:
        before = weight.detach().clone()
        weight.grad = grad
        optimizer.step()
        assert weight.isfinite().all()
        largest = max(largest, (weight - before).abs().max().item())
    return largest / optimizer.param_groups[0]["lr"]


@each_moment_format
def test_mixed_magnitudes_in_a_block_keep_steps_bounded(backend, moments):
    (weight,) = make_weights([(32, 128)])
    start = weight.detach().clone()
    grad = torch.tensor([1, -1, 1e-6, 0]).repeat(32, 32)
    optimizer = adam([weight], moments=moments, backend=backend)
    gradients = [grad] * 20 + [torch.zeros_like(grad)] * 10 + [-grad] * 10
    assert 0.9 < largest_step(optimizer, gradients) <= LARGEST_STEP
    assert_same_bits(weight[:, 3::4], start[:, 3::4])


@pytest.mark.long_run
@each_moment_format
def test_rarely_seen_embedding_rows_keep_steps_bounded(backend, moments):
    # Row r is seen every 2**r steps and the last half never; magnitudes span six decades.
    rows = torch.arange(16)
    (weight,) = make_weights([(16, 256)])
    start = weight.detach().clone()
    magnitudes = torch.logspace(0, -6, 64).repeat(4)
    gradients = (
        gradient(weight, step) * magnitudes * ((step % 2**rows == 0) & (rows < 8))[:, None]
        for step in range(1, 201)
    )
    optimizer = adam([weight], moments=moments, backend=backend)
    assert 0.9 < largest_step(optimizer, gradients) <= LARGEST_STEP
    assert_same_bits(weight[8:], start[8:])


@each_moment_format
@pytest.mark.parametrize(("size", "eps"), [(1e-7, 1e-8), (1e-15, 1e-20), (1e15, 1e-8)])
def test_step_size_does_not_depend_on_the_gradients_scale(backend, moments, size, eps):
    def rms_of_last_step(optimizer):
        (weight,) = weights_of(train(optimizer, 14, scale=size))
        before = weight.detach().clone()
        train(optimizer, 1, start=14, scale=size)
        return (weight - before).square().mean().sqrt().item()

    ours = adam([filled(MATRIX, 0.0)], eps=eps, moments=moments, backend=backend)
    theirs = torch.optim.Adam([filled(MATRIX, 0.0)], eps=eps, foreach=False)
    assert rms_of_last_step(ours) == pytest.approx(rms_of_last_step(theirs), rel=0.05)


@each_moment_format
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e12, 3e38])
@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
def test_one_bad_gradient_costs_at_most_its_own_weight(backend, rule, moments, poison):
    def neighbours_after(value):
        weight = filled(MATRIX, 0.0)
        optimizer = build(rule, [weight], moments=moments, skip_nonfinite=False, backend=backend)
        for step in range(8):
            weight.grad = gradient(weight, step)
            if step == 2:
                weight.grad[0, 0] = value
            optimizer.step()
        return weight.detach().flatten()[1:]

    clean, spoiled = neighbours_after(1.0), neighbours_after(poison)
    assert spoiled.isfinite().all()
    assert_same_bits(spoiled[127:], clean[127:])
    # The rest of the block may lose precision, but must still go roughly the right way.
    assert drift(spoiled[:127], clean[:127], torch.zeros(127)) < 1


@pytest.mark.parametrize("rule", ["Lamb", "Lion"])
@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_nonfinite_gradient_does_not_spread(backend, rule, moments, poison):
    (weight,) = make_weights([MATRIX])
    optimizer = build(rule, [weight], moments=moments, skip_nonfinite=False, backend=backend)
    weight.grad = gradient(weight, 0)
    weight.grad[0, 0] = poison
    optimizer.step()
    before = weight.detach().clone()
    train(optimizer, 1, start=1)
    assert weight.flatten()[1:].isfinite().all()
    assert (weight != before).float().mean() > 0.99


@each_moment_format
@pytest.mark.parametrize("rule", ["AdamW", "SGD", "Lamb"])
def test_compact_moments_stay_near_the_fp32_run(backend, rule, moments):
    shapes = [MATRIX, (5, 3, 20, 20), (33000,), (1100, 4)]
    compact = train(build(rule, make_weights(shapes), moments=moments, backend=backend), 8)
    exact = train(build(rule, make_weights(shapes), backend=backend), 8)
    for triple in zip(weights_of(compact), weights_of(exact), make_weights(shapes), strict=True):
        assert drift(*triple) <= DRIFT[moments]


@pytest.mark.parametrize("moments", ["int4", ("int8", "int4")], ids=str)
def test_amsgrad_moves_weights_as_far_as_in_fp32(moments):
    def distance(moments):
        optimizer = adam([weight := filled((64, 128), 0.0)], amsgrad=True, moments=moments)
        for step in range(1000):
            weight.grad = (normal(weight.shape, step + 1) + 0.3) * normal(weight.shape, 0).exp()
            optimizer.step()
        return float(weight.detach().mean())

    assert distance(moments) == pytest.approx(distance("fp32"), rel=0.05)


def test_an_int4_maximum_that_was_saved_earlier_loads():
    saved = train(adam(make_weights([MATRIX]), moments="int4"), 3)
    state_dict = copy.deepcopy(saved.state_dict())
    entry = state_dict["state"][0]
    entry |= {f"max_{key}": x.clone() for key, x in entry.items() if key.startswith("exp_avg_sq")}
    state_dict["param_groups"][0]["amsgrad"] = True
    (optimizer := adam(make_weights([MATRIX]), moments="int4")).load_state_dict(state_dict)
    for key in ("exp_avg_sq", "max_exp_avg_sq"):
        torch.testing.assert_close(
            decoded(optimizer, key), decoded(saved, "exp_avg_sq"), rtol=0.1, atol=0
        )


@pytest.mark.parametrize("at", [0, 50])
@pytest.mark.parametrize(
    ("rule", "moments"),
    [(rule, moments) for rule in ("AdamW", "Lamb", "Lion", "SGD") for moments in MOMENTS]
    + [(rule, (first, "factored")) for rule in ("AdamW", "Lamb") for first in ("fp32", "int4")],
    ids=str,
)
def test_a_spike_does_not_lengthen_the_steps_of_other_rows(rule, moments, at):
    def longest_step(spike):
        optimizer, steps = build(rule, [weight := filled((64, 64), 1.0)], moments=moments), []
        for step in range(200):
            before, weight.grad = weight.detach().clone(), torch.ones_like(weight)
            weight.grad[0, 0] = spike if step == at else 1
            optimizer.step()
            steps.append(float((weight.detach() - before)[1:].abs().max()))
        return max(steps[at:])

    assert longest_step(1e4) < 1.5 * longest_step(1)


@pytest.mark.parametrize("moments", MOMENTS)
def test_amsgrad_maximum_neither_creeps_up_nor_decays(backend, moments):
    weight = filled(MATRIX, 0.0)
    optimizer = adam([weight], betas=(0.9, 0.5), amsgrad=True, moments=moments, backend=backend)
    first = decoded(train(optimizer, 1), "max_exp_avg_sq").clone()
    train(optimizer, 30, scale=0.0)
    torch.testing.assert_close(decoded(optimizer, "max_exp_avg_sq"), first, rtol=0.01, atol=0)


@each_random_rounding
def test_replicas_agree_and_leave_torchs_generator_alone(backend, storage):
    def replica(torch_seed):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(torch_seed)
            before = torch.get_rng_state()
            optimizer = train(build_stored("AdamW", storage, backend), 3)
            assert torch.equal(torch.get_rng_state(), before)
        return optimizer

    assert_same_run(replica(1), replica(2))


@each_random_rounding
def test_equal_tensors_and_equal_rows_get_different_noise(backend, storage):
    twins = [filled(MATRIX, 1.0, storage.dtype) for _ in range(3)]
    groups = [{"params": twins[:2]}, {"params": twins[2:]}]
    optimizer = leanstep.AdamW(groups, backend=backend, **storage.options)
    for step in range(4):
        for twin in twins:
            twin.grad = normal(MATRIX[1], step, storage.dtype).repeat(MATRIX[0], 1)
        optimizer.step()
    first, second, in_other_group = (optimizer.master_weight(twin) for twin in twins)
    assert not torch.equal(first, second)
    assert not torch.equal(first, in_other_group)
    assert len(first.unique(dim=0)) == len(first)


@pytest.mark.parametrize(("master_bits", "lr", "period"), [(24, 4e-6, 256), (16, 1e-3, 95)])
def test_small_steps_at_a_fixed_period_reach_every_weight(master_bits, lr, period):
    """Each is an eighth of the last bit, so 40 independent draws miss 0.4% of the weights."""
    weight = filled((2, 1024), 1.5, torch.bfloat16)
    optimizer = leanstep.SGD([weight], lr=lr, master_bits=master_bits)
    weight.grad = torch.ones_like(weight)
    for _ in range(40):
        optimizer.step()
        optimizer.state[weight]["step"] += period - 1
    assert (optimizer.master_weight(weight) == 1.5).float().mean() < 0.05
