"""torch's private interfaces are there today, and steps still work without them."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from support import LEAN, assert_same_run, build_stored, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from leanstep import _compat
from leanstep._backends import fingerprint


class PublicOnly:
    """An object as it would be if torch dropped its private attributes."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner, name)


@pytest.mark.parametrize("missing", ["tensor_offsets", "native_symbol"])
def test_without_the_compiled_loop_steps_warn_and_give_the_same_bits(monkeypatch, missing):
    expected = train(build_stored("AdamW", LEAN, "cpu"), 2)
    monkeypatch.setattr(f"leanstep._backends.cpu.fingerprint.{missing}", lambda *_: None)
    monkeypatch.setattr(fingerprint, "compiled_loop", cache(fingerprint.compiled_loop.__wrapped__))
    with pytest.warns(RuntimeWarning, match="checks tensors from Python"):
        assert_same_run(train(build_stored("AdamW", LEAN, "cpu"), 2), expected)


def test_an_unknown_symbol_or_layout_is_reported_as_absent(monkeypatch):
    assert _compat.native_symbol("no_such_function") is None
    monkeypatch.setattr(_compat, "dispatch_keys", lambda tensor: 12345)
    assert _compat.tensor_offsets() is None


def test_sparse_parts_and_copies_fall_back(monkeypatch):
    sparse = torch.eye(3).to_sparse(1)
    torch.testing.assert_close(
        _compat.sparse_parts(PublicOnly(sparse)), _compat.sparse_parts(sparse)
    )
    monkeypatch.delattr(torch, "_foreach_copy_")
    _compat.copy_all([target := torch.zeros(2)], [torch.ones(2)])
    assert target.tolist() == [1, 1]


def check_distributed_fallbacks():
    mesh = init_device_mesh("cpu", (2,))
    first, second, longer = (distribute_tensor(torch.ones(n), mesh, [Shard(0)]) for n in (4, 4, 6))
    assert torch.equal(*_compat.local_tensors([first, PublicOnly(first)]))
    for wrap in (lambda x: x, PublicOnly):
        a, b, c, plain = _compat.dtensor_specs(
            list(map(wrap, (first, second, longer, torch.ones(4))))
        )
        assert a == b != c and plain is None
    assert "cpu" in _compat.device_types(dist.group.WORLD)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    bare = SimpleNamespace(reducer=None, parameters=model.parameters)
    assert set(_compat.ddp_parameters(bare)) == set(_compat.ddp_parameters(model))
    assert hasattr(model, "_use_python_reducer") and hasattr(model, "_join_config")


def test_distributed_fallbacks():
    on_ranks(2, check_distributed_fallbacks)


def test_without_the_engines_callbacks_stepping_in_backward_says_so(monkeypatch):
    _compat.autograd_engine.cache_clear()
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(RuntimeError, match=r"cannot work with torch .* use step"):
        build_stored("AdamW", LEAN, "cpu").step_in_backward()
