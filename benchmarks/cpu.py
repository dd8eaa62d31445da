"""Speed, memory and compile time of the CPU step, each beside its target.

Tensors have distilgpt2's shapes unless a row says otherwise. A time covers the whole step() call
on torch's threads. Contenders take turns, and a ratio is the median of each round's ratio.
"""

import functools
import importlib.util
import math
import multiprocessing
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import llvmlite.binding
import psutil
import torch
from harness import process_memory
from harness.report import describe_machine, parse_rows, peer_optimizer, verdict
from harness.streaming import streaming_loop
from harness.workloads import BF16, INT4, INT8, LORA, SMALL, channels_last, demo, transposed

import leanstep
from leanstep._backends import select_backend
from leanstep._backends.cpu.target import native_target
from leanstep._cli.timing import Shape, Timings, distilgpt2_shapes, interleave, make_parameters

Step = Callable[[], object]

SQUARES: list[Shape] = [(2048, 2048)] * 7  # as many elements as LORA


def show(label: str, value: float, unit: str, target: float | None = None, note: str = "") -> None:
    line = f"{label:<52}{value:8.3f} {unit:<23}{verdict(value, target):<18}{note}"
    print(line.rstrip(), flush=True)


def show_ratio(label: str, timings: Timings, baseline: str, target: float | None = None) -> None:
    note = f"{timings.median('subject') * 1e3:.2f} ms / {timings.median(baseline) * 1e3:.2f} ms"
    show(label, timings.ratio("subject", baseline), f"x {baseline}", target, note)


def ours(
    name: str = "AdamW",
    shapes: list[Shape] | None = None,
    dtype: torch.dtype = torch.float32,
    layout: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    **options: Any,
) -> torch.optim.Optimizer:
    parameters = make_parameters(shapes or distilgpt2_shapes(), dtype)
    for parameter in parameters:
        parameter.data, parameter.grad = layout(parameter.data), layout(parameter.grad)
    return getattr(leanstep, name)(parameters, backend="cpu", **options)


@functools.cache
def torch_fused() -> torch.optim.Optimizer:
    return torch.optim.AdamW(make_parameters(distilgpt2_shapes()), fused=True)


def against_fused(label: str, step: Step, target: float | None = None, **timing: Any) -> None:
    timings = interleave({"subject": step, "torch fused": torch_fused().step}, **timing)
    show_ratio(label, timings, "torch fused", target)


def in_new_process(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Run where nothing has been compiled or allocated yet."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def fp32() -> None:
    stream = streaming_loop(make_parameters(distilgpt2_shapes()))
    timings = interleave(
        {"subject": ours().step, "torch fused": torch_fused().step, "streaming loop": stream}
    )
    show_ratio("AdamW, fp32", timings, "torch fused", 1.0)
    show_ratio("AdamW, fp32", timings, "streaming loop", 1.1)
    show(
        "Streaming loop, 28 bytes per parameter",
        timings.ratio("streaming loop", "torch fused"),
        "x torch fused",
    )


def int8() -> None:
    target = 0.7 if "+avx512bw" in native_target().features else 0.9
    against_fused("AdamW, bf16 weights, int8 moments, master_bits=24", ours(**INT8).step, target)


def int8_with_avx2() -> None:
    host, backend = native_target(), select_backend("cpu", torch.device("cpu"))
    features = (name.replace("+avx512", "-avx512") for name in host.features.split(","))
    backend._target = host._replace(features=",".join(features))
    against_fused("The same, both held to AVX2", ours(**INT8).step, 0.9)


def avx2() -> None:
    if "+avx512bw" in native_target().features:  # otherwise the row "int8" is this one
        with mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY="avx2"):
            in_new_process(int8_with_avx2)


def against_squares(label: str, target: float, shapes: list[Shape], **options: Any) -> None:
    """Time per element, over that of square matrices in int8 with 24-bit masters."""
    subject, squares = ours(shapes=shapes, **INT8 | options), ours(shapes=SQUARES, **INT8)
    timings = interleave({"subject": subject.step, "squares": squares.step}, rounds=30)
    sizes = sum(map(math.prod, shapes)) / sum(map(math.prod, SQUARES))
    show(label, timings.ratio("subject", "squares") / sizes, "x square matrices", target)


def layouts() -> None:
    against_squares("int8, LoRA's (16, 4096) and (4096, 16)", 1.15, LORA)
    convolutions: list[Shape] = [(512, 512, 3, 3)] * 12
    against_squares("int8, channels_last 3 x 3", 1.5, convolutions, layout=channels_last)
    against_squares("int8, transposed weights", 3, SQUARES, layout=transposed)


