"""Checks of the triton back end on one device, for the tests and the GPU benchmark.

The usual reference is the torch back end on the CPU, which the rest of the tests vouch for.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer

import leanstep
from leanstep._backends import select_backend
from leanstep._backends.base import JobTable, Operands
from leanstep._backends.eager import TorchBackend
from leanstep._backends.slices import Slice
from leanstep._distributed import agreement
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Storage, sqrt
from leanstep._offload import buckets, transfers
from leanstep._torch.devices import HostCopy
from support.gpu_ranks import two_ranks

CPU = torch.device("cpu")
Action = Callable[[], object]

# Whole blocks over several chunks, rows that allow no vectors, a long odd vector, and nothing.
SHAPES = [(40, 512), (33, 130), (32771,), (0,)]
LEAN = {"dtype": torch.bfloat16, "moments": "int8", "master_bits": 24}
PORTED_RULES = ["Adafactor", "Prodigy", "AdamWScheduleFree", "StableAdamW", "AdEMAMix"]
GUARDED = {**LEAN, "max_grad_norm": 1.0, "loss_scale": "dynamic"}

CASES: dict[str, dict[str, Any]] = {
    "AdamW, fp32": {},
    "AdamW, fp64, AMSGrad": {"dtype": torch.float64, "amsgrad": True},
    "AdamW, bf16, int8, 24 bits": LEAN,
    "AdamW, bf16, int8, clip, loss scale": GUARDED,
    "AdamW, bf16, bf16, 16 bits": {**LEAN, "moments": "bf16", "master_bits": 16},
    "AdamW, fp16, fp16, 32 bits": {"dtype": torch.float16, "moments": "fp16"},
    "Adam, fp32, int4, decay": {"rule": "Adam", "moments": "int4", "weight_decay": 0.1},
    "SGD, bf16, clamp": {**LEAN, "rule": "SGD", "momentum": 0.9, "max_grad_value": 0.5},
    "LAMB, bf16, int8, clip": {**LEAN, "rule": "Lamb", "max_grad_norm": 1.0},
    "Lion, fp32, int8": {"rule": "Lion", "moments": "int8"},
    "AdamW, bf16, int4, factored, clip": {**GUARDED, "moments": ("int4", "factored")},
    "LAMB, fp32, factored": {"rule": "Lamb", "moments": ("fp32", "factored")},
    "AdamW, bf16, int8, fp16 average": {**LEAN, "ema_decay": 0.9, "ema_format": "fp16"},
    "QAdam, fp32": {"rule": "QAdam", "warmup_steps": 1},
    "AdamW, bf16, int8, cautious decay": {**LEAN, "cautious_decay": True},
    **{f"{rule}, bf16, int8": {**LEAN, "rule": rule} for rule in PORTED_RULES},
}


class NotHereError(Exception):
    """The machine lacks what a check needs."""


def normal(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def shifted(tensor: Tensor, items: int) -> Tensor:
    """A copy that starts `items` past an aligned address."""
    return tensor.new_empty(items + tensor.numel())[items:].view(tensor.shape).copy_(tensor)


def build(
    devices: torch.device | list[torch.device],
    backend: str,
    rule: str = "AdamW",
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Optimizer:
    devices = devices if isinstance(devices, list) else [devices]
    weights = [
        torch.nn.Parameter(normal(shape, n).to(devices[n % len(devices)], dtype))
        for n, shape in enumerate(SHAPES)
    ]
    optimizer = getattr(leanstep, rule)(weights, backend=backend, **options)
    getattr(optimizer, "train", tuple)()  # a schedule-free one begins in its other mode
    return optimizer


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return optimizer.param_groups[0]["params"]


def set_gradients(optimizer: Optimizer, step: int, shift: int = 0, scale: float = 1) -> None:
    for n, weight in enumerate(weights_of(optimizer)):
        gradient = normal(weight.shape, 100 * (step + 1) + n) * scale
        weight.grad = shifted(gradient.to(weight.device, weight.dtype), shift)


def train(optimizer: Optimizer, steps: range, shift: int = 0, scale: float = 1) -> Optimizer:
    for step in steps:
        set_gradients(optimizer, step, shift, scale)
        optimizer.step()
    return optimizer


def assert_same(actual: Optimizer, expected: Optimizer) -> None:
    """Weights and state are equal. Only float64 can show a device's own pow or order of sums."""
    contents = [
        {"weights": weights_of(optimizer), "state": optimizer.state_dict()["state"]}
        for optimizer in (actual, expected)
    ]
    sums = [[entry.pop("RMS", 0) for entry in x["state"].values()] for x in contents]
    torch.testing.assert_close(*sums, rtol=1e-12, atol=0, check_device=False)
    tolerance = 1e-12 if weights_of(actual)[0].dtype == torch.float64 else 0
    torch.testing.assert_close(*contents, rtol=tolerance, atol=tolerance, check_device=False)


