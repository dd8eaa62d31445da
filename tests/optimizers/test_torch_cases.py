"""The configurations and error inputs with which torch tests its own optimizers."""

import copy
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from support.common import assert_close_weights, make_weights, train

import leanstep

# Importing torch's test support freezes torch.backends for the process, so another one does it.
EXTRACT = """
import sys
import torch
from torch.testing._internal.common_optimizers import optim_db

cases = {}
for info in optim_db:
    if info.name in ("Adam", "AdamW", "SGD"):
        # Asking for a GPU's adds the tensor lr and betas; the tensors stay on the CPU.
        valid = [case.kwargs for case in info.optim_inputs_func(device="cuda")]
        invalid = [
            (given.params, given.kwargs, given.desc, case.error_type, case.error_regex)
            for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
            for given in [case.optimizer_error_input]
        ]
        cases[info.name] = valid, invalid
torch.save(cases, sys.argv[1])
"""

# Where we differ on purpose: the error that we raise instead, or None if we take the input.
DIFFERENCES = {
    "a param group cannot have duplicate parameters": ValueError,
    # Older releases of torch take it, and so must a class that replaces theirs.
    "dampening should be between 0 and 1": None,
    # These are limits of torch's own kernels.
    "lr as Tensor doesn't work with foreach & not capturable": None,
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True": None,
    "betas must be either both floats or both Tensors": None,
}

pytestmark = pytest.mark.parametrize("rule", ["Adam", "AdamW", "SGD"])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch_cases") / "cases.pt"
    subprocess.run([sys.executable, "-c", EXTRACT, path], check=True, timeout=600)
    return torch.load(path, weights_only=False)


def test_configurations(cases, backend, rule):
    valid, _ = cases[rule]
    assert len(valid) >= 9
    for options in valid:
        ours = getattr(leanstep, rule)(make_weights(), backend=backend, **copy.deepcopy(options))
        on_cpu = {name: value for name, value in options.items() if name != "capturable"}
        theirs = getattr(torch.optim, rule)(make_weights(), foreach=False, **on_cpu)
        assert_close_weights(train(ours, 5), train(theirs, 5))


def expecting(kind, message):
    if kind is None:
        return nullcontext()
    if issubclass(kind, Warning):
        return pytest.warns(kind, match=message)
    return pytest.raises(kind, match=message)


def test_error_inputs(cases, rule):
    _, invalid = cases[rule]
    assert len(invalid) >= 7
    for params, options, description, error_type, message in invalid:
        if description in DIFFERENCES:
            error_type, message = DIFFERENCES[description], None
        with expecting(error_type, message):
            getattr(leanstep, rule)(make_weights() if params is None else params, **options)
