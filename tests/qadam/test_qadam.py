"""QAdam in one process: its rule, its options and its wire formats."""

import copy

import numpy as np
import pytest
import torch
from support.common import (
    assert_same_bits,
    assert_same_run,
    build_stored,
    each_moment_format,
    filled,
    gradient,
    make_weights,
    normal,
    plain_and_lean,
    run_program,
    train,
    unchanged,
    weights_of,
)

import leanstep
from leanstep._algorithms.qadam import programs
from leanstep._algorithms.qadam.wire import WIRE_FORMATS
from leanstep._backends import select_backend

CPU = torch.device("cpu")


def is_refresh(step):
    """Every 4th step until 256, every 8th until 512, and so on."""
    return step % max(4, 2 ** (step.bit_length() - 6)) == 0


def reference(weight, grads, lr, betas, decay, warmup):
    """The documented rule in float64, on bias-corrected moments."""
    beta1, beta2 = betas
    m, v, refreshed = 0, 0, 0
    for t, g in enumerate(grads, start=1):
        m += (g - m) * (1 - beta1) / (1 - beta1**t)
        if t <= warmup or is_refresh(t):
            share = (1 - beta2 ** (t - refreshed)) / (1 - beta2**t)
            v, refreshed = v + (g * g - v) * (share if t <= warmup else min(share, 1 / 16)), t
        if t > warmup:
            v = np.maximum(v, (m / 2) ** 2)
        weight = weight * (1 - lr * decay) - lr * m / (np.sqrt(v) + 1e-8)
    return weight


def moves(optimizer, grads):
    """How far the optimizer's only weight moves for each of `grads`."""
    (weight,), result = weights_of(optimizer), []
    for grad in grads:
        before, weight.grad = optimizer.master_weight(weight), grad
        optimizer.step()
        result.append(optimizer.master_weight(weight) - before)
    return torch.stack(result)


@plain_and_lean
def test_warm_up_is_adamw_bit_for_bit(storage, backend):
    ours = build_stored("QAdam", storage, backend, weight_decay=0.1, warmup_steps=4)
    adamw = build_stored("AdamW", storage, backend, weight_decay=0.1)
    assert_same_run(train(ours, 4), train(adamw, 4))
    assert not torch.equal(*(weights_of(train(x, 1, start=4))[0] for x in (ours, adamw)))


def test_follows_the_formula_with_betas_and_decay_per_group():
    weights, steps = make_weights([(9,), (9,)], torch.float64), 300
    options = [((0.9, 0.999), 0.0), ((0.5, 0.95), 0.1)]
    expected = [
        reference(
            w.detach().numpy(), [gradient(w, t, i).numpy() for t in range(steps)], 0.01, *own, 5
        )
        for i, (w, own) in enumerate(zip(weights, options, strict=True))
    ]
    groups = [
        {"params": [w], "betas": betas, "weight_decay": decay}
        for w, (betas, decay) in zip(weights, options, strict=True)
    ]
    train(leanstep.QAdam(groups, lr=0.01, warmup_steps=5), steps)
    for weight, values in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.detach(), values, rtol=1e-9)


def test_a_steady_gradient_moves_by_lr_before_at_and_long_after_the_switch():
    optimizer = leanstep.QAdam([filled((3,), 0, torch.float64)], lr=0.1, warmup_steps=5)
    steps = moves(optimizer, [torch.ones(3, dtype=torch.float64)] * 200)
    torch.testing.assert_close(steps, torch.full_like(steps, -0.1))


def test_the_variance_is_frozen_between_refreshes(backend):
    optimizer = train(leanstep.QAdam(make_weights(), warmup_steps=20, backend=backend), 20)
    variance = optimizer.state[weights_of(optimizer)[0]]["exp_avg_sq"]
    frozen = variance.clone()
    train(optimizer, 3, start=20)
    assert torch.equal(variance, frozen)
    train(optimizer, 1, start=23)
    assert (variance != frozen).float().mean() > 0.99


@each_moment_format
def test_zero_and_tiny_variances_need_no_mask(moments):
    def grad(step):
        values = normal((33, 130), step)
        values[:, 0] = 0  # never used
        values[:, 1] = 0 if step < 5 else 1e3  # a late starter
        values[:, 2] *= 1e-7 if step < 5 else 1
        return values

    optimizer = leanstep.QAdam([filled((33, 130), 0)], lr=1, warmup_steps=5, moments=moments)
    steps = moves(optimizer, map(grad, range(20)))
    assert not steps[:, :, 0].any()
    assert steps[5:, :, 1].max() < -0.1
    assert steps[5:].abs().max() <= 2.0001


def test_torch_continues_from_the_export_at_the_same_step_size():
    weight = filled((3,), 0)
    optimizer = leanstep.QAdam([weight], lr=0.1, warmup_steps=2)
    moves(optimizer, [torch.ones(3)] * 30)
    adamw, before = torch.optim.AdamW([weight]), weight.detach().clone()
    adamw.load_state_dict(optimizer.export_state_dict())
    adamw.step()
    torch.testing.assert_close(weight - before, torch.full((3,), -0.1))