def same_bits(device: torch.device, options: dict[str, Any]) -> None:
    """The gradients move, in and out of alignment, and the last are all zero."""
    ours, reference = build(device, "triton", **options), build(CPU, "torch", **options)
    for optimizer in (ours, reference):
        train(optimizer, range(1))
        train(optimizer, range(1, 2), shift=1)
        train(optimizer, range(2, 3), scale=0)
    assert_same(ours, reference)


def subnormal_moments(device: torch.device) -> None:
    """Squares of these gradients are subnormal, which a GPU may be told to take for zero."""
    ours, reference = (
        train(build(*where, eps=1e-30), range(2), scale=1e-19)
        for where in ((device, "triton"), (CPU, "torch"))
    )
    assert_same(ours, reference)


def quotients_and_roots(device: torch.device) -> None:
    """Of floats of every kind. Neighbours share an exponent, since they share a branch."""
    generator, count = torch.Generator().manual_seed(0), 2**24 if device.type == "cuda" else 2**17
    exponents = torch.randint(256, (2, count // 8, 1), generator=generator) << 23
    fractions = torch.randint(2**23, (2, count // 8, 8), generator=generator)
    fractions[:, ::7] &= 3
    fractions[:, ::5] |= 2**23 - 4
    signs = torch.randint(2, (2, count // 8, 1), generator=generator) << 31
    operands = (signs | exponents | fractions).int().view(torch.float32).flatten(1)
    operands[0, 8::32], operands[0, 9::64], operands[1, 8::96] = 0.0, -0.0, 0.0
    left, right = Buffer("left", Storage.F32), Buffer("right", Storage.F32)
    program = Program({left: left.load() / right.load(), right: sqrt(right.load())})
    results = operands.to(device, copy=True), operands
    backends = select_backend("triton", device), TorchBackend()
    for result, runner in zip(results, backends, strict=True):
        jobs = JobTable.of(program, [Slice.whole((count,))])
        tensors = Operands.of({"left": [result[0]], "right": [result[1]]})
        runner.prepare(program, jobs, result.device).run(tensors, result.new_empty(0).double())
    assert torch.equal(
        *(x.cpu().masked_fill(x.cpu().isnan(), torch.nan).view(torch.int32) for x in results)
    )


def close_to_torch(device: torch.device) -> None:
    ours = build(device, "triton")
    theirs = torch.optim.AdamW(copy.deepcopy(weights_of(ours)), foreach=False)
    torch.testing.assert_close(*(weights_of(train(o, range(3))) for o in (ours, theirs)))


def fallback(device: torch.device) -> None:
    ours, reference = (train(build(d, "torch", **GUARDED), range(2)) for d in (device, CPU))
    assert_same(ours, reference)


def overflow(device: torch.device) -> None:
    ours, reference = build(device, "triton", **GUARDED), build(CPU, "torch", **GUARDED)
    for optimizer in (ours, reference):
        train(optimizer, range(1))
        weights_of(optimizer)[2].grad[-1] = torch.inf
        optimizer.step()
        train(optimizer, range(1, 2))
    assert (ours.skipped_steps, ours.loss_scale) == (1, 2.0**15)
    assert_same(ours, reference)


def strides_and_sparse_rows(device: torch.device) -> None:
    def run(device: torch.device, backend: str) -> Optimizer:
        values = normal((40, 512), 0).to(device, torch.bfloat16)
        weights = [shifted(values, 3), values.t().contiguous().t(), values.clone()]
        options = {"moments": "int8", "master_bits": 24, "lazy": True, "backend": backend}
        optimizer = leanstep.AdamW(list(map(torch.nn.Parameter, weights)), **options)
        for step in range(2):
            set_gradients(optimizer, step)
            table = weights_of(optimizer)[2]
            table.grad[step::3] = 0
            table.grad = table.grad.to_sparse(1)
            optimizer.step()
        return optimizer

    assert_same(run(device, "triton"), run(CPU, "torch"))


def short_rows_and_transposed_weights(device: torch.device) -> None:
    def run(device: torch.device, backend: str, moments: str) -> Optimizer:
        weights = [normal((259, length), length) for length in (16, 24, 32, 64)]
        weights.append(normal((24, 40, 3, 3), 0).contiguous(memory_format=torch.channels_last))
        weights.append(normal((130, 70), 1).t())
        weights = [torch.nn.Parameter(weight.to(device, torch.bfloat16)) for weight in weights]
        optimizer = leanstep.AdamW(weights, moments=moments, master_bits=24, backend=backend)
        for step in range(2):
            for weight in weights:
                weight.grad = torch.empty_like(weight).copy_(normal(weight.shape, step))
            optimizer.step()
        return optimizer

    for moments in ("int8", "int4"):
        assert_same(run(device, "triton", moments), run(CPU, "torch", moments))


def resume(device: torch.device) -> None:
    original = train(build(CPU, "torch", **LEAN), range(2))
    resumed = build(device, "triton", **LEAN)
    resumed.load_state_dict(original.state_dict())
    for target, source in zip(weights_of(resumed), weights_of(original), strict=True):
        target.detach().copy_(source)
    assert_same(train(resumed, range(2, 3)), train(original, range(2, 3)))
    exported = (optimizer.export_state_dict()["state"] for optimizer in (resumed, original))
    torch.testing.assert_close(*exported, rtol=0, atol=0, check_device=False)


def repeatable_sums(device: torch.device) -> None:
    """The norm keeps all 64 bits from run to run, wherever the gradients lie."""
    optimizer = build(device, "triton", **GUARDED)
    norms = set()
    for shift in (0, 0, 1, 4):
        for weight in weights_of(optimizer):
            # A wide range, or float64 would add these squares exactly in any order.
            gradient = (4 * normal(weight.shape, 1)).exp()
            weight.grad = shifted(gradient.to(device, weight.dtype), shift)
        optimizer.step()
        norms.add(optimizer.last_step.grad_norm * optimizer.loss_scale)
    assert len(norms) == 1, norms


def _need_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise NotHereError("needs a GPU")


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def no_synchronisation(device: torch.device) -> None:
    _need_gpu(device)
    for options in ({}, GUARDED, *({**LEAN, "rule": rule} for rule in ("Lamb", *PORTED_RULES))):
        train(build(device, "triton", **options), range(1))  # a new kernel's trial does wait
        optimizer = build(device, "triton", **options)
        for step in range(3):
            set_gradients(optimizer, step, shift=step)
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            with _waiting_is_an_error():
                optimizer.step()


def current_stream(device: torch.device) -> None:
    _need_gpu(device)
    ours = train(build(device, "triton", **LEAN), range(1))
    set_gradients(ours, 1, scale=0.5)
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)  # a kernel on another stream would see the halved gradients
        for weight in weights_of(ours):
            weight.grad *= 2
        ours.step()
    stream.synchronize()
    assert_same(ours, train(build(CPU, "torch", **LEAN), range(2)))


def captured(action: Action) -> Action:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        action()
    return graph.replay


def graph_capture(device: torch.device) -> None:
    """Replays follow a tensor lr and skip an overflow, with ordinary steps between them."""
    _need_gpu(device)
    lr = torch.tensor(2.0**-7, device=device)
    ours = train(build(device, "triton", lr=lr, **GUARDED), range(1))
    reference = train(build(CPU, "torch", lr=2.0**-7, **GUARDED), range(1))
    eager_gradients = [weight.grad for weight in weights_of(ours)]
    set_gradients(ours, 0, shift=1)
    graph_gradients = [weight.grad for weight in weights_of(ours)]
    replay = captured(ours.step)

    # A graph keeps the numbers that it was captured with, whatever ordinary steps use.
    by_graph, by_hand = (replay, graph_gradients, 0.01), (ours.step, eager_gradients, 0.5)
    for step, (run, gradients, decay) in enumerate([by_graph, by_hand, by_graph] * 2, start=1):
        set_gradients(reference, step)
        if step == 3:
            weights_of(reference)[0].grad[0, 0] = torch.nan
        for weight, held, source in zip(
            weights_of(ours), gradients, weights_of(reference), strict=True
        ):
            weight.grad = held.copy_(source.grad)
        lr.fill_(2.0**-step)
        ours.param_groups[0]["weight_decay"] = by_hand[2]
        reference.param_groups[0].update(lr=2.0**-step, weight_decay=decay)
        run()
        reference.step()
    assert ours.skipped_steps == 1
    assert_same(ours, reference)


def several_gpus(device: torch.device) -> None:
    _need_gpu(device)
    if torch.cuda.device_count() < 2:
        raise NotHereError("needs two GPUs")
    devices = [torch.device("cuda", 1), torch.device("cuda", 0)]
    ours = train(build(devices, "triton", **GUARDED), range(2))
    assert_same(ours, train(build(CPU, "torch", **GUARDED), range(2)))


def gpu_and_cpu(device: torch.device) -> None:
    _need_gpu(device)
    ours = train(build([device, CPU], "auto", **GUARDED), range(2))
    assert_same(ours, train(build(CPU, "torch", **GUARDED), range(2)))


def past_32_bits(device: torch.device, limit: int = 2**31) -> None:
    """A long vector and a matrix, each of more than `limit` elements."""
    if limit == 2**31:
        _need_gpu(device)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < 13e9:
            raise NotHereError("needs 13 GB free")
    for shape in ((limit + 257,), (limit // 1024 + 1, 1024)):
        weight = torch.zeros(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
        weight.grad, flat = torch.zeros_like(weight), weight.detach().view(-1)
        marks = [0, limit - 1, limit, len(flat) - 1]
        for mark in marks:
            weight.grad.view(-1)[mark] = 2
        options = {"moments": "int8", "master_bits": 16, "max_grad_norm": 2.0}
        optimizer = leanstep.SGD([weight], lr=1, momentum=0.5, backend="triton", **options)
        optimizer.step()
        optimizer.step()
        assert optimizer.last_step.grad_norm == 4
        assert all(abs(float(flat[mark]) + 2.5) < 0.03 for mark in marks)
        assert sum(int(piece.count_nonzero()) for piece in flat.split(2**26)) == len(marks)
        del weight, flat, optimizer


@contextmanager
def small_transfers(load_bytes: int = 1 << 14) -> Iterator[None]:
    """Small loads and buckets, so that every copy has others beside it to race with."""
    with (
        mock.patch.object(transfers, "BUFFER_BYTES", transfers.LOADS_IN_BUFFER * load_bytes),
        mock.patch.object(transfers, "WAITING_GRADIENT_BYTES", 4 * load_bytes),
        mock.patch.object(transfers, "_TRANSFERS", type(transfers._TRANSFERS)()),
        mock.patch.dict(buckets.BUCKET_ELEMENTS, other=load_bytes),
    ):
        yield


def offload(device: torch.device) -> None:
    _need_gpu(device)
    for options in (LEAN, GUARDED, {**LEAN, "rule": "Lamb"}):
        with small_transfers():
            ours = train(build(device, "triton", offload=True, **options), range(2))
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))
            train(ours, range(2, 4))
        assert ours.state[weights_of(ours)[0]]["exp_avg"].is_pinned()
        assert_same(ours, train(build(CPU, "torch", **options), range(4)))


def offload_in_backward(device: torch.device) -> None:
    """Each forward pass reads the weights straight after the updates."""
    _need_gpu(device)
    optimizers = [build(device, "triton", offload=x, lr=0.1, **LEAN) for x in (True, False)]
    for optimizer in optimizers:
        with optimizer.step_in_backward(), small_transfers():
            for _ in range(4):
                sum(weight.sin().sum() for weight in weights_of(optimizer)).backward()
    assert_same(*optimizers)


def equal_layers_in_backward(device: torch.device) -> None:
    """Each gradient gets the memory of an earlier one, which the side stream has read."""
    _need_gpu(device)
    optimizers = []
    for offload in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6))).to(device)
        optimizers.append(leanstep.AdamW(model.parameters(), offload=offload))
        with optimizers[-1].step_in_backward(), small_transfers(1 << 16):
            for step in range(2):
                model(normal((4, 256), step).to(device)).square().mean().backward()
    assert_same(*optimizers)


def offloaded_gradients(device: torch.device, rule: str) -> None:
    _need_gpu(device)
    options = {"rule": rule, "lr": 0.1, "max_grad_norm": 1.0, **LEAN}
    with small_transfers():
        optimizers = [
            build(device, "triton", offload=x, offload_gradients=x, **options)
            for x in (True, False)
        ]
        for optimizer in optimizers:
            for micro in range(12):
                sum(weight.sin().sum() for weight in weights_of(optimizer)).backward()
                weights_of(optimizer)[micro % 3].grad.mul_(0.3)[:2].neg_()
                if micro % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=micro > 3)
    assert_same(*optimizers)


def sums_of_micro_batches(device: torch.device, dtype: torch.dtype) -> None:
    """Offloaded sums have the bits of autograd's, and their norms are right, at any magnitude."""
    limits = torch.finfo(dtype)
    for size in (1.0, limits.smallest_normal / 8, limits.max / 256):
        runs = [[torch.zeros(x, dtype=dtype, device=device) for x in SHAPES[:3]] for _ in range(2)]
        for weight in (*runs[0], *runs[1]):
            weight.requires_grad_()
        with small_transfers():
            optimizer = leanstep.SGD(runs[0], offload_gradients=True, backend="triton")
            for micro in range(4):
                for weights in runs:
                    gradients = [(normal(w.shape, micro).double() * size).to(w) for w in weights]
                    torch.autograd.backward(weights, gradients)
                    if micro == 1:
                        weights[0].grad.zero_()
        for ours, expected in zip(*([w.grad for w in weights] for weights in runs), strict=True):
            assert type(ours) is not Tensor and torch.equal(ours.clone(), expected), size
            assert torch.linalg.vector_norm(ours, torch.inf) == expected.abs().max(), size
            if dtype is not torch.float64 or size == 1:
                norms = (torch.linalg.vector_norm(x, dtype=torch.float64) for x in (ours, expected))
                torch.testing.assert_close(*norms, rtol=1e-12, atol=0)
        del optimizer


def norms_of_any_finite_gradient(device: torch.device) -> None:
    """A tensor for each exponent of fp32, from subnormal numbers to the largest."""
    generator = torch.Generator().manual_seed(0)
    fractions = torch.randint(2**23, (255, 64), generator=generator, dtype=torch.int32)
    gradients = (fractions | torch.arange(255, dtype=torch.int32)[:, None] << 23).view(
        torch.float32
    )
    gradients[:, ::2] *= -1
    gradients[:, ::5] = 0
    weights = [torch.zeros(64, device=device, requires_grad=True) for _ in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.to(device, copy=True)
    optimizer = leanstep.SGD(weights, max_grad_norm=1.0, backend="triton")
    optimizer.step()
    norms = torch.tensor(list(optimizer.last_step.grad_norms.values()), dtype=torch.float64)
    torch.testing.assert_close(norms, gradients.double().norm(dim=1), rtol=1e-14, atol=0)
    for spoilt in (torch.inf, -torch.inf, torch.nan):
        weights[7].grad[3] = spoilt
        optimizer.step()
        assert optimizer.last_step.skipped


class _ReturnsStaticMemory(torch.autograd.Function):
    """Like a captured backward pass, it writes each gradient over the last."""

    @staticmethod
    def forward(context: Any, weight: Tensor, memory: Tensor, value: float) -> Tensor:
        context.memory, context.value = memory, value
        return weight.sum()

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return context.memory.fill_(context.value), None, None


class _ScalesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x * 8

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.mul_(8)


def overwritten_gradients(device: torch.device, **options: Any) -> None:
    """Other code writes a gradient's memory as soon as autograd is done with it."""
    _need_gpu(device)
    static, shared, inner = weights = [
        torch.zeros(300, 512, device=device, requires_grad=True) for _ in range(3)
    ]
    memory, ones = torch.empty_like(static), torch.ones_like(static)
    with small_transfers():
        optimizer = leanstep.SGD(weights, lr=1.0, momentum=0.5, **options)
        references = [weight.detach().clone().requires_grad_() for weight in weights]
        reference = torch.optim.SGD(references, lr=1.0, momentum=0.5)
        micro_batches = 1 if options.get("step_in_backward") else 3
        for step in range(3):
            for each, (static, shared, inner) in ((optimizer, weights), (reference, references)):
                for micro in range(micro_batches):
                    loss = _ReturnsStaticMemory.apply(static, memory, step + micro)
                    (loss + ((_ScalesInPlace.apply(inner) + shared) * ones).sum()).backward()
                each.step()
                if not (each is optimizer and options.get("step_in_backward")):
                    each.zero_grad()
    torch.testing.assert_close(weights, references, rtol=0, atol=0)


def muon(device: torch.device, **options: Any) -> None:
    """Matrix products round otherwise on each device, so only the momentum has equal bits."""
    runs, shapes = [], [(64, 512), (64, 512), (130, 33), (96, 96)]
    for where, backend in ((device, "triton"), (CPU, "torch")):
        weights = [torch.zeros(shape, device=where, requires_grad=True) for shape in shapes]
        runs.append(
            train(leanstep.Muon(weights, moments="int8", backend=backend, **options), range(2))
        )
    states = (
        [x["momentum_buffer.int8"] for x in run.state_dict()["state"].values()] for run in runs
    )
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)
    for ours, reference in zip(*map(weights_of, runs), strict=True):
        assert (ours.cpu() - reference).norm() < 0.03 * reference.norm()


@contextmanager
def _one_rank(device: torch.device) -> Iterator[Any]:
    _need_gpu(device)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        yield torch.distributed.init_device_mesh("cuda", (1,))
    finally:
        torch.distributed.destroy_process_group()


def _layers(device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))).to(device)


