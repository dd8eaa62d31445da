"""Train a small GPT twice, with torch's fused AdamW and with leanstep, and compare the runs."""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tiny_gpt import LEARNING_RATE, Corpus, History, TextError, TinyGPT, load_text, train

import leanstep

OPTIONS = {"lr": LEARNING_RATE, "weight_decay": 0.1}


@dataclass(frozen=True)
class Run:
    label: str
    history: History
    state_bytes: float  # per parameter
    total_bytes: float  # per parameter, with weights and gradients


def run(
    label: str, model: TinyGPT, optimizer: torch.optim.Optimizer, corpus: Corpus, steps: int
) -> Run:
    print(f"\n{label}", flush=True)
    start = time.perf_counter()

    def report(step: int, history: History) -> None:
        print(
            f"  step {step:>{len(str(steps))}}/{steps}  validation loss {history.final_loss:.4f}"
            f"  {time.perf_counter() - start:4.0f} s",
            flush=True,
        )

    history = train(model, optimizer, corpus, steps, report=report)

    # Both optimizers are measured alike, by the tensors that they would save.
    saved = optimizer.state_dict()["state"].values()
    state = sum(item.nbytes for entry in saved for item in entry.values() if torch.is_tensor(item))
    weights = sum(weight.nbytes + weight.grad.nbytes for weight in model.parameters())
    count = sum(weight.numel() for weight in model.parameters())
    return Run(label, history, state / count, (state + weights) / count)


def print_table(baseline: Run, lean: Run) -> None:
    print(f"\n{'':<46}{'torch':>9}{'leanstep':>10}{'change':>9}")
    for label, measure, digits in [
        ("Validation loss (nats per byte)", lambda run: run.history.final_loss, 4),
        (
            "Optimizer step (ms, median)",
            lambda run: 1e3 * statistics.median(run.history.optimizer_seconds),
            3,
        ),
        ("Bytes per parameter: optimizer state", lambda run: run.state_bytes, 2),
        ("Bytes per parameter: with weight and gradient", lambda run: run.total_bytes, 2),
    ]:
        before, after = measure(baseline), measure(lean)
        print(f"{label:<46}{before:9.{digits}f}{after:10.{digits}f}{after / before - 1:+9.1%}")


def plot(baseline: Run, lean: Run, path: Path) -> None:
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    losses, gaps = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps = list(baseline.history.validation_loss)
    before, after = (list(run.history.validation_loss.values()) for run in (baseline, lean))

    losses.plot(steps, before, "o-", color="0.6", linewidth=3, markersize=8, label=baseline.label)
    losses.plot(steps, after, ".--", color="C0", label=lean.label)
    losses.set(title="The same GPT, trained twice", ylabel="Validation loss (nats per byte)")
    losses.legend(frameon=False)

    # The two curves lie on top of each other, so their gap gets axes of its own.
    gaps.axhspan(-1, 1, color="0.93")
    gaps.axhline(0, color="0.6")
    gaps.plot(
        steps, [100 * (a / b - 1) for a, b in zip(after, before, strict=True)], ".--", color="C0"
    )
    gaps.set(xlabel="Step", ylabel="Difference (%)")
    for axes in (losses, gaps):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a text file (default: Python's language reference)")
    parser.add_argument("--encoding", help="of that file (default: utf-8)")
    parser.add_argument("--steps", type=int, default=1000, help="per run (default: %(default)s)")
    parser.add_argument(
        "--out", type=Path, default="out", help="folder for the plot (default: out)"
    )
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.encoding and arguments.text is None:
        parser.error("--encoding needs --text")
    try:
        text = load_text(arguments.text, arguments.encoding)
        corpus = Corpus(text)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except TextError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot use {arguments.out} as the output folder: {error.strerror}")

    model = TinyGPT()
    print(
        f"Training a GPT of {sum(weight.numel() for weight in model.parameters()):,} parameters "
        f"on {arguments.text or 'the Python language reference'} ({len(text):,} characters)."
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **OPTIONS)
    baseline = run("torch fused AdamW: all fp32", model, optimizer, corpus, arguments.steps)

    model = TinyGPT().to(torch.bfloat16)
    optimizer = leanstep.AdamW(model.parameters(), moments="int8", master_bits=24, **OPTIONS)
    label = "leanstep AdamW: bf16 weights, int8 moments, 24-bit masters"
    lean = run(label, model, optimizer, corpus, arguments.steps)

    print_table(baseline, lean)
    print(
        "A model this small fits the cache, so fixed costs fill its step; `make bench` times 82M."
    )
    if baseline.history.final_loss > 1.05 * min(baseline.history.validation_loss.values()):
        print(
            "\nThe loss rose again: the model memorised this text. Try more text or fewer --steps."
        )
    path = arguments.out / "demo-loss.png"
    plot(baseline, lean, path)
    print(f"\nLoss plot: {path}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
