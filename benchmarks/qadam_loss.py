"""Validation loss of the demo GPT under each way of averaging gradients, at equal steps.

Every finished run is added to the results file, and is not run again. The global batch is the same
on any number of ranks, so exact averaging, the baseline, is run in one process.
"""

import argparse
import json
import statistics
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from harness.checkout import tiny_gpt
from harness.qadam_runs import METHODS, WARMUP_SHARE, build, on_ranks
from harness.report import verdict

TARGETS = {"8bit": 1.0, "1bit": 2.0}  # percent above AdamW


class Run(NamedTuple):
    steps: int
    ranks: int
    seed: int
    decay: float
    method: str


def read_results(path: Path) -> dict[Run, float]:
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {Run(**line["run"]): line["loss"] for line in lines}


def train_all(runs: list[Run], path: Path) -> None:
    corpus = tiny_gpt.Corpus(tiny_gpt.load_text())
    for run in runs:
        model, optimizer = build(run.method, round(WARMUP_SHARE * run.steps), run.decay, run.seed)
        batches = corpus.batches(run.seed, rank=dist.get_rank(), ranks=run.ranks)
        loss = tiny_gpt.train(
            model, optimizer, corpus, run.steps, batches=batches, validations=1
        ).final_loss
        if dist.get_rank() == 0:
            print(f"{run}: {loss:.4f}", flush=True)
            with path.open("a") as file:
                print(json.dumps({"run": run._asdict(), "loss": loss}), file=file)


def baseline_of(run: Run) -> Run:
    return run._replace(method="fp32", ranks=1)


def print_table(runs: list[Run], results: dict[Run, float]) -> None:
    rows: dict[tuple[float, int, str], list[Run]] = {}
    for run in runs:
        if run in results and baseline_of(run) in results:
            rows.setdefault((run.decay, run.ranks, run.method), []).append(run)
    print(f"\n{'decay':<7}{'ranks':<7}{'method':<27}{'loss':>7}{'gap %':>8}  by seed")
    for (decay, ranks, method), seeds in sorted(rows.items()):
        gaps = [100 * (results[run] / results[baseline_of(run)] - 1) for run in seeds]
        loss, gap = statistics.mean(results[run] for run in seeds), statistics.mean(gaps)
        by_seed = " ".join(f"{gap:+.2f}" for gap in gaps)
        print(
            f"{decay:<7}{ranks:<7}{METHODS[method]:<27}{loss:7.4f}{gap:+8.2f}  {by_seed:<20}"
            + verdict(gap, TARGETS.get(method))
        )


def main() -> None:
    compressed = [name for name in METHODS if name != "fp32"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=compressed, default=compressed)
    parser.add_argument("--ranks", nargs="+", type=int, choices=(2, 3, 4), default=[2, 4])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--decays", nargs="+", type=float, default=[0.0, 0.1])
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--results", type=Path, default="out/qadam-loss.jsonl")
    parser.add_argument("--report", action="store_true", help="only print the finished runs")
    given = parser.parse_args()
    if given.steps < 20:
        parser.error("--steps must be at least 20")

    grid = product([given.steps], given.ranks, given.seeds, given.decays, given.methods)
    runs = [Run(*fields) for fields in grid]
    runs = [*dict.fromkeys(map(baseline_of, runs)), *runs]
    given.results.parent.mkdir(parents=True, exist_ok=True)
    for ranks in () if given.report else (1, *given.ranks):
        done = read_results(given.results)
        if missing := [run for run in runs if run.ranks == ranks and run not in done]:
            on_ranks(ranks, train_all, missing, given.results)
    print_table(runs, read_results(given.results))


if __name__ == "__main__":
    main()
