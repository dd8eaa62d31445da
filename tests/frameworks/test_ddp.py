"""leanstep learns of DDP whenever the wrapper was made, and without searching for it."""

import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.processes import python
from torch import nn
from torch.nn.modules.module import _global_forward_pre_hooks
from torch.nn.parallel import DistributedDataParallel

import leanstep


@pytest.fixture(autouse=True)
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_copied_wrapper_is_noticed_before_any_update(compiled):
    wrapper = copy.deepcopy(DistributedDataParallel(nn.Linear(4, 4)))
    before = wrapper.module.weight.detach().clone()
    optimizer = leanstep.AdamW(wrapper.parameters(), step_in_backward=True)
    model = torch.compile(wrapper, backend="eager") if compiled else wrapper
    with pytest.raises(RuntimeError, match="under DDP"):
        model(torch.ones(4)).sum().backward()
    assert torch.equal(optimizer.param_groups[0]["params"][0], before)


EARLIER_THAN_THE_IMPORT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).bfloat16())
import leanstep
optimizer = leanstep.AdamW(model.parameters(), accum_dtype=torch.float32)
try:
    model(torch.ones(4).bfloat16())
except ValueError as error:
    print(error)
"""


def test_a_wrapper_from_before_the_import_is_noticed():
    assert "accum_dtype cannot work under" in python("-c", EARLIER_THAN_THE_IMPORT).stdout


def test_a_dropped_wrapper_is_no_obstacle():
    model = nn.Linear(4, 4)
    cycle = [DistributedDataParallel(model)]
    cycle.append(cycle)
    del cycle
    optimizer = leanstep.SGD(model.parameters(), lr=1.0, step_in_backward=True)
    expected = model.bias.detach() - 1
    model(torch.ones(4)).sum().backward()
    assert torch.equal(optimizer.param_groups[0]["params"][1], expected)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_ordinary_run_hooks_no_module(wrapped):
    gc.collect()
    model = DistributedDataParallel(nn.Linear(4, 4)) if wrapped else nn.Linear(4, 4)
    optimizer = leanstep.AdamW(model.parameters())
    assert not _global_forward_pre_hooks
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model(torch.ones(4)).sum().backward()
        optimizer.step()


def test_the_hook_for_an_unknown_holder_leaves_at_the_first_step():
    gc.collect()
    model = nn.Linear(4, 4)
    loss = model(torch.ones(4)).sum()  # whose graph holds the accumulators, as DDP would
    optimizer = leanstep.AdamW(model.parameters())
    assert len(_global_forward_pre_hooks) == 1
    loss.backward()
    optimizer.step()
    assert not _global_forward_pre_hooks


def test_many_groups_with_accum_dtype_cost_no_pass_over_the_heap():
    groups = [{"params": [nn.Parameter(torch.ones(4).bfloat16())]} for _ in range(30)]
    with mock.patch.multiple(gc, collect=None, get_referents=None, get_objects=None):
        optimizer = leanstep.AdamW(groups, accum_dtype=torch.float32)
    assert optimizer.param_groups[29]["params"][0].grad_dtype == torch.float32
