"""What can be counted of a GPU step without a GPU, for kernels compiled for sm_90.

Instructions are those that a thread executes in the vector loop on ordinary values. Launches are
Triton's and torch's. Host time is that of step() on CPU tensors, when a launch does nothing.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from harness.report import describe_machine, parse_rows, verdict
from harness.workloads import BF16, INT4, INT8, LORA, SMALL, channels_last, llama, resnet50
from support import emulating, without_gpu
from torch.utils._python_dispatch import TorchDispatchMode

import leanstep
from leanstep import _backends
from leanstep._backends.triton_kernels.launch import TritonBackend
from leanstep._backends.triton_kernels.runtime import THREADS
from leanstep._cli.timing import Shape, interleave

CLIP = {**INT8, "max_grad_norm": 1.0}


def show(label: str, value: float, unit: str, target: float | None = None) -> None:
    print(f"{label:<52}{value:8.4g} {unit:<26}{verdict(value, target)}".rstrip(), flush=True)


@contextmanager
def stepped(
    shapes: list[Shape],
    dtype: torch.dtype = torch.float32,
    layout: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    **options: Any,
) -> Iterator[tuple[torch.optim.Optimizer, without_gpu.Compiling]]:
    """An optimizer whose kernels are compiled and never run, so its tensors need no values."""
    weights = [torch.nn.Parameter(layout(torch.empty(shape, dtype=dtype))) for shape in shapes]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    with without_gpu.compiling_for("sm_90") as runtime:
        backend = TritonBackend(runtime, checks=False)
        _backends.select_backend.cache_clear()
        with mock.patch.dict(_backends._LOADERS, triton=lambda device: backend):
            optimizer = leanstep.AdamW(weights, backend="triton", **options)
            optimizer.step()
            yield optimizer, runtime


def vector_loop(cubin: bytes) -> tuple[list[str], list[str]]:
    """All its instructions, and those that remain when every branch around a call is taken."""
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", without_gpu.dump(cubin, "-sass"))
    code = {int(address, 16): text for address, text in found}
    jumps = {a: int(m[1], 16) for a, x in code.items() if (m := re.search(r"BRA.* 0x(\w+)", x))}

    def between(start: int, stop: int) -> list[str]:
        return [text for address, text in code.items() if start <= address < stop]

    start, end = next(
        (target, at)
        for at, target in jumps.items()
        if any("LDG.E.128" in text for text in between(target, at))
    )
    executed, resume = [], start
    for address in (address for address in code if start <= address <= end):
        if address >= resume:
            executed.append(code[address])
            if any("CALL" in text for text in between(address, jumps.get(address, 0))):
                resume = jumps[address]
    return between(start, end + 1), executed


def instructions() -> None:
    cases = {"fp32": {}, "bf16/16": BF16, "int8/24": INT8, "int4/16": INT4}
    for label, options in cases.items():
        with stepped([(64, 256)], **options) as (_, runtime):
            (sweep,) = runtime.named("sweep")
        cubin, per_thread = sweep.asm["cubin"], runtime.tile_lanes[sweep] / THREADS
        listed, executed = (len(loop) / per_thread for loop in vector_loop(cubin))
        targets = (90, 80) if options is INT8 else (None, None)
        show(f"{label}, vector loop", executed, "instructions per element", targets[0])
        show("  with the branches that it jumps over", listed, "instructions per element")
        show("  registers", without_gpu.resource_usage(cubin)["REG"], "per thread", targets[1])


def norms() -> None:
    """A consumer card runs fp64 at a 64th of its fp32 rate. An RTX 4090's rates are assumed."""
    fp64_per_second, bytes_per_second = 645e9, 900e9
    with stepped([(64, 256)], **CLIP) as (_, runtime):
        measuring, _ = runtime.named("sweep")
    cubin, per_thread = measuring.asm["cubin"], runtime.tile_lanes[measuring] / THREADS

    def count_fp64(code: list[str]) -> int:
        return sum(bool(re.search(r"\bD(FMA|ADD|MUL|SETP)|\.F64", line)) for line in code)

    in_loop = count_fp64(vector_loop(cubin)[1]) / per_thread
    code = without_gpu.dump(cubin, "-sass")
    at_end = len(re.findall(r"\bDADD", code)) / (runtime.chunk / THREADS)
    show("A norm of bf16, vector loop", in_loop, "fp64 instructions per element")
    ratio = (in_loop + at_end) / fp64_per_second / (2 / bytes_per_second)
    show("  modelled, with each chunk's last additions", ratio, "of the time to read", 1)