def fp16() -> None:
    against_squares("fp16 weights in place of bf16", 1.2, SQUARES, dtype=torch.float16)
    against_squares("fp16 moments in place of int8", 1.2, SQUARES, moments="fp16")


def small_model() -> None:
    baseline = torch.optim.AdamW(make_parameters(demo()), fused=True)
    steps = {"subject": ours(shapes=demo(), **INT8).step, "torch fused": baseline.step}
    show_ratio(
        "int8, the demo's 468,000 parameters", interleave(steps, rounds=500), "torch fused", 1.0
    )


def bf16() -> None:
    against_fused("AdamW, bf16 weights, bf16 moments, master_bits=16", ours(**BF16).step, 0.7)


def int4() -> None:
    against_fused("AdamW, bf16 weights, int4 moments, master_bits=16", ours(**INT4).step, 1.2)


def small_tensors() -> None:
    optimizers = {
        "subject": ours(shapes=SMALL),
        "torch fused": torch.optim.AdamW(make_parameters(SMALL), fused=True),
    }
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}

    def replace_gradients(name: str) -> None:
        # Each copy is made while the old gradient still lives, so every address changes.
        for parameter in optimizers[name].param_groups[0]["params"]:
            parameter.grad = parameter.grad.clone()

    target = 0.5 if sys.platform == "win32" else 0.4
    show_ratio("AdamW, 1,000 small tensors", interleave(steps, rounds=50), "torch fused", target)
    timings = interleave(steps, rounds=50, prepare=replace_gradients)
    show_ratio("AdamW, 1,000 small tensors, fresh gradients", timings, "torch fused", target)


def threads() -> None:
    """Whether a large step keeps each of torch's threads at work, by their processor times."""

    def seconds_by_thread() -> Counter[int]:
        return Counter({x.id: x.user_time + x.system_time for x in psutil.Process().threads()})

    optimizer = ours(**INT8)
    optimizer.step()
    before = seconds_by_thread()
    for _ in range(20):
        optimizer.step()
    spent = seconds_by_thread() - before
    count = torch.get_num_threads()
    shares = [seconds / spent.total() for _, seconds in spent.most_common(count)]
    busy = sum(share > 0.5 / count for share in shares)
    note = "shares " + ", ".join(f"{share:.0%}" for share in shares)
    show("int8, threads with under half of an even share", count - busy, f"of {count}", 0, note)


def clip() -> None:
    baseline = torch.optim.AdamW(make_parameters(distilgpt2_shapes()), fused=True)

    def clip_then_step() -> None:
        torch.nn.utils.clip_grad_norm_(baseline.param_groups[0]["params"], 1.0)
        baseline.step()

    steps = {"subject": ours(max_grad_norm=1.0).step, "clip + torch fused": clip_then_step}
    show_ratio("AdamW, fp32, global clip", interleave(steps), "clip + torch fused", 0.7)


def lamb() -> None:
    against_fused("LAMB, fp32", ours("Lamb").step, 1.7)


def sgd() -> None:
    shapes = distilgpt2_shapes()
    ratios = [(index + 1) / len(shapes) for index in range(len(shapes))]
    baseline = torch.optim.SGD(make_parameters(shapes), momentum=0.9, fused=True)
    subject = ours("SGD", momentum=0.9, lr_ratio=ratios)
    timings = interleave({"subject": subject.step, "torch fused SGD": baseline.step})
    show_ratio("SGD with momentum, fp32, one lr per parameter", timings, "torch fused SGD", 1.0)


def lazy() -> None:
    rows, width, touched = 1_000_000, 64, 4096
    tables = {name: make_parameters([(rows, width)])[0] for name in ("subject", "SparseAdam")}
    generator = torch.Generator().manual_seed(0)

    def look_up_new_rows(name: str) -> None:
        tables[name].grad = None
        indices = torch.randperm(rows, generator=generator)[:touched]
        torch.nn.functional.embedding(indices, tables[name], sparse=True).square().sum().backward()

    steps = {
        "subject": leanstep.AdamW([tables["subject"]], lazy=True, backend="cpu").step,
        "SparseAdam": torch.optim.SparseAdam([tables["SparseAdam"]]).step,
    }
    timings = interleave(steps, rounds=50, prepare=look_up_new_rows)
    show_ratio("Lazy AdamW, 4,096 rows of a 1M x 64 embedding", timings, "SparseAdam", 0.5)


def state_bytes() -> None:
    for label, options, target in [
        ("int8 moments, master_bits=24", INT8, 3.1),
        ("int4 moments, master_bits=16", INT4, 1.15),
        ("fp32 moments, master_bits=32", {"dtype": torch.bfloat16}, 10),
    ]:
        optimizer = ours(**options)
        optimizer.step()
        size = optimizer.memory().bytes_per_parameter
        # The last target is exact, and the step counters are not to tip it.
        show(f"State, bf16 weights, {label}", round(size, 3), "bytes per parameter", target)


