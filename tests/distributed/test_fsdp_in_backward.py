"""Under FSDP2, stepping in backward and offloaded gradients give the ordinary step's bits."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import common
from support.common import LEAN, PLAIN, Storage, assert_same_bits, build, normal
from support.ranks import on_ranks, on_simulated_ranks
from support.sharded import mesh, outcome
from support.simulated_device.testing import Gpu
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep._distributed.sharding import local_part
from leanstep._offload import buckets
from leanstep._offload.stand_ins import StandIn
from leanstep._torch import pinned


class Net(nn.Module):
    """The root holds an embedding that is tied to the head."""

    def __init__(self, reentrant):
        super().__init__()
        self.table, self.reentrant = nn.Embedding(71, 130), reentrant
        self.layers = nn.ModuleList(nn.Linear(130, 130) for _ in range(3))

    def forward(self, words):
        x = self.table(words)
        for layer in self.layers:
            plain = self.reentrant is None
            x = (layer(x) if plain else checkpoint(layer, x, use_reentrant=self.reentrant)).tanh()
        return (x @ self.table.weight.T).float().square().mean()


def on_device(params):
    return sum(p.grad is not None and not isinstance(local_part(p.grad), StandIn) for p in params)


def run(
    in_backward, rule="AdamW", storage=LEAN, reentrant=None, micro_batches=1, clip=0, **options
):
    torch.manual_seed(0)
    model, most = Net(reentrant).to(common.DEVICE, storage.dtype), [0]
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh(dist.get_world_size() // 2))
    params = list(model.parameters())
    optimizer = build(rule, params, lr=0.01, **storage.options, **options)
    for param in params:
        param.register_post_accumulate_grad_hook(lambda _: most.append(on_device(params)))
    handle = optimizer.step_in_backward() if in_backward else None
    for step in range(3):
        most.clear()
        for batch in range(micro_batches):
            words = (normal((5,), 100 * step + 10 * batch + dist.get_rank()).abs() * 9).long()
            with handle.accumulate(batch + 1 < micro_batches) if handle else nullcontext():
                model(words).backward()
        assert not (in_backward or "offload_gradients" in options) or not on_device(params)
        if clip:
            nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()
        optimizer.zero_grad()
    return outcome(optimizer), max(most)


@mock.patch.dict(buckets.BUCKET_ELEMENTS, cpu=1, other=1)
def check(options):
    (ours, most), (reference, _) = run(True, **options), run(False, **options)
    assert_same_bits(ours, reference)
    assert most == 1 or "micro_batches" in options


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"storage": PLAIN}),
        (2, {"rule": "Lamb", "storage": Storage(torch.float32, "fp16")}),
        (2, {"max_grad_norm": 0.01, "clip_scope": "tensor", "skip_nonfinite": False}),
        (2, {"reentrant": False}),
        (2, {"reentrant": True}),
        (2, {"micro_batches": 2}),
        (4, {}),
    ],
    ids=str,
)
def test_equals_the_ordinary_step(ranks, options):
    on_ranks(ranks, check, options)


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=str)
def test_equals_the_ordinary_step_on_gpus(options):
    on_simulated_ranks(2, check, options)


@mock.patch.dict(buckets.BUCKET_ELEMENTS, other=9000)
def check_offload(options):
    ours, most = run(False, micro_batches=2, offload_gradients=True, **options)
    assert_same_bits(ours, run(False, micro_batches=2, **options)[0])
    # The table and three layers in bf16 cross four times in each of three steps.
    # A copy of several tensors takes the padding between them along.
    gradients = sum(map(pinned.aligned, [2 * 36 * 130, *[2 * 65 * 130, 2 * 65] * 3]))
    assert most <= 1 and (options.get("offload") or Gpu().copied <= 3 * 4 * gradients)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0.01},
        {"offload": True, "max_grad_norm": 0.01, "reentrant": True},
        {"rule": "Lamb", "storage": Storage(torch.bfloat16, "fp16"), "max_grad_norm": 0.01},
        {"storage": Storage(torch.bfloat16, ("int8", "factored"))},
    ],
    ids=str,
)
def test_offloaded_gradients(options):
    on_simulated_ranks(2, check_offload, options)


def check_hsdp():
    for in_backward, options in ((True, {}), (False, {"offload_gradients": True})):
        with pytest.warns(UserWarning, match="HSDP keeps"):
            run(in_backward, **options)


def test_hsdp_says_what_it_keeps():
    on_ranks(4, check_hsdp)


def check_rates(rule):
    told = pytest.raises(RuntimeError, match="differ in lr_ratio")
    with told if rule == "Lamb" else pytest.warns(RuntimeWarning, match="differ in lr_ratio"):
        run(True, rule, PLAIN, lr_ratio=1 + dist.get_rank())


@pytest.mark.parametrize("rule", ["AdamW", "Lamb"])
def test_ranks_that_differ_are_told_as_in_an_ordinary_step(rule):
    on_ranks(2, check_rates, rule)


def sharded_ones():
    """It is not scattered, since gloo's thread would share its memory for a moment afterwards."""
    ones = torch.ones(4, 2, device=common.DEVICE)
    return nn.Parameter(distribute_tensor(ones, mesh(1), [Shard(0)], src_data_rank=None))


