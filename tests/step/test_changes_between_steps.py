"""Tensors move, appear and vanish between steps; no remembered address may outlive them."""

import gc
import weakref

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    SHAPES,
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    build_stored,
    decoded,
    gradient,
    make_weights,
    plain_and_lean,
    set_gradients,
    train,
    unchanged,
    weights_of,
)

import leanstep


def move_weights(optimizer):
    for weight in weights_of(optimizer):
        old = weight.data
        weight.data = old.clone()
        old.fill_(torch.nan)


def transpose_storage(optimizer):
    weight = weights_of(optimizer)[0]
    weight.data = weight.data.t().contiguous().t()


def share_weights(optimizer):
    for weight in weights_of(optimizer):
        weight.share_memory_()


def move_state(optimizer):
    for state in optimizer.state.values():
        for key, old in state.items():
            state[key] = old.clone()
            old.zero_()


def move_state_through_data(optimizer):
    for state in optimizer.state.values():
        for value in state.values():
            old = value.data
            value.data = old.clone()
            old.zero_()


def share_state(optimizer):
    for state in optimizer.state.values():
        for value in state.values():
            value.share_memory_()


def replace_containers(optimizer):
    optimizer.param_groups = [
        {**group, "params": list(group["params"])} for group in optimizer.param_groups
    ]
    for weight, state in list(optimizer.state.items()):
        optimizer.state[weight] = {key: value.clone() for key, value in state.items()}


def free_gradients(optimizer):
    optimizer.zero_grad()


@plain_and_lean
@pytest.mark.parametrize(
    "change",
    [
        move_weights,
        transpose_storage,
        share_weights,
        move_state,
        move_state_through_data,
        share_state,
        replace_containers,
        free_gradients,
    ],
)
def test_moving_memory_does_not_change_the_run(backend, storage, change):
    optimizer = build_stored("AdamW", storage, backend)
    for step in range(3):
        change(train(optimizer, 1, start=step))
    assert_same_run(optimizer, train(build_stored("AdamW", storage, backend), 3))


def zero_gradients_in_place(optimizer):
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()


def drop_one_gradient(optimizer):
    weights_of(optimizer)[0].grad = None
    optimizer.step()


def drop_all_gradients(optimizer):
    optimizer.zero_grad()
    optimizer.step()


def replace_gradient_data(optimizer):
    for weight in weights_of(optimizer):
        weight.grad.data = gradient(weight, 50)
    optimizer.step()


def transpose_in_place(optimizer):
    # The address, shape and dtype all stay the same; only the strides tell.
    square = weights_of(optimizer)[0]
    square.data = square.data.t()
    square.grad.t_()
    optimizer.step()


def add_a_group(optimizer):
    optimizer.add_param_group({"params": make_weights([(5, 5)]), "lr": 0.3})


def append_a_parameter(optimizer):
    optimizer.param_groups[0]["params"].extend(make_weights([(5, 5)]))


def remove_a_parameter(optimizer):
    del optimizer.state[optimizer.param_groups[0]["params"].pop(0)]


def reverse_the_parameters(optimizer):
    optimizer.param_groups[0]["params"].reverse()


def swap_a_parameter(optimizer):
    params = optimizer.param_groups[0]["params"]
    old, params[0] = params[0], torch.nn.Parameter(params[0].detach() + 1)
    optimizer.state[params[0]] = optimizer.state.pop(old)


def clear_the_state(optimizer):
    optimizer.state.clear()


def clear_one_state(optimizer):
    optimizer.state[weights_of(optimizer)[0]].clear()


