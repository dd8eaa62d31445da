"""The CPU's ways with short rows and small matrices give the torch back end's bits."""

import random

import pytest
import torch
from support.common import (
    LEAN,
    PLAIN,
    assert_same_run,
    build_stored,
    set_gradients,
    train,
    weights_of,
)

from leanstep._offload.buckets import BUCKET_ELEMENTS

NARROW = [(300, width) for width in (1, 3, 8, 9, 16, 31, 32, 33)] + [(8, 515), (3, 40, 32)]
SMALL = [(7, 5, 3, 3), (7, 5, 3, 3), (700, 3, 1, 1), (4, 4, 2, 3)]
LOOPED = [(17, 80, 3), (17, 80, 3), (33, 1, 31), (5, 3, 7, 7), (9, 45, 1), (40, 6, 131)]


def adafactor(backend, shapes):
    """It does not store the weight's norm, whose last bit follows the order of a sum."""
    return build_stored("Adafactor", PLAIN, backend, shapes, scale_parameter=False)


def test_rows_of_16_in_any_number():
    """Rows that share no vector are listed from the far end, and must not meet the others."""
    shapes = [(rows, 16) for rows in range(256 + 96, 256 + 128)]
    runs = [train(build_stored("AdamW", LEAN, name, shapes), 2) for name in ("cpu", "torch")]
    assert_same_run(*runs)


def test_factors_of_narrow_matrices():
    runs = [train(adafactor(name, NARROW), 3) for name in ("cpu", "torch")]
    assert_same_run(*runs)


def test_stacks_of_any_small_shape():
    """Their counts end within a vector, and their sides halve to odd and even lengths."""
    choose = random.Random(0).randint
    shapes = [(choose(1, 70), choose(1, 300), choose(1, 31)) for _ in range(15)]
    shapes += [(count, width, height) for count, height, width in shapes]
    runs = [train(adafactor(name, shapes), 2) for name in ("cpu", "torch")]
    assert_same_run(*runs)


def test_factors_with_gaps_are_written_where_they_lie():
    def run(has_gaps):
        optimizer = train(adafactor("cpu", [(300, 8)]), 1)
        (state,) = optimizer.state.values()
        memory = torch.zeros(300, 2)
        if has_gaps:
            state["exp_avg_sq_row"] = memory[:, :1].copy_(state["exp_avg_sq_row"])
        train(optimizer, 2, start=1)
        assert not memory[:, 1].any()
        return optimizer

    assert_same_run(run(has_gaps=True), run(has_gaps=False))


def test_channels_last_convolutions_in_several_batches(monkeypatch):
    monkeypatch.setitem(BUCKET_ELEMENTS, "cpu", 1000)

    def run(layout):
        optimizer = adafactor("cpu", [(30, 17, 3, 3)] * 2)
        for step in range(2):
            set_gradients(optimizer, step)
            for weight in weights_of(optimizer):
                weight.data = weight.data.contiguous(memory_format=layout)
                weight.grad = weight.grad.contiguous(memory_format=layout)
            optimizer.step()
        return optimizer

    assert_same_run(run(torch.channels_last), run(torch.contiguous_format))


@pytest.mark.parametrize("scale", [1.0, 1e-21, 1e17])
@pytest.mark.parametrize("shapes", [SMALL, LOOPED], ids=["unrolled", "looped"])
def test_small_matrices_with_unequal_counts_and_unusable_gradients(shapes, scale):
    def run(name):
        optimizer = adafactor(name, shapes)
        weights = weights_of(optimizer)
        for step in range(3):
            set_gradients(optimizer, step, scale)
            weights[0].grad[step] = 0
            weights[2].grad[step] = torch.inf
            if step == 1:
                weights[1].grad = None
            optimizer.step()
        for weight in weights:  # fp32 weights keep a NaN's bits, which differ between back ends
            weight.data.nan_to_num_(7.0)
        return optimizer

    assert_same_run(run("cpu"), run("torch"))
