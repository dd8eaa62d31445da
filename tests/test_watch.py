"""The compiled check of tensors, and the Python one that stands in for it, agree."""

import pytest
import torch

from leanstep._kernel import watch

each_watch = pytest.mark.parametrize("kind", [watch.TensorWatch, watch._CompiledWatch])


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
}


@each_watch
@pytest.mark.parametrize("change", DIFFERENT)
def test_another_kind_of_tensor_is_noticed(kind, change):
    first = torch.ones(3)
    assert kind([first, torch.ones(4, 4)]).locate([first, DIFFERENT[change]()]) is None


@each_watch
def test_a_moved_tensor_matches_at_its_new_address(kind):
    old, new, empty = torch.ones(4, 4), torch.ones(9, 4)[5:], torch.ones(0)
    watcher = kind([old, empty])
    assert watcher.matches_in_place([old, empty])
    assert not watcher.matches_in_place([new, empty])
    assert watcher.locate([new, empty])[0] == new.data_ptr()
    assert not watcher.matches_in_place([new, empty])
    assert watcher.locate([old, empty])[0] == old.data_ptr()


def test_the_compiled_check_is_in_use():
    assert type(watch.watch([])) is watch._CompiledWatch
