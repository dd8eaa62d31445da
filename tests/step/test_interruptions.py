"""A signal or a failure never leaves a torn step or a half-loaded optimizer unnoticed."""

import copy
import itertools
import signal
import sys
from contextlib import contextmanager

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    assert_same_bits,
    assert_same_run,
    build_stored,
    plain_and_lean,
    set_gradients,
    snapshot,
    train,
    weights_of,
)
from torch.utils._python_dispatch import TorchDispatchMode

import leanstep

SHAPES = [MATRIX, (7,), (3, 5)]


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell's background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def at_call(number, action):
    """Runs `action` as the `number`-th function of leanstep returns."""
    calls = itertools.count()

    def profile(frame, event, _):
        if (
            event == "return"
            and "leanstep" in frame.f_globals.get("__name__", "")
            and next(calls) == number
        ):
            action()

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)


# Python drops an interrupt that lands in a generator's clean-up.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def is_same(first, second):
    try:
        assert_same_bits(first, second)
    except AssertionError:
        return False
    return True


def outcomes(make, act, stride):
    """For an interrupt at one place after another, whether `act` has then happened."""
    optimizer = make()
    before = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    act(optimizer)
    after = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    for number in itertools.count(0, stride):
        optimizer = make()
        try:
            with at_call(number, ctrl_c) as calls:
                act(optimizer)
            if next(calls) <= number:
                return
        except KeyboardInterrupt:
            found = snapshot(optimizer), optimizer.state_dict()["param_groups"]
            assert is_same(found, before) or is_same(found, after), number
            yield is_same(found, after)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def ready():
    optimizer = train(build_stored("Lamb", PLAIN, "cpu", SHAPES, loss_scale="dynamic"), 1)
    set_gradients(optimizer, 1)
    return optimizer


def test_ctrl_c_leaves_every_tensor_before_the_step_or_every_tensor_after_it():
    assert set(outcomes(ready, leanstep.Lamb.step, stride=2)) == {False, True}


def test_ctrl_c_leaves_the_old_state_or_the_new():
    saved = train(build_stored("Lamb", PLAIN, "cpu", SHAPES, lr=0.5), 3).state_dict()
    assert set(outcomes(ready, lambda o: o.load_state_dict(saved), stride=7)) == {False, True}


def test_a_handler_that_saves_sees_a_whole_step():
    optimizer, seen = ready(), []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(snapshot(optimizer)))
    try:
        with at_call(60, lambda: signal.raise_signal(signal.SIGTERM)):
            optimizer.step()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert_same_bits(seen, [snapshot(optimizer)])


class Failing(TorchDispatchMode):
    """Raises at those calls of an operation that `when` picks by their number."""

    def __init__(self, operation, when, error=MemoryError):
        super().__init__()
        self.operation, self.when, self.error, self.calls = (
            operation,
            when,
            error,
            itertools.count(),
        )

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if self.operation in operation.name() and self.when(next(self.calls)):
            raise self.error
        return operation(*args, **(kwargs or {}))


def used_and_saved(storage):
    return (train(build_stored("AdamW", storage, "cpu", SHAPES), steps) for steps in (1, 3))


@plain_and_lean
def test_a_load_that_runs_out_of_memory_blocks_until_one_succeeds(storage):
    optimizer, source = used_and_saved(storage)
    saved = source.state_dict()
    with pytest.raises(MemoryError), Failing("empty_permuted", lambda number: number >= 3):
        optimizer.load_state_dict(saved)
    for call in (
        optimizer.step,
        optimizer.state_dict,
        optimizer.export_state_dict,
        lambda: copy.deepcopy(optimizer),
    ):
        with pytest.raises(RuntimeError, match=r"load_state_dict\(\) failed .* Load a checkpoint"):
            call()
    optimizer.load_state_dict(saved)
    assert_same_bits(optimizer.state_dict(), saved)


def test_a_load_that_fails_once_is_finished():
    optimizer, source = used_and_saved(LEAN)
    saved = source.state_dict()
    with (
        pytest.raises(KeyboardInterrupt),
        Failing("empty_permuted", lambda n: n == 3, KeyboardInterrupt),
    ):
        optimizer.load_state_dict(saved)
    assert_same_bits(optimizer.state_dict(), saved)


def test_a_fresh_optimizer_stays_fresh_if_a_load_or_a_first_step_finds_no_memory():
    optimizer, (_, source) = build_stored("AdamW", LEAN, "cpu", SHAPES), used_and_saved(LEAN)
    saved = source.state_dict()
    for call in (lambda: optimizer.load_state_dict(saved), lambda: train(optimizer, 1)):
        with pytest.raises(MemoryError), Failing("empty_permuted", lambda number: number >= 6):
            call()
        assert not optimizer.state
    assert_same_run(train(optimizer, 3), source)


def test_a_step_that_fails_while_writing_cannot_be_saved():
    optimizer = train(build_stored("AdamW", LEAN, "torch", SHAPES), 1)
    with pytest.raises(MemoryError), Failing("aten::where", lambda number: number == 3):
        optimizer.step()
    with pytest.raises(RuntimeError, match="a step failed after it had begun to write"):
        optimizer.state_dict()


MODES = {
    "inference": torch.inference_mode,
    "no grad": torch.no_grad,
    "usual": torch.enable_grad,
}


@pytest.mark.parametrize(("building", "running"), list(itertools.product(MODES, repeat=2)))
def test_any_autograd_mode_gives_the_same_run(backend, building, running):
    def run(building, running):
        with MODES[building]():
            optimizer = build_stored("Lamb", LEAN, backend, loss_scale="dynamic", max_grad_norm=1.0)
            weights_of(optimizer)[0].data = weights_of(optimizer)[0].data.T.contiguous().T
            optimizer = copy.deepcopy(train(optimizer, 1))
        with MODES[running]():
            train(optimizer, 1, start=1).reset_state(weights_of(optimizer)[1])
            optimizer.load_state_dict(optimizer.state_dict())
        with MODES[building]():
            optimizer.param_groups[0]["dynamic_scale"] = 2.0
            return train(optimizer, 1, start=2)

    assert_same_run(run(building, running), run("usual", "usual"))
