"""One training run of a study, which is kept once it is finished."""

import hashlib
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import leanstep
from harness.checkout import tiny_gpt
from harness.convergence_report import Result
from harness.fashion_mnist import FashionMNIST, SmallCNN
from harness.report import peer_optimizer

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
