"""`optimizer.state` alone keeps state alive, and nothing needs the cyclic collector."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from support.common import LEAN, MATRIX, build_stored, make_weights, train, weights_of
from support.ranks import on_ranks

import leanstep
from leanstep._step.kinds import ParamKind


@pytest.fixture(autouse=True)
def no_collector():
    train(build_stored("AdamW", LEAN, "cpu"), 1)  # imports leave garbage that holds their callers
    gc.disable()
    yield
    gc.enable()


def memory_of(tensors):
    return [weakref.ref(tensor.untyped_storage()) for tensor in tensors]


def state_memory(optimizer):
    return memory_of(x for entry in optimizer.state.values() for x in entry.values())


def is_freed(memory):
    return bool(memory) and not any(storage() for storage in memory)


def replace_by_copies(optimizer):
    for entry in optimizer.state.values():
        entry.update({key: tensor.clone() for key, tensor in entry.items()})


RELEASES = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "replace": replace_by_copies,
    "load": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


def stepped(how, backend="cpu"):
    in_backward = how == "in backward"
    options = {} if in_backward else {"max_grad_norm": 1.0, "loss_scale": 2.0}
    optimizer = build_stored("Lamb", LEAN, backend, **options)
    if how == "strided":
        weights_of(optimizer)[0].data = weights_of(optimizer)[0].data.T.contiguous().T
    if not in_backward:
        return train(optimizer, 2)
    optimizer.step_in_backward()
    sum(weight.sum() for weight in weights_of(optimizer)).backward()
    return optimizer


each_kind_of_step = pytest.mark.parametrize("how", ["plain", "strided", "in backward"])


@each_kind_of_step
@pytest.mark.parametrize("release", RELEASES)
def test_state_that_is_let_go_is_freed_at_once(backend, how, release):
    optimizer = stepped(how, backend)
    memory = state_memory(optimizer)
    RELEASES[release](optimizer)
    assert is_freed(memory)


@each_kind_of_step
def test_a_dropped_optimizer_frees_state_and_weights_at_once(how):
    optimizer = stepped(how)
    optimizer.state_dict(), optimizer.memory(), optimizer.master_weight(weights_of(optimizer)[0])
    memory = state_memory(optimizer) + memory_of(weights_of(optimizer))
    del optimizer
    assert is_freed(memory)


def test_a_weights_old_memory_is_freed_at_once():
    optimizer = stepped("plain")
    memory = memory_of(weights_of(optimizer))
    for weight in weights_of(optimizer):
        weight.data = weight.data.clone()
    assert is_freed(memory)


def check_attached_qadam():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = leanstep.QAdam(model.parameters(), warmup_steps=1)
    optimizer.attach(model)
    gc.disable()
    try:
        for release in (replace_by_copies, None):
            for _ in range(3):
                model(torch.ones(8)).sum().backward()
                optimizer.step()
            memory = state_memory(optimizer)
            optimizer = release(optimizer) or optimizer if release else None
            assert is_freed(memory)
    finally:
        gc.enable()
    model.zero_grad()
    model(torch.ones(8) * torch.distributed.get_rank()).sum().backward()
    assert (model.module.weight.grad == 0.5).all()


def test_a_ddp_model_keeps_no_state_of_qadam_and_outlives_it():
    on_ranks(2, check_attached_qadam)


def test_a_change_of_one_parameter_renews_one_row():
    optimizer = train(leanstep.AdamW(make_weights([MATRIX, (7,), (3, 5)])), 1)
    first, second, _ = weights_of(optimizer)
    with mock.patch.object(ParamKind, "of", wraps=ParamKind.of) as kinds_made:
        first.data = first.data.clone()
        optimizer.step()
        assert kinds_made.call_count == 0
        second.grad = second.grad.to_sparse()
        optimizer.step()
        assert kinds_made.call_count == 1
        optimizer.add_param_group({"params": make_weights([(2,)])})
        train(optimizer, 1)
        assert kinds_made.call_count == 2


def test_autograd_hears_of_writes_to_state_that_the_user_supplied():
    optimizer = train(leanstep.AdamW(make_weights()), 1)
    mine = optimizer.state[weights_of(optimizer)[0]]["exp_avg"] = torch.ones(MATRIX)
    stale = (torch.ones((), requires_grad=True) * mine).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_two_parameters_cannot_write_the_same_moment():
    optimizer = train(leanstep.AdamW(make_weights([MATRIX] * 2)), 1)
    first, second = optimizer.state.values()
    second["exp_avg"] = first["exp_avg"]
    with pytest.raises(ValueError, match=r"state 'exp_avg' of parameter 0 .* share memory"):
        optimizer.step()


def test_a_count_that_two_parameters_share_advances_once():
    optimizer = train(leanstep.AdamW(make_weights([MATRIX] * 2)), 1)
    first, second = optimizer.state.values()
    second["step"] = first["step"]
    train(optimizer, 2)
    assert first["step"] == second["step"] == 3
