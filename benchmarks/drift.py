"""How far each storage format drifts from fp32 AdamW on the same real gradients.

A one-layer transformer trains once with torch's AdamW, and its gradients are kept in out/
(0.5 GB). Every optimizer then replays them, so that chaos in training plays no part:

    drift = |change in weights - fp32 AdamW's change| / |fp32 AdamW's change|
"""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from harness import ROOT
from harness.checkout import tiny_gpt
from harness.report import parse_rows, peer_optimizer, verdict
from torch import Tensor

import leanstep

CHECKPOINTS = (300, 1000)
OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
INT4_TARGET = 0.24


@dataclass(frozen=True)
class Row:
    label: str
    build: Callable[[list[Tensor]], torch.optim.Optimizer]
    dtype: torch.dtype = torch.float32
    peer: tuple[str, str] | None = None


def ours(moments: str, master_bits: int | None = None) -> Row:
    def build(weights: list[Tensor]) -> torch.optim.Optimizer:
        return leanstep.AdamW(weights, moments=moments, master_bits=master_bits or 32, **OPTIONS)

    if master_bits is None:
        return Row(f"leanstep {moments}", build)
    return Row(
        f"leanstep {moments}, bf16 weights, master_bits={master_bits}", build, torch.bfloat16
    )


def peer(package: str, name: str) -> Row:
    def build(weights: list[Tensor]) -> torch.optim.Optimizer:
        return peer_optimizer(package, name)(weights, **OPTIONS)

    return Row(f"{package} {name}", build, peer=(package, name))


ORACLE = Row("torch fp32", lambda weights: torch.optim.AdamW(weights, foreach=False, **OPTIONS))
ROWS = {
    "bitsandbytes": peer("bitsandbytes", "AdamW8bit"),  # first: it sets the target of int8
    "torchao8": peer("torchao", "AdamW8bit"),
    "torchao4": peer("torchao", "AdamW4bit"),
    **{moments: ours(moments) for moments in ("fp32", "bf16", "fp16", "int8", "int4")},
    "int8-24": ours("int8", 24),
    "int8-16": ours("int8", 16),
    "int4-16": ours("int4", 16),
}


def new_model() -> tiny_gpt.TinyGPT:
    return tiny_gpt.TinyGPT(layers=1)


def record_gradients() -> Tensor:
    """One row per step, in bf16: half the file, and bf16 weights get the very same values."""
    model = new_model()
    optimizer = ORACLE.build(list(model.parameters()))
    batches = tiny_gpt.Corpus(tiny_gpt.load_text()).batches()
    count = sum(weight.numel() for weight in model.parameters())
    gradients = torch.empty(max(CHECKPOINTS), count, dtype=torch.bfloat16)
    for row in gradients:
        optimizer.zero_grad()
        model(next(batches)).backward()
        row.copy_(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        optimizer.step()
    return gradients


def load_gradients() -> Tensor:
    """The recording, made anew whenever the model, the text or the settings have changed."""
    recipe = (inspect.getsource(tiny_gpt), tiny_gpt.load_text(), new_model(), CHECKPOINTS, OPTIONS)
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    path = ROOT / "out" / f"drift-gradients-{digest}.pt"
    if not path.exists():
        print(f"Recording {max(CHECKPOINTS):,} steps of gradients, once ...", flush=True)
        path.parent.mkdir(exist_ok=True)
        for stale in path.parent.glob("drift-gradients-*"):
            stale.unlink()
        partial = path.with_suffix(".partial")
        torch.save(record_gradients(), partial)
        partial.replace(path)
    return torch.load(path, mmap=True, weights_only=True)


def replay(row: Row, gradients: Tensor) -> tuple[list[Tensor], float]:
    """The change in the weights at each checkpoint, and the largest step as a multiple of lr."""
    weights = list(new_model().to(row.dtype).parameters())
    optimizer = row.build(weights)
    read = getattr(optimizer, "master_weight", Tensor.detach)

    def snapshot() -> Tensor:
        return torch.cat([read(weight).detach().flatten().float() for weight in weights])

    initial = previous = snapshot()
    changes, largest = [], torch.tensor(0.0)
    for step, flat in enumerate(gradients, 1):
        for weight, gradient in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.grad = gradient.view_as(weight).to(row.dtype, copy=True)
        optimizer.step()
        current = snapshot()
        largest = torch.maximum(largest, (current - previous).abs().max())
        previous = current
        if step in CHECKPOINTS:
            changes.append(current - initial)
    return changes, largest.item() / OPTIONS["lr"]


def print_row(label: str, drifts: list[float], largest: float, judgement: str = "") -> None:
    cells = "".join(f"{drift:12.4f}" for drift in drifts)
    print(f"{label:<45}{cells}{largest:19.1f}  {judgement}".rstrip(), flush=True)


def main() -> None:
    arguments = parse_rows(__doc__, ROWS)
    chosen = {*arguments.rows, *(["bitsandbytes"] if "int8" in arguments.rows else [])}
    gradients = load_gradients()

    headings = "".join(f"{f'{steps:,} steps':>12}" for steps in CHECKPOINTS)
    print(f"{'Drift from fp32 AdamW':<45}{headings}  largest step / lr  target")
    reference, largest = replay(ORACLE, gradients)
    print_row(ORACLE.label, [0.0] * len(CHECKPOINTS), largest)
    targets = {"int4": [INT4_TARGET] * len(CHECKPOINTS)}
    for name, row in ROWS.items():
        if name not in chosen or (row.peer and arguments.no_peers):
            continue
        if row.peer and peer_optimizer(*row.peer) is None:
            print(f"{row.label:<45}not installed; `make peers` adds it")
            continue
        with torch.compiler.set_stance("force_eager"):  # torchao would compile for minutes
            changes, largest = replay(row, gradients)
        drifts = [
            ((change - exact).norm() / exact.norm()).item()
            for change, exact in zip(changes, reference, strict=True)
        ]
        if name == "bitsandbytes":
            targets["int8"] = [drift / 2 for drift in drifts]
        judgement = ", ".join(map(verdict, drifts, targets.get(name, [])))
        print_row(row.label, drifts, largest, judgement)


if __name__ == "__main__":
    main()
