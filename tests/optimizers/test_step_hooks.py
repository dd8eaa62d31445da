"""Step hooks run once, around the outermost `step`, however a subclass defines it."""

import functools

import pytest
from support.common import make_weights, train

import leanstep


def subclass(parent, decorate, events):
    class Mine(parent):
        @decorate
        def step(self, closure=None):
            events.append("step")
            return super().step(closure)

    return Mine


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("wraps", [False, True])
def test_hooks_run_once(wraps, depth):
    kind, events = leanstep.AdamW, []
    for _ in range(depth):
        kind(make_weights())  # which gives the parent's `step` its wrapper
        decorate = functools.wraps(kind.step) if wraps else lambda step: step
        kind = subclass(kind, decorate, events)
    optimizer = kind(make_weights())
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    train(optimizer, 2)
    assert events == ["before", *["step"] * depth, "after"] * 2


def test_hooks_run_again_after_a_step_that_failed():
    optimizer, events = leanstep.AdamW(make_weights()), []
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    optimizer.step()
    assert events == ["before"] * 2
