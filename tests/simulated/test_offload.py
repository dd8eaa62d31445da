"""Offloaded state gives the same bits, on the simulated device."""

import copy
from unittest import mock

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    Storage,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    each_rule_and_storage,
    make_weights,
    normal,
    plain_and_lean,
    set_gradients,
    train,
    unchanged,
    weights_of,
)
from support.ranks import on_simulated_ranks
from support.sharded import Setup, outcome
from support.sharded import train as train_sharded
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import leanstep
from leanstep._offload import buckets, transfers
from leanstep._torch import pinned

# Several loads of rows, a row longer than a load, narrow rows, and tensors that share a load.
SHAPES = [(70, 130), (2, 9001), (300, 17), (32771,), (7,), (), (0, 3)]


def pair(rule, storage, backend="auto", shapes=SHAPES, **options):
    return [
        build_stored(rule, storage, backend, shapes, offload=x, **options) for x in (True, False)
    ]


def state_tensors(optimizer):
    return [x for entry in optimizer.state.values() for x in entry.values() if x.dim()]


@pytest.mark.quick_cases(6)
@each_rule_and_storage
def test_same_bits(gpu, rule, storage):
    ours, reference = (train(optimizer, 3) for optimizer in pair(rule, storage))
    assert_same_run(ours, reference)
    assert gpu.copied >= 3 * 2 * sum(x.nbytes for x in state_tensors(ours)) > 0


@pytest.mark.parametrize("name", ["triton", "torch"])
def test_same_bits_on_each_backend(gpu, name):
    optimizers = pair("Lamb", LEAN, name, [MATRIX, (7,)], max_grad_norm=1.0)
    assert_same_run(*(train(optimizer, 2) for optimizer in optimizers))


def test_state_crosses_once_each_way_and_is_pinned_at_its_exact_size(gpu):
    optimizer = train(build_stored("AdamW", LEAN, "auto", SHAPES[:4], offload=True), 1)
    sizes = [x.nbytes for x in state_tensors(optimizer)]
    assert all(x.is_pinned() for x in state_tensors(optimizer))
    assert sum(gpu.pinned.values()) == sum(map(pinned.aligned, sizes))
    assert sum(sizes) <= gpu.up == gpu.down <= sum(gpu.pinned.values())
    optimizer.state.clear()
    assert not gpu.pinned


@plain_and_lean
def test_clipping_skipping_scaling_and_accumulation(gpu, storage):
    options = {"max_grad_norm": 1.0, "loss_scale": "dynamic", "accum_dtype": torch.float32}
    optimizers = pair("AdamW", storage, **options)
    for optimizer in optimizers:
        for size in (1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            for _ in range(2):
                optimizer.scale(sum(w.sin().sum() for w in weights_of(optimizer)) * size).backward()
            optimizer.step()
        assert optimizer.skipped_steps == 1
    assert_same_run(*optimizers)


@plain_and_lean
@pytest.mark.parametrize("kind", ["channels_last", "transposed", "sparse", "lazy", "complex"])
def test_other_kinds_of_tensor(gpu, storage, kind):
    optimizers = []
    for offload in (True, False):
        weight = normal((40, 16, 3, 3), 0, torch.complex64 if kind == "complex" else storage.dtype)
        if kind == "channels_last":
            weight = weight.to(memory_format=torch.channels_last)
        weight = nn.Parameter(weight.flatten(1).T if kind == "transposed" else weight)
        options = {"offload": offload, "lazy": kind == "lazy", **storage.options}
        optimizers.append(leanstep.AdamW([weight], **options))
        for step in range(2):
            grad = torch.empty_like(weight).copy_(normal(weight.shape, step, weight.dtype))
            grad[::3] = 0
            weight.grad = grad.to_sparse(1) if kind in ("sparse", "lazy") else grad
            optimizers[-1].step()
    assert_same_run(*optimizers)


@plain_and_lean
def test_a_checkpoint_moves_between_the_settings(gpu, storage):
    offloaded, resident = (train(x, 2) for x in pair("AdamW", storage))
    assert offloaded.state_dict()["param_groups"] == resident.state_dict()["param_groups"]
    saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in (resident, offloaded)]
    for optimizer, state_dict in zip((offloaded, resident), saved, strict=True):
        optimizer.load_state_dict(state_dict)
    assert all(pinned.is_pinned(x) for x in state_tensors(offloaded) if x.numel())
    assert not any(map(pinned.is_pinned, state_tensors(resident)))
    unbroken = train(build_stored("AdamW", storage, "auto", SHAPES), 4)
    for optimizer in (offloaded, copy.deepcopy(offloaded), resident):
        assert_same_run(train(optimizer, 2, start=2), unbroken)


def test_by_group_and_switched_in_a_run(gpu):
    def grouped(offload):
        first, second, frozen = make_weights([MATRIX, (70, 70), MATRIX], LEAN.dtype)
        groups = [{"params": [first, frozen.requires_grad_(False)], "offload": offload}]
        return train(leanstep.AdamW([*groups, {"params": [second]}], **LEAN.options), 2)

    ours, reference = grouped(True), grouped(False)
    assert sum(x.is_pinned() for x in state_tensors(ours)) == 5
    ours.param_groups[1]["offload"] = True
    assert_same_run(train(ours, 1, start=2), train(reference, 1, start=2))
    assert sum(x.is_pinned() for x in state_tensors(ours)) == 10


