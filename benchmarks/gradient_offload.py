"""Memory, traffic and time of offload_gradients=True, on the shapes of Llama-3-8B.

Bytes are counted on any machine, in a scale model: every side of every matrix is an eighth, and
leanstep's buffers and the allowance for scratch a 64th. The CPU stands in for the device. Pinned
memory lies outside torch's allocator, so that allocator's peak is the device's.

With a GPU of 80 GB, the whole model also trains under a cap of 24 GB, and is timed.
"""

import argparse
import gc
import math
from unittest import mock

import torch
from harness.checkout import offloading
from harness.report import peer_optimizer, table_row
from torch.profiler import profile

import leanstep
from leanstep._cli.timing import interleave
from leanstep._runtime import buckets, transfers

WORDS, WIDTH, INNER, SHARED, LAYERS = 128256, 4096, 14336, 1024, 32
MICRO_BATCHES, TOKENS, CAP, SCRATCH = 8, 2048, 24 * 10**9, 10**9
LEAN = {"moments": "int8", "master_bits": 24}
BOTH = {"offload": True, "offload_gradients": True}


def shapes(scale: int) -> list[tuple[int, ...]]:
    words, width, inner, shared = (side // scale for side in (WORDS, WIDTH, INNER, SHARED))
    attention = [(width, width), (shared, width), (shared, width), (width, width)]
    layer = [*attention, (inner, width), (inner, width), (width, inner), (width,), (width,)]
    return [(words, width), *layer * LAYERS, (width,), (words, width)]


def allocator_peak(action) -> int:
    with profile(profile_memory=True) as recording:
        action()
    events = [x for x in recording.profiler.kineto_results.events() if x.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda x: x.start_ns()):
        peak = max(peak, held := held + event.nbytes())
    return peak


def count_bytes(scale: int = 8, micro_batches: int = 3) -> None:
    smaller = scale**2
    weights = [torch.ones(x, dtype=torch.bfloat16, requires_grad=True) for x in shapes(scale)]
    count, size = sum(w.numel() for w in weights), sum(w.nbytes for w in weights)
    moved = []

    def train() -> None:
        for _ in range(micro_batches):
            before = device.up, device.down
            sum((weight * 0.5).sum() for weight in weights).backward()
            moved.append(max(device.up - before[0], device.down - before[1]))
        before = device.up
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        moved.append(device.up - before)

    waiting, elements = transfers.WAITING_GRADIENT_BYTES, buckets.BUCKET_ELEMENTS["other"]
    with (
        offloading.stand_in(transfers.BUFFER_BYTES // smaller) as device,
        mock.patch.object(transfers, "WAITING_GRADIENT_BYTES", waiting // smaller),
        mock.patch.dict(buckets.BUCKET_ELEMENTS, cpu=elements // smaller),
    ):
        optimizer = leanstep.AdamW(weights, **LEAN, **BOTH)
        train()  # which makes the state, and leaves the three transfer buffers
        peak = size + 3 * transfers.BUFFER_BYTES + allocator_peak(train)
        state, host = optimizer.memory().total, sum(device.pinned.values())
    allowed = max(w.nbytes for w in weights) + SCRATCH // smaller
    table_row("Device GB at full size, without activations", peak * smaller / 1e9)
    table_row(
        "Device bytes per parameter, less the allowances", max(peak - allowed, size) / count, 2.1
    )
    table_row("Host bytes over state and gradients", host / (state + size), 1.05)
    table_row("Crossings each way for a micro-batch", max(moved[:micro_batches]) / size, 1)
    table_row("Crossings for the clip and the step", max(0, moved[-1] - state) / size, 1)


def timed(build, device: torch.device, scale: int, cap: float = math.inf) -> float:
    from transformers import AutoModelForCausalLM, LlamaConfig

    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), device)
    sides = (side // scale for side in (WORDS, WIDTH, INNER))
    config = LlamaConfig(
        **dict(zip(("vocab_size", "hidden_size", "intermediate_size"), sides, strict=True)),
        num_hidden_layers=max(1, LAYERS // scale),
        num_key_value_heads=8,
        use_cache=False,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    names = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    next(getattr(model, name) for name in names if hasattr(model, name))()
    optimizer = build(list(model.parameters()))
    batches = torch.randint(config.vocab_size, (MICRO_BATCHES, 1, TOKENS // scale), device=device)

    def step() -> None:
        for batch in batches:
            (model(batch, labels=batch).loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    wait = torch.get_device_module(device).synchronize
    return interleave({"step": step}, rounds=2, warmup=1, synchronize=wait).median("step")


def time_training(device: torch.device, scale: int) -> None:
    """One after another, since the device cannot hold two of these runs."""
    plain = timed(lambda params: leanstep.AdamW(params, **LEAN), device, scale)
    ours = timed(lambda params: leanstep.AdamW(params, **LEAN, **BOTH), device, scale, CAP)
    table_row("Seconds for a step, without offload or cap", plain)
    table_row("With both offloads under the cap, over that", ours / plain, 1.25)
    if device.type == "cuda" and (peer := peer_optimizer("torchao", "CPUOffloadOptimizer")):
        # It cannot accumulate offloaded gradients, so they stay on the device, above the cap.
        theirs = timed(lambda params: peer(params, torch.optim.AdamW, fused=True), device, scale)
        table_row("torchao's offload without a cap, over that", theirs / plain)
    else:
        print("| torchao's offload | not run: it needs to be installed, and a GPU | |")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny, on the CPU; times mean nothing"
    )
    parser.add_argument("--no-counts", action="store_true", help="only take the timings")
    arguments = parser.parse_args(argv)
    if not arguments.no_counts:
        count_bytes(32 if arguments.rehearse else 8)
    if arguments.rehearse:
        time_training(torch.device("cpu"), 64)
        return
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        time_training(torch.device("cuda:0"), 1)
    else:
        print("Not timed: torch sees no GPU")


if __name__ == "__main__":
    main()
