"""A script that trains without our step is stopped in its first iteration, and no other is."""

import copy
from types import MethodType

import pytest
import torch
from support.real_gradients import Network

from leanstep import replace_optimizers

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