@pytest.mark.parametrize("steps", [0, 2])
def test_a_host_that_cannot_pin_says_how_much_and_loses_nothing(gpu, steps):
    ours, reference = (train(build_stored("AdamW", PLAIN, "auto"), steps) for _ in range(2))
    ours.param_groups[0]["offload"] = True
    set_gradients(ours, steps)
    with (
        gpu.host_with_room(30_000),
        pytest.raises(torch.OutOfMemoryError, match=r"34,376 more bytes .*only 30,000"),
    ):
        ours.step()
    assert not gpu.pinned
    assert_same_run(train(ours, 1, start=steps), train(reference, 1, start=steps))


def test_cpu_parameters_have_nothing_to_offload():
    optimizer = train(build_stored("AdamW", LEAN, "auto", offload=True), 1)
    assert not any(map(pinned.is_pinned, state_tensors(optimizer)))
    assert (optimizer.memory().host, optimizer.memory().device) == (optimizer.memory().total, 0)


def test_a_meta_model_shows_what_will_fit():
    with torch.device("meta"):
        weights = [nn.Parameter(torch.empty(7 * 2**18, 4096, dtype=torch.bfloat16))]
    resident, offloaded = (
        leanstep.AdamW(weights, offload=x, **LEAN.options).memory() for x in (False, True)
    )
    assert offloaded.host == 7 * 2**30 * 3.0625
    assert (resident.host, resident.device) == (0, offloaded.total)
    assert offloaded.device == 16 and "host" in str(offloaded)


def model_and(rule, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(130, 130) for _ in range(4))).to("cuda", LEAN.dtype)
    return model, build(rule, model.parameters(), **LEAN.options, **options)


def backward(model, batch):
    model(normal((2, 130), batch, LEAN.dtype)).square().sum().backward()


@pytest.mark.parametrize("rule", ["AdamW", "Lamb"])
@mock.patch.object(transfers, "WAITING_GRADIENT_BYTES", 50_000)
def test_in_backward_the_state_is_whole_when_backward_returns(gpu, rule):
    (model, ours), (plain, reference) = model_and(rule, offload=True), model_and(rule)
    ours.step_in_backward()
    for batch in range(3):
        backward(model, batch)
        backward(plain, batch)
        reference.step()
        reference.zero_grad()
        for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert_same_bits(
                {key: x.as_subclass(torch.Tensor) for key, x in ours.state[mine].items()},
                {key: x.as_subclass(torch.Tensor) for key, x in reference.state[theirs].items()},
            )
    assert_same_run(ours, reference)


@mock.patch.dict(buckets.BUCKET_ELEMENTS, other=1)
def test_a_backward_that_fails_leaves_no_transfer_running(gpu):
    (model, ours), (plain, reference) = model_and("AdamW", offload=True), model_and("AdamW")
    for net, optimizer in ((model, ours), (plain, reference)):
        optimizer.step_in_backward()
        net[1].weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            backward(net, 0)
    last = [x.state[weights_of(x)[-2]]["master_residual"] for x in (ours, reference)]
    assert last[1].any() and torch.equal(last[0], last[1].cpu())


def test_a_graph_is_refused_before_anything_changes(gpu):
    optimizer = train(build_stored("AdamW", LEAN, "auto", offload=True), 1)
    with (
        unchanged(optimizer),
        pytest.raises(RuntimeError, match="offload=True cannot be part of a CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


def sharded_run(setup, offload):
    setup = setup._replace(options={"offload": offload, "max_grad_norm": 1.0})
    _, optimizer = setup.build()
    optimizer.load_state_dict(copy.deepcopy(train_sharded(optimizer, 2).state_dict()))
    return outcome(train_sharded(optimizer, 1, start=2))


@pytest.mark.parametrize(
    "setup",
    [Setup("Lamb", LEAN), Setup("AdamW", Storage(torch.float32, "int4"), [(70, 300)], "columns")],
)
def test_shards(setup):
    runs = (on_simulated_ranks(2, sharded_run, setup, x, load_bytes=1 << 16) for x in (True, False))
    assert_same_bits(*runs)


def resumed_from_a_full_state_dict(setup):
    model, optimizer = setup.build()
    options = StateDictOptions(full_state_dict=True)
    saved = get_optimizer_state_dict(model, train_sharded(optimizer, 2), options=options)
    twin, resumed = setup.build()
    twin.load_state_dict(model.state_dict())
    set_optimizer_state_dict(twin, resumed, saved, options=options)
    assert_same_bits(*(outcome(train_sharded(x, 1, start=2)) for x in (resumed, optimizer)))


@pytest.mark.parametrize(
    "setup",
    [
        Setup("AdamW", Storage(torch.float32, ("int8", "factored")), options={"offload": True}),
        Setup("AdamWScheduleFree", LEAN),  # whose blank y is saved on the host
    ],
    ids=["factors", "schedule-free"],
)
def test_state_that_is_partly_on_the_host_takes_torchs_full_state_dict(setup):
    on_simulated_ranks(2, resumed_from_a_full_state_dict, setup)


def qadam_run(offload):
    model, optimizer = model_and("QAdam", warmup_steps=1, offload=offload)
    optimizer.attach(wrapped := DistributedDataParallel(model))
    for step in range(3):
        optimizer.zero_grad()
        backward(wrapped, step + 10 * torch.distributed.get_rank())
        optimizer.step()
    return outcome(optimizer)


def test_qadam():
    assert_same_bits(*(on_simulated_ranks(2, qadam_run, offload) for offload in (True, False)))
