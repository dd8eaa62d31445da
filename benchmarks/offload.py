"""Memory and time of offloaded state on this machine's GPU, beside torchao's offload.

The link's time is that of copying the state's bytes both ways at once, between pinned memory and
the device. Device memory is the peak that torch's allocator saw, less the 1 GB allowed for scratch.
"""

import argparse
import gc
import math

import torch
from harness.report import peer_optimizer, table_row
from harness.workloads import LORA, layers_that_fit, llama

import leanstep
from leanstep._cli.timing import interleave, make_parameters

BYTES_NEEDED_PER_PARAMETER = 6
SETTINGS = {"int8/24": ("int8", 24, 3.0625), "int4/16": ("int4", 16, 1.0625)}
SCRATCH = 10**9


def both_ways(size: int, device: torch.device):
    piece = min(size, 1 << 26)
    host = torch.empty(2, piece, dtype=torch.uint8, pin_memory=True)
    there = host.to(device)
    copies = ((torch.cuda.Stream(), there[0], host[0]), (torch.cuda.Stream(), host[1], there[1]))

    def copy() -> None:
        for start in range(0, size, piece):
            for stream, target, source in copies:
                with torch.cuda.stream(stream):
                    target[: size - start].copy_(source[: size - start], non_blocking=True)

    return copy


def peak_bytes(action, device: torch.device) -> float:
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    action()
    return max(0, torch.cuda.max_memory_allocated(device) - SCRATCH)


def measure(name: str, shapes: list[tuple[int, ...]], device: torch.device) -> None:
    moments, master_bits, state_bytes = SETTINGS[name]
    count, wait = sum(map(math.prod, shapes)), torch.cuda.synchronize
    weights = make_parameters(shapes, torch.bfloat16, device)
    optimizer = leanstep.AdamW(weights, moments=moments, master_bits=master_bits, offload=True)

    def show(label: str, value: float, target: float | None) -> None:
        table_row(f"{name}: {label}", value, target)

    def backward() -> None:
        sum(weight.sum() for weight in weights).backward()

    show("Device bytes per parameter", peak_bytes(optimizer.step, device) / count, 4.1)
    host = optimizer.memory().host
    show("Host bytes over the format's", host / count / state_bytes, 1.05)
    contenders = {"ours": optimizer.step, "link": both_ways(host, device)}
    timings = interleave(contenders, rounds=5, synchronize=wait)
    show("Step, in ms", timings.median("ours") * 1e3, None)
    show("The link's GB/s each way", host / timings.median("link") / 1e9, None)
    show("Step over the link's time", timings.ratio("ours", "link"), 1.3)
    optimizer.zero_grad()
    with optimizer.step_in_backward():
        show("Device bytes per parameter, in backward", peak_bytes(backward, device) / count, 2.1)
        timings = interleave({"ours": backward}, rounds=5, synchronize=wait)
    show("Backward and step, in ms", timings.median("ours") * 1e3, None)


def measure_lora(shapes: list[tuple[int, ...]], device: torch.device) -> None:
    weights = make_parameters(shapes, torch.bfloat16, device)
    optimizer = leanstep.AdamW(weights, moments="int8", master_bits=24, offload=True)
    contenders = {"ours": optimizer.step, "link": both_ways(optimizer.memory().host, device)}
    timings = interleave(contenders, rounds=10, synchronize=torch.cuda.synchronize)
    table_row("LoRA in int8/24: Step, in ms", timings.median("ours") * 1e3)
    table_row("LoRA in int8/24: Step over the link's time", timings.ratio("ours", "link"))


def measure_torchao(shapes: list[tuple[int, ...]], device: torch.device) -> None:
    if not torch.version.cuda or not (peer := peer_optimizer("torchao", "CPUOffloadOptimizer")):
        print("| torchao's offload | not run: it needs to be installed, and a real GPU | |")
        return
    weights = make_parameters(shapes, torch.bfloat16, device)
    optimizer = peer(weights, torch.optim.AdamW, offload_gradients=True, fused=True)

    def iteration() -> None:  # its gradients leave in the backward pass
        optimizer.zero_grad()
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()

    timings = interleave({"peer": iteration}, rounds=5, synchronize=torch.cuda.synchronize)
    table_row("torchao: Backward and step, in ms", timings.median("peer") * 1e3)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=45, help="at most, of 67M parameters each")
    parser.add_argument("--rehearse", action="store_true", help="on two tiny tensors")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; offload_model.py runs without one")
    device = torch.device("cuda:0")
    fitting = layers_that_fit(device, BYTES_NEEDED_PER_PARAMETER, arguments.layers)
    shapes = [(64, 256)] * 2 if arguments.rehearse else llama(fitting)[1:]
    print(torch.cuda.get_device_name(device))
    for name in SETTINGS:
        measure(name, shapes, device)
    measure_lora(shapes if arguments.rehearse else LORA, device)
    measure_torchao(shapes, device)


if __name__ == "__main__":
    main()
