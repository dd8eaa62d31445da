"""Limits and traps that only a GPU has, on the simulated device."""

import contextlib
import io
import sys
import warnings
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import (
    LEAN,
    MATRIX,
    assert_same_bits,
    assert_same_run,
    build_stored,
    make_weights,
    normal,
    set_gradients,
    train,
    unchanged,
    weights_of,
)
from support.ranks import on_simulated_ranks
from support.sharded import place
from support.simulated_device import memory
from torch.distributed.checkpoint import state_dict as dcp

import leanstep
from leanstep._backends import fingerprint, select_backend
from leanstep._backends.triton_kernels import launch
from leanstep._cli.main import main
from leanstep._offload.transfers import Transfers
from leanstep._torch import pinned

GPU = torch.device("cuda", 0)


def test_a_step_waits_for_no_other_optimizers_transfers(gpu):
    other = train(leanstep.AdamW(make_weights(), offload=True), 1)
    optimizer, waits = train(leanstep.AdamW(make_weights()), 1), gpu.waits
    train(optimizer, 1)
    assert other.state and gpu.waits == waits


def test_offloads_streams_go_before_the_models(gpu):
    priorities = []
    Transfers.of(GPU).side.run(
        lambda: priorities.append(torch.cuda.current_stream().priority), 0, ()
    )
    assert priorities == [torch.cuda.default_stream().priority - 1]


def with_other_matrices():
    weights = [torch.nn.Parameter(place(normal((8, 8 * n), n), "rows")) for n in (1, 2)]
    optimizer = leanstep.Muon(weights)
    for step in range(2):
        for n, weight in enumerate(weights):
            is_absent = step and n == dist.get_rank()
            weight.grad = None if is_absent else torch.ones_like(weight)
        with pytest.raises(RuntimeError, match="differ in") if step else contextlib.nullcontext():
            optimizer.step()


def test_ranks_with_other_matrices_never_enter_an_all_to_all():
    on_simulated_ranks(2, with_other_matrices)


def test_lightnings_resume_moves_only_the_state_that_is_not_offloaded(gpu):
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    offloaded, resident = make_weights([MATRIX, (7,)])
    groups = [{"params": [offloaded], "offload": True}, {"params": [resident]}]
    optimizer = train(leanstep.AdamW(groups), 1)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.state[resident]["exp_avg"] = optimizer.state[resident]["exp_avg"].cpu()
    _optimizer_to_device(optimizer, GPU)
    assert optimizer.state[offloaded]["exp_avg"].is_pinned()
    assert optimizer.state[resident]["exp_avg"].is_cuda
    assert len(optimizer.state.items()) == 2


def test_pinned_memory_outlasts_copies_from_it(gpu):
    tensor = pinned.pinned_zeros(torch.Size([9]), torch.uint8, GPU)
    tensor.to(GPU, non_blocking=True)
    waits_at_release, release = [], memory.DRIVER.cudaHostUnregister

    def unregister(address):
        waits_at_release.append(gpu.waits)
        release(address)

    with mock.patch.object(memory.DRIVER, "cudaHostUnregister", unregister):
        del tensor
    assert waits_at_release == [1] and not gpu.pinned


def test_a_full_state_dict_loads_beside_offloaded_state(gpu):
    def built():
        model = torch.nn.Linear(130, 33).cuda()
        groups = [{"params": [model.weight], "offload": True}, {"params": [model.bias]}]
        return model, leanstep.AdamW(groups)

    options = dcp.StateDictOptions(full_state_dict=True)
    (model, first), second = built(), built()
    saved = dcp.get_optimizer_state_dict(model, train(first, 2), options=options)
    dcp.set_optimizer_state_dict(*second, saved, options=options)
    assert_same_bits(second[1].state_dict()["state"], first.state_dict()["state"])


@pytest.mark.parametrize("is_reserved", [False, True])
def test_many_tensors_take_few_mappings_and_little_more_memory(gpu, is_reserved):
    sizes = [256 << n % 7 for n in range(70_000)]
    with pinned.Reservation((None, size) for size in sizes if is_reserved).active():
        tensors = [pinned.pinned_zeros(torch.Size([n]), torch.uint8, GPU) for n in sizes]
    assert len(gpu.pinned) < (4 if is_reserved else 4000)
    assert sum(gpu.pinned.values()) < 1.05 * sum(sizes)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in tensors)
    assert all(x.is_pinned() for x in tensors)
    starts = sorted((x.data_ptr(), x.nbytes) for x in tensors)
    assert all(at + size <= following for (at, size), (following, _) in pairwise(starts))
    del tensors
    assert not gpu.pinned


