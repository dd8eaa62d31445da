"""Temporary memory stays flat as the model grows."""

import tracemalloc
import weakref
from unittest import mock

import pytest
import torch
from support.common import LEAN, PLAIN, Storage, build, filled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leanstep._cli.checkpoints import files
from leanstep._cli.checkpoints.inspecting import inspect

MEGABYTE = 2**20
ROWS, COLUMNS = 1024, 1024


class Allocations(TorchDispatchMode):
    """Counts the bytes of the storages that torch's operations create."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        inputs = self.storages((args, kwargs))
        for key, storage in self.storages(result).items():
            if key not in inputs:
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    @staticmethod
    def storages(tree):
        tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
        storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
        return {id(storage): storage for storage in storages}

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def scratch_of(action):
    """The most memory that `action` held beyond what it left allocated, in torch and numpy."""
    tracemalloc.start()
    try:
        with Allocations() as tensors:
            action()
        live, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return (tensors.peak - tensors.live) + (peak - live)


def assert_flat(scratch_at):
    small, doubled = scratch_at(ROWS), scratch_at(2 * ROWS)
    # One more byte for each new element would be a whole megabyte.
    assert doubled - small < MEGABYTE / 2
    assert doubled <= 16 * MEGABYTE


def stepped(rule, storage, rows, transposed=(), **options):
    def matrix(role):
        if role in transposed:
            return filled((COLUMNS, rows), 1.0, storage.dtype).detach().t()
        return filled((rows, COLUMNS), 1.0, storage.dtype).detach()

    weight = torch.nn.Parameter(matrix("weight"))
    weight.grad = matrix("gradient")
    optimizer = build(rule, [weight], **storage.options, **options)
    optimizer.step()
    return optimizer


def test_the_measure_sees_temporaries_of_torch_and_numpy():
    tensor = torch.ones(MEGABYTE)
    assert scratch_of(lambda: tensor.double().sum()) >= 8 * MEGABYTE
    assert scratch_of(lambda: tensor.numpy().copy().sum()) >= 4 * MEGABYTE
    assert scratch_of(lambda: tensor.view(2, -1).add_(1)) < MEGABYTE / 2


@pytest.mark.parametrize(
    ("rule", "storage", "transposed"),
    [
        ("AdamW", PLAIN, ()),
        ("Lamb", LEAN, ()),
        ("SGD", PLAIN, ("gradient",)),
        ("SGD", PLAIN, ("weight", "gradient")),
    ],
    ids=str,
)
def test_step(backend, rule, storage, transposed):
    options = {"max_grad_norm": 1.0, "backend": backend}
    assert_flat(lambda rows: scratch_of(stepped(rule, storage, rows, transposed, **options).step))


@pytest.mark.parametrize(
    ("source", "target"),
    [(LEAN, LEAN), (Storage(torch.bfloat16), LEAN), (LEAN, Storage(torch.bfloat16))],
    ids=str,
)
def test_load(source, target):
    def scratch_at(rows):
        checkpoint = stepped("AdamW", source, rows).state_dict()
        optimizer = build("AdamW", [filled((rows, COLUMNS), 1.0, target.dtype)], **target.options)
        return scratch_of(lambda: optimizer.load_state_dict(checkpoint))

    assert_flat(scratch_at)


def test_constructor_allocates_no_state():
    # Wrappers may still move, shard or swap the parameters.
    weight = filled((ROWS, COLUMNS), 1.0)
    with Allocations() as tensors:
        build("AdamW", [weight])
    assert tensors.peak < MEGABYTE


def test_inspect(tmp_path, capsys):
    def scratch_at(rows):
        torch.save(stepped("AdamW", LEAN, rows).state_dict(), path := tmp_path / f"{rows}.pt")
        checkpoint = files.read(path)
        with mock.patch.object(files, "read", return_value=checkpoint):
            return scratch_of(lambda: inspect(path, each_tensor=False))

    assert_flat(scratch_at)
