"""A script that trains without our step is stopped in its first iteration, and no other is."""

import copy
import gc
from pathlib import Path
from types import MethodType, SimpleNamespace

import pytest
import torch
from support.common import assert_close_weights
from support.real_gradients import Network

from leanstep import replace_optimizers
from leanstep._launcher import errors

BYPASSED = "without calling the step"


@pytest.fixture
def built():
    with replace_optimizers():
        network = Network()
        yield network, torch.optim.AdamW(network.parameters())


@torch.no_grad()
def move(params, rate):
    for param in params:
        param.sub_(rate * param.grad.sign())


def test_steps_in_gradient_hooks(built):
    network, _optimizer = built
    for param in network.parameters():
        param.register_post_accumulate_grad_hook(lambda param: move([param], 1e-3))
    with pytest.raises(ValueError, match=BYPASSED):
        network(0).backward()


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_step_of_the_scripts_own(built, steps_before):
    network, optimizer = built
    for step in range(steps_before):
        network(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.step = MethodType(lambda self: move(network.parameters(), 1e-3), optimizer)
    network(0).backward()
    optimizer.step()
    with pytest.raises(ValueError, match=BYPASSED):
        optimizer.zero_grad()


def test_updates_by_hand(built):
    network, _optimizer = built
    network(0).backward()
    move(network.parameters(), 1e-3)
    network.zero_grad()
    with pytest.raises(ValueError, match=BYPASSED):
        network(1).backward()


def climb(network):
    move(network.parameters(), -1e-2)


@torch.no_grad()
def clamp(network):
    for param in network.parameters():
        param.clamp_(-0.05, 0.05)


@torch.no_grad()
def add_noise(network):
    for param in network.parameters():
        param.add_(torch.randn_like(param))


def step_with_another(network):
    torch.optim.SGD(network.parameters(), 0.1).step()


@pytest.mark.parametrize(
    "edit", [lambda _: None, climb, clamp, add_noise, step_with_another, copy.deepcopy]
)
def test_other_changes_between_backward_passes_are_no_bypass(built, edit):
    network, optimizer = built
    for step in range(3):
        network(step).backward()
        edit(network)
        optimizer.zero_grad()
    network(3).backward()
    optimizer.step()
    assert all(not param._backward_hooks for param in network.parameters())


def test_a_wrapper_around_our_step_is_no_bypass(built):
    network, optimizer = built
    inner = optimizer.step
    optimizer.step = MethodType(lambda self: inner(), optimizer)
    for step in range(3):
        network(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[network.gain]["step"] == 3


@pytest.mark.parametrize(
    "keep",
    [
        lambda network: copy.deepcopy(network.state_dict()),
        lambda network: SimpleNamespace(server=copy.deepcopy(network)),
    ],
)
def test_an_inner_loop_by_hand_is_no_bypass(keep, said):
    def reptile():
        network = Network()
        optimizer = torch.optim.SGD(network.parameters(), 0.5, momentum=0.5)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(2):
            kept = keep(network)
            for step in range(3):
                optimizer.zero_grad()
                network(step).backward()
                move(network.parameters(), 1e-2)
            moved = [param.detach().clone() for param in network.parameters()]
            network.load_state_dict(kept if isinstance(kept, dict) else kept.server.state_dict())
            for param, after in zip(network.parameters(), moved, strict=True):
                param.grad = param.detach() - after
            optimizer.step()
        return optimizer

    expected = reptile()
    with replace_optimizers():
        assert_close_weights(reptile(), expected)
    assert any("inner loop" in line for line in said())


@pytest.mark.parametrize("steps", [False, True])
def test_an_inner_loop_that_no_step_follows_fails_the_command(monkeypatch, steps):
    monkeypatch.setattr(errors, "_reason_file", reason := Path("refused"))
    network = Network()
    with replace_optimizers():
        optimizer = torch.optim.AdamW(network.parameters())
    _kept = copy.deepcopy(network)
    network(0).backward()
    move(network.parameters(), 1e-3)
    optimizer.zero_grad()
    if steps:
        optimizer.step()
    del optimizer
    gc.collect()
    assert reason.exists() != steps


def test_kept_weights_do_not_excuse_steps_in_gradient_hooks(built):
    network, _optimizer = built
    _kept = copy.deepcopy(network)
    test_steps_in_gradient_hooks(built)