def measure_compiling(**options: Any) -> tuple[float, int]:
    """Seconds of a first step on tiny tensors, and the compilations that later changes cause."""
    optimizer = ours(shapes=[(64, 256), (256,)], **options)
    parse = llvmlite.binding.parse_assembly
    with mock.patch.object(llvmlite.binding, "parse_assembly", wraps=parse) as compilations:
        start = time.perf_counter()
        optimizer.step()
        seconds = time.perf_counter() - start
        if not compilations.called:
            raise RuntimeError("the first step compiled nothing that this benchmark can count")
        compilations.reset_mock()
        optimizer.param_groups[0]["lr"] /= 3
        optimizer.step()
        ours(shapes=[(301, 1000), (77,)], lr=0.05, **options).step()
    return seconds, compilations.call_count


def compiling() -> None:
    for label, options in {"fp32": {}, "int8": INT8, "int4": INT4}.items():
        seconds, repeats = in_new_process(measure_compiling, **options)
        show(f"First step with compiling, {label}", seconds, "s", 1.0)
        show(f"Another lr and other shapes, {label}", repeats, "compilations", 0)


def measure_scratch(
    size: int, dtype: torch.dtype = torch.float32, name: str = "AdamW", **options: Any
) -> int:
    """Peak bytes of building an optimizer and taking two steps, beyond the state it reports."""
    ours(name, [(512, 768), (768,)], dtype, **options).step()  # the compiler is no part of a step
    parameters = make_parameters(distilgpt2_shapes() * size, dtype)
    with process_memory.Peak() as peak:
        optimizer = getattr(leanstep, name)(parameters, backend="cpu", **options)
        optimizer.step()
        optimizer.step()
    return peak.growth - optimizer.memory().total


def scratch_memory(size: int) -> None:
    cases = {
        "AdamW, int8": INT8,
        "LAMB, int8, global clip": {**INT8, "name": "Lamb", "max_grad_norm": 1.0},
    }
    if size == 1:
        cases = {"AdamW, fp32": {}, **cases}
    for label, options in cases.items():
        label = f"Scratch, {label}" + (f", {size} times the size" if size > 1 else "")
        needed = size * 0.6e9  # 7 bytes per parameter
        if process_memory.available_bytes() < needed + 1e9:
            print(f"{label:<52}not measured: needs Linux and {needed / 1e9 + 1:.0f} GB free")
            continue
        show(label, in_new_process(measure_scratch, size, **options) / 1e6, "MB", 16)


def torch_default() -> None:
    optimizer = torch.optim.AdamW(make_parameters(distilgpt2_shapes()))
    against_fused("torch AdamW, fp32, default options", optimizer.step, rounds=5)


def peer(package: str) -> None:
    label = f"{package} AdamW8bit, fp32 weights"
    optimizer_class = peer_optimizer(package, "AdamW8bit")
    if optimizer_class is None:
        print(f"{label:<52}not installed; `make peers` adds it")
        return
    optimizer = optimizer_class(make_parameters(distilgpt2_shapes()))
    against_fused(label, optimizer.step, rounds=3, warmup=1)


def deepspeed() -> None:
    label = "DeepSpeed CPUAdam, fp32"
    if importlib.util.find_spec("deepspeed") is None:
        print(f"{label:<52}not installed; `make peers` adds it")
        return
    kind = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam  # it builds with g++
    against_fused(label, kind(make_parameters(distilgpt2_shapes())).step)


PEERS = ("bitsandbytes", "torchao", "deepspeed")
ROWS: dict[str, Step] = {
    "fp32": fp32,
    "int8": int8,
    "avx2": avx2,
    "bf16": bf16,
    "int4": int4,
    "layouts": layouts,
    "fp16": fp16,
    "demo": small_model,
    "small": small_tensors,
    "threads": threads,
    "clip": clip,
    "lamb": lamb,
    "sgd": sgd,
    "lazy": lazy,
    "bytes": state_bytes,
    "compile": compiling,
    "scratch": functools.partial(scratch_memory, 1),
    "scratch-10x": functools.partial(scratch_memory, 10),
    "torch-default": torch_default,
    **{package: functools.partial(peer, package) for package in ("bitsandbytes", "torchao")},
    "deepspeed": deepspeed,
}


def main() -> None:
    arguments = parse_rows(__doc__, ROWS)
    print(describe_machine())
    print(f"{'Case':<52}{'Measured':>8}{'':<24}{'Target':<18}Step / baseline", flush=True)
    for name in arguments.rows:
        if not (arguments.no_peers and name in PEERS):
            ROWS[name]()


if __name__ == "__main__":
    main()
