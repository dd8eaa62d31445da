"""Train to the end in every storage format, and compare the final losses with fp32's.

The demo's GPT trains with AdamW, and a small CNN on Fashion-MNIST with SGD and with LAMB. Each
finished run is kept in out/convergence/, so the study can be stopped and started again.
"""

import argparse
import hashlib
import itertools
import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from convergence_report import Result, Row, markdown_table, plot
from fashion_mnist import DEBIAN_DIRECTORY, FashionMNIST, SmallCNN
from report import describe_machine, peer_optimizer
from torch import nn

import leanstep

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "examples"))
import tiny_gpt  # noqa: E402

STEPS = 2000
SEEDS = (0, 1, 2)
FINGERPRINT_STEPS = 4

Data = tiny_gpt.Corpus | FashionMNIST


@dataclass(frozen=True)
class Task:
    label: str
    model: Callable[..., nn.Module]
    batch_size: int
    rule: str
    options: dict[str, Any]
    in_groups: bool = False
    """Whether vectors go without decay, and without Muon."""
    max_grad_norm: float | None = None
    multiplier: Callable[[int, int], float] = tiny_gpt.warmup_cosine


@dataclass(frozen=True)
class Setting:
    package: str
    dtype: torch.dtype = torch.float32
    moments: str | tuple[str, str] = "fp32"
    master_bits: int = 32

    def optimizer_class(self, rule: str) -> type[torch.optim.Optimizer] | None:
        """None where the package lacks the rule, or is not installed."""
        if self.package == "bitsandbytes":
            return peer_optimizer(self.package, "AdamW8bit") if rule == "AdamW" else None
        return getattr(leanstep if self.package == "leanstep" else torch.optim, rule, None)

    @property
    def weights(self) -> str:
        if self.dtype == torch.float32:
            return "fp32"
        return f"bf16 ({self.master_bits} bits)" if self.package == "leanstep" else "plain bf16"

    def options(self, seed: int) -> dict[str, Any]:
        if self.package != "leanstep":
            return {}
        return {"moments": self.moments, "master_bits": self.master_bits, "seed": seed}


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


class Run:
    """One task in one setting. The seed decides the first weights, the batches and the rounding."""

    def __init__(self, task: Task, setting: Setting, data: Data, seed: int) -> None:
        self.task, self.data = task, data
        self.model = task.model(seed=seed).to(setting.dtype)
        self.batches = data.batches(seed, task.batch_size)
        options, params = task.options | setting.options(seed), self.model.parameters()
        if task.in_groups and setting.package == "leanstep":
            self.optimizer = leanstep.create_optimizer(self.model, task.rule, **options)
        else:
            if task.in_groups:
                params = leanstep.param_groups(self.model, options["weight_decay"])
            self.optimizer = setting.optimizer_class(task.rule)(params, **options)
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        if task.max_grad_norm is not None:
            self.optimizer.register_step_pre_hook(self._clip)

    def _clip(self, *_: object) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), self.task.max_grad_norm)

    def fingerprint(self) -> str:
        """A digest of the first few steps: it changes if the model, data, rule or format does."""
        for batch in itertools.islice(self.batches, FINGERPRINT_STEPS):
            self.optimizer.zero_grad()
            self.model(batch).backward()
            self.optimizer.step()
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            digest.update(weight.detach().float().numpy().tobytes())
        return digest.hexdigest()[:12]

    def train(self, steps: int) -> Result:
        model = self.model
        history = tiny_gpt.train(
            model,
            self.optimizer,
            self.data,
            steps,
            batches=self.batches,
            validations=1,
            multiplier=self.task.multiplier,
        )
        loss = history.final_loss
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
            loss = tiny_gpt.validation_loss(model, self.data)
            self.optimizer.train()
        # A set, because bitsandbytes lists its two lookup tables under every parameter.
        state = {item for entry in self.optimizer.state.values() for item in entry.values()}
        state_bytes = sum(item.nbytes for item in state if torch.is_tensor(item))
        return Result(
            loss=loss,
            accuracy=model.accuracy(self.data.validation) if isinstance(model, SmallCNN) else None,
            state_bytes=state_bytes / sum(weight.numel() for weight in model.parameters()),
        )


def run_once(
    name: str, task: Task, setting: Setting, data: Data, seed: int, steps: int, directory: Path
) -> Result:
    """The result of a run, from `directory` if the same run has been finished before."""
    recipe = (task, setting, data, seed)
    path = directory / f"{name}.{seed}.{steps}.{Run(*recipe).fingerprint()}.json"
    if path.exists():
        return Result(**json.loads(path.read_text()))
    start = time.process_time()
    result = Run(*recipe).train(steps)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(result)))
    partial.replace(path)
    seconds = time.process_time() - start
    print(f"{name:<26}seed {seed}  loss {result.loss:.4f}  {seconds:3.0f} s", flush=True)
    return result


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
