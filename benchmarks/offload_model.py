"""Memory, traffic and modelled time of both offloads, on the simulated device. It needs no GPU.

A scale model of Llama-3-8B trains in int8/24 with activation checkpointing and a clip. Every side
of its matrices is shorter by a factor, and leanstep's buffers are smaller by the square of that.
Bytes and copies are counted. `harness/link_model.py` models the times from the work that was
queued.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from harness.link_model import Card, end_times
from harness.report import table_row
from harness.workloads import LORA, Llama3
from support import simulated_device
from support.simulated_device import memory, timeline
from support.simulated_device.testing import Gpu

import leanstep
from leanstep._cli.timing import make_parameters
from leanstep._offload import buckets, transfers

LEAN = {"moments": "int8", "master_bits": 24}
BOTH_OFFLOADS = {"offload": True, "offload_gradients": True}
MICRO_BATCHES, TRACED_MICRO_BATCHES = 8, 3
SCRATCH = 10**9
CONSUMER, H100 = Card(25e9, 140e12, 900e9), Card(50e9, 600e12, 2.8e12)
CASES = [
    ("25 GB/s", CONSUMER, 512, None),
    ("25 GB/s", CONSUMER, 2048, 1.35),
    ("25 GB/s", CONSUMER, 8192, None),
    ("an H100's rates", H100, 2048, None),
]


def queue_product(weight: torch.Tensor) -> None:
    timeline.record(torch.cuda.current_stream(), "product", "product", [], [], weight.numel())


class Uses(torch.autograd.Function):
    """Stands for a module: it only queues the matrix products, and makes a gradient."""

    @staticmethod
    def forward(context, x, weight, is_multiplied, recomputed):
        context.weight, context.is_multiplied, context.recomputed = (
            weight,
            is_multiplied,
            recomputed,
        )
        if is_multiplied:
            queue_product(weight)
        return x.view(1)

    @staticmethod
    def backward(context, gradient):
        for weight in context.recomputed:
            queue_product(weight)
        if context.is_multiplied:  # for the input's gradient, and for the weight's
            queue_product(context.weight)
            queue_product(context.weight)
        of_weight = torch.empty_like(context.weight)
        memory.on_cpu(of_weight).fill_(1e-3)
        return gradient, of_weight, None, None


def micro_batch(weights: list[torch.Tensor], per_layer: int) -> None:
    x = torch.ones(1, device="cuda")
    for number, weight in enumerate(weights):
        ends_layer = number > 0 and number % per_layer == 0
        layer = weights[number - per_layer + 1 : number + 1] if ends_layer else []
        is_multiplied = number > 0 and weight.dim() == 2
        x = Uses.apply(x, weight, is_multiplied, [x for x in layer if x.dim() == 2])
    x.sum().backward()


class Run(NamedTuple):
    """The second step of a run. `marks` and `traffic` are taken after each of its parts."""

    trace: list[timeline.Entry]
    marks: list[int]
    traffic: list[tuple[int, int]]
    peak: int
    host_over_needed: float
    state: int


@contextmanager
def buffers_smaller_by(factor: int) -> Iterator[None]:
    names = ("BUFFER_BYTES", "WAITING_GRADIENT_BYTES")
    with (
        mock.patch.multiple(transfers, **{x: getattr(transfers, x) // factor for x in names}),
        mock.patch.dict(buckets.BUCKET_ELEMENTS, other=buckets.BUCKET_ELEMENTS["other"] // factor),
    ):
        yield


def traced(model: Llama3, **options: bool) -> Run:
    weights = [
        torch.ones(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for shape in model.shapes()
    ]
    optimizer, gpu = leanstep.AdamW(weights, **LEAN, **options), Gpu()

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def backward() -> None:
        micro_batch(weights, len(model.layer()))

    for part in (backward, backward, step):  # which make the state and try the kernels
        part()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    trace, marks, traffic = timeline.start_trace(), [], []
    for part in (*[backward] * TRACED_MICRO_BATCHES, step):
        timeline.COUNTS.clear()
        part()
        torch.cuda.current_stream().synchronize()  # as Trainer does
        marks.append(len(trace))
        traffic.append((gpu.up, gpu.down))
    timeline.stop_trace()
    state = optimizer.memory().total
    host = sum(gpu.pinned.values()) / (state + sum(weight.nbytes for weight in weights))
    return Run(trace, marks, traffic, torch.cuda.max_memory_allocated(), host, state)


def modelled_seconds(run: Run, card: Card, tokens: int, scale: int) -> float:
    """For a whole step. The micro-batches that were not traced take as long as the last."""
    ends = end_times(run.trace, card, tokens, scale)
    on_default_stream = [x if e.stream == 0 else 0 for x, e in zip(ends, run.trace, strict=True)]
    before_last, last = (max(on_default_stream[:mark]) for mark in run.marks[-3:-1])
    return max(ends) + (MICRO_BATCHES - TRACED_MICRO_BATCHES) * (last - before_last)


def seconds_without_offload(run: Run, card: Card, tokens: int, scale: int, count: int) -> float:
    """The same products, autograd's additions, and a step that reads the gradients for its clip."""
    products = sum(x.size for x in run.trace[: run.marks[0]] if x.kind == "product")
    additions = (MICRO_BATCHES - 1) * 3 * 2 * count
    step = 2 * run.state + (2 + 2 + 2 + 2) * count
    computing = MICRO_BATCHES * 2 * products * tokens / card.flops
    return scale * (computing + (additions + step) / card.memory)


