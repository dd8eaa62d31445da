"""torch's private interfaces are there today, and steps work without the riskiest."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from support.common import LEAN, assert_same_run, build_stored, train
from support.ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from leanstep._backends import fingerprint
from leanstep._torch import private


@pytest.mark.parametrize("missing", ["tensor_offsets", "native_symbol"])
def test_without_the_compiled_loop_steps_warn_and_give_the_same_bits(monkeypatch, missing):
    expected = train(build_stored("AdamW", LEAN, "cpu"), 2)
    monkeypatch.setattr(f"leanstep._backends.cpu.fingerprint.{missing}", lambda *_: None)
    monkeypatch.setattr(fingerprint, "compiled_loop", cache(fingerprint.compiled_loop.__wrapped__))
    with pytest.warns(RuntimeWarning, match="checks tensors from Python"):
        assert_same_run(train(build_stored("AdamW", LEAN, "cpu"), 2), expected)


def test_an_unknown_symbol_or_layout_is_reported_as_absent(monkeypatch):
    assert private.native_symbol("no_such_function") is None
    monkeypatch.setattr(private, "dispatch_keys", lambda tensor: 12345)
    assert private.tensor_offsets() is None


def check_distributed_names():
    mesh = init_device_mesh("cpu", (2,))
    first, second, longer = (distribute_tensor(torch.ones(n), mesh, [Shard(0)]) for n in (4, 4, 6))
    assert torch.equal(*private.local_tensors([first]), first.to_local())
    a, b, c, plain = private.dtensor_specs([first, second, longer, torch.ones(4)])
    assert a == b != c and plain is None
    assert "cpu" in private.device_types(dist.group.WORLD)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    assert set(private.ddp_parameters(model)) == set(model.parameters())
    assert hasattr(model, "_use_python_reducer") and hasattr(model, "_join_config")


def test_distributed_names():
    on_ranks(2, check_distributed_names)


def test_without_the_engines_callbacks_stepping_in_backward_says_so(monkeypatch):
    private.autograd_engine.cache_clear()
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(RuntimeError, match=r"cannot work with torch .* use step"):
        build_stored("AdamW", LEAN, "cpu").step_in_backward()
