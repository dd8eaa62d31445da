"""Bytes and time per step of the demo GPT on a 200 Mbit/s link, under each way of averaging.

The link is the loopback interface of a network namespace that this script makes for itself, which
needs Linux, `unshare` and iproute2. All ranks share it, in both directions, and nothing else does.
"""

import argparse
import os
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from harness.checkout import tiny_gpt
from harness.qadam_runs import METHODS, WARMUP_SHARE, build, on_ranks
from harness.report import describe_machine

SHAPING = "tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 100ms"
INSIDE = "QADAM_BENCHMARK_HAS_NAMESPACE"
FEWER_BYTES = {"8bit": 3.7, "1bit": 25}
FASTER = {"1bit": 4}


class Cost(NamedTuple):
    step_bytes: float  # after warm-up, as is step_seconds
    step_seconds: float
    run_bytes: int
    run_seconds: float


def bytes_sent() -> int:
    """Everything that the interface has carried, with TCP's headers and acknowledgements."""
    dist.barrier()
    lines = Path("/proc/net/dev").read_text().splitlines()
    count = next(int(line.split()[9]) for line in lines if line.split()[0] == "lo:")
    dist.barrier()
    return count


def measure(method: str, corpus: tiny_gpt.Corpus, steps: int, warmup_steps: int) -> Cost:
    model, optimizer = build(method, warmup_steps)
    batches = corpus.batches(rank=dist.get_rank(), ranks=dist.get_world_size())
    counts, seconds = [bytes_sent()], []
    for phase in (warmup_steps, steps - warmup_steps):
        for _ in range(phase):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(next(batches)).backward()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        counts.append(bytes_sent())
    later = seconds[warmup_steps:]
    step_bytes = (counts[2] - counts[1]) / len(later)
    return Cost(step_bytes, statistics.mean(later), counts[2] - counts[0], sum(seconds))


def judged(ratio: float, target: float | None) -> str:
    note = "" if target is None else f"(>= {target} {'met' if ratio >= target else 'MISSED'})"
    return f"{ratio:6.2f}x {note:<16}"


def compare(steps: int, unshaped: bool) -> None:
    corpus, costs = tiny_gpt.Corpus(tiny_gpt.load_text()), {}
    for method in METHODS:
        measure(method, corpus, steps=3, warmup_steps=2)  # compiles the kernels
        costs[method] = measure(method, corpus, steps, round(WARMUP_SHARE * steps))
    if dist.get_rank():
        return
    print(f"\n{dist.get_world_size()} ranks{'':<20}{'after warm-up, per step':<69}whole run")
    exact = costs["fp32"]
    for method, cost in costs.items():
        print(
            f"{METHODS[method]:<26}{cost.step_bytes / 1e3:7.0f} kB",
            judged(exact.step_bytes / cost.step_bytes, FEWER_BYTES.get(method)),
            f"{cost.step_seconds * 1e3:6.1f} ms",
            judged(
                exact.step_seconds / cost.step_seconds, None if unshaped else FASTER.get(method)
            ),
            f"{cost.run_bytes / 1e6:6.1f} MB {exact.run_bytes / cost.run_bytes:5.2f}x",
            f"{cost.run_seconds:6.2f} s {exact.run_seconds / cost.run_seconds:5.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, choices=(2, 3, 4), default=[2, 4])
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--unshaped", action="store_true", help="leave the link at full speed")
    given = parser.parse_args()
    if given.steps < 20:
        parser.error("--steps must be at least 20")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        sys.exit(f"error: {', '.join(missing)} not found; install util-linux and iproute2")

    if INSIDE not in os.environ:
        # The link is set up by unshare's own child, so never in the machine's namespace.
        setup = "ip link set lo up" + ("" if given.unshaped else f" && {SHAPING}")
        inside = ["sh", "-c", f'{setup} && exec "$@"', "sh", sys.executable, *sys.argv]
        os.environ[INSIDE] = "1"
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *inside])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(describe_machine(), flush=True)
    for ranks in given.ranks:
        on_ranks(ranks, compare, given.steps, given.unshaped)


if __name__ == "__main__":
    main()
