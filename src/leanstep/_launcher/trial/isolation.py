"""Keeps a trial from changing anything that the script can see."""

import contextlib
import io
import random
import warnings
from collections.abc import Iterator
from typing import NoReturn
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from leanstep._launcher.trial.scratch import Untriable
from leanstep._torch.modes import outside_autograd
from leanstep._torch.private import without_global_step_hooks

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor")


@contextlib.contextmanager
def keeping_random_states() -> Iterator[None]:
    """Put back the states of Python's, numpy's and torch's generators at the end of the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Inside, optimizers step without output, warnings, the script's hooks or its modes.

    Nothing is compiled either, which would take far longer than the steps.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_random_states())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(without_global_step_hooks())
        stack.enter_context(outside_autograd())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if dist.is_available():
            for name in _REDUCTIONS:
                stack.enter_context(mock.patch.object(dist, name, _refuse))
        yield


def _refuse(*_args: object, **_kwargs: object) -> NoReturn:
    # Every rank has the same gradients in a trial, so an average of them would go unnoticed.
    raise Untriable("its step adds up values from other ranks")
