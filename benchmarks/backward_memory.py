"""Peak memory of whole training steps, with and without step_in_backward().

Each run trains a transformer in a fresh process. The figure is how far its resident memory rose
from before the model was built: weights, gradients, state, activations and the allocator's waste.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import torch
from harness.process_memory import Peak, available_bytes
from harness.report import describe_machine, verdict
from torch import nn

import leanstep
from leanstep._cli.timing import interleave

LAYERS, WIDTH, HEADS = 12, 768, 4
STEPS = 3
NEEDED_BYTES = 3 << 30

# The weights' dtype, leanstep's options or None for torch's fused AdamW, and micro-batches a step.
LEAN = {"moments": "int8", "master_bits": 24}
ROWS = {
    "torch fused, fp32": (torch.float32, None, 1),
    "fp32": (torch.float32, {}, 1),
    "bf16, int8, 24 bits": (torch.bfloat16, LEAN, 1),
    "bf16, int4, 16 bits": (torch.bfloat16, {"moments": "int4", "master_bits": 16}, 1),
    "bf16, int8, 24 bits, 2 micro-batches": (torch.bfloat16, LEAN, 2),
}


def train(row: str, in_backward: bool, tokens: int, layers: int, width: int) -> int:
    """Returns the number of parameters."""
    dtype, options, micro_batches = ROWS[row]
    sizes = (width, HEADS, 4 * width)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(*sizes, dtype=dtype) for _ in range(layers)))
    if options is None:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        optimizer = leanstep.AdamW(model.parameters(), **options)
    handle = optimizer.step_in_backward() if in_backward else None
    for _ in range(STEPS):
        for remaining in reversed(range(micro_batches)):
            inputs, targets = torch.randn(2, tokens, width, dtype=dtype)
            with handle.accumulate(remaining > 0) if handle else nullcontext():
                nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return sum(param.numel() for param in model.parameters())


def measure(row: str, in_backward: bool, tokens: int) -> tuple[int, int]:
    torch.manual_seed(0)
    train(row, in_backward, tokens, 1, 128)  # libraries and kernels load once, at any size
    with Peak() as peak:
        parameters = train(row, in_backward, tokens, LAYERS, WIDTH)
    return peak.growth, parameters


def time_ratio(name: str, count: int = 300) -> float:
    """Of whole training steps, on tensors so small that the host's work is all that shows."""

    def contender(in_backward: bool) -> Callable[[], None]:
        torch.manual_seed(0)
        has_bias = name != "Muon"
        layers = count // (1 + has_bias)
        model = nn.ModuleList(nn.Linear(64, 64, has_bias) for _ in range(layers))
        optimizer = getattr(leanstep, name)(model.parameters(), moments="int8")
        if in_backward:
            optimizer.step_in_backward()

        def run() -> None:
            x = torch.ones(8, 64)
            for layer in model:
                x = x + layer(x) / layers
            x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    contenders = {"ordinary": contender(False), "backward": contender(True)}
    return interleave(contenders, rounds=60).ratio("backward", "ordinary")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32, help="per batch (default: %(default)s)")
    tokens = parser.parse_args().tokens
    if tokens < 1:
        parser.error("--tokens must be at least 1")
    if available_bytes() < NEEDED_BYTES:
        sys.exit(f"error: this needs Linux and {NEEDED_BYTES >> 30} GiB of free memory")

    print(describe_machine())
    print(f"{'':38}{'Step':>13}{'Peak MB':>9}{'Bytes/parameter':>17}")
    for row, (_, options, _) in ROWS.items():
        for in_backward in (False,) if options is None else (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, parameters = process.submit(measure, row, in_backward, tokens).result()
            step = "in backward" if in_backward else "ordinary"
            print(f"{row:38}{step:>13}{peak / 1e6:9.0f}{peak / parameters:17.2f}", flush=True)
    print(f"{parameters:,} parameters")
    for name in ("AdamW", "Muon"):
        ratio = time_ratio(name)
        print(
            f"{name} on 300 small tensors, over an ordinary step: {ratio:.2f} {verdict(ratio, 1.3)}"
        )


if __name__ == "__main__":
    main()
