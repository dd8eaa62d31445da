"""Cast weights under DDP, and the wrappers that are refused."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.autocast import (
    ROUNDED,
    WIDTH,
    Net,
    assert_equal,
    assert_same_move,
    autocast,
    backward,
    cast,
    stock,
    stored_in_bf16,
    values,
)
from support.ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import leanstep
from leanstep._casting import casting


def train(wrapper, optimizer, steps=range(4), micro_batches=2):
    for step in steps:
        for micro_batch in range(micro_batches):
            is_last = micro_batch == micro_batches - 1
            with contextlib.nullcontext() if is_last else wrapper.no_sync():
                backward(wrapper, 1000 * dist.get_rank() + step * micro_batches + micro_batch)
        optimizer.step()
        optimizer.zero_grad()
    return values(wrapper.module)


def wrapped(make, is_wrapped_first=False, **options):
    model = Net()
    wrapper = DistributedDataParallel(model, **options) if is_wrapped_first else None
    _, optimizer = make(model)
    return wrapper or DistributedDataParallel(model, **options), optimizer


def check_training(is_wrapped_first, options):
    micro_batches = 1 if options.get("static_graph") else 2
    expected = train(*wrapped(stock, **options), micro_batches=micro_batches)
    wrapper, optimizer = wrapped(cast, is_wrapped_first, **options)
    found = train(wrapper, optimizer, micro_batches=micro_batches)
    assert stored_in_bf16(wrapper.module) == ROUNDED
    assert_same_move(found, expected)
    assert_equal(copy.deepcopy(wrapper).module.state_dict(), found)
    return found


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("is_wrapped_first", [False, True])
@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
)
def test_ddp_trains_as_with_torchs_optimizer(is_wrapped_first, option):
    assert_equal(*on_ranks(2, check_training, is_wrapped_first, {option: True} if option else {}))


def check_resume(is_loaded_first):
    wrapper, optimizer = wrapped(cast)
    saved = train(wrapper, optimizer, range(2)), copy.deepcopy(optimizer.state_dict())
    model, other = cast()
    if is_loaded_first:
        other.load_state_dict(saved[1])
        if dist.get_rank() == 0:  # DDP's broadcast must bring all 32 bits to the other rank
            model.load_state_dict(saved[0])
    resumed = DistributedDataParallel(model)
    if not is_loaded_first:
        other.load_state_dict(saved[1])
        if dist.get_rank() == 0:
            model.load_state_dict(saved[0])
        for param in model.parameters():
            dist.broadcast(param.data, 0)
    assert_equal(train(resumed, other, range(2, 4)), train(wrapper, optimizer, range(2, 4)))


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_ddp_resumes_bit_for_bit(is_loaded_first):
    on_ranks(2, check_resume, is_loaded_first)


def check_holder(lets_go):
    model, optimizer = cast()
    aliases = [model.mix.data]  # as a collective's thread has, until it next gets to run
    pause = mock.patch("time.sleep", side_effect=lambda _: aliases.clear())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pause if lets_go else contextlib.nullcontext():
            backward(model, 0)
            optimizer.step()
    assert stored_in_bf16(model) == (ROUNDED if lets_go else ROUNDED - {"mix"})
    assert any("stay in fp32" in str(warning.message) for warning in caught) != lets_go


@pytest.mark.parametrize("lets_go", [False, True])
def test_only_a_lasting_hold_keeps_a_weight_in_fp32(lets_go):
    on_ranks(2, check_holder, lets_go)


def check_long_sums(reduces_each):
    inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))

    def last_sum(make):
        torch.manual_seed(0)
        layer, optimizer = make(nn.Linear(WIDTH, WIDTH))
        optimizer.param_groups[0]["lr"] = 0.0
        wrapper = DistributedDataParallel(layer)
        for count in (1, 8, 20) if reduces_each else (1, 16, 300):
            optimizer.zero_grad()
            for left in reversed(range(count)):
                with wrapper.no_sync() if left and not reduces_each else contextlib.nullcontext():
                    with autocast():
                        loss = wrapper(inputs).square().mean()
                    loss.backward()
            optimizer.step()
            yield layer.weight.grad.float()
        assert bool(stored_in_bf16(layer)) == (make is cast and not reduces_each)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for found, expected in zip(last_sum(cast), last_sum(stock), strict=True):
            assert (found - expected).norm() < 0.01 * expected.norm()
    assert any("no_sync" in str(warning.message) for warning in caught) == reduces_each


@pytest.mark.parametrize("reduces_each", [False, True])
def test_long_sums_under_ddp(reduces_each):
    on_ranks(2, check_long_sums, reduces_each)


class Experts(nn.ModuleList):
    def forward(self, inputs):
        return self[dist.get_rank()](inputs).square().mean()


def check_ranks_that_use_other_weights():
    torch.manual_seed(0)
    model, optimizer = cast(Experts(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    wrapper = DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(3):
        with autocast():
            wrapper(torch.randn(4, WIDTH)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert stored_in_bf16(model) == {"0.weight", "1.weight"}
    return values(model)


def test_ranks_agree_on_the_weights_to_cast():
    assert_equal(*on_ranks(2, check_ranks_that_use_other_weights))


def check_communication_hooks():
    def hook(calls, bucket):
        calls.append(bucket.buffer().dtype)
        return allreduce_hook(None, bucket)

    expected = train(*wrapped(stock))
    wrapper, optimizer = wrapped(cast)
    wrapper.register_comm_hook(calls := [], hook)
    assert_same_move(train(wrapper, optimizer), expected)
    assert calls.count(torch.bfloat16) == 3

    reduced = []
    all_reduce = dist.all_reduce

    def noting(tensor, *args, **kwargs):
        reduced.append(tensor.dtype)
        return all_reduce(tensor, *args, **kwargs)

    with mock.patch.object(casting, "LONGEST_BF16_SUM", 1):  # so two ranks are too many
        wrapper, optimizer = wrapped(cast)
    with mock.patch.object(dist, "all_reduce", noting):
        assert_same_move(train(wrapper, optimizer), expected)
    assert reduced.count(torch.float32) == 1 + 3 * 2 and torch.bfloat16 not in reduced


def test_a_users_hook_is_kept_and_many_ranks_sum_in_fp32():
    on_ranks(2, check_communication_hooks)


def check_refusals():
    with pytest.raises(ValueError, match="under FSDP2"):
        cast(fully_shard(Net()))
    model, optimizer = cast()
    fully_shard(model)  # as Accelerate does, which then swaps the optimizer's parameters
    optimizer.param_groups[0]["params"] = list(model.parameters())
    backward(model, 0)
    with pytest.raises(ValueError, match="under FSDP2"):
        optimizer.step()
    model = Net()
    with pytest.raises(ValueError, match="under ZeroRedundancyOptimizer"):
        leanstep.cast_weights(model, ZeroRedundancyOptimizer(model.parameters(), leanstep.AdamW))
    wrapper, optimizer = wrapped(lambda model: (model, leanstep.QAdam(model.parameters())))
    optimizer.attach(wrapper)
    with pytest.raises(ValueError, match="for QAdam"):
        leanstep.cast_weights(wrapper, optimizer)
    with pytest.raises(ValueError, match="accum_dtype cannot work under Distr"):
        wrapped(lambda model: cast(model, accum_dtype=torch.float32), is_wrapped_first=True)


def test_sharding_wrappers_are_refused_by_name():
    on_ranks(2, check_refusals)
