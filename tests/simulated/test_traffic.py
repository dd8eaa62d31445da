"""What an offload queues and holds on the simulated device: copies, kernels, waits and peaks."""

import pytest
import torch
from support.common import LEAN, assert_same_run, make_weights, normal, weights_of
from support.simulated_device.timeline import COUNTS

import leanstep
from leanstep._offload import transfers

BOTH_OFFLOADS = {"offload": True, "offload_gradients": True}


def backward(optimizer, seed):
    """Gradients arrive one at a time, as in a model, and each has new memory."""
    weights = weights_of(optimizer)
    hooks = [w.register_hook(lambda x: normal(x.shape, seed, x.dtype)) for w in weights]
    sum(weight.sum() for weight in weights).backward()
    for hook in hooks:
        hook.remove()


def iteration(optimizer, step, micro_batches=2):
    for micro in range(micro_batches):
        backward(optimizer, 10 * step + micro)
    if not optimizer.defaults["step_in_backward"]:
        torch.nn.utils.clip_grad_norm_(weights_of(optimizer), 1e9)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.quick_cases(1)
@pytest.mark.load_bytes(4 << 20)  # a sixteenth, as the tensors are
@pytest.mark.parametrize("rank", [8, 16])
@pytest.mark.parametrize("origin", ["new", "loaded"])
def test_448_small_tensors_take_at_most_50_copies(gpu, rank, origin):
    shapes = [(16, 256), (4096 // rank, rank)] * 224  # rows of 8 take another format
    ours, reference = (
        leanstep.AdamW(make_weights(shapes, LEAN.dtype), **LEAN.options, **options)
        for options in (BOTH_OFFLOADS, {})
    )
    for step in range(3):
        for optimizer in (reference, ours):
            before = gpu.copies
            sum(weight.sum() for weight in weights_of(optimizer)).backward()
            in_backward, before = gpu.copies - before, gpu.copies
            optimizer.step()
            optimizer.zero_grad()
        if origin == "loaded" and not step:
            ours.load_state_dict(reference.state_dict())
    assert in_backward <= 50 and gpu.copies - before <= 50
    assert_same_run(ours, reference)


@pytest.mark.load_bytes(1 << 16)
def test_a_steady_iteration_uploads_no_table_and_waits_only_at_its_end(gpu):
    shapes = [(512, 256), (300,), (256, 256), (300,), (700, 128), (7,)]
    optimizer = leanstep.AdamW(make_weights(shapes, LEAN.dtype), **LEAN.options, **BOTH_OFFLOADS)
    gradients = [torch.ones_like(weight) for weight in weights_of(optimizer)]
    held = []
    for step in range(3):
        tables, waits = gpu.small_copies, gpu.waits
        for _ in range(3):
            held.append(fresh := [gradient.clone() for gradient in gradients])  # at new addresses
            torch.autograd.backward(weights_of(optimizer), fresh)
        assert not step or gpu.waits == waits
        torch.nn.utils.clip_grad_norm_(weights_of(optimizer), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert (gpu.small_copies, gpu.waits) == (tables, waits + 1)


@pytest.mark.load_bytes(1 << 16)
def test_a_piece_of_a_gradient_takes_one_kernel_and_one_copy_each_way(gpu):
    (weight,) = make_weights([(10, 1 << 14)], LEAN.dtype)  # ten pieces
    optimizer, gradient = leanstep.SGD([weight], offload_gradients=True), torch.ones_like(weight)
    for _ in range(2):
        weight.backward(gradient)
    COUNTS.clear()
    weight.backward(gradient)
    queued = {kind: COUNTS[kind] for kind in ("sweep", "kernel", "upload", "download")}
    assert queued == {"sweep": 10, "kernel": 0, "upload": 10, "download": 10}
    assert optimizer.param_groups and weight.grad.eq(3).all()


LARGEST = (2048, 512)
MODEL = [LARGEST, *[(256, 512), (512,)] * 24, LARGEST]
TABLES = 900_000
"""The launches' tables and scalars, each of which the allocator rounds up to 512 bytes."""


@pytest.mark.load_bytes(1 << 17)
@pytest.mark.parametrize("lr", [1e-3, 0.0], ids=["an ordinary start", "a warm-up from 0"])
@pytest.mark.parametrize("mode", ["both offloads", "state", "state, in backward"])
def test_the_device_holds_no_more_than_the_manual_says(gpu, mode, lr):
    weights = make_weights(MODEL, LEAN.dtype)
    gradients, largest = sum(weight.nbytes for weight in weights), weights[0].nbytes
    ring, waiting = transfers.BUFFER_BYTES, transfers.WAITING_GRADIENT_BYTES
    options, beside_weights = {
        "both offloads": (BOTH_OFFLOADS, transfers.ring_bytes_for_gradients() + largest),
        "state": ({"offload": True}, gradients + ring),
        "state, in backward": (
            {"offload": True, "step_in_backward": True},
            ring + waiting + largest,
        ),
    }[mode]
    warm = leanstep.AdamW(make_weights([(256, 512), (512,)], LEAN.dtype), **LEAN.options, **options)
    iteration(warm, 0, 1 if "backward" in mode else 2)  # the trials of kernels take memory too
    del warm
    optimizer = leanstep.AdamW(weights, lr=lr, **LEAN.options, **options)
    with gpu.capped(beside_weights + TABLES):
        for step in range(2):
            iteration(optimizer, step, 2 if mode == "both offloads" else 1)
    assert all(entry["step"] == 2 for entry in optimizer.state.values())
