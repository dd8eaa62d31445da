"""Runs random training loops for some minutes, or replays one. It reports failures and goes on."""

import argparse
import itertools
import sys
import time
from collections import Counter

import torch

from support.loops.checking import check, draw, report
from support.loops.modes import MODES


def main():
    parser = argparse.ArgumentParser(prog="make loops", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first loop's seed")
    parser.add_argument("--minutes", type=float, default=0, help="without it, one loop runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    counts = {name: Counter() for name in MODES}
    start = time.monotonic()
    summaries = 0
    for seed in itertools.count(arguments.seed):
        loop = draw(seed)
        for mode in MODES.values():
            outcome = check(loop, mode)
            counts[mode.name][outcome.kind] += 1
            if outcome.kind == "failed":
                print(report(seed, mode, outcome), end="\n\n", flush=True)
        minutes = (time.monotonic() - start) / 60
        is_over = minutes >= arguments.minutes
        if is_over or minutes >= summaries + 1:
            summaries += 1
            print(f"{minutes:.1f} minutes, seeds {arguments.seed} to {seed}")
            for name, count in counts.items():
                print(f"  {name}: {dict(count.most_common())}", flush=True)
        if is_over:
            return int(any(count["failed"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