def idle_lanes() -> None:
    """Counted in Triton's interpreter, from the masks of the stores to the weight."""
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_builder

    from leanstep._backends.triton_kernels.runtime import Compiled, Interpreted

    class AsOnGpu(Interpreted):
        chunk, tiles = Compiled.chunk, Compiled.tiles

    backend, builder = TritonBackend(AsOnGpu(), checks=False), interpreter_builder
    for length in (16, 32, 64):
        weight = torch.zeros(2**14 // length, length, dtype=torch.bfloat16, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        _backends.select_backend.cache_clear()
        with (
            mock.patch.dict(_backends._LOADERS, triton=lambda device: backend),
            mock.patch.object(
                builder, "create_masked_store", wraps=builder.create_masked_store
            ) as stores,
        ):
            leanstep.AdamW([weight], moments="int8", master_bits=24, backend="triton").step()
        calls = (call.args for call in stores.call_args_list)
        masks = [mask.data for _, value, mask, *_ in calls if value.dtype.scalar == tl.int16]
        idle = 1 - weight.numel() / sum(mask.size for mask in masks)
        show(f"int8/24, rows of {length}", 100 * idle, "% of lanes idle", 0)


def long_path() -> None:
    """Counted in an emulator of the compiled kernels' PTX, over three steps."""
    for label, options in {
        "fp32": {"dtype": torch.float32},
        "int8/24": INT8,
        "int4/16": INT4,
    }.items():
        shares = []
        for length in (16, 24, 32, 64, 96, 131, 320, 576, 960, 1600, 2880, 4096):
            ordinary = 1e-4 * torch.randn(3, 2**15 // length, length)
            with_zeros = ordinary * (torch.rand(len(ordinary[0]), 1) < 0.5)
            with_zeros[0] = 0
            shares.append(
                [emulating.share_on_long_path(x, **options) for x in (ordinary, with_zeros)]
            )
        for kind, worst in zip(
            ("ordinary", "zero"), map(max, zip(*shares, strict=True)), strict=True
        ):
            show(
                f"{label}, {kind} gradients, the worst row length",
                100 * worst,
                "% of warps on the long path",
                0,
            )


class TorchLaunches(TorchDispatchMode):
    """Counts the operations that would be kernels on a GPU."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += op.namespace == "aten" and not op.is_view
        return op(*args, **(kwargs or {}))


def count_launches(shapes: list[Shape], **options: Any) -> int:
    with stepped(shapes, **options) as (optimizer, runtime), TorchLaunches() as of_torch:
        before = runtime.launches
        optimizer.step()
    return runtime.launches - before + of_torch.count


def launches() -> None:
    shapes = llama(layers=1)  # more layers add none
    show("Llama's shapes, int8/24", count_launches(shapes, **INT8), "launches")
    show("  with a global clip", count_launches(shapes, **CLIP), "launches", 10)
    show("ResNet-50, int8/24", contiguous := count_launches(resnet50(), **INT8), "launches")
    count = count_launches(resnet50(), layout=channels_last, **INT8)
    show("  channels_last, counting any copies", count, "launches", contiguous)


def host_time() -> None:
    for label, shapes, options in [
        ("LoRA's shapes, int8/24", LORA, INT8),
        ("1,000 small tensors, int8/24", SMALL, INT8),
        ("  with a global clip", SMALL, CLIP),
    ]:
        with stepped(shapes, **options) as (optimizer, _):
            show(
                label,
                interleave({"": optimizer.step}, rounds=200).median("") * 1e3,
                "ms of host time",
            )


ROWS = {
    "instructions": instructions,
    "norms": norms,
    "lanes": idle_lanes,
    "long": long_path,
    "launches": launches,
    "host": host_time,
}


def main() -> None:
    arguments = parse_rows(__doc__, ROWS)
    print(describe_machine())
    for name in arguments.rows:
        ROWS[name]()


if __name__ == "__main__":
    main()
