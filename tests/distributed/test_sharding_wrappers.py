"""Real models under DDP, FSDP2, tensor parallelism and ZeRO, and stages of a pipeline."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import LEAN, PLAIN, assert_same_bits, build, gradient, normal, weights_of
from support.ranks import on_ranks
from support.sharded import Setup, gathered, mesh, run, set_gradients, train
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import leanstep

CLIP = {"max_grad_norm": 0.1}


def make_model(dtype):
    torch.manual_seed(0)
    layers = [nn.LayerNorm(34), nn.Linear(34, 256), nn.Tanh(), nn.Linear(256, 34), nn.Linear(34, 1)]
    return nn.Sequential(*layers).to(dtype)


def split_by_tensor(model, device_mesh):
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(),
    }
    whole = DTensor.from_local
    model.register_forward_pre_hook(
        lambda _, x: whole(x[0], device_mesh, [Replicate()]).redistribute(placements=[Shard(1)])
    )
    return parallelize_module(model, device_mesh, plan)


def shard(model, device_mesh, **options):
    fully_shard(model[1], mesh=device_mesh, **options)
    return fully_shard(model, mesh=device_mesh, **options)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: shard(model, mesh()),
    "offload": lambda model: shard(model, mesh(), offload_policy=CPUOffloadPolicy(False)),
    "hsdp": lambda model: shard(model, mesh(2)),
    "tp": lambda model: split_by_tensor(model, mesh()),
    "fsdp+tp": lambda model: shard(split_by_tensor(model, mesh(2)["inner"]), mesh(2)["outer"]),
}


def train_beside_one_process(wrapper, rule, storage, path):
    """Both optimizers get the wrapped model's gradients. Midway, the wrapped one is replaced."""

    def make(wrap):
        model = wrap(make_model(storage.dtype))
        return model, build(rule, model.parameters(), backend="cpu", **storage.options, **CLIP)

    (model, optimizer), (alone, reference) = make(WRAPPERS[wrapper]), make(lambda model: model)
    batch = {"tp": 0, "fsdp+tp": dist.get_rank() // 2}.get(wrapper, dist.get_rank())
    for step in range(4):
        optimizer.zero_grad()
        model(normal((2, 4, 34), 10 * step + batch, storage.dtype)).square().mean().backward()
        for param, own in zip(model.parameters(), alone.parameters(), strict=True):
            own.grad = gathered(param.grad)
        optimizer.step()
        reference.step()
        assert optimizer.last_step.grad_norm == pytest.approx(reference.last_step.grad_norm)
        assert optimizer.last_step.grad_norm > CLIP["max_grad_norm"]
        if step == 1:
            dcp.save(contents(model, optimizer), checkpoint_id=path)
            model, optimizer = make(WRAPPERS[wrapper])
            load(model, optimizer, path)
    assert_same_bits(gathered(list(model.parameters())), gathered(list(alone.parameters())))
    names = optimizer.sharded_state_dict(model)["state"]
    assert list(names) == [name for name, _ in alone.named_parameters()]
    return gathered(list(model.parameters()))


def contents(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.sharded_state_dict(model)}


def load(model, optimizer, path):
    loaded = contents(model, optimizer)
    dcp.load(loaded, checkpoint_id=path)
    model.load_state_dict(loaded["model"])
    optimizer.load_sharded_state_dict(model, loaded["optimizer"])


@pytest.mark.parametrize(
    ("ranks", "wrapper", "rule", "storage"),
    [
        (2, "ddp", "Lamb", LEAN),
        (3, "fsdp", "Lamb", LEAN),
        (2, "offload", "Lamb", LEAN),
        (4, "hsdp", "Lamb", LEAN),
        (2, "tp", "SGD", PLAIN),
        (4, "fsdp+tp", "SGD", PLAIN),
    ],
    ids=str,
)
def test_wrapped_models_train_and_resume_as_one_process(tmp_path, ranks, wrapper, rule, storage):
    results = on_ranks(ranks, train_beside_one_process, wrapper, rule, storage, tmp_path)
    assert_same_bits(results, [results[0]] * ranks)


def with_fp16_gradients_and_a_grad_scaler():
    model = shard(make_model(torch.float16), mesh())
    optimizer, scaler = leanstep.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 8.0)
    skipped = []
    for spoiled in (False, True):
        optimizer.zero_grad()
        scaler.scale(model(normal((2, 34), 0, torch.float16)).float().mean()).backward()
        if spoiled and dist.get_rank() == 1:
            model[1].weight.grad.to_local()[0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        skipped.append(optimizer.last_step.skipped)
    return skipped, scaler.get_scale()


def test_grad_scaler_under_fsdp():
    assert on_ranks(2, with_fp16_gradients_and_a_grad_scaler) == [([False, True], 4.0)] * 2


def sharded_after_the_optimizer_was_made_on_meta():
    with torch.device("meta"):
        model = shard(make_model(torch.float32), mesh())
    optimizer = leanstep.AdamW(model.parameters(), lr=0.1, weight_decay=0)
    optimizer.state_dict()
    model.to_empty(device="cpu")
    for param in model.parameters():
        nn.init.zeros_(param).grad = torch.ones_like(param)
    optimizer.step()
    for weight in gathered(list(model.parameters())):
        torch.testing.assert_close(weight, torch.full_like(weight, -0.1))


def test_a_model_that_starts_on_the_meta_device():
    on_ranks(2, sharded_after_the_optimizer_was_made_on_meta)


def under_the_first_fsdp(use_orig_params):
    alone, batch = make_model(torch.float32), normal((2, 34), 0)
    model = FullyShardedDataParallel(
        copy.deepcopy(alone), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    for each in (alone, model):
        each(batch).sum().backward()
    world = dist.group.WORLD
    for rule, options in [
        ("SGD", CLIP),
        ("Lamb", {"process_group": world}),
        ("AdamW", {"moments": "int8"}),
    ]:
        with pytest.raises(ValueError, match="Use fully_shard"):
            build(rule, model.parameters(), **options).step()
    optimizer = leanstep.SGD(model.parameters(), process_group=world, **CLIP)
    optimizer.step()
    expected = nn.utils.get_total_norm([param.grad for param in alone.parameters()])
    assert optimizer.last_step.grad_norm == pytest.approx(float(expected))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_flat_shards_give_no_partial_norm(use_orig_params):
    on_ranks(2, under_the_first_fsdp, use_orig_params)


def under_zero(setup):
    model = setup.build()[0]
    make = partial(build, setup.rule, process_group=dist.group.WORLD)
    options = setup.storage.options | setup.options
    groups = [
        {"params": list(model), "param_names": [name for name, _ in model.named_parameters()]}
    ]
    return model, ZeroRedundancyOptimizer(groups, make, **options)


def train_under_zero(setup, steps):
    model, zero = under_zero(setup)
    train(zero, steps)
    return gathered(list(model)), zero.optim.last_step.grad_norm


@pytest.mark.parametrize("scope", ["global", "group", "tensor"])
def test_zero_clips_as_one_process(scope):
    """Two parameters leave the third rank with none."""
    setup = Setup("SGD", PLAIN, [(33, 131), (7,)], None, {"clip_scope": scope, **CLIP})
    reference = train(setup.build()[1], 2)
    for weights, norm in on_ranks(3, train_under_zero, setup, 2):
        assert_same_bits(weights, gathered(weights_of(reference)))
        assert norm == pytest.approx(reference.last_step.grad_norm, rel=1e-12)


def save_under_zero(setup, path):
    model, zero = under_zero(setup)
    train(zero, 2)
    set_gradients(zero, 9)
    model[0].grad[0, 0] = math.inf  # which only its owner reads
    zero.step()
    assert zero.optim.last_step.skipped
    zero.param_groups[0]["lr"] = 0.03  # as a scheduler would
    dcp.save(contents(model, zero.optim), checkpoint_id=path)
    zero.consolidate_state_dict()
    whole = (model.state_dict(), zero.state_dict()) if dist.get_rank() == 0 else None
    whole = copy.deepcopy(whole)
    return whole, gathered(weights_of(train(zero, 2, start=2)))


def resume_under_zero(setup, source):
    model, zero = under_zero(setup)
    if isinstance(source, tuple):
        model.load_state_dict(source[0])
        zero.load_state_dict(source[1])
    else:
        load(model, zero.optim, source)
    train(zero, 2, start=2)
    assert (zero.optim.loss_scale, zero.optim.skipped_steps) == (2**15, 1)
    return gathered(list(model))


def test_zero_resumes_on_another_number_of_ranks(tmp_path):
    shapes = [(33, 131), (40, 128), (64, 64), (7,)]
    setup = Setup("AdamW", LEAN, shapes, None, {"loss_scale": "dynamic", **CLIP})
    whole, expected = on_ranks(2, save_under_zero, setup, tmp_path)[0]
    for source in (whole, tmp_path):
        assert_same_bits(on_ranks(3, resume_under_zero, setup, source), [expected] * 3)


def zero_without_a_group(setup):
    model = setup.build()[0]
    make = partial(ZeroRedundancyOptimizer, list(model), leanstep.AdamW)
    for options in (CLIP, {"skip_nonfinite": True}, {"loss_scale": "dynamic"}):
        with pytest.raises(ValueError, match=r"partial\(leanstep.AdamW, process_group="):
            make(**options)
    with pytest.raises(ValueError, match="lr_ratio must be one number"):
        make(lr_ratio=lambda param: param.dim())
    zero = train(make(**setup.options), 2)
    zero.param_groups[0]["clip_scope"] = "global"
    with pytest.raises(ValueError, match="needs every gradient"):
        train(zero, 1)
    return gathered(list(model))


def test_zero_without_a_group_takes_no_decision_on_a_part():
    options = {"clip_scope": "tensor", "skip_nonfinite": False, **CLIP}
    setup = Setup("AdamW", PLAIN, [(33, 131), (7,)], None, options)
    assert_same_bits(on_ranks(2, zero_without_a_group, setup), [run(setup, 2)["weights"]] * 2)


def pipeline_stage():
    """Two stages of two ranks. The first has one sharded weight, the second two groups."""
    from torch.distributed.tensor import distribute_tensor

    stage, within = mesh(2).get_local_rank("outer"), mesh(2)["inner"]
    groups = []
    for index in [[0], [1, 2]][stage]:
        weight = nn.Parameter(distribute_tensor(torch.zeros(5, 6), within, [Shard(0)]))
        weight.grad = distribute_tensor(gradient(weight, 0, index), within, [Shard(0)])
        groups.append({"params": [weight]})
    across = mesh(2).get_group("outer")
    optimizer = leanstep.SGD(groups, lr=1, process_group=across, **CLIP)
    optimizer.step()
    moved = gathered(weights_of(optimizer))
    assert "process_group" not in optimizer.state_dict()["param_groups"][0]

    twin = copy.deepcopy(optimizer)
    for weight, original in zip(weights_of(twin), weights_of(optimizer), strict=True):
        weight.grad = original.grad
    twin.step()
    assert twin.last_step.grad_norm == optimizer.last_step.grad_norm
    for group in optimizer.param_groups:
        group["clip_scope"] = "group"
    with pytest.raises(ValueError, match=r"they have \[1, 2\] groups"):
        optimizer.step()
    return moved


def test_pipeline_stages_share_one_norm():
    grads = torch.stack([gradient(torch.zeros(5, 6), 0, index) for index in range(3)])
    results = on_ranks(4, pipeline_stage)
    torch.testing.assert_close(torch.stack(results[0] + results[3]), -0.1 * grads / grads.norm())


def misuse_a_process_group():
    weight, world = nn.Parameter(torch.zeros(3)), dist.group.WORLD
    with pytest.raises(ValueError, match="no option of a group"):
        leanstep.SGD([{"params": [weight], "process_group": world}])
    with pytest.raises(TypeError, match="must be a process group"):
        leanstep.SGD([weight], process_group=[0, 1])
    pickled = pickle.dumps(leanstep.SGD([weight], process_group=world, **CLIP))
    with pytest.raises(ValueError, match="lost in pickling"):
        pickle.loads(pickled)


def test_a_process_group_is_never_dropped_silently():
    on_ranks(1, misuse_a_process_group)


def resume_zero_with_empty_groups(directory):
    def started():
        model = DistributedDataParallel(nn.Linear(8, 8))
        groups = [{"params": [param]} for param in model.parameters()]
        return model, ZeroRedundancyOptimizer(groups, leanstep.AdamW, lr=1.0)

    model, zero = started()
    for group, lr in zip(zero.param_groups, (0.5, 0.25), strict=True):
        group["lr"] = lr
    dcp.save(zero.optim.sharded_state_dict(model), checkpoint_id=directory)
    model, zero = started()
    loaded = zero.optim.sharded_state_dict(model)
    dcp.load(loaded, checkpoint_id=directory)
    zero.optim.load_sharded_state_dict(model, loaded)
    return [group["lr"] for group in zero.param_groups]


def test_zero_restores_the_options_of_groups_that_are_empty_on_a_rank(tmp_path):
    assert on_ranks(2, resume_zero_with_empty_groups, tmp_path) == [[0.5, 0.25]] * 2
