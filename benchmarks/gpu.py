"""Check the triton back end on this machine's GPU, then time it beside its targets.

Needs only torch, Triton and numpy. A time covers the whole step() call and the wait for the GPU.
Contenders take turns, and a ratio is the median of each round's ratio. The exit status is 1 if a
check failed.
"""

import argparse
import importlib
import importlib.util
import math
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))  # so nothing need be installed
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from gpu_checks import CHECKS, NotHereError
from report import peer_optimizer, verdict
from workloads import BF16, INT4, INT8, LORA, SMALL, channels_last, llama, resnet50

import leanstep
from leanstep._cli.timing import Shape, Timings, interleave, make_parameters

PEERS_UNTIL = 450  # seconds into the run; torchao alone can compile for minutes
SLOWEST_STREAMING = 1 / 0.85  # 85% of a copy's bandwidth
FULL_LAYERS = 14
BYTES_NEEDED_PER_PARAMETER = 40  # two fp32 optimizers at once, and some room

PEERS = {"flashoptim": "FlashAdamW", "bitsandbytes": "AdamW8bit", "torchao": "AdamW8bit"}
FUSED, CLIPPED, COPY = "torch fused", "clip + torch fused", "copy of its bytes"

BILLION, MANY, ADAPTERS, RESNET = "Llama", "1,000 small tensors", "LoRA", "ResNet-50, channels_last"