def sharded_in_backward(device: torch.device, by_fsdp: bool) -> None:
    """FSDP's hooks run on its own streams, and with its offload before a gradient has arrived."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    results, policy = [], {"offload_policy": CPUOffloadPolicy()} if by_fsdp else {}
    with _one_rank(device) as mesh, mock.patch.object(transfers, "WAITING_GRADIENT_BYTES", 1 << 24):
        for in_backward in (True, False):
            for part in (*(model := _layers(device)), model):
                fully_shard(part, mesh=mesh, **policy)
            optimizer = leanstep.AdamW(model.parameters(), offload=not by_fsdp)
            with optimizer.step_in_backward() if in_backward else nullcontext():
                for step in range(4):
                    model(normal((64, 2048), step).to(device)).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            results.append([weight.to_local().cpu() for weight in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def capture_beside_other_work(device: torch.device) -> None:
    """Another optimizer's transfers and a copy to the host are there while a step is captured."""
    _need_gpu(device)
    other = train(build(device, "triton", offload=True), range(1))
    copied, ours = HostCopy(torch.ones(1, device=device)), train(build(device, "triton"), range(1))
    set_gradients(ours, 1)
    captured(lambda: (copied.arrived(), ours.step()))()
    assert_same(ours, train(other, range(1, 2)))