def reset_moments_in_place(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
        state["step"].fill_(40)


def change_hyperparameters(optimizer):
    optimizer.param_groups[0].update(weight_decay=0.0, betas=(0.5, 0.6), eps=0.1, maximize=True)


@pytest.mark.parametrize(
    "change",
    [
        zero_gradients_in_place,
        drop_one_gradient,
        drop_all_gradients,
        replace_gradient_data,
        transpose_in_place,
        add_a_group,
        append_a_parameter,
        remove_a_parameter,
        reverse_the_parameters,
        swap_a_parameter,
        clear_the_state,
        clear_one_state,
        reset_moments_in_place,
        change_hyperparameters,
    ],
)
def test_a_change_acts_as_it_does_in_torch(backend, change):
    shapes = [(20, 20), (7,)]
    ours = leanstep.AdamW(make_weights(shapes), lr=0.1, backend=backend)
    theirs = torch.optim.AdamW(make_weights(shapes), lr=0.1, foreach=False)
    for optimizer in (ours, theirs):
        change(train(optimizer, 2))
        train(optimizer, 2, start=2)
    assert_close_weights(ours, theirs)


def test_model_converted_before_the_first_step(backend):
    # Accelerate saves and reloads the state first, and moves the model afterwards.
    model = torch.nn.ParameterList(make_weights())
    optimizer = leanstep.AdamW(model.parameters(), backend=backend, **LEAN.options)
    optimizer.load_state_dict(optimizer.state_dict())
    model.to(torch.bfloat16)
    assert_same_run(train(optimizer, 2), train(build_stored("AdamW", LEAN, backend), 2))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
    ],
    ids=str,
)
def test_model_converted_between_steps_keeps_its_moments(backend, before, after):
    model = torch.nn.ParameterList(make_weights(dtype=before))
    ours = train(leanstep.AdamW(model.parameters(), lr=0.1, backend=backend), 2)
    checkpoint = ours.export_state_dict()
    model.to(after)
    theirs = torch.optim.AdamW([torch.nn.Parameter(w.detach().double().clone()) for w in model])
    theirs.load_state_dict(checkpoint)

    set_gradients(ours, 2)
    for weight, twin in zip(model, weights_of(theirs), strict=True):
        twin.grad = weight.grad.double()
    ours.step()
    theirs.step()
    # What a bf16 weight's residual held may be kept or dropped.
    tolerance = 2**-8 if before == torch.bfloat16 else 1e-6
    for weight, twin in zip(model, weights_of(theirs), strict=True):
        master = ours.master_weight(weight).double()
        torch.testing.assert_close(master, twin.detach(), rtol=tolerance, atol=tolerance)
    moment = theirs.state_dict()["state"][0]["exp_avg"]
    torch.testing.assert_close(decoded(ours, "exp_avg").double(), moment, rtol=1e-6, atol=1e-6)


def test_a_step_tells_autograd_that_the_weights_changed(backend):
    optimizer = train(build_stored("AdamW", LEAN, backend), 1)
    stale = weights_of(optimizer)[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_step_tells_autograd_of_its_own_state_alone():
    stepping, resting = (train(leanstep.AdamW(make_weights([MATRIX] * 2)), 1) for _ in range(2))
    factor = torch.ones((), requires_grad=True)
    stale, fresh = (
        (factor * optimizer.state[weights_of(optimizer)[1]]["exp_avg_sq"]).sum()
        for optimizer in (stepping, resting)
    )
    stepping.step()
    fresh.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_freed_gradients_are_not_kept_alive(backend):
    optimizer = train(build_stored("AdamW", LEAN, backend, max_grad_norm=1.0), 2)
    storages = [weakref.ref(weight.grad.untyped_storage()) for weight in weights_of(optimizer)]
    optimizer.zero_grad()
    assert [storage() for storage in storages] == [None] * len(SHAPES)


def test_a_dropped_optimizer_frees_its_state(backend):
    weights = make_weights([MATRIX])
    optimizer = train(leanstep.AdamW(weights, backend=backend), 2)
    storage = weakref.ref(optimizer.state[weights[0]]["exp_avg"].untyped_storage())
    del optimizer
    gc.collect()
    assert storage() is None


def test_two_optimizers_taking_turns_do_not_disturb_each_other(backend):
    first, second = (build_stored("AdamW", LEAN, backend, lr=lr) for lr in (1e-3, 0.1))
    for step in range(3):
        train(first, 1, start=step)
        with unchanged(first):
            train(second, 1, start=step)
    assert_same_bits(weights_of(first), weights_of(train(build_stored("AdamW", LEAN, backend), 3)))
