"""Tell the formats and the rules from fp32 AdamW, to a fraction of a percent.

The demo's GPT trains with betas (0.9, 0.95). Each rule's rate is first tuned in fp32, on seeds of
its own. Every setting then runs on the same seeds, and is compared seed by seed. A control shows
what a change that should not matter does. Finished runs are kept in out/paired/.
"""

import argparse
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from harness import ROOT
from harness.checkout import tiny_gpt
from harness.convergence_report import Result
from harness.report import describe_machine
from harness.training import Setting, Task, run_once

STEPS = 500
SEEDS, TUNING_SEEDS = range(8), (100, 101)
STUDENT_T = 2.365  # two-sided 95%, for eight pairs
SHORTER = (0.5, 0.7)
"""Muon and NorMuon also run for these shares of the steps, with a whole schedule each."""

ADAMW = {"betas": (0.9, 0.95), "weight_decay": 0.1}
GIVEN_RATE = {"relative_step": False, "scale_parameter": False}
WARMED = {"t_alpha": STEPS, "t_beta3": STEPS}
FP32 = Setting("leanstep")
# Each rule's options, with the rate at which the search begins, and its fp32.
RULES = {
    "AdamW": (ADAMW | {"lr": 0.004}, Setting("torch")),
    "Muon": (ADAMW | {"lr": 0.008}, FP32),
    "NorMuon": (ADAMW | {"lr": 0.008 * 2**0.5, "cautious_decay": True}, FP32),
    "Adafactor": ({"lr": 0.004, "weight_decay": 0.1} | GIVEN_RATE, FP32),
    "Prodigy": (ADAMW | {"lr": 1.0, "use_bias_correction": True, "safeguard_warmup": True}, FP32),
    "AdamWScheduleFree": (ADAMW | {"lr": 0.008, "warmup_steps": STEPS // 5}, FP32),
    "StableAdamW": (ADAMW | {"lr": 0.004 * 2**0.5}, FP32),
    # Its slow average must fill within the run.
    "AdEMAMix": (ADAMW | {"lr": 0.004, "betas": (0.9, 0.95, 0.99), "alpha": 2.0} | WARMED, FP32),
}


def lean(moments: str | tuple[str, str], master_bits: int) -> Setting:
    return Setting("leanstep", torch.bfloat16, moments, master_bits)


# A rule, a setting, and a factor on the tuned rate. Each is compared with its rule's fp32.
ROWS = {
    "fp32": ("AdamW", Setting("torch"), 1),
    "control": ("AdamW", Setting("torch"), 1.02),
    "int8-24": ("AdamW", lean("int8", 24), 1),
    "bf16-16": ("AdamW", lean("bf16", 16), 1),
    "int8-16": ("AdamW", lean("int8", 16), 1),
    "int4-16": ("AdamW", lean("int4", 16), 1),
    "int8-factored-16": ("AdamW", lean(("int8", "factored"), 16), 1),
    "int4-factored-16": ("AdamW", lean(("int4", "factored"), 16), 1),
    **{
        f"{rule.lower()}-{label}": (rule, setting, 1)
        for rule in list(RULES)[1:]
        for label, setting in (("fp32", FP32), ("int8-24", lean("int8", 24)))
    },
    "muon-int4-16": ("Muon", lean("int4", 16), 1),
}


def up_and_down(step: int, steps: int) -> float:
    """A long warm-up and a decay to zero keep a pair of runs from parting by chance."""
    return min((step + 1) / (0.2 * steps), (steps - step) / (0.8 * steps))


class Study:
    def __init__(self, steps: int, directory: Path) -> None:
        self.steps, self.directory = steps, directory
        self.corpus = tiny_gpt.Corpus(tiny_gpt.load_text(), validation_windows=10_000)

    def run(
        self, name: str, rule: str, setting: Setting, lr: float, seed: int, steps: int
    ) -> Result:
        options, size = RULES[rule][0] | {"lr": lr}, tiny_gpt.BATCH_SIZE
        schedule = (lambda *_: 1.0) if "warmup_steps" in options else up_and_down
        task = Task(rule, tiny_gpt.TinyGPT, size, rule, options, True, 1.0, schedule)
        return run_once(f"{name}.{lr:.4g}", task, setting, self.corpus, seed, steps, self.directory)

    def tuned_rate(self, rule: str) -> float:
        """In steps of the root of 2, until the best rate has a worse one on either side."""
        options, setting = RULES[rule]
        if rule == "Prodigy":  # whose point is to need no tuning
            return options["lr"]
        losses: dict[int, float] = {}
        best = 0
        while missing := {best - 1, best, best + 1} - losses.keys():
            for power in sorted(missing):
                lr = options["lr"] * 2 ** (power / 2)
                runs = (
                    self.run(rule, rule, setting, lr, seed, self.steps) for seed in TUNING_SEEDS
                )
                losses[power] = fmean(result.loss for result in runs)
            best = min(losses, key=losses.__getitem__)
        return options["lr"] * 2 ** (best / 2)

    def row(self, name: str, share: float = 1) -> tuple[float, list[Result]]:
        rule, setting, factor = ROWS[name]
        lr, steps = self.tuned_rate(rule) * factor, round(self.steps * share)
        return lr, [self.run(name, rule, setting, lr, seed, steps) for seed in SEEDS]


def interval(values: list[float]) -> str:
    return f"{fmean(values):+.2%} ± {STUDENT_T * stdev(values) / len(values) ** 0.5:.2%}"


def excess(results: list[Result], baseline: list[Result]) -> str:
    return interval(
        [own.loss / other.loss - 1 for own, other in zip(results, baseline, strict=True)]
    )


def steps_saved(study: Study, name: str, over: str) -> str:
    """Where a row's final loss, as a function of its steps, meets that of another."""
    shares = sorted((*SHORTER, 1), reverse=True)
    runs = [study.row(name, share)[1] for share in shares]
    saved = []
    for goal, *own in zip(study.row(over)[1], *runs, strict=True):
        # Beyond the ends, along the nearest pair of runs.
        near = slice(0, 2) if goal.loss < own[1].loss else slice(1, 3)
        line = np.polyfit([x.loss for x in own][near], np.log(shares)[near], 1)
        saved.append(1 - np.exp(np.polyval(line, goal.loss)))
    return interval(saved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--steps", type=int, default=STEPS, help="of each run (%(default)s)")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "paired")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # sums, and so the results, depend on the number of threads
    print(describe_machine(), flush=True)

    study = Study(arguments.steps, arguments.out)
    lines = [["Row", "lr", "State bytes", "Mean loss", "Range", "Over fp32 AdamW", "Over own fp32"]]
    for name in arguments.rows:
        lr, results = study.row(name)
        losses = [result.loss for result in results]
        rule = ROWS[name][0]
        baselines = ["fp32", name if rule == "AdamW" else f"{rule.lower()}-fp32"]
        lines.append(
            [
                *(name, f"{lr:.3g}", f"{results[0].state_bytes:.2f}", f"{fmean(losses):.4f}"),
                f"{min(losses):.4f} to {max(losses):.4f}",
                *("" if x == name else excess(results, study.row(x)[1]) for x in baselines),
            ]
        )
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
    for name, over in (
        ("muon-fp32", "fp32"),
        ("normuon-fp32", "fp32"),
        ("normuon-fp32", "muon-fp32"),
    ):
        if name in arguments.rows:
            print(f"Steps that {name} saves over {over}: {steps_saved(study, name, over)}")


if __name__ == "__main__":
    main()
