"""What replacing a script's optimizer costs: the trial, each step, and starting the commands."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import ROOT
from harness.report import describe_machine, table_row
from harness.workloads import demo, llama
from support import copies

import leanstep
from leanstep._cli.timing import distilgpt2_shapes, interleave, make_parameters

Weights = list[torch.nn.Parameter]
SCRIPT = """
import torch
model = torch.nn.Linear(256, 256)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(20):
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def two_list_muon(weights: Weights) -> torch.optim.Optimizer:
    hidden = [weight for weight in weights[1:] if weight.dim() == 2]
    others = [weights[0], *(weight for weight in weights if weight.dim() == 1)]
    return copies.TwoListMuon(muon_params=hidden, adamw_params=others)


BUILDERS: dict[str, Callable[[Weights], object]] = {
    "torch's AdamW": torch.optim.AdamW,
    "one of torch's AdamW for each weight": lambda weights: [
        torch.optim.AdamW([x]) for x in weights
    ],
    "a copy of AdamW with other names": copies.OddAdamW,
    "a copy of Muon with AdamW inside": two_list_muon,
}
NAMED = ["support.copies.OddAdamW", "support.copies.TwoListMuon"]


def time_trials() -> None:
    torch.optim.SGD([torch.ones(1)])  # torch imports much for its first optimizer
    for layers in (32, 320):
        weights = [torch.nn.Parameter(torch.empty(x, device="meta")) for x in llama(layers)]
        for name, build in BUILDERS.items():
            with leanstep.replace_optimizers(replace=NAMED):
                start = time.perf_counter()
                build(weights)
                seconds = time.perf_counter() - start
            target = 1 if layers == 32 else None
            table_row(f"Seconds to replace {name}, {len(weights):,} tensors", seconds, target)


def time_steps() -> None:
    for name, shapes in (("0.5M", demo()), ("82M", distilgpt2_shapes())):
        direct = leanstep.AdamW(make_parameters(shapes), moments="int8")
        with leanstep.replace_optimizers(moments="int8"):
            replaced = torch.optim.AdamW(make_parameters(shapes))
            timings = interleave({"direct": direct.step, "replaced": replaced.step}, rounds=40)
        table_row(f"A replaced step over a direct one, {name}", timings.ratio("replaced", "direct"))


def time_commands() -> None:
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    run = partial(subprocess.run, env=environment, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        commands = {
            "python": [script],
            "leanstep run": ["-m", "leanstep", "run", script],
            "leanstep compare": ["-m", "leanstep", "compare", script],
            "leanstep --help": ["-m", "leanstep", "--help"],
        }
        contenders = {name: partial(run, [sys.executable, *x]) for name, x in commands.items()}
        timings = interleave(contenders, rounds=3, warmup=0)
    for name in commands:
        table_row(f"Seconds for {name}", timings.median(name))


if __name__ == "__main__":
    print(describe_machine())
    with contextlib.redirect_stderr(io.StringIO()):  # where each replacement is announced
        time_trials()
        time_steps()
    time_commands()
