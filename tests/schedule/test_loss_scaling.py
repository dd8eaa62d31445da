"""Static and dynamic loss scales, and torch's GradScaler."""

import math

import pytest
import torch
from support.common import (
    assert_close_weights,
    assert_same_run,
    build,
    build_stored,
    each_rule,
    filled,
    gradient,
    make_weights,
    plain_and_lean,
    train,
    unchanged,
    weights_of,
)

import leanstep


def linear_loss(weight, grad=(3.0, 4.0)):
    return (weight.float() * torch.tensor(grad)).sum()


def step_on(optimizer, grad):
    (weight,) = weights_of(optimizer)
    weight.grad = torch.full_like(weight, grad)
    optimizer.step()


def dynamic_sgd(backend="auto"):
    return leanstep.SGD([filled((2,), 0.0)], lr=1.0, loss_scale="dynamic", backend=backend)


def assert_clipped_once(optimizer, weight):
    assert optimizer.master_weight(weight).tolist() == pytest.approx([-0.6, -0.8], rel=1e-6)
    assert float(optimizer.last_step.grad_norm) == pytest.approx(5, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_own_scale_is_removed_before_clipping(backend, dtype):
    weight = filled((2,), 0.0, dtype)
    optimizer = leanstep.SGD([weight], lr=1, max_grad_norm=1, loss_scale=1024, backend=backend)
    optimizer.scale(linear_loss(weight)).backward()
    optimizer.step()
    assert_clipped_once(optimizer, weight)
    assert weight.grad.tolist() == [3072, 4096]


@pytest.mark.parametrize(
    ("dtype", "unscale_first"),
    [(torch.float32, False), (torch.float32, True), (torch.float16, False)],
    ids=str,
)
def test_grad_scalers_scale_is_removed_once(backend, dtype, unscale_first):
    weight = filled((2,), 0.0, dtype)
    optimizer = leanstep.SGD([weight], lr=1, max_grad_norm=1, backend=backend)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(linear_loss(weight)).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert_clipped_once(optimizer, weight)


def test_grad_scaler_after_unscale_with_fp16_weights_and_fp32_gradients(backend):
    weight = filled((2,), 0.0, torch.float16)
    options = {"lr": 1, "max_grad_norm": 1, "accum_dtype": torch.float32, "backend": backend}
    optimizer = leanstep.SGD([weight], **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(linear_loss(weight)).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert_clipped_once(optimizer, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_grad_scaler_backs_off_until_the_gradient_fits(backend, dtype):
    weight = filled((2,), 0.0, dtype)
    optimizer = leanstep.SGD([weight], lr=1, momentum=0.9, backend=backend)
    first_scale = 2.0 ** (127 if dtype == torch.float32 else 15)
    scaler = torch.amp.GradScaler("cpu", init_scale=first_scale)
    for _ in range(3):
        assert weight.tolist() == [0, 0]
        optimizer.zero_grad()
        scaler.scale(linear_loss(weight)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == first_scale / 4
    assert weight.tolist() == [-3, -4]
    assert int(optimizer.state[weight]["step"]) == 1


def test_grad_scaler_run_equals_torchs(backend):
    def run(optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)
        for step in range(7):
            optimizer.zero_grad()
            loss = sum((weight * gradient(weight, step)).sum() for weight in weights_of(optimizer))
            scaler.scale(loss * (math.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return optimizer

    options = {"lr": 0.1, "momentum": 0.9}
    ours = run(leanstep.SGD(make_weights(), backend=backend, **options))
    assert_close_weights(ours, run(torch.optim.SGD(make_weights(), foreach=False, **options)))


@pytest.mark.parametrize(
    ("dtype", "claimed"),
    [(torch.float32, False), (torch.bfloat16, False), (torch.float16, True)],
    ids=str,
)
def test_only_fp16_claims_to_unscale_by_itself(dtype, claimed):
    # Lightning refuses to clip the gradients of an optimizer that claims it.
    optimizer = leanstep.AdamW(make_weights(dtype=dtype))
    assert bool(getattr(optimizer, "_step_supports_amp_scaling", False)) == claimed


def test_grad_scaler_takes_a_model_made_fp16_after_the_optimizer():
    model = torch.nn.ParameterList([filled((2,), 0.0)])
    optimizer = leanstep.SGD(model.parameters(), lr=1, max_grad_norm=1)
    model.half()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(linear_loss(model[0])).backward()
    scaler.step(optimizer)
    assert_clipped_once(optimizer, model[0])


@each_rule
@plain_and_lean
def test_a_power_of_two_scale_changes_no_bit(backend, rule, storage):
    scaled = train(build_stored(rule, storage, backend, loss_scale=4096), 3, scale=4096)
    assert_same_run(scaled, train(build_stored(rule, storage, backend), 3))


def test_scale_is_the_identity_without_a_loss_scale():
    assert build("SGD", make_weights()).scale(torch.tensor(3.0)).item() == 3


def test_an_fp16_loss_is_scaled_without_overflowing():
    assert dynamic_sgd().scale(torch.tensor(3.0, dtype=torch.float16)).item() == 3 * 65536


def test_static_scale_stays_after_an_overflow():
    optimizer = leanstep.SGD([filled((2,), 0.0)], loss_scale=128)
    step_on(optimizer, math.inf)
    assert (optimizer.loss_scale, optimizer.skipped_steps) == (128, 1)


def test_dynamic_scale_halves_on_overflow(backend):
    optimizer = dynamic_sgd(backend)
    assert optimizer.loss_scale == 65536
    step_on(optimizer, math.inf)
    assert optimizer.loss_scale == 32768
    (weight,) = weights_of(optimizer)
    optimizer.zero_grad()
    optimizer.scale(linear_loss(weight)).backward()
    optimizer.step()
    assert weight.tolist() == [-3, -4]


@pytest.mark.long_run
def test_dynamic_scale_doubles_after_2000_good_steps_across_a_resume():
    stopped = dynamic_sgd()
    for grad in [0.0] * 5 + [math.inf] + [0.0] * 1000:
        step_on(stopped, grad)
    optimizer = dynamic_sgd()
    optimizer.load_state_dict(stopped.state_dict())
    for _ in range(999):
        step_on(optimizer, 0.0)
    assert optimizer.loss_scale == 32768
    step_on(optimizer, 32768.0)
    assert optimizer.loss_scale == 65536
    assert weights_of(optimizer)[0].tolist() == [-1, -1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_scale_that_can_fall_no_further_raises(backend):
    optimizer = dynamic_sgd(backend)
    step_on(optimizer, 1.0)
    with unchanged(optimizer):
        for _ in range(16):
            step_on(optimizer, math.nan)
        assert optimizer.loss_scale == 1
        with pytest.raises(FloatingPointError, match="scale"):
            step_on(optimizer, math.nan)


def test_a_group_added_later_shares_the_current_scale():
    optimizer = dynamic_sgd()
    step_on(optimizer, math.inf)
    late = filled((2,), 0.0)
    optimizer.add_param_group({"params": [late]})
    optimizer.zero_grad()
    optimizer.scale(linear_loss(late)).backward()
    optimizer.step()
    assert late.tolist() == [-3, -4]
    assert (optimizer.loss_scale, optimizer.skipped_steps) == (32768, 1)


def test_a_grad_scaler_beside_a_loss_scale_is_refused_for_fp32_gradients_too():
    weight, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = leanstep.SGD([weight], loss_scale=1024)
    scaler.scale(weight.sum()).backward()
    with pytest.raises(ValueError, match="not both"):
        scaler.step(optimizer)


def test_a_dynamic_scale_that_the_loss_never_got_warns():
    weight = torch.ones(2, requires_grad=True)
    optimizer = leanstep.SGD([weight], loss_scale="dynamic")
    weight.sum().backward()
    with pytest.warns(RuntimeWarning, match="never got"):
        optimizer.step()
