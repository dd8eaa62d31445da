"""Seeded weights and gradients, lists of rules and formats, and exact comparison."""

import copy
import json
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

import leanstep
from leanstep._backends.base import JobTable
from leanstep._backends.slices import Slice
from leanstep._backends.staging import checked_operands
from support.gpu_checks import PORTED_RULES as PORTED_RULES

DEVICE = torch.device("cpu")
"""Where seeded tensors are made. Tests on the simulated device have a GPU here."""

RULES = ["AdamW", "Adam", "SGD", "Lamb", "Lion"]
MOMENTS = ["fp32", "bf16", "fp16", "int8", "int4"]

# The matrix is just large enough for int8 and int4, and its rows end in a partial block.
COUNTERS = ("step", "rounding_id", "exchange_ranks", "feedback_step")
MATRIX = (33, 130)
SHAPES = [MATRIX, (7,)]

# How far a short run on random gradients may end from the same run with fp32 moments, as a
# fraction of the distance travelled: a few times the rounding error of each format.
DRIFT = {"fp32": 1e-4, "bf16": 0.01, "fp16": 0.002, "int8": 0.03, "int4": 0.35}


class Storage(NamedTuple):
    """A weight dtype and the formats of its state."""

    dtype: torch.dtype
    moments: str | tuple[str, str] = "fp32"
    master_bits: int = 32

    @property
    def options(self):
        return {"moments": self.moments, "master_bits": self.master_bits}

    def __str__(self):
        moments = self.moments if isinstance(self.moments, str) else "+".join(self.moments)
        return f"{str(self.dtype).removeprefix('torch.')}-{moments}-{self.master_bits}"


PLAIN = Storage(torch.float32)
LEAN = Storage(torch.bfloat16, "int8", 24)

# Every moment format, and every master width under both 16-bit dtypes.
STORAGES = [
    PLAIN,
    Storage(torch.float64),
    Storage(torch.float32, "int4"),
    Storage(torch.bfloat16, "fp32", 32),
    LEAN,
    Storage(torch.bfloat16, "bf16", 16),
    Storage(torch.float16, "fp16", 32),
    Storage(torch.float16, ("fp16", "fp32"), 24),
    Storage(torch.float16, ("int4", "int8"), 16),
]

needs_grad_dtype = pytest.mark.skipif(
    not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10"
)
needs_torchs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
each_rule = pytest.mark.parametrize("rule", RULES)
each_moment_format = pytest.mark.parametrize("moments", MOMENTS)
each_storage = pytest.mark.parametrize("storage", STORAGES, ids=str)
plain_and_lean = pytest.mark.parametrize("storage", [PLAIN, LEAN], ids=str)

# AdamW in every storage; the other rules share its formats, so they take the two extremes.
each_rule_and_storage = pytest.mark.parametrize(
    ("rule", "storage"),
    [("AdamW", storage) for storage in STORAGES]
    + [(rule, storage) for rule in RULES[1:] for storage in (PLAIN, LEAN)],
    ids=str,
)


def build(rule, params, **options):
    """The optimizer named `rule`. SGD gets momentum, so that every rule has state."""
    if rule == "SGD":
        options.setdefault("momentum", 0.9)
    optimizer = getattr(leanstep, rule)(params, **options)
    return in_training(optimizer)


def in_training(optimizer):
    """A schedule-free optimizer begins in its other mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def build_stored(rule, storage, backend, shapes=SHAPES, **options):
    """An optimizer over seeded weights of `storage`'s dtype."""
    params = make_weights(shapes, storage.dtype)
    return build(rule, params, backend=backend, **storage.options, **options)


def normal(shape, seed, dtype=torch.float32):
    """Seeded noise whose values do not depend on the real `dtype`, apart from rounding."""
    generator = torch.Generator().manual_seed(seed)
    drawn_as = dtype if dtype.is_complex else torch.float32
    return torch.randn(shape, generator=generator, dtype=drawn_as).to(DEVICE, dtype)


def make_weights(shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(normal(shape, i, dtype)) for i, shape in enumerate(shapes)]


def filled(shape, value, dtype=torch.float32):
    return torch.nn.Parameter(torch.full(shape, value, dtype=dtype))


