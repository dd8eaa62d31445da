"""Hosts that flatten or wrap parameters, or that choose the optimizer's options."""

import copy

import pytest
import torch
from support.common import assert_same_bits, normal
from support.processes import installed, python
from support.ranks import on_ranks
from support.trainers import arguments, gpt2, isolated, trained  # noqa: F401
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import leanstep


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4))


def under_the_first_fsdp():
    def wrapped(**options):
        return FullyShardedDataParallel(network(), device_id=torch.device("cpu"), **options)

    model = wrapped(use_orig_params=True)
    decaying = leanstep.create_optimizer(model).param_groups[0]["param_names"]
    assert [name[-8:] for name in decaying] == ["0.weight", "2.weight"]
    with pytest.raises(ValueError, match="flat piece that FullyShardedDataParallel cut"):
        leanstep.create_optimizer(model, "muon")
    with pytest.raises(ValueError, match="use_orig_params=True"):
        leanstep.create_optimizer(wrapped())


def test_groups_go_by_the_shapes_that_the_first_fsdp_hides():
    on_ranks(2, under_the_first_fsdp)


def accumulating_under_ddp():
    model, message = network().bfloat16(), "accum_dtype cannot work under DistributedDataParallel"
    wrapper = DistributedDataParallel(copy.deepcopy(model))
    with pytest.raises(ValueError, match=message):
        leanstep.AdamW(wrapper.parameters(), accum_dtype=torch.float32)
    wrapper(torch.ones(8).bfloat16()).sum().backward()
    optimizer = leanstep.AdamW(model.parameters(), accum_dtype=torch.float32)
    with pytest.raises(ValueError, match=message):
        DistributedDataParallel(model)
    assert optimizer.param_groups


def test_accum_dtype_is_refused_under_ddp_in_either_order():
    on_ranks(2, accumulating_under_ddp)


class Wrapper(torch.Tensor):
    """Its values are those of `inner`, times `scale`."""

    def __new__(cls, inner, scale=None):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale=None):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return Wrapper(args[0].inner, args[0].scale)
        return function(*tree_map_only(Wrapper, lambda x: x.inner, args), **kwargs or {})


def test_a_mere_wrapper_is_stepped_and_a_scaled_one_refused():
    values = [normal((64, 64), 0).bfloat16() for _ in range(3)]
    weights = [nn.Parameter(x) for x in (values[0], Wrapper(values[1]), Wrapper(values[2], 2.0))]
    optimizers = [leanstep.AdamW([weight], moments="int8") for weight in weights]
    for weight in weights:
        weight.grad = normal((64, 64), 1).bfloat16()
    for optimizer in optimizers[:2] * 2:
        optimizer.step()
    assert_same_bits(values[1], values[0])
    assert_same_bits(*(x.state_dict()["state"] for x in optimizers[:2]))
    with pytest.raises(ValueError, match="a tensor subclass that leanstep cannot look into"):
        optimizers[2].step()


FLOAT8 = """
import os, torch, leanstep
from torch.distributed.fsdp import fully_shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
for is_sharded in (False, True):
    results = []
    for kind in (torch.optim.AdamW, leanstep.AdamW):
        torch.manual_seed(0)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        model = convert_to_float8_training(model, config=config)
        model = fully_shard(model) if is_sharded else model
        optimizer, x = kind(model.parameters(), lr=0.01), torch.randn(16, 64)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append(loss)
    torch.testing.assert_close(*results, rtol=1e-3, atol=0)
os._exit(0)  # FSDP keeps gloo's threads running, and they may abort Python's shutdown
"""


@pytest.mark.slow
def test_torchaos_float8_weights(tmp_path):
    python("-c", FLOAT8, path=installed(tmp_path, "torchao"))


def test_optim_args_are_honoured(tmp_path):
    args = arguments(tmp_path, optim="sgd", optim_args="momentum=0.9, nesterov=True")
    with leanstep.replace_optimizers():
        group = trained(gpt2(), args).param_groups[0]
    assert (group["momentum"], group["nesterov"]) == (0.9, True) and "moments" in group


def test_trainer_may_have_no_max_grad_norm(tmp_path):
    (args := arguments(tmp_path)).max_grad_norm = None
    assert leanstep.for_trainer(args, max_grad_norm=1.0)[1] == {"max_grad_norm": 1.0}


def test_a_fixed_loss_scale_that_was_never_applied_is_told():
    optimizer = leanstep.SGD((model := network()).parameters(), loss_scale=1024)
    model(torch.ones(8)).sum().backward()
    with pytest.warns(RuntimeWarning, match="loss_scale=1024.*the loss never got"):
        optimizer.step()
