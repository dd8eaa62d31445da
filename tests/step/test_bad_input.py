"""Bad tensors get an error that names them, before anything changes and without a crash."""

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    each_rule,
    make_weights,
    plain_and_lean,
    set_gradients,
    train,
    weights_of,
)

import leanstep

REFUSAL = (ValueError, TypeError, RuntimeError)


def with_a_culprit(storage, backend, steps):
    """An optimizer whose last parameter is about to be spoiled, with gradients in place."""
    bystander, culprit = make_weights([MATRIX, MATRIX], storage.dtype)
    groups = [{"params": [("bystander", bystander)]}, {"params": [("culprit", culprit)]}]
    optimizer = train(leanstep.AdamW(groups, backend=backend, **storage.options), steps)
    set_gradients(optimizer, steps)
    return optimizer, bystander, culprit


def assert_step_is_refused(optimizer, bystander, cause="culprit"):
    weight = bystander.detach().clone()
    state = {key: value.clone() for key, value in optimizer.state.get(bystander, {}).items()}
    # The second attempt shows that a refusal does not leave the input marked as checked.
    for _ in range(2):
        with pytest.raises(REFUSAL, match=cause):
            optimizer.step()
    assert_same_bits(bystander, weight)
    if state:
        assert_same_bits(dict(optimizer.state[bystander]), state)


def shrink(tensor, size=16):
    tensor.untyped_storage().resize_(size)


def with_data(tensor, data):
    tensor.data = data