def clones(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def weights_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def gradient(param, step, index=0):
    return normal(param.shape, 1000 * (step + 1) + index, param.dtype)


def set_gradients(optimizer, step, scale=1.0):
    for index, param in enumerate(weights_of(optimizer)):
        if param.requires_grad:
            param.grad = gradient(param, step, index) * scale


def train(optimizer, steps, start=0, scale=1.0):
    """Take `steps` steps on gradients that depend only on the step's number."""
    for step in range(start, start + steps):
        set_gradients(optimizer, step, scale)
        optimizer.step()
    return optimizer


def stored_state(optimizer):
    """The state in `state_dict()`, under the keys and in the dtypes of `optimizer.state`."""
    return {index: as_live(entry) for index, entry in optimizer.state_dict()["state"].items()}


def as_live(entry):
    """A saved entry, read as the manual describes it."""
    return {
        key.partition(".")[0]: value if key.startswith(COUNTERS) else as_floats(value)
        for key, value in entry.items()
        if not isinstance(value, dict)
    }


def as_floats(value):
    """The wide floats whose bits a saved tensor holds as integers. Any other value stays."""
    dtype = {torch.int32: torch.float32, torch.int64: torch.float64}.get(getattr(value, "dtype", 0))
    if dtype is None:
        return value
    if hasattr(value, "to_local"):
        placed = value.device_mesh, value.placements
        local = value.to_local().view(dtype)
        return type(value).from_local(local, *placed, shape=value.shape, stride=value.stride())
    return value.view(dtype)


def exported_state(optimizer):
    """The decoded state, also of groups whose ratios torch could not go on with."""
    ratios = [group["lr_ratio"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr_ratio"] = 1.0
    state = optimizer.export_state_dict()["state"]
    for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
        group["lr_ratio"] = ratio
    return state


def undescribed(state_dict):
    """A copy that, like a file of version 2, says nothing of its parameters."""
    state_dict = copy.deepcopy(state_dict)
    for group in state_dict["param_groups"]:
        for key in json.loads(group.pop("format_record")):
            group.pop(key, None)  # the placeholders of options that came later
    return state_dict


def snapshot(optimizer):
    """A copy of the weights and of their state."""
    return {
        "weights": [param.detach().clone() for param in weights_of(optimizer)],
        "state": copy.deepcopy(optimizer.state_dict()["state"]),
    }


def decoded(optimizer, key, index=0):
    """The moment `key` of the parameter at `index`, whatever its format."""
    return optimizer.export_state_dict()["state"][index][key]


def drift(result, reference, start):
    """The distance from `reference`, as a fraction of how far `reference` went from `start`."""
    result, reference, start = (t.detach().double() for t in (result, reference, start))
    return float((result - reference).norm() / (reference - start).norm())


def run_program(backend, program, tensors, shape, **scalars):
    """One job on CPU tensors. Scalars that are not given are 1."""
    numbers = [scalars.get(name, 1.0) for name in program.all_scalars]
    tensors = {"step": torch.tensor(0), "is used": torch.ones((), dtype=torch.float64)} | tensors
    jobs, device = JobTable.of(program, [Slice.whole(shape)]), torch.device("cpu")
    numbers = torch.tensor(numbers, dtype=torch.float64)
    backend.prepare(program, jobs, device).run(
        checked_operands(program, jobs, [tensors], device), numbers
    )


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    return flat.copy_(tensor.detach().reshape(-1)).view(torch.uint8)


def assert_same_bits(actual, expected, path="value"):
    """Nested containers are alike, and their tensors equal in dtype, shape and every bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        differing_bytes = int((_bytes(actual) != _bytes(expected)).sum())
        assert differing_bytes == 0, path
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key, value in expected.items():
            assert_same_bits(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_same_bits(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, path


def assert_same_run(actual, expected):
    """Two optimizers hold the same weights and state, bit for bit."""
    assert_same_bits(snapshot(actual), snapshot(expected))


def assert_close_weights(actual, expected):
    """Two optimizers' weights agree to the rounding of a short run."""
    for ours, theirs in zip(weights_of(actual), weights_of(expected), strict=True):
        tolerance = 20 * torch.finfo(ours.dtype).eps
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@contextmanager
def unchanged(optimizer):
    """The enclosed code leaves every bit of the weights and their state as it was."""
    before = snapshot(optimizer)
    yield
    assert_same_bits(snapshot(optimizer), before)