# Label, options, baseline, and the targets against it by workload.
SUBJECTS: list[tuple[str, dict[str, Any], str, dict[str, float]]] = [
    ("fp32", {}, FUSED, {BILLION: 1.0, MANY: 1.0}),
    ("bf16, int8 moments, 24 bits", INT8, FUSED, {BILLION: 0.43, MANY: 0.5, ADAPTERS: 0.4}),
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


def workloads(device: torch.device) -> list[Workload]:
    if device.type == "cpu":
        return [Workload("Two tiny tensors", [(64, 128), (128,)], device, rounds=1)]
    embedding, *layer = map(math.prod, llama(layers=1))
    room = torch.cuda.mem_get_info(device)[0] // BYTES_NEEDED_PER_PARAMETER - embedding
    return [
        Workload(BILLION, llama(min(FULL_LAYERS, max(0, room // sum(layer)))), device),
        Workload(MANY, SMALL, device, rounds=50),
        Workload(ADAPTERS, LORA, device, rounds=50),
        Workload(RESNET, resnet50(), device, rounds=50),
    ]


def run_checks(device: torch.device) -> dict[str, str]:
    outcomes = {}
    for name, check in CHECKS.items():
        print(f"Checking: {name}", flush=True)
        try:
            check(device)
            outcomes[name] = "passed"
        except NotHereError as reason:
            outcomes[name] = f"not run: {reason}"
        except Exception:
            traceback.print_exc()
            outcomes[name] = "FAILED"
    return outcomes


def row(label: str, ratio: float, baseline: str, target: float | None, seconds: float) -> str:
    judged = verdict(ratio, target)
    return f"  {label:<44}{seconds * 1e3:9.3f} ms{ratio:10.2f} x {baseline:<20}{judged}".rstrip()


def bytes_moved(optimizer: Any) -> int:
    """Weights and state are read and written. Gradients are read, and once more for a clip."""
    group = optimizer.param_groups[0]
    weights = sum(parameter.nbytes for parameter in group["params"])
    gradient_reads = 1 if group["max_grad_norm"] is None else 2
    return 2 * (weights + optimizer.memory().total) + gradient_reads * weights


def copy_bandwidth(workload: Workload) -> float:
    """Bytes read and written in a second, by a copy far larger than any cache."""
    size = 2**16 if workload.device.type == "cpu" else 2**31
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=workload.device)
    return 2 * size / workload.time({"copy": lambda: target.copy_(source)}).median("copy")


def time_ours(workload: Workload) -> Iterator[str]:
    bandwidth = copy_bandwidth(workload)
    fused = torch.optim.AdamW(workload.parameters(), fused=True)

    def clip_then_step() -> None:
        torch.nn.utils.clip_grad_norm_(fused.param_groups[0]["params"], 1.0)
        fused.step()

    baselines = {FUSED: fused.step, CLIPPED: clip_then_step}
    millions = sum(map(math.prod, workload.shapes)) / 1e6
    yield f"{workload.name}: {millions:,.0f}M parameters (a copy moves {bandwidth / 1e9:.0f} GB/s)"
    for label, options, baseline, targets in SUBJECTS:
        options = dict(options)
        dtype = options.pop("dtype", torch.float32)
        optimizer = leanstep.AdamW(workload.parameters(dtype), backend="triton", **options)
        timings = workload.time({label: optimizer.step, baseline: baselines[baseline]})
        seconds, copying = timings.median(label), bytes_moved(optimizer) / bandwidth
        yield row(
            label, timings.ratio(label, baseline), baseline, targets.get(workload.name), seconds
        )
        yield row("", seconds / copying, COPY, SLOWEST_STREAMING, seconds)
        if workload.device.type == "cuda":
            seconds = time_replay(workload, optimizer)
            yield row("  replayed as a graph", seconds / copying, COPY, None, seconds)
        del optimizer


def time_replay(workload: Workload, optimizer: torch.optim.Optimizer) -> float:
    """The step without its host work."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return workload.time({"replay": graph.replay}).median("replay")


def time_peer(package: str, workload: Workload) -> str:
    name = PEERS[package]
    if package == "flashoptim":
        peer_class = getattr(importlib.import_module(package), name)
    else:
        peer_class = peer_optimizer(package, name)
    peer = peer_class(workload.parameters(torch.bfloat16))
    fused = torch.optim.AdamW(workload.parameters(), fused=True)
    timings = workload.time({package: peer.step, FUSED: fused.step})
    label = f"{package} {name}, bf16"
    return row(label, timings.ratio(package, FUSED), FUSED, None, timings.median(package))


def time_peers(all_workloads: list[Workload], deadline: float) -> dict[str, list[str]]:
    """Each in a process of its own, which can be stopped when the time is up."""
    rows: dict[str, list[str]] = {workload.name: [] for workload in all_workloads}
    for package in PEERS:
        if importlib.util.find_spec(package) is None:
            for lines in rows.values():
                lines.append(f"  {package:<44}not installed")
            continue
        print(f"Timing: {package}", flush=True)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            for workload in all_workloads:
                result = pool.apply_async(time_peer, (package, workload))
                try:
                    line = result.get(max(0, deadline - time.monotonic()))
                except multiprocessing.TimeoutError:
                    line = f"  {package:<44}out of time"
                except Exception as error:
                    line = f"  {package:<44}failed: {repr(error)[:80]}"
                rows[workload.name].append(line)
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-checks", action="store_true", help="only take the timings")
    parser.add_argument("--no-peers", action="store_true", help=f"skip {', '.join(PEERS)}")
    parser.add_argument(
        "--interpret",
        action="store_true",
        help="rehearse on tiny CPU tensors in Triton's interpreter; the times then mean nothing",
    )
    arguments = parser.parse_args()
    if not (arguments.interpret or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --interpret rehearses without one")
    if importlib.util.find_spec("triton") is None:
        parser.error("Triton is not installed")
    return arguments


def main() -> int:
    start, arguments = time.monotonic(), parse_arguments()
    warnings.filterwarnings("ignore", ".*the loss never got")  # gradients are set by hand
    if arguments.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
        device, machine = torch.device("cpu"), "Triton's interpreter (these times mean nothing)"
    else:
        device = torch.device("cuda", torch.cuda.current_device())
        machine = torch.cuda.get_device_name(device)

    outcomes = {} if arguments.no_checks else run_checks(device)
    table = [f"  {name:<56}{outcome}" for name, outcome in outcomes.items()]
    failed = "FAILED" in outcomes.values()
    if failed:
        table.append("Nothing was timed, since a check failed.")
    else:
        torch.cuda.empty_cache()
        ours = {}
        for workload in (all_workloads := workloads(device)):
            print(f"Timing: {workload.name}", flush=True)
            ours[workload.name] = list(time_ours(workload))
            torch.cuda.empty_cache()
        peers = {} if arguments.no_peers else time_peers(all_workloads, start + PEERS_UNTIL)
        for name, lines in ours.items():
            table += ["", *lines, *peers.get(name, [])]

    triton_version = importlib.import_module("triton").__version__
    print(f"\n{machine}, torch {torch.__version__}, Triton {triton_version}", end="")
    print(f", {time.monotonic() - start:.0f} s", *table, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
