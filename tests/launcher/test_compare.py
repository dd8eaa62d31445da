"""`leanstep compare`, on small scripts whose two runs can also be made by hand."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import environment, leanstep

from leanstep._cli.main import main
from leanstep._launcher.compare.results import RankResult, Run, WeightSample, distance
from leanstep._launcher.compare.verdict import judge

SCRIPT = """
from safetensors.torch import save_file  # which is half-imported when torch arrives
import os, sys, torch
from torch import nn

flags = sys.argv[1:]
if "seeded" in flags:
    torch.manual_seed(7)
if "clock" in flags:
    torch.seed()
dtype = torch.bfloat16 if "bf16" in flags else torch.float32
model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 32)).to(dtype)
trained = model
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    if "fsdp" in flags:
        torch.manual_seed(0)
        from torch.distributed.fsdp import fully_shard
        fully_shard(model)
    else:
        trained = nn.parallel.DistributedDataParallel(model)
first = {name: x.detach().clone() for name, x in model.named_parameters()}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if "bf16" in flags else 1e-2)
is_stock = type(optimizer) is torch.optim.AdamW
if ("hungry" in flags and is_stock) or "starving" in flags:
    torch.empty(1 << 55)
losses = []
for step in range(1, 9):
    for _ in range(2):
        x = torch.randn(32, 64).to(dtype)
        loss = (trained(x) - x[:, :32].sin()).square().mean() / 2
        loss.backward()
        losses.append(loss.item())
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0 and "fsdp" not in flags:
        moves = {name: x.detach() - first[name] for name, x in model.named_parameters()}
        torch.save((moves, losses), f"step{step}.pt")
        save_file(moves, "moves.safetensors")
        with open("kept.pt", "wb") as file:
            torch.save(step, file)
    if step == 3 and "rotating" in flags:
        os.remove("kept.pt")
with torch.no_grad():
    model[0].weight.zero_()  # as a script does that ends by loading other weights
"""
CLOSURE_LOOP = """
import time
def closure():
    time.sleep(0.1)
    model(torch.randn(32, 64)).square().mean().backward()
while True:
    optimizer.step(closure)
    optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def script(in_empty_directory):
    Path("train.py").write_text(SCRIPT)


def compared(line, status=0):
    Path("kept.pt").write_text("the user's checkpoint")
    assert main(["compare", "--json", "result.json", *shlex.split(line)]) == status
    assert {path.name for path in Path().iterdir()} == {"train.py", "kept.pt", "result.json"}
    assert Path("kept.pt").read_text() == "the user's checkpoint"
    return json.loads(Path("result.json").read_text())


