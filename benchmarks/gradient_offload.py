"""Trains Llama-3-8B's shapes on this machine's GPU with both offloads, and times a whole step.

The full model runs under a cap of 24 GB. Where the card or the host is too small for a run, every
side of the matrices is halved until it fits. `offload_model.py` needs no GPU.
"""

import argparse
import gc
import math
from collections.abc import Callable

import torch
from harness.report import peer_optimizer, table_row
from harness.workloads import Llama3

import leanstep
from leanstep._cli.timing import interleave
from leanstep._torch import host_memory

MICRO_BATCHES, TOKENS, CAP = 8, 2048, 24 * 10**9
ACTIVATIONS = 5 * 10**9  # with the logits and leanstep's buffers, at full size
LEAN = {"moments": "int8", "master_bits": 24}
BOTH_OFFLOADS = {"offload": True, "offload_gradients": True}
DEVICE = torch.device("cuda", 0)

Build = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]


def parameters(model: Llama3) -> int:
    return sum(map(math.prod, model.shapes()))


def largest_that_fits(on_device: float, on_host: float) -> Llama3:
    """For so many bytes per parameter."""
    free, factor = torch.cuda.mem_get_info(DEVICE)[0], 1
    while True:
        count = parameters(model := Llama3().shrunk(factor))
        fits_device = count * on_device + ACTIVATIONS / factor < free
        if factor == 32 or (fits_device and count * on_host < host_memory.available_bytes()):
            return model
        factor *= 2


def timed(build: Build, sides: Llama3, tokens: int, cap: float = math.inf) -> float:
    from transformers import AutoModelForCausalLM, LlamaConfig

    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), DEVICE)
    config = LlamaConfig(
        vocab_size=sides.words,
        hidden_size=sides.width,
        intermediate_size=sides.inner,
        num_hidden_layers=sides.layers,
        num_key_value_heads=8,
        use_cache=False,
    )
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    names = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    next(getattr(model, name) for name in names if hasattr(model, name))()
    optimizer = build(list(model.parameters()))
    batches = torch.randint(config.vocab_size, (MICRO_BATCHES, 1, tokens), device=DEVICE)
    torch.cuda.reset_peak_memory_stats(DEVICE)

    def step() -> None:
        for batch in batches:
            (model(batch, labels=batch).loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    timings = interleave({"step": step}, rounds=2, warmup=1, synchronize=torch.cuda.synchronize)
    return timings.median("step")


def time_training(offloaded: Llama3, resident: Llama3, tokens: int) -> None:
    """One run after another, since the device cannot hold two."""

    def with_offloads(sides: Llama3) -> float:
        return timed(lambda x: leanstep.AdamW(x, **LEAN, **BOTH_OFFLOADS), sides, tokens, CAP)

    ours, name = with_offloads(offloaded), f"{parameters(offloaded) / 1e9:.2g}B parameters"
    table_row(f"{name}, both offloads: seconds for a step", ours)
    peak = torch.cuda.max_memory_allocated(DEVICE)
    table_row(f"{name}, both offloads: peak GB with activations", peak / 1e9, CAP / 1e9)
    if resident != offloaded:
        ours, name = with_offloads(resident), f"{parameters(resident) / 1e9:.2g}B parameters"
    plain = timed(lambda params: leanstep.AdamW(params, **LEAN), resident, tokens)
    table_row(f"{name}, no offload: seconds for a step", plain)
    table_row(f"{name}: both offloads over none", ours / plain, 1.25)
    if torch.version.cuda and (peer := peer_optimizer("torchao", "CPUOffloadOptimizer")):
        # It cannot accumulate offloaded gradients, so they stay on the device, above the cap.
        theirs = timed(lambda x: peer(x, torch.optim.AdamW, fused=True), resident, tokens)
        table_row(f"{name}: torchao's offload over none", theirs / plain)
    else:
        print("| torchao's offload | not run: it needs to be installed, and a real GPU | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on a tiny model")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; offload_model.py runs without one")
    print(torch.cuda.get_device_name(DEVICE))
    if arguments.rehearse:
        tiny = Llama3().shrunk(64)._replace(layers=1)
        time_training(tiny, tiny, tokens=8)
    else:
        time_training(largest_that_fits(2.2, 5.2), largest_that_fits(7.2, 5.2), TOKENS)


if __name__ == "__main__":
    main()