SPOILED_TENSORS = {
    "weight freed": lambda w: shrink(w, 0),
    "weight shrunken": shrink,
    "weight one byte short": lambda w: shrink(w, w.untyped_storage().nbytes() - 1),
    "gradient freed": lambda w: shrink(w.grad, 0),
    "gradient shrunken": lambda w: shrink(w.grad),
    "gradient smaller": lambda w: with_data(w.grad, w.grad[:2].clone()),
    "gradient a smaller view": lambda w: with_data(w.grad, w.grad[:2]),
    "gradient reshaped": lambda w: with_data(w.grad, w.grad.view(MATRIX[::-1])),
    "gradient of integers": lambda w: with_data(w.grad, w.grad.to(torch.int8)),
    "gradient complex": lambda w: with_data(w.grad, w.grad.to(torch.complex64)),
    "weight smaller": lambda w: with_data(w, w.data[:2]),
    "weight expanded": lambda w: with_data(w, w.data[:1].expand(MATRIX)),
    "weight overlapping itself": lambda w: with_data(w, w.data.as_strided(MATRIX, (1, 1))),
    "weight of fp8": lambda w: with_data(w, w.data.to(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("fault", SPOILED_TENSORS)
def test_spoiled_weight_or_gradient(backend, fault, steps):
    optimizer, bystander, culprit = with_a_culprit(LEAN, backend, steps)
    SPOILED_TENSORS[fault](culprit)
    assert_step_is_refused(optimizer, bystander)


@plain_and_lean
@pytest.mark.parametrize("shape", [(66, 130), (2, 130), (130, 33)], ids=str)
def test_weight_resized_under_its_state(backend, storage, shape):
    optimizer, bystander, culprit = with_a_culprit(storage, backend, 2)
    culprit.grad = None
    culprit.data = torch.ones(shape, dtype=storage.dtype)
    culprit.grad = torch.ones_like(culprit)
    assert_step_is_refused(optimizer, bystander)


SPOILED_STATE = {
    "smaller": lambda state, key: state.update({key: state[key][:1].clone()}),
    "smaller through data": lambda state, key: with_data(state[key], state[key][:1].clone()),
    "resized": lambda state, key: state[key].resize_(1),
    "shrunken": lambda state, key: shrink(state[key]),
    "of booleans": lambda state, key: state.update({key: state[key].bool()}),
    "on meta": lambda state, key: state.update({key: state[key].to("meta")}),
    "no tensor": lambda state, key: state.update({key: "zero"}),
}


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq_scale", "master_residual"])
@pytest.mark.parametrize("fault", SPOILED_STATE)
def test_wrong_state_written_by_hand(backend, fault, key):
    optimizer, bystander, culprit = with_a_culprit(LEAN, backend, 2)
    SPOILED_STATE[fault](optimizer.state[culprit], key)
    assert_step_is_refused(optimizer, bystander)


@pytest.mark.parametrize("key", ["step", "exp_avg", "exp_avg_sq_scale"])
def test_state_entry_removed_by_hand(backend, key):
    optimizer, bystander, culprit = with_a_culprit(LEAN, backend, 2)
    del optimizer.state[culprit][key]
    assert_step_is_refused(optimizer, bystander)


@pytest.mark.parametrize("step", [torch.zeros(2), torch.zeros(0), torch.tensor(-5), "2"], ids=str)
def test_wrong_step_count_written_by_hand(backend, step):
    optimizer, bystander, culprit = with_a_culprit(LEAN, backend, 2)
    optimizer.state[culprit]["step"] = step
    assert_step_is_refused(optimizer, bystander)


def test_state_in_another_layout_written_by_hand_is_read_by_value(backend):
    edited, untouched = (train(build_stored("AdamW", LEAN, backend), 2) for _ in range(2))
    state = edited.state[weights_of(edited)[0]]
    for key in ("exp_avg", "exp_avg_scale", "master_residual"):
        state[key] = state[key].transpose(0, 1).contiguous().transpose(0, 1)
    assert_same_run(train(edited, 1, start=2), train(untouched, 1, start=2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", "0.1"),
        ("lr", torch.ones(2)),
        ("lr", float("nan")),
        ("betas", (0.9, 1.0)),
        ("lr_ratio", [1.0, 2.0]),
        ("moments", "int3"),
        ("max_grad_norm", -1.0),
    ],
    ids=str,
)
def test_invalid_option_set_in_a_running_group(backend, name, value):
    optimizer, bystander, _ = with_a_culprit(LEAN, backend, 2)
    optimizer.param_groups[1][name] = value
    assert_step_is_refused(optimizer, bystander, f"{name.rstrip('s')}|learning rate")


def test_the_run_goes_on_once_the_input_is_repaired(backend):
    optimizer, bystander, culprit = with_a_culprit(LEAN, backend, 2)
    shrink(culprit.grad)
    assert_step_is_refused(optimizer, bystander)
    assert_same_run(train(optimizer, 2, start=2), with_a_culprit(LEAN, backend, 4)[0])


def test_a_failing_closure_changes_nothing(backend):
    optimizer, _, _ = with_a_culprit(LEAN, backend, 2)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_same_run(optimizer, with_a_culprit(LEAN, backend, 2)[0])


@pytest.mark.parametrize(
    "make_culprit",
    [
        lambda: torch.ones(4, device="meta"),
        lambda: torch.ones(4, dtype=torch.int64),
        lambda: torch.ones(4).to(torch.float8_e5m2),
        lambda: torch.eye(4).to_sparse(),
    ],
    ids=["meta", "integer", "fp8", "sparse"],
)
def test_weight_that_cannot_be_stepped(backend, make_culprit):
    (bystander,) = make_weights([(4,)])
    culprit = make_culprit()
    bystander.grad, culprit.grad = torch.ones(4), make_culprit()
    with pytest.raises(REFUSAL, match="culprit"):
        leanstep.AdamW([("bystander", bystander), ("culprit", culprit)], backend=backend).step()
    assert_same_bits([bystander], make_weights([(4,)]))


def test_a_frozen_integer_parameter_is_left_alone(backend):
    # Quantized models hand these over among their parameters.
    codes = torch.nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
    mixed = train(leanstep.AdamW([*make_weights(), codes], backend=backend), 2)
    alone = train(leanstep.AdamW(make_weights(), backend=backend), 2)
    assert_same_bits(weights_of(mixed), [*weights_of(alone), torch.ones(4, dtype=torch.uint8)])


def test_a_meta_model_may_be_materialised_after_the_optimizer_is_built(backend):
    placeholders = [torch.nn.Parameter(weight.detach().to("meta")) for weight in make_weights()]
    optimizer = leanstep.AdamW(placeholders, backend=backend)
    for placeholder, real in zip(placeholders, make_weights(), strict=True):
        torch.utils.swap_tensors(placeholder, real)
    assert_same_run(train(optimizer, 2), train(leanstep.AdamW(make_weights(), backend=backend), 2))


@pytest.mark.parametrize("second", [slice(0, 8), slice(7, 12)], ids=["same", "partly"])
def test_two_weights_over_the_same_memory(backend, second):
    buffer = torch.ones(12)
    bystander, culprit = torch.nn.Parameter(buffer[:8]), torch.nn.Parameter(buffer[second])
    with pytest.raises(REFUSAL, match="culprit"):
        train(leanstep.AdamW([("bystander", bystander), ("culprit", culprit)], backend=backend), 1)
    assert (buffer == 1).all()


@each_rule
def test_duplicate_parameters(rule):
    first, second = make_weights()
    with pytest.raises(ValueError, match=r"duplicate|twice|more than"):
        build(rule, [first, second, first])
    optimizer = build(rule, [first])
    for params in ([first], [second, second]):
        with pytest.raises(ValueError, match=r"duplicate|twice|more than"):
            optimizer.add_param_group({"params": params})
    assert len(optimizer.param_groups) == 1


def test_a_duplicate_appended_by_hand(backend):
    optimizer, bystander, culprit = with_a_culprit(LEAN, backend, 2)
    optimizer.param_groups[1]["params"].append(culprit)
    assert_step_is_refused(optimizer, bystander, r"culprit|duplicate|twice|more than")


def test_no_parameters():
    with pytest.raises(ValueError, match="empty"):
        leanstep.AdamW([])
