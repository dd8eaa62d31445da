"""The compiled loop that takes fingerprints, and the Python one that stands in for it, agree."""

import pytest
import torch

from leanstep._backends import fingerprint as module
from leanstep._backends.fingerprint import fingerprint


@pytest.fixture(params=["compiled", "python"])
def either_way(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(module, "compiled_loop", lambda: None)


def shrunk(tensor):
    tensor.untyped_storage().resize_(8)
    return tensor


def with_short_storage_at_an_offset():
    tensor = torch.ones(5, 4)[1:]
    tensor.untyped_storage().resize_(tensor.nbytes)
    return tensor


DIFFERENT = {
    "shape": lambda: torch.ones(2, 8),
    "more dimensions": lambda: torch.ones(4, 4, 1, 1, 1, 1, 1),
    "strides": lambda: torch.ones(4, 4).T,
    "dtype of the same size": lambda: torch.ones(4, 4, dtype=torch.int32),
    "meta": lambda: torch.ones(4, 4, device="meta"),
    "sparse": lambda: torch.ones(4, 4).to_sparse(),
    "negated view": lambda: torch._neg_view(torch.ones(4, 4)),
    "zeros without memory": lambda: torch._efficientzerotensor((4, 4)),
    "shrunk": lambda: shrunk(torch.ones(4, 4)),
    "short at an offset": with_short_storage_at_an_offset,
    "no tensor": lambda: "zero",
    "nothing": lambda: None,
    "not yet initialized": torch.nn.UninitializedParameter,
}


@pytest.mark.parametrize("change", DIFFERENT)
def test_another_kind_of_tensor_is_noticed(either_way, change):
    (usual, other), _ = fingerprint([torch.ones(4, 4), DIFFERENT[change]()])
    assert usual != other


def test_a_moved_tensor_matches_at_its_new_address(either_way):
    tensors = [torch.ones(4, 4), torch.ones(9, 4)[5:], torch.nn.Parameter(torch.ones(4, 4))]
    fingerprints, addresses = fingerprint(tensors).tolist()
    assert len(set(fingerprints)) == 1
    assert addresses == [tensor.data_ptr() for tensor in tensors]


def test_plain_tensors_are_left_to_the_compiled_loop(monkeypatch):
    tensors = [torch.ones(3), None, torch.ones(0), torch.ones(2, 3).T, torch.tensor(1)]
    expected = fingerprint(tensors).tolist()
    monkeypatch.delattr(module, "_kind")
    assert fingerprint(tensors).tolist() == expected