def llama(factor: int) -> None:
    model, scale = Llama3().shrunk(factor), factor**2
    with buffers_smaller_by(scale):
        run = traced(model, **BOTH_OFFLOADS)
    sizes = [torch.Size(shape).numel() for shape in model.shapes()]
    count, gradients = sum(sizes), 2 * sum(sizes)
    allowed = 2 * max(sizes) + SCRATCH / scale
    *of_micro_batches, (up_in_step, _) = run.traffic
    table_row("Device GB at full size, without activations", run.peak * scale / 1e9)
    per_parameter = max(run.peak - allowed, gradients) / count
    table_row("Device bytes per parameter, less the allowances", per_parameter, 2.1)
    table_row("Host bytes over state and gradients", run.host_over_needed, 1.05)
    crossings = max(map(max, of_micro_batches)), up_in_step - run.state
    for label, size in zip(("each way for a micro-batch", "for the step"), crossings, strict=True):
        table_row(f"Crossings of a gradient {label}", round(size / gradients, 2), 1)
    for name, card, tokens, target in CASES:
        ratio = modelled_seconds(run, card, tokens, scale)
        ratio /= seconds_without_offload(run, card, tokens, scale, count)
        label = f"Modelled: a step on {name} with {tokens:,} tokens, over one without offload"
        table_row(label, ratio, target)


def lora() -> None:
    for label, options in {
        "state": {"offload": True},
        "state and gradients": BOTH_OFFLOADS,
    }.items():
        weights = make_parameters(LORA, torch.bfloat16, "cuda")
        gradients, gpu = [weight.grad for weight in weights], Gpu()
        optimizer = leanstep.AdamW(weights, **LEAN, **options)
        for _ in range(2):
            optimizer.zero_grad()
            before = gpu.copies
            torch.autograd.backward(weights, [gradient.clone() for gradient in gradients])
            in_backward = gpu.copies - before
            optimizer.step()
        in_step = gpu.copies - before - in_backward
        table_row(f"Copies in a step on 448 LoRA tensors with offloaded {label}", in_step, 50)
    table_row("Copies in their first backward pass of a step", in_backward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factor", type=int, default=4, help="by which the sides are shorter")
    factor = parser.parse_args().factor
    if reason := simulated_device.why_unavailable():
        sys.exit(reason)
    simulated_device.install()
    llama(factor)
    lora()
    sys.exit(bool(timeline.FAULTS))


if __name__ == "__main__":
    main()