def test_the_same_optimizer_on_a_script_without_seeds(capfd):
    result = compared(f"--steps 5 sh -c '{shlex.quote(sys.executable)} train.py; touch exported'")
    assert result["steps"] == 5 and result["distance"] < 1e-4
    assert list(result["tensors"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    for figures in (result["stock"], result["leanstep"]):
        assert figures["losses"] == pytest.approx(result["stock"]["losses"], rel=1e-5)
        assert 0 < figures["step_seconds"] < figures["iteration_seconds"]
        assert figures["peak_bytes"] > figures["state_bytes"] == pytest.approx(8 * 12448, abs=64)
    out, err = capfd.readouterr()
    assert "loss at step 5" in out and "as the script's own does" in out
    assert "leanstep's optimizer: step" in err


def test_a_real_difference_has_the_figures_of_two_runs_by_hand(capfd):
    result = compared("--steps 4 --optimizer lion train.py seeded", status=3)
    assert "real difference" in capfd.readouterr().out.replace("\n", " ")
    subprocess.run([sys.executable, "train.py", "seeded"], check=True)
    theirs, losses = torch.load("step4.pt")
    leanstep("run --optimizer lion train.py seeded")
    ours, _ = torch.load("step4.pt")
    assert result["stock"]["losses"] == pytest.approx(np.reshape(losses, (4, 2)).sum(1))
    expected = {name: float((ours[name] - x).norm() / x.norm()) for name, x in theirs.items()}
    assert result["tensors"] == pytest.approx(expected, rel=0.05)
    whole = [torch.cat([x.flatten() for x in moves.values()]) for moves in (ours, theirs)]
    expected_distance = float((whole[0] - whole[1]).norm() / whole[1].norm())
    assert result["distance"] == pytest.approx(expected_distance, rel=0.05)


@pytest.mark.slow
def test_updates_that_bf16_weights_lose_are_no_real_difference():
    result = compared("--steps 8 train.py bf16")
    assert result["distance"] > 0.3 and "formats explain" in result["verdict"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--set moments=int8 train.py", 0, "formats explain"),
        ("--set moments=int4 train.py", 0, "formats explain"),
        ("--set moments=int8 --set lr_ratio=1.05 train.py", 3, "real difference"),
        ("--set lr_ratio=2 train.py bf16", 3, "real difference"),
        ("--set step_in_backward=true --set moments=int8 train.py", 1, None),
        ("train.py clock", 0, "fixed seed"),
    ],
)
def test_verdicts(line, status, words):
    if words is None:  # it accumulates, which that option refuses
        assert "train.py failed with leanstep's" in leanstep(f"compare {line}", status).stderr
    else:
        assert words in compared(f"--steps 8 {line}", status)["verdict"]


@pytest.mark.slow
def test_a_run_ends_before_it_removes_a_checkpoint():
    result = compared("train.py rotating")
    assert result["steps"] == 3 and result["distance"] < 1e-4


@pytest.mark.slow
def test_what_a_short_script_does_after_its_last_step_does_not_count():
    result = compared("train.py")
    assert result["steps"] == 8 and result["distance"] < 1e-4


@pytest.mark.slow
def test_chance_is_measured_when_a_closure_computes_the_gradients():
    script = SCRIPT.partition("losses = []")[0] + CLOSURE_LOOP
    Path("train.py").write_text(script)
    result = compared("--steps 4 --set lr_ratio=1.01 train.py", status=3)
    assert result["chance"] > 0 and result["stock"]["step_seconds"] < 0.1


def test_a_run_that_ran_out_of_memory_is_reported(capfd):
    result = compared("--steps 2 train.py hungry")
    assert (result["stock"]["out_of_memory"], result["leanstep"]["out_of_memory"]) == (True, False)
    assert len(result["leanstep"]["losses"]) == 2 and "ran out of memory" in capfd.readouterr().out


def test_a_killed_run_and_a_failed_one(capfd):
    assert "Both runs ran out" in compared("sh -c 'kill -9 $$'", status=1)["verdict"]
    assert (
        main(["compare", "sh", "-c", "echo if out of memory, ask; echo no such data; exit 2"]) == 1
    )
    assert "no such data\nleanstep: sh failed with leanstep's" in capfd.readouterr().err
    assert main(["compare", "--json", "absent/a.json", "train.py"]) == 1


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_under_torchrun(wrapper, is_inside):
    compare = ["-m", "leanstep", "compare", "--steps", "4", "--json", "result.json"]
    command = [*TORCHRUN, *compare] if is_inside else [sys.executable, *compare, *TORCHRUN]
    ran = subprocess.run([*command, "train.py", wrapper], env=environment(), capture_output=True)
    assert ran.returncode == 0 and ran.stdout.count(b"peak memory") == 1, ran.stderr.decode()
    result = json.loads(Path("result.json").read_text())
    assert result["distance"] < 1e-4 and "0.weight" in result["tensors"]
    assert result["leanstep"]["state_bytes"] < (60_000 if wrapper == "fsdp" else 110_000)


def run_at(move, is_exact=True):
    weights = {"w": WeightSample(np.zeros(1), np.array([move]), 1.0)}
    return Run([RankResult(1, 1, ["AdamW"], [1.0], [1.0], [], 0, 0, 32, is_exact, weights)])


@pytest.mark.parametrize(
    ("ours", "exact", "nudged", "differs", "words"),
    [
        (1.02, None, 1.01, False, "which is chance"),
        (1.05, None, 1.01, True, "real difference"),
        (1.3, 1.02, 1.01, False, "formats explain"),
        (1.3, 1.2, 1.01, True, "still 20% away"),
        (1.9, None, 1.5, False, "Nothing can be told"),
        (float("nan"), None, 1.01, True, "real difference"),
    ],
)
def test_chance_is_measured_and_not_assumed(ours, exact, nudged, differs, words):
    stock, run = run_at(1.0), run_at(ours, is_exact=exact is None)
    verdict = judge(stock, run, distance(stock, run), lambda: run_at(exact), lambda: run_at(nudged))
    assert verdict.differs == differs and words in verdict.text


@pytest.mark.parametrize("move", [0.0, float("nan"), float("inf")])
def test_nothing_is_told_from_runs_that_stand_still_or_diverge(move):
    run = run_at(move)
    with np.errstate(invalid="ignore"):
        verdict = judge(run, run, distance(run, run), None, None)
    assert not verdict.differs and "Nothing can be told" in verdict.text
