"""Everything that needs a GPU, in under nine minutes: the checks, and then the timings.

Each part runs in a process of its own, so a failure or a hang costs only that part. The results go
to a Markdown file. The exit status is 1 if any part failed or ran out of time.
"""

import argparse
import importlib.metadata
import os
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from harness import ROOT
from support import gpu_checks, simulated_device

SECONDS, SECONDS_FOR_CHECKS, MOST_WORKERS = 510, 200, 12
TWO_RANKS = "Two ranks on one device"
PEERS = ("flashoptim", "bitsandbytes", "torchao")
# For each timing: its seconds at most, and its program's words. Each also takes --rehearse.
TIMINGS = {
    "AdamW's step": (80, ["gpu_step.py"]),
    "Llama-3-8B under a cap of 24 GB": (130, ["gradient_offload.py"]),
    "Offloaded state": (40, ["offload.py", "--layers", "15"]),
    **{peer: (60, ["gpu_step.py", "--peer", peer]) for peer in PEERS},
    "Muon's step": (30, ["muon.py", "--device", "cuda"]),
    "Other rules": (70, ["other_rules.py", "--device", "cuda"]),
}
# Other libraries bring kernels of their own, and the large matrix needs a real GPU's speed.
NOT_SIMULATED = (*PEERS, "A large matrix under Muon")


def rows_of(words: list[str], deadline: float) -> tuple[list[str], str | None]:
    """The rows that a program prints, and what went wrong, if anything."""
    if deadline <= time.monotonic():
        return [], "OUT OF TIME"
    command = [sys.executable, str(Path(__file__).with_name(words[0])), *words[1:]]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            printed = run.communicate(timeout=deadline - time.monotonic())[0]
            problem = f"FAILED with status {run.returncode}" if run.returncode else None
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)  # with any ranks that it has started
            printed, problem = run.communicate()[0], "OUT OF TIME"
    print(printed, end="", flush=True)
    return [line for line in printed.splitlines() if line.startswith("| ")], problem


def check_here(names: list[str], device: torch.device) -> None:
    """A failure ends the process, since an error of the device would fail all later checks too."""
    for name in names:
        try:
            gpu_checks.CHECKS[name](device)
            print(f"| {name} | passed |", flush=True)
        except gpu_checks.NotHereError as reason:
            print(f"| {name} | not run: {reason} |", flush=True)
        except Exception:
            traceback.print_exc()
            sys.exit(1)


def check_in_turn(names: list[str], deadline: float) -> list[str]:
    rows: list[str] = []
    while left := names[len(rows) :]:
        own, problem = rows_of(["gpu.py", "--check-here", *left], deadline)
        rows += own + [f"| {name} | {problem} |" for name in left[len(own) :][:1]]
    return rows


def check_all(names: list[str], deadline: float) -> list[str]:
    """Side by side, since compiling takes most of their time."""
    workers = min(MOST_WORKERS, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers + 1) as pool:
        # The check that starts ranks is slow and may hang, so no other waits behind it.
        others = [name for name in names if name != TWO_RANKS]
        shares = [[TWO_RANKS]] if TWO_RANKS in names else []
        shares += [others[start::workers] for start in range(workers)]
        found = pool.map(lambda own: check_in_turn(own, deadline), shares)
        rows = [row for own in found for row in own]
    return sorted(rows, key=lambda row: names.index(row.split(" | ")[0][2:]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--simulate", action="store_true", help="rehearse on a simulated GPU; times mean nothing")
    add("--no-checks", action="store_true", help="only take the timings")
    add("--no-peers", action="store_true", help=f"skip {', '.join(PEERS)}")
    add("--only", nargs="+", metavar="NAME", help="of checks and timings, as the results name them")
    add("--out", type=Path, default=ROOT / "out" / "gpu-results.md", help="default: in out/")
    add("--check-here", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.simulate and (reason := simulated_device.why_unavailable()):
        parser.error(reason)
    if not (arguments.simulate or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --simulate rehearses without one")
    return arguments


def main() -> int:
    start, arguments = time.monotonic(), parse_arguments()
    rehearses, device = arguments.simulate, torch.device("cuda:0")
    if arguments.check_here:
        check_here(arguments.check_here, device)
        return 0
    names = arguments.only or [*([] if arguments.no_checks else gpu_checks.CHECKS), *TIMINGS]
    names = [name for name in names if not (arguments.no_peers and name in PEERS)]
    if rehearses:
        names = [name for name in names if name not in NOT_SIMULATED]
        paths = [simulated_device.STARTUP, ROOT / "tests", ROOT / "src", os.getenv("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    patience = 10 if rehearses else 1

    checks, deadline = [x for x in names if x not in TIMINGS], start + SECONDS_FOR_CHECKS * patience
    rows = check_all(checks, deadline)
    sections = []
    for name in (name for name in names if name in TIMINGS):
        seconds, words = TIMINGS[name]
        deadline = min(time.monotonic() + seconds * patience, start + SECONDS * patience)
        own, problem = rows_of([*words, "--rehearse"] if rehearses else words, deadline)
        own += [f"| The rest | {problem} | |"] * bool(problem)
        sections += ["", f"## {name}", "", "| Figure | Measured | Target |", "|---|---|---|", *own]
    sections += ["", "## Checks", "", "| Check | Result |", "|---|---|", *rows]

    machine = "a simulated GPU" if rehearses else torch.cuda.get_device_name(device)
    versions = f"torch {torch.__version__} and Triton {importlib.metadata.version('triton')}"
    source = f"`python benchmarks/gpu.py` took {time.monotonic() - start:.0f} s"
    page = "\n".join(
        ["# Measured on a GPU", "", f"{source} on {machine}, with {versions}.", *sections, ""]
    )
    path = arguments.out
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8")
    print(f"\n{page}\nWritten to {path}")
    return int("FAILED" in page or "OUT OF TIME" in page)


if __name__ == "__main__":
    sys.exit(main())