@mock.patch.dict(buckets.BUCKET_ELEMENTS, cpu=1, other=1)
def check_shared_weights(options):
    """LAMB's norms need collectives, and only one rank keeps an alias of the third weight."""

    def train(in_backward, alias):
        first, second, third = params = [sharded_ones() for _ in range(3)]
        optimizer = leanstep.Lamb(params, lr=0.5, eps=1.0, step_in_backward=in_backward, **options)
        _kept = third.detach() if dist.get_rank() else None
        for _ in range(2):
            ((first * alias(second)).cumsum(1) * second * third).to_local().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return outcome(optimizer)

    for alias in (lambda x: x.data, torch.Tensor.detach):
        assert_same_bits(train(True, alias), train(False, alias))


def test_shards_that_an_earlier_operation_reads_outside_autograd():
    on_ranks(2, check_shared_weights, {})


def test_shards_that_an_earlier_operation_reads_on_gpus():
    on_simulated_ranks(2, check_shared_weights, {"offload": True})


@mock.patch.dict(buckets.BUCKET_ELEMENTS, cpu=1)
def check_late_uses():
    first, second = params = [sharded_ones() for _ in range(2)]
    optimizer = leanstep.SGD(params, step_in_backward=True)
    hidden = checkpoint(lambda x: x * second.detach(), first, use_reentrant=False)
    with pytest.raises(RuntimeError, match="was read after"):
        (hidden * second).to_local().sum().backward()

    model = fully_shard(nn.Linear(4, 4), mesh=mesh(1))
    kept = []
    model.weight.register_post_accumulate_grad_hook(lambda param: kept.append(param.grad.data))
    optimizer = leanstep.SGD(model.parameters(), step_in_backward=True)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model(torch.ones(4)).sum().backward()
    kept[-1].div_(8)
    with pytest.raises(RuntimeError, match="edited through another tensor"):
        optimizer.step()


def test_late_uses_of_shards_and_of_their_gradients_raise():
    on_ranks(2, check_late_uses)


class Detachable(nn.Linear):
    def forward(self, x, use):
        if use == "detached":
            return nn.functional.linear(x, self.weight.detach(), self.bias.detach())
        return super().forward(x)


class CallsTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.between, self.twice = nn.Linear(4, 4), nn.Linear(4, 4), Detachable(4, 4)

    def forward(self, x, earlier_use, later_use):
        x = self.first(x)
        with torch.set_grad_enabled(earlier_use != "no_grad"):
            hidden = self.twice(x, earlier_use)
        return self.twice(self.between(x + hidden.tanh()), later_use).square().sum()


@mock.patch.dict(buckets.BUCKET_ELEMENTS, cpu=1)
def check_module_called_twice():
    def train(in_backward, *uses):
        torch.manual_seed(0)
        model = CallsTwice()
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh(1))
        optimizer = leanstep.SGD(model.parameters(), lr=0.1, step_in_backward=in_backward)
        for _ in range(2):
            model(torch.ones(2, 4), *uses).backward()
            optimizer.step()
            optimizer.zero_grad()
        return outcome(optimizer)

    for uses in (("trained", "trained"), ("trained", "detached"), ("no_grad", "trained")):
        assert_same_bits(train(True, *uses), train(False, *uses))
    with pytest.raises(RuntimeError, match=r"was read after.* called twice"):
        train(True, "detached", "trained")


def test_a_module_that_is_called_twice_is_right_or_raises():
    on_ranks(2, check_module_called_twice)


def check_zero():
    make = partial(leanstep.AdamW, process_group=dist.group.WORLD)
    zero = ZeroRedundancyOptimizer(Net(None).parameters(), make)
    with pytest.raises(RuntimeError, match="ZeRO"):
        zero.optim.step_in_backward()


def test_zero_is_refused():
    on_ranks(2, check_zero)
