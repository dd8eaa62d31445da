"""AdamW's step on a GPU, beside torch's fused step, a copy of the same bytes, or another library.

A time covers the whole step() call and the wait for the GPU. Contenders take turns, and a ratio is
the median of each round's ratio.
"""

import argparse
import importlib
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from harness.report import peer_optimizer, table_row
from harness.workloads import (
    BF16,
    INT4,
    INT8,
    LORA,
    SMALL,
    channels_last,
    layers_that_fit,
    llama,
    resnet50,
)

import leanstep
from leanstep._cli.timing import Shape, Timings, interleave, make_parameters

SLOWEST_STREAMING = 1 / 0.85  # 85% of a copy's bandwidth
FULL_LAYERS, PEER_ROUNDS = 14, 15
BYTES_NEEDED_PER_PARAMETER = 40  # two fp32 optimizers at once, and some room

PEERS = {"flashoptim": "FlashAdamW", "bitsandbytes": "AdamW8bit", "torchao": "AdamW8bit"}
FUSED, CLIPPED, COPY = "torch fused", "clip + torch fused", "copy of its bytes"

BILLION, MANY, ADAPTERS, RESNET = "Llama", "1,000 small tensors", "LoRA", "ResNet-50, channels_last"
TINY = "Two tiny tensors"

# Label, options, baseline, and the targets against it by workload.
SUBJECTS: list[tuple[str, dict[str, Any], str, dict[str, float]]] = [
    ("fp32", {}, FUSED, {BILLION: 1.0, MANY: 1.0}),
    ("bf16, int8 moments, 24 bits", INT8, FUSED, {BILLION: 0.42, MANY: 0.5, ADAPTERS: 0.4}),
    (
        "bf16, int8 moments, 24 bits, clip",
        {**INT8, "max_grad_norm": 1.0},
        CLIPPED,
        {BILLION: 0.37, MANY: 0.15},
    ),
    ("bf16, int4 moments, 16 bits", INT4, FUSED, {BILLION: 0.35}),
    ("bf16, bf16 moments, 16 bits", BF16, FUSED, {}),
]


@dataclass
class Workload:
    name: str
    shapes: list[Shape]
    device: torch.device
    rounds: int = 20

    def parameters(self, dtype: torch.dtype = torch.float32) -> list[torch.nn.Parameter]:
        parameters = make_parameters(self.shapes, dtype, self.device)
        for parameter in parameters:
            parameter.data, parameter.grad = map(channels_last, (parameter.data, parameter.grad))
        return parameters

    def time(self, contenders: dict[str, Callable[[], object]]) -> Timings:
        wait = torch.get_device_module(self.device).synchronize
        return interleave(contenders, rounds=self.rounds, synchronize=wait)


def workloads(device: torch.device, rehearses: bool) -> list[Workload]:
    if rehearses:
        return [Workload(TINY, [(64, 128), (128,)], device, rounds=1)]
    layers = layers_that_fit(device, BYTES_NEEDED_PER_PARAMETER, FULL_LAYERS)
    return [
        Workload(BILLION, llama(layers), device),
        Workload(MANY, SMALL, device, rounds=50),
        Workload(ADAPTERS, LORA, device, rounds=50),
        Workload(RESNET, resnet50(), device, rounds=50),
    ]


def bytes_moved(optimizer: Any) -> int:
    """Weights and state are read and written. Gradients are read, and once more for a clip."""
    group = optimizer.param_groups[0]
    weights = sum(parameter.nbytes for parameter in group["params"])
    gradient_reads = 1 if group["max_grad_norm"] is None else 2
    return 2 * (weights + optimizer.memory().total) + gradient_reads * weights


def copy_bandwidth(workload: Workload) -> float:
    """Bytes read and written in a second, by a copy far larger than any cache."""
    size = 2**16 if workload.name == TINY else 2**30
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=workload.device)
    return 2 * size / workload.time({"copy": lambda: target.copy_(source)}).median("copy")


def time_ours(workload: Workload) -> None:
    bandwidth = copy_bandwidth(workload)
    fused = torch.optim.AdamW(workload.parameters(), fused=True)

    def clip_then_step() -> None:
        torch.nn.utils.clip_grad_norm_(fused.param_groups[0]["params"], 1.0)
        fused.step()

    baselines = {FUSED: fused.step, CLIPPED: clip_then_step}
    millions = sum(map(math.prod, workload.shapes)) / 1e6
    name = f"{workload.name}, {millions:,.0f}M parameters"
    for label, options, baseline, targets in SUBJECTS:
        options = dict(options)
        dtype = options.pop("dtype", torch.float32)
        optimizer = leanstep.AdamW(workload.parameters(dtype), backend="triton", **options)
        timings = workload.time({label: optimizer.step, baseline: baselines[baseline]})
        seconds, copying = timings.median(label), bytes_moved(optimizer) / bandwidth
        ratio, target = timings.ratio(label, baseline), targets.get(workload.name)
        table_row(f"{name}: {label}, ms", seconds * 1e3)
        table_row(f"{name}: {label}, over {baseline}", ratio, target)
        table_row(f"{name}: {label}, over a {COPY}", seconds / copying, SLOWEST_STREAMING)
        table_row(f"{name}: {label}, ms as a graph", time_replay(workload, optimizer) * 1e3)
        del optimizer


def time_replay(workload: Workload, optimizer: torch.optim.Optimizer) -> float:
    """The step without its host work."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return workload.time({"replay": graph.replay}).median("replay")


def time_peer(package: str, workload: Workload) -> None:
    name = PEERS[package]
    if package == "flashoptim":
        peer_class = getattr(importlib.import_module(package), name)
    else:
        peer_class = peer_optimizer(package, name)
    parameters = workload.parameters(torch.bfloat16)
    if package == "flashoptim" and not all(x.is_contiguous() for x in parameters):
        return  # it refuses channels_last
    peer = peer_class(parameters)
    fused = torch.optim.AdamW(workload.parameters(), fused=True)
    ours = leanstep.AdamW(workload.parameters(torch.bfloat16), moments="int8", master_bits=24)
    workload.rounds = min(workload.rounds, PEER_ROUNDS)
    timings = workload.time({package: peer.step, FUSED: fused.step, "ours": ours.step})
    table_row(f"{workload.name}: {package}'s {name}, over {FUSED}", timings.ratio(package, FUSED))
    target = 0.5 if package == "flashoptim" else None
    table_row(f"{workload.name}: int8/24, over {package}'s", timings.ratio("ours", package), target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", choices=PEERS, help="time this library instead")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--rehearse", action="store_true", help="on two tiny tensors")
    arguments = parser.parse_args()
    if arguments.peer and importlib.util.find_spec(arguments.peer) is None:
        print(f"| {arguments.peer} | not installed | |")
        return
    for workload in workloads(arguments.device, arguments.rehearse):
        time_peer(arguments.peer, workload) if arguments.peer else time_ours(workload)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
