"""Train to the end in every storage format, and compare the final losses with fp32's.

The demo's GPT trains with AdamW, and a small CNN on Fashion-MNIST with SGD and with LAMB. Each
finished run is kept in out/convergence/, so the study can be stopped and started again.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from harness import ROOT
from harness.checkout import tiny_gpt
from harness.convergence_report import Row, markdown_table, plot
from harness.fashion_mnist import DEBIAN_DIRECTORY, FashionMNIST, SmallCNN
from harness.report import describe_machine, peer_optimizer
from harness.training import Data, Setting, Task, run_once
from torch import nn

STEPS = 2000
SEEDS = (0, 1, 2)
# A quarter of the demo's batch keeps the study short, and calls for half its learning rate.
ADAMW = {"lr": tiny_gpt.LEARNING_RATE / 2, "betas": (0.9, 0.999), "weight_decay": 0.1}
SGD = {"lr": 0.02, "momentum": 0.9, "weight_decay": 5e-4}
LAMB = {"lr": 0.01, "betas": (0.9, 0.999), "weight_decay": 0.01}
TASKS = {
    "gpt": Task("GPT, AdamW", tiny_gpt.TinyGPT, tiny_gpt.BATCH_SIZE // 4, "AdamW", ADAMW),
    "cnn-sgd": Task("CNN, SGD", SmallCNN, 16, "SGD", SGD),
    "cnn-lamb": Task("CNN, LAMB", SmallCNN, 16, "Lamb", LAMB),
}
# The first setting that a task can run is the fp32 that the others are compared with.
SETTINGS = {
    "torch": Setting("torch"),
    **{
        moments: Setting("leanstep", moments=moments)
        for moments in ("fp32", "bf16", "fp16", "int8", "int4")
    },
    "bitsandbytes": Setting("bitsandbytes", moments="8-bit"),
    **{
        f"{moments}-{bits}": Setting("leanstep", torch.bfloat16, moments, bits)
        for moments, bits in [("fp32", 32), ("bf16", 16), ("int8", 24), ("int8", 16), ("int4", 16)]
    },
    "torch-bf16": Setting("torch", torch.bfloat16, "bf16"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--steps", type=int, default=STEPS, help="of each run (%(default)s)")
    parser.add_argument(
        "--fashion-mnist",
        type=Path,
        default=DEBIAN_DIRECTORY,
        metavar="DIRECTORY",
        help="holds the data set's four .gz files (%(default)s)",
    )
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "convergence")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    return arguments


def load_data(tasks: list[str], fashion_mnist: Path) -> dict[Callable[..., nn.Module], Data]:
    data: dict[Callable[..., nn.Module], Data] = {}
    data[tiny_gpt.TinyGPT] = tiny_gpt.Corpus(tiny_gpt.load_text())
    if any(TASKS[task].model is SmallCNN for task in tasks):
        try:
            data[SmallCNN] = FashionMNIST(fashion_mnist)
        except (OSError, EOFError, ValueError) as error:
            sys.exit(
                f"Cannot read Fashion-MNIST: {error}\nInstall Debian's dataset-fashion-mnist, "
                "name the files' directory with --fashion-mnist, or run only --tasks gpt."
            )
    return data


def main() -> None:
    arguments = parse_arguments()
    data = load_data(arguments.tasks, arguments.fashion_mnist)
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # sums, and so the results, depend on the number of threads
    print(describe_machine(), flush=True)
    if "bitsandbytes" in arguments.settings and not peer_optimizer("bitsandbytes", "AdamW8bit"):
        print("bitsandbytes is not installed; `make peers` adds it")

    study: dict[str, list[Row]] = {}
    for name in arguments.tasks:
        task = TASKS[name]
        rows = study[task.label] = []
        for key, setting in SETTINGS.items():
            if (key in arguments.settings or not rows) and setting.optimizer_class(task.rule):
                results = [
                    run_once(
                        f"{name}.{key}",
                        task,
                        setting,
                        data[task.model],
                        seed,
                        arguments.steps,
                        arguments.out,
                    )
                    for seed in SEEDS
                ]
                rows.append(Row(setting.package, setting.weights, setting.moments, results))

    tables = "\n".join(markdown_table(label, rows) for label, rows in study.items())
    (arguments.out / "convergence.md").write_text(tables, encoding="utf-8")
    plot(study, arguments.out / "convergence.png")
    print(f"\n{tables}\nThe tables and the plot are in {arguments.out}")


if __name__ == "__main__":
    main()
