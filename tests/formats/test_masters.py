"""The bits kept beside a 16-bit weight."""

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    SHAPES,
    Storage,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    each_rule,
    filled,
    gradient,
    make_weights,
    train,
    weights_of,
)

import leanstep

each_half_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_width = pytest.mark.parametrize("master_bits", [32, 24, 16])


def beside_fp32(rule, dtype, backend, steps=6, **options):
    """A 16-bit weight's master, and an fp32 weight given the same gradients."""
    (half,) = make_weights([MATRIX], dtype)
    full = torch.nn.Parameter(half.detach().float())
    optimizers = [build(rule, [weight], backend=backend, **options) for weight in (half, full)]
    for step in range(steps):
        half.grad = gradient(half, step)
        full.grad = half.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    return half.detach(), optimizers[0].master_weight(half), full.detach()


def every_finite_value(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return torch.where(values.isfinite(), values, 0).reshape(256, 256)


@each_rule
def test_bf16_with_32_bits_is_exactly_the_fp32_run(backend, rule):
    _, master, full = beside_fp32(rule, torch.bfloat16, backend)
    assert_same_bits(master, full)


@pytest.mark.parametrize(
    ("dtype", "master_bits", "significant_bits"),
    [(torch.bfloat16, 24, 16), (torch.float16, 24, 19), (torch.float16, 32, 23)],
    ids=str,
)
def test_master_is_as_precise_as_its_width(backend, dtype, master_bits, significant_bits):
    steps = 6
    _, master, full = beside_fp32("AdamW", dtype, backend, steps, master_bits=master_bits)
    per_step = 2.0 ** (1 - significant_bits)
    torch.testing.assert_close(master, full, rtol=steps * per_step, atol=0.01 * steps * per_step)


@each_half_dtype
@pytest.mark.parametrize("master_bits", [32, 24])
def test_visible_weight_is_the_nearest_to_the_master(backend, dtype, master_bits):
    half, master, _ = beside_fp32("AdamW", dtype, backend, master_bits=master_bits)
    assert (master != half).float().mean() > 0.9
    assert ((master - half).abs() <= (master - master.to(dtype)).abs()).all()


def test_bf16_ties_round_away_from_zero(backend):
    weight = torch.nn.Parameter(torch.tensor([1.0, -1.0], dtype=torch.bfloat16))
    weight.grad = -weight.detach()
    optimizer = leanstep.SGD([weight], lr=2**-8, backend=backend)
    optimizer.step()
    assert optimizer.master_weight(weight).tolist() == [1 + 2**-8, -1 - 2**-8]
    assert weight.tolist() == [1 + 2**-7, -1 - 2**-7]


def overwrite_in_place(weight, values):
    with torch.no_grad():
        weight.copy_(values)


def overwrite_through_data(weight, values):
    weight.data.copy_(values)


def replace_data(weight, values):
    weight.data = values.clone()


@each_half_dtype
@each_width
@pytest.mark.parametrize("overwrite", [overwrite_in_place, overwrite_through_data, replace_data])
def test_overwritten_weights_stand_whatever_their_values(backend, dtype, master_bits, overwrite):
    (weight,) = make_weights([(256, 256)], dtype)
    optimizer = train(leanstep.SGD([weight], lr=0.1, master_bits=master_bits, backend=backend), 2)
    values = every_finite_value(dtype)
    overwrite(weight, values)
    assert optimizer.master_weight(weight).isfinite().all()
    train(optimizer, 2, scale=0.0)
    assert torch.equal(weight, values)


@each_half_dtype
@each_width
def test_training_goes_on_from_weights_reset_to_zero(backend, dtype, master_bits):
    (weight,) = make_weights([MATRIX], dtype)
    optimizer = train(leanstep.SGD([weight], lr=0.25, master_bits=master_bits, backend=backend), 2)
    weight.data.zero_()
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert (weight == -0.25).all()


@each_half_dtype
@each_width
def test_nonfinite_weights_stay_nonfinite(backend, dtype, master_bits):
    (weight,) = make_weights([(3, 64)], dtype)
    optimizer = train(leanstep.SGD([weight], lr=0.1, master_bits=master_bits, backend=backend), 2)
    values = torch.tensor([[torch.inf], [-torch.inf], [torch.nan]], dtype=dtype).repeat(1, 64)
    weight.data.copy_(values)
    train(optimizer, 2)
    torch.testing.assert_close(weight.detach(), values, equal_nan=True)


@each_width
def test_fp16_weights_gather_steps_below_the_smallest_subnormal(backend, master_bits):
    weight = filled((64, 128), 0.0, torch.float16)
    weight.grad = torch.ones_like(weight)
    optimizer = leanstep.SGD([weight], lr=2**-27, master_bits=master_bits, backend=backend)
    for _ in range(32):
        optimizer.step()
    assert weight.double().mean().item() == pytest.approx(-(2**-22), rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_master_bits_do_not_affect_wide_weights(backend, dtype):
    narrow = train(build_stored("AdamW", Storage(dtype, "fp32", 16), backend), 2)
    assert_same_run(narrow, train(build_stored("AdamW", Storage(dtype), backend), 2))
    for weight in weights_of(narrow):
        assert_same_bits(narrow.master_weight(weight), weight)


def test_master_before_the_first_step_is_the_weight():
    optimizer = build_stored("AdamW", LEAN, "auto")
    for weight in weights_of(optimizer):
        assert_same_bits(optimizer.master_weight(weight), weight.float())


def test_master_of_a_foreign_parameter_is_refused():
    optimizer = build_stored("AdamW", LEAN, "auto")
    with pytest.raises((ValueError, KeyError), match="not in this optimizer"):
        optimizer.master_weight(make_weights(SHAPES, torch.bfloat16)[0])