@pytest.mark.parametrize("source", [torch.optim.AdamW, leanstep.AdamW])
def test_an_adamw_checkpoint_stands_for_the_warm_up(source):
    weight = filled((3,), 0)
    adamw = source([weight], lr=0.1, weight_decay=0)
    weight.grad = torch.ones(3)
    for _ in range(30):
        adamw.step()
    optimizer = leanstep.QAdam([weight], warmup_steps=2)
    optimizer.load_state_dict(adamw.state_dict())
    assert optimizer.param_groups[0]["warmup_steps"] == 30
    torch.testing.assert_close(moves(optimizer, [torch.ones(3)]), torch.full((1, 3), -0.1))


@pytest.mark.parametrize("options", [{"amsgrad": True}, {"weight_decay": 0.1}])
def test_checkpoints_of_other_rules_are_refused(options):
    optimizer = train(leanstep.QAdam(make_weights()), 1)
    saved = train(torch.optim.Adam(make_weights(), **options), 1).state_dict()
    with unchanged(optimizer), pytest.raises(ValueError, match=r"amsgrad|L2"):
        optimizer.load_state_dict(saved)


def test_a_copy_continues_alike():
    optimizer = train(leanstep.create_optimizer(torch.nn.Linear(3, 3), "qadam", warmup_steps=2), 3)
    twin = copy.deepcopy(optimizer)
    assert_same_run(train(twin, 3, start=3), train(optimizer, 3, start=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "bits must be one of 8, 1"),
        ({"bits": True}, "bits must be an integer"),
        ({"warmup_steps": 0}, "at least 1"),
        ({"warmup_steps": 0.15}, "warmup_steps must be an integer"),
        ({"amsgrad": True}, "no option 'amsgrad'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        leanstep.QAdam(make_weights(), **options)


def test_the_exchange_has_one_setting_for_all_groups():
    first, second = make_weights()
    optimizer = leanstep.QAdam([{"params": [first], "bits": 1}])
    with pytest.raises(ValueError, match="bits applies to the whole optimizer"):
        optimizer.add_param_group({"params": [second], "bits": 8})
    optimizer.add_param_group({"params": [second]})
    assert [group["bits"] for group in optimizer.param_groups] == [1, 1]


def test_warm_up_can_be_changed_only_while_it_lasts():
    optimizer = train(leanstep.QAdam(make_weights(), warmup_steps=2), 2)
    optimizer.param_groups[0]["warmup_steps"] = 3
    train(optimizer, 2)
    optimizer.param_groups[0]["warmup_steps"] = 9
    with unchanged(optimizer), pytest.raises(ValueError, match="cannot change from 3 to 9"):
        optimizer.step()


def test_attach_needs_ddp():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match="needs a DistributedDataParallel, not Linear"):
        leanstep.QAdam(model.parameters()).attach(model)


def encoded(backend, bits, grad, octave):
    """The codes, scales and remainder with which one row of gradient is sent."""
    program = programs.trace_exchange(WIRE_FORMATS[bits], torch.float32, 2).send
    length = len(grad)
    written = {
        "outgoing.codes": torch.zeros(-(-length * bits // 8), dtype=torch.uint8),
        "outgoing.scale": torch.zeros(-(-length // 128), dtype=torch.bfloat16),
        "pending": torch.zeros(length, dtype=torch.bfloat16),
    }
    read = {"grad": grad, "octave": octave, "feedback": torch.zeros(length, dtype=torch.bfloat16)}
    run_program(select_backend(backend, CPU), program, written | read, (length,), chained=0)
    return list(written.values())


@pytest.mark.parametrize("length", [1, 7, 9, 31, 33, 128, 129, 300])
def test_signs_are_packed_eight_to_a_byte(length, backend):
    grad = normal((length,), 0)
    codes, scales, _ = encoded(backend, 1, grad, torch.full((length,), 100, dtype=torch.uint8))
    assert codes.tolist() == np.packbits(grad.numpy() > 0, bitorder="little").tolist()
    means = torch.stack([block.abs().mean() for block in grad.split(128)])
    torch.testing.assert_close(scales.float(), means, rtol=2**-8, atol=0)


@pytest.mark.parametrize("bits", [8, 1])
def test_back_ends_send_the_same_bytes(bits, compiled_backend):
    grad = normal((700,), 0) * normal((700,), 1).mul(4).exp()
    grad[128:256], grad[300], grad[400], grad[512:640] = 0, torch.inf, torch.nan, 1e-40
    octave = (100 + 9 * normal((700,), 2)).to(torch.uint8) * (normal((700,), 3) < 1)
    ours = encoded(compiled_backend, bits, grad, octave)
    assert_same_bits(ours, encoded("torch", bits, grad, octave))
    assert ours[1].isnan().tolist() == [False, False, True, True, False, False]
    assert ours[1][[1, 4]].tolist() == [0, 0]
