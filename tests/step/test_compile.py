"""A training step under torch.compile."""

import pytest
import torch
from support.common import (
    LEAN,
    PLAIN,
    assert_same_run,
    build_stored,
    normal,
    set_gradients,
    weights_of,
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def training_step(optimizer):
    matrix, bias = weights_of(optimizer)

    def step(inputs):
        optimizer.zero_grad()
        loss = (inputs * matrix).tanh().sum() + bias.square().sum()
        optimizer.scale(loss).backward()
        optimizer.step()

    return step


def bare_step(optimizer):
    return lambda inputs: optimizer.step()


@pytest.mark.parametrize(
    ("rule", "storage", "make_step", "as_lr"),
    [
        ("AdamW", PLAIN, training_step, float),
        ("Lamb", LEAN, training_step, torch.tensor),
        ("SGD", PLAIN, bare_step, float),
    ],
    ids=["AdamW", "Lamb", "SGD"],
)
def test_same_result_and_no_recompiling_as_lr_changes(backend, rule, storage, make_step, as_lr):
    options = {"max_grad_norm": 1.0, "loss_scale": 4.0}
    compiled, eager = (build_stored(rule, storage, backend, **options) for _ in range(2))
    steps = {
        compiled: torch.compile(make_step(compiled), backend="eager"),
        eager: make_step(eager),
    }
    for number in range(5):
        inputs = normal((130,), number, storage.dtype)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            for optimizer, step in steps.items():
                set_gradients(optimizer, number)
                optimizer.param_groups[0]["lr"] = as_lr(0.1 / (number + 1))
                step(inputs)
    assert_same_run(compiled, eager)
    assert int(compiled.state_dict()["state"][0]["step"]) == 5
