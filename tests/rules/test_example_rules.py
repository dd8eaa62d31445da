"""The example's Prodigy beside the prodigyopt package, and its NorMuon beside the formula."""

import copy
from unittest import mock

import prodigyopt
import pytest
import torch
from own_rules import NorMuon, Prodigy
from ranks import on_ranks
from sharded import gathered, place
from sharded import train as train_shards
from support import drift, gradient, make_weights, normal, train, weights_of

from leanstep._backends.cpu import launch


def regression(make, steps=60):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1))
    start, optimizer = copy.deepcopy(model[0].weight), make(model.parameters())
    for step in range(steps):
        x = normal((32, 64), step)
        optimizer.zero_grad()
        (model(x) - x[:, :1].sin()).square().mean().backward()
        optimizer.step()
    return model[0].weight, start, optimizer.param_groups[0]["d"]


@pytest.mark.parametrize(("moments", "limit"), [("fp32", 0.002), ("int8", 0.05)])
def test_prodigy_follows_its_package(moments, limit):
    theirs, start, their_d = regression(lambda params: prodigyopt.Prodigy(params, weight_decay=0.1))
    ours, _, d = regression(lambda params: Prodigy(params, weight_decay=0.1, moments=moments))
    assert d == pytest.approx(their_d, rel=limit) and d > 1e-4
    assert drift(ours, theirs, start) < limit


def test_prodigy_takes_one_sweep_and_6_2_bytes():
    optimizer = Prodigy(make_weights([(256, 768)], torch.bfloat16), moments="int8", master_bits=24)
    with mock.patch.object(launch, "compile_kernel", wraps=launch.compile_kernel) as compiled:
        train(optimizer, 1)
    assert sum(bool(call.args[0].buffers) for call in compiled.call_args_list) == 1
    assert optimizer.memory().bytes_per_parameter < 6.2


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_normuon_is_the_formula(shape):
    (start,), buffer, squares = make_weights([shape]), 0, 0
    expected = start.detach().double()
    for step in range(4):
        grad = gradient(start, step).double()
        buffer = 0.95 * buffer + 0.05 * grad
        u, values, vh = torch.linalg.svd(x := 0.05 * grad + 0.95 * buffer, full_matrices=False)
        values = values / x.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        orthogonal = u * values @ vh
        squares = 0.95 * squares + 0.05 * orthogonal.square().mean(1, keepdim=True)
        even = orthogonal / (squares.sqrt() + 1e-8)
        expected = (
            expected
            - 0.02 * max(1, shape[0] / shape[1]) ** 0.5 * even * orthogonal.norm() / even.norm()
        )
    assert drift(weights_of(train(NorMuon(make_weights([shape])), 4))[0], expected, start) < 0.01


def on_shards(kind, how):
    weights = [torch.nn.Parameter(place(x.detach(), how)) for x in make_weights([(33, 130)] * 5)]
    return gathered(weights_of(train_shards(kind(weights, moments="int8"), 6)))


@pytest.mark.parametrize("kind", [Prodigy, NorMuon])
def test_results_do_not_depend_on_the_ranks(kind):
    starts, expected = make_weights([(33, 130)] * 5), on_shards(kind, None)
    for ours, theirs, start in zip(
        on_ranks(3, on_shards, kind, "rows")[2], expected, starts, strict=True
    ):
        assert drift(ours, theirs, start) < 1e-3