def accumulating(optimizer, steps):
    for step in range(steps):
        for micro in range(2):
            sum((w * (step + micro + 1)).sin().sum() for w in weights_of(optimizer)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("limit", [0, 10_000])
def test_a_driver_that_limits_pinning_leaves_pageable_memory_and_one_warning(gpu, limit):
    pinned._warn_of_pageable_memory.cache_clear()
    ours, reference = (
        build_stored("AdamW", LEAN, "auto", offload=x, offload_gradients=x) for x in (True, False)
    )
    with (
        mock.patch.object(memory.DRIVER, "pinnable_bytes", limit),
        mock.patch("support.simulated_device.timeline.is_planned", return_value=True),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        accumulating(ours, 3)  # a copy to pageable memory makes the host wait
    (warning,) = caught
    assert "ordinary memory" in str(warning.message) and sum(gpu.pinned.values()) <= limit
    assert not any(x.is_cuda for x in ours.state[weights_of(ours)[0]].values() if x.dim())
    assert_same_run(ours, accumulating(reference, 3))


def test_memory_that_another_rank_takes_meanwhile_is_missed_before_it_is_pinned(gpu):
    optimizer = build_stored("AdamW", LEAN, "auto", offload=True)
    set_gradients(optimizer, 0)
    with (
        mock.patch("leanstep._torch.host_memory.available_bytes", side_effect=[1 << 40, 0]),
        pytest.raises(torch.OutOfMemoryError, match="only 0 to spare"),
    ):
        optimizer.step()
    assert not (gpu.pinned or optimizer.state)


def test_a_checkpoint_that_the_host_has_no_room_for_changes_nothing(gpu):
    saved = train(build_stored("AdamW", LEAN, "auto"), 2).state_dict()
    optimizer = train(build_stored("AdamW", LEAN, "auto"), 1)
    optimizer.param_groups[0]["offload"] = True
    with gpu.host_with_room(100), pytest.raises(torch.OutOfMemoryError, match="only 100"):
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["offload"] = False
    assert_same_run(optimizer, train(build_stored("AdamW", LEAN, "auto"), 1))


def test_a_gpu_without_llvmlite_is_told_once(gpu):
    optimizer = train(leanstep.AdamW(make_weights()), 1)  # the simulated kernels need llvmlite
    fingerprint._tell_of_missing_llvmlite.cache_clear()
    with (
        mock.patch.object(fingerprint, "compiled_loop", lambda: None),
        mock.patch.dict(sys.modules, {"llvmlite.binding": None}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        train(optimizer, 2, start=1)
    assert ["llvmlite cannot be loaded" in str(x.message) for x in caught] == [True]
    assert_same_run(optimizer, train(leanstep.AdamW(make_weights()), 3))


def test_offloading_gradients_is_refused_in_a_graph(gpu):
    optimizer = accumulating(build_stored("AdamW", LEAN, "auto", offload_gradients=True), 1)
    with (
        unchanged(optimizer),
        pytest.raises(RuntimeError, match="offload a gradient"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        torch.autograd.backward(
            weights_of(optimizer), list(map(torch.ones_like, weights_of(optimizer)))
        )


def test_an_option_in_a_tensor_on_the_gpu_is_followed(gpu):
    limit, (weight,) = torch.tensor(1.0, device=GPU), make_weights([(4,)])
    optimizer = leanstep.SGD([weight], lr=1.0, max_grad_norm=limit)
    for value in (1.0, 0.5):
        limit.fill_(value)
        weight.data.zero_()
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        assert weight.norm().item() == pytest.approx(value)


def test_parking_frees_the_device(gpu):
    optimizer, reference = (train(build_stored("AdamW", LEAN, "auto"), 1) for _ in range(2))
    before, state = torch.cuda.memory_allocated(), optimizer.memory().total
    with optimizer.parked():
        assert torch.cuda.memory_allocated() <= before - state
    assert_same_run(train(optimizer, 1, start=1), train(reference, 1, start=1))


@pytest.mark.parametrize("action", ["read", "edit", "load"])
def test_parked_state_stays_on_the_host(gpu, action):
    def act(optimizer):
        if action == "load":
            optimizer.load_state_dict(optimizer.state_dict())
            return
        for weight in weights_of(optimizer):
            with optimizer.decoded_state(weight) as state:
                if action == "edit":
                    state["exp_avg"].mul_(0.5)

    optimizer, reference = (train(build_stored("AdamW", LEAN, "auto"), 1) for _ in range(2))
    act(reference)
    with optimizer.parked():
        act(optimizer)
        assert all(x.is_cpu for entry in optimizer.state.values() for x in entry.values())
    assert not any(entry["exp_avg"].is_cpu for entry in optimizer.state.values())
    assert_same_run(train(optimizer, 1, start=1), train(reference, 1, start=1))


def wide_weights_are_gathered(offload):
    shapes, options = [(70, 130), (7,)], {"ema_decay": 0.9, **LEAN.options}
    shards = (place(normal(shape, 0, LEAN.dtype), "rows") for shape in shapes)
    model = torch.nn.ParameterList(shards)
    optimizer = leanstep.AdamW(model.parameters(), offload=offload, **options)
    for weight in model:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    before = torch.cuda.memory_allocated()
    dicts = optimizer.master_state_dict(model), optimizer.ema_state_dict(model)
    assert not offload or torch.cuda.memory_allocated() == before
    values = [x for saved in dicts for x in saved.values()]
    values += [optimizer.master_weight(model[0]), optimizer.ema_weight(model[0])]
    gathered = [value.full_tensor().cpu() for value in values]
    values[0].mul_(2)
    assert torch.equal(values[0].full_tensor().cpu(), 2 * gathered[0])
    return gathered


def test_offloaded_master_weights_can_be_gathered_over_nccl():
    assert_same_bits(*(on_simulated_ranks(2, wide_weights_are_gathered, x) for x in (True, False)))


def test_a_gradient_on_its_way_to_the_host_is_waited_for(gpu):
    """FSDP's CPU offload calls the hooks straight after it has begun such a copy."""
    weight = torch.zeros(3, requires_grad=True)

    def download(param):
        param.grad = torch.full((3,), 5.0, device=GPU).to("cpu", non_blocking=True)

    weight.register_post_accumulate_grad_hook(download)
    with leanstep.SGD([weight], lr=1.0).step_in_backward():
        weight.sum().backward()
    assert weight.tolist() == [-5] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"step_in_backward": True},
        {"step_in_backward": True, "offload": True},
        {"offload_gradients": True, "max_grad_norm": 1.0},
    ],
    ids=str,
)
def test_gradients_that_arrive_on_several_streams(gpu, options):
    def trained(streams, **options):
        optimizer = build_stored("AdamW", LEAN, "auto", [MATRIX, (7,), (9,), MATRIX], **options)
        for _ in range(3):
            losses = []
            for weight, stream in zip(weights_of(optimizer), streams * 2, strict=True):
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    losses.append(weight.sin().sum())
                torch.cuda.current_stream().wait_stream(stream)
            sum(losses).backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    ours = trained([torch.cuda.Stream(), torch.cuda.Stream()], **options)
    plain = {"max_grad_norm": options.get("max_grad_norm")}
    assert_same_run(ours, trained([torch.cuda.current_stream()] * 2, **plain))


def test_state_that_the_user_has_pinned_is_used_where_it_lies(gpu):
    ours, reference = (train(leanstep.AdamW(make_weights(), offload=x), 1) for x in (True, False))
    entry = ours.state[weights_of(ours)[0]]
    entry["exp_avg"] = held = entry["exp_avg"].clone().pin_memory()
    assert_same_run(train(ours, 2, start=1), train(reference, 2, start=1))
    assert entry["exp_avg"] is held


def test_a_kernel_that_fails_its_trial_leaves_the_step_to_torch(gpu):
    def wrong(*arguments, **tiles):
        pass

    select_backend.cache_clear()
    with (
        mock.patch.object(launch.Kernels, "sweep", wrong),
        pytest.warns(RuntimeWarning, match="slower 'torch' back end on cuda:0.*differs"),
    ):
        ours = train(leanstep.AdamW(make_weights()), 2)
    select_backend.cache_clear()
    assert_same_run(ours, train(leanstep.AdamW(make_weights()), 2))


def test_the_bench_command_on_a_gpu(gpu):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["bench", "--device", "cuda", "--millions", "0.01", "--rounds", "1"]) == 0
    assert "a simulated GPU" in printed.getvalue() and "int8" in printed.getvalue()
    assert main(["bench", "--device", "cuda", "--millions", "1000"]) == 1
