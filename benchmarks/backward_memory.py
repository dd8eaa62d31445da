"""Peak memory of whole training steps, with and without step_in_backward().

Each row trains a GPT in a fresh process. The figure is how far the process's resident memory rose
from before the model was built: weights, gradients, state, activations and the allocator's waste.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch
from process_memory import Peak, available_bytes
from report import describe_machine

import leanstep

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from tiny_gpt import Corpus, TinyGPT, load_text

STEPS = 4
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


def train(row: str, in_backward: bool, layers: int, width: int) -> tuple[int, float]:
    """The number of parameters, and the seconds of a typical step."""
    dtype, options, micro_batches = ROWS[row]
    torch.set_default_dtype(dtype)
    model = TinyGPT(layers, width)
    torch.set_default_dtype(torch.float32)
    if options is None:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        optimizer = leanstep.AdamW(model.parameters(), **options)
    handle = optimizer.step_in_backward() if in_backward else None
    batches, seconds = Corpus(load_text()).batches(size=1), []
    for _ in range(STEPS):
        start = time.perf_counter()
        for remaining in reversed(range(micro_batches)):
            with handle.accumulate(remaining > 0) if handle else nullcontext():
                # The model casts its weights up. Kept for the backward pass, those copies would
                # outweigh all that is measured here, so they are made again when needed.
                with torch.autograd.graph.saved_tensors_hooks(uncast, lambda make: make()):
                    loss = model(next(batches))
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return sum(param.numel() for param in model.parameters()), statistics.median(seconds[1:])


def uncast(tensor: torch.Tensor):
    """A function that returns `tensor`; if that is a cast weight, without holding on to it."""
    base = tensor if tensor._base is None else tensor._base
    if base.grad_fn is None or base.grad_fn.name() != "ToCopyBackward0":
        kept = tensor.detach()
        return lambda: kept
    weight, shape, strides = (
        base.grad_fn.next_functions[0][0].variable,
        tensor.shape,
        tensor.stride(),
    )
    return lambda: weight.detach().float().as_strided(shape, strides)


def measure(row: str, in_backward: bool, layers: int, width: int) -> tuple[int, int, float]:
    train(row, in_backward, layers=1, width=128)  # libraries and kernels load once, at any size
    with Peak() as peak:
        parameters, seconds = train(row, in_backward, layers, width)
    return peak.growth, parameters, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=768, help="default: %(default)s")
    arguments = parser.parse_args()
    if available_bytes() < NEEDED_BYTES:
        sys.exit(f"error: this needs Linux and {NEEDED_BYTES >> 30} GiB of free memory")

    print(describe_machine())
    print(f"{'':38}{'Step':>13}{'Peak MB':>9}{'Bytes/parameter':>17}{'Seconds':>9}")
    for row, (_, options, _) in ROWS.items():
        for in_backward in (False,) if options is None else (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(measure, row, in_backward, arguments.layers, arguments.width)
                peak, parameters, seconds = job.result()
            print(
                f"{row:38}{'in backward' if in_backward else 'ordinary':>13}{peak / 1e6:9.0f}"
                f"{peak / parameters:17.2f}{seconds:9.2f}",
                flush=True,
            )
    print(f"{parameters:,} parameters")


if __name__ == "__main__":
    main()