def waiting_for_agreement(device: torch.device) -> None:
    """Muon waits so before its all-to-all. The collective stands in for a rank that differs."""
    with _one_rank(device) as mesh:
        ranks, meeting = agreement.Agreement(), [agreement.Collective(mesh.get_group(), device)]
        ranks.begin(meeting, agreement.Facts({"lr": 1}, {}), meeting)
        with mock.patch.object(agreement, "all_reduce", lambda tensor, _: tensor + 1):
            ranks.all_reduce(torch.zeros(0, device=device), mesh.get_group())
        try:
            ranks.wait()
        except RuntimeError:
            return
    raise AssertionError("ranks that differ went on")


def large_muon_matrix(device: torch.device) -> None:
    """Most of its normalized elements are subnormal in fp16."""
    _need_gpu(device)
    weight = torch.zeros(4096, 14336, device=device, requires_grad=True)
    weight.grad = normal(weight.shape, 0).to(device)
    leanstep.Muon([weight], lr=1.0, momentum=0).step()
    x = weight.grad / weight.grad.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    assert (weight + x).norm() < 0.05 * x.norm()


def lightnings_resume(device: torch.device) -> None:
    _need_gpu(device)
    if find_spec("lightning") is None:
        raise NotHereError("needs Lightning")
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    ours = train(build(device, "triton", offload=True, **LEAN), range(1))
    ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    _optimizer_to_device(ours, device)
    assert ours.state[weights_of(ours)[0]]["exp_avg"].is_pinned()
    assert_same(train(ours, range(1, 2)), train(build(CPU, "torch", **LEAN), range(2)))


