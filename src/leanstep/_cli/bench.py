"""``leanstep bench``: times AdamW in several formats beside torch's, and shows their memory."""

import functools
import math
import os
import statistics
from typing import Any

import torch
from torch import Tensor

from leanstep._algorithms.adam import AdamW
from leanstep._cli.timing import Shape, distilgpt2_shapes, interleave, make_parameters
from leanstep._printing import Refusal, first_sentence, size, table
from leanstep._state.memory import total_bytes

_SETTINGS: list[tuple[torch.dtype, Any, Any]] = [
    (torch.float32, "fp32", 32),
    (torch.float32, "bf16", 32),
    (torch.float32, "fp16", 32),
    (torch.float32, "int8", 32),
    (torch.bfloat16, "fp32", 32),
    (torch.bfloat16, "bf16", 16),
    (torch.bfloat16, "int8", 24),
    (torch.bfloat16, "int8", 16),
    (torch.bfloat16, "int4", 16),
]
"""The weights' dtype, ``moments`` and ``master_bits`` of each row."""
_HEADINGS = ["optimizer", "weights", "moments", "master bits", "step", "x torch", "state", "all"]
_WIDTH = 1024
_PEAK_BYTES_PER_PARAMETER = 32  # two fp32 optimizers at a time, with weights and gradients


def bench(device_name: str, millions: float | None, rounds: int, threads: int | None) -> None:
    device = _usable_device(device_name)
    if threads is not None:
        torch.set_num_threads(threads)
    count = sum(map(math.prod, distilgpt2_shapes())) if millions is None else millions * 1e6
    _check_memory(device, count * _PEAK_BYTES_PER_PARAMETER)
    shapes = distilgpt2_shapes() if millions is None else _matrices(count)
    print(
        f"AdamW on {sum(map(math.prod, shapes)):,} parameters; tensors: {len(shapes):,}; "
        f"{_describe(device)}; torch {torch.__version__}\n",
        flush=True,
    )
    try:
        rows = _measure(shapes, device, rounds)
    except torch.OutOfMemoryError:
        raise Refusal(f"{device} ran out of memory; choose fewer --millions") from None
    print(table([_HEADINGS, *rows], text_columns=3))
    print("\nstate: bytes per parameter in the optimizer; all: with the weight and its gradient")


def _measure(shapes: list[Shape], device: torch.device, rounds: int) -> list[list[str]]:
    """The rows of the table: first torch's fused AdamW, then each of `_SETTINGS`."""
    synchronize = functools.partial(torch.get_device_module(device).synchronize, device)
    baseline = torch.optim.AdamW(make_parameters(shapes, device=device), fused=True)
    rows = []
    baseline_seconds = []
    for dtype, moments, master_bits in _SETTINGS:
        parameters = make_parameters(shapes, dtype, device)
        ours = AdamW(parameters, moments=moments, master_bits=master_bits)
        contenders = {"leanstep": ours.step, "torch": baseline.step}
        timings = interleave(contenders, rounds=rounds, synchronize=synchronize)
        baseline_seconds.append(timings.median("torch"))
        if dtype == torch.float32:
            storage = ["fp32", moments, "-"]
        else:
            storage = ["bf16", moments, str(master_bits)]
        figures = _figures(ours, timings.median("leanstep"), timings.ratio("leanstep", "torch"))
        rows.append(["leanstep", *storage, *figures])
        del parameters, ours, contenders  # free them before the next setting allocates
    figures = _figures(baseline, statistics.median(baseline_seconds), 1.0)
    return [["torch fused", "fp32", "fp32", "-", *figures], *rows]


def _figures(optimizer: torch.optim.Optimizer, seconds: float, ratio: float) -> list[str]:
    """The cells for "step", "x torch", "state" and "all".

    leanstep's optimizer and torch's are measured alike, by the tensors that they hold.
    """
    state_bytes = 0
    for entry in optimizer.state.values():
        state_bytes += total_bytes(value for value in entry.values() if isinstance(value, Tensor))
    weights = optimizer.param_groups[0]["params"]
    count = sum(weight.numel() for weight in weights)
    all_bytes = state_bytes + total_bytes(weights) + total_bytes(weight.grad for weight in weights)
    return [
        f"{seconds * 1e3:.2f} ms",
        f"{ratio:.2f}",
        f"{state_bytes / count:.2f}",
        f"{all_bytes / count:.2f}",
    ]


def _matrices(count: float) -> list[Shape]:
    """The shapes of square matrices, and perhaps a shorter one, with about `count` elements."""
    squares, rows_left = divmod(math.ceil(count / _WIDTH), _WIDTH)
    shapes: list[Shape] = [(_WIDTH, _WIDTH)] * squares
    if rows_left:
        shapes.append((rows_left, _WIDTH))
    return shapes


def _usable_device(name: str) -> torch.device:
    """The device of this name. It is refused unless torch's fused AdamW can step on it."""
    try:
        weight = torch.zeros(1, device=name)
        weight.grad = weight.clone()
        torch.optim.AdamW([weight], fused=True).step()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Refusal(f"cannot use the device {name!r}: {first_sentence(error)}") from None
    return weight.device


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        return f"CPU ({capability}), threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(device)


def _check_memory(device: torch.device, needed: float) -> None:
    """Refuse a benchmark that needs more bytes than the device has.

    This is checked first, since a process that runs out of host memory is killed without an error.
    """
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > total:
        raise Refusal(
            f"this needs {size(needed)} of memory, and {device} has {size(total)}; "
            "choose fewer --millions"
        )