def full_state_dict_with_offload(device: torch.device) -> None:
    from torch.distributed.checkpoint import state_dict as dcp

    with _one_rank(device):
        options, formats = dcp.StateDictOptions(full_state_dict=True), ("int8", "factored")
        models = _layers(device), _layers(device)
        first, second = (
            leanstep.AdamW(x.parameters(), moments=formats, offload=True) for x in models
        )
        saved = dcp.get_optimizer_state_dict(models[0], train(first, range(2)), options=options)
        dcp.set_optimizer_state_dict(models[1], second, saved, options=options)
    torch.testing.assert_close(*(x.state_dict()["state"] for x in (first, second)), rtol=0, atol=0)


def many_offloaded_tensors(device: torch.device) -> None:
    _need_gpu(device)
    weights = [torch.zeros(64, 64, dtype=torch.bfloat16, device=device) for _ in range(14_000)]
    for weight in weights:
        weight.requires_grad_().grad = torch.ones_like(weight)
    leanstep.AdamW(weights, lr=0.5, moments="int8", master_bits=24, offload=True).step()
    assert all(bool((weight == -0.5).all()) for weight in weights[::1000])


CHECKS: dict[str, Callable[[torch.device], None]] = {
    **{
        f"Same bits: {name}": functools.partial(same_bits, options=options)
        for name, options in CASES.items()
    },
    "Subnormal moments": subnormal_moments,
    "Quotients and roots": quotients_and_roots,
    "Close to torch.optim.AdamW": close_to_torch,
    "The torch back end on the device": fallback,
    "An overflow skips the step": overflow,
    "Strides and sparse rows": strides_and_sparse_rows,
    "Short rows and transposed weights": short_rows_and_transposed_weights,
    "Resume from a CPU checkpoint": resume,
    "Sums repeat exactly": repeatable_sums,
    "No synchronisation": no_synchronisation,
    "The current stream": current_stream,
    "Graph capture": graph_capture,
    "Two GPUs": several_gpus,
    "A GPU and the CPU": gpu_and_cpu,
    "Muon": muon,
    "NorMuon with Polar Express": functools.partial(
        muon, algorithm="normuon", ns_coefficients="polar_express"
    ),
    "Two ranks on one device": two_ranks,
    "Offload": offload,
    "Offload, stepping in backward": offload_in_backward,
    "Offload, stepping equal layers in backward": equal_layers_in_backward,
    "Offloaded gradients": functools.partial(offloaded_gradients, rule="AdamW"),
    "Offloaded gradients, LAMB": functools.partial(offloaded_gradients, rule="Lamb"),
    **{
        f"Sums of micro-batches in {dtype}": functools.partial(sums_of_micro_batches, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    },
    "Norms of any finite gradient": norms_of_any_finite_gradient,
    "Overwritten gradients, offloaded": functools.partial(
        overwritten_gradients, offload_gradients=True
    ),
    "Overwritten gradients, stepping in backward": functools.partial(
        overwritten_gradients, step_in_backward=True, offload=True
    ),
    "FSDP's offload, stepping in backward": functools.partial(sharded_in_backward, by_fsdp=True),
    "FSDP's streams, stepping in backward": functools.partial(sharded_in_backward, by_fsdp=False),
    "A capture beside other work": capture_beside_other_work,
    "Waiting for the ranks to agree": waiting_for_agreement,
    "A large matrix under Muon": large_muon_matrix,
    "Lightning's resume with offload": lightnings_resume,
    "A full state dict with offload": full_state_dict_with_offload,
    "Many offloaded tensors": many_offloaded_tensors,
    "Same bits: SGD with int8, whose products sm_100 would fuse": functools.partial(
        same_bits, options={"rule": "SGD", "momentum": 0.9, "moments": "int8"}
    ),
    "Past 2^31 elements": past_32_bits,
}
