"""`leanstep run`, on scripts that build their own optimizer."""

import copy
import inspect
import io
import os
import subprocess
import sys
from pathlib import Path
from types import MethodType

import pytest
import torch
from support.common import assert_same_run, in_training, make_weights, train
from support.processes import python
from support.real_gradients import Network, fit, largest_drift
from support.references import reference
from tiny_gpt import TinyGPT
from torch.optim import AdamW

import leanstep
from leanstep._cli.main import main
from leanstep._launcher.session import Request, Session
from leanstep._launcher.startup.sitecustomize import why_unreached

reference("AdEMAMix")  # which keeps bitsandbytes offline
import bitsandbytes.optim as bnb  # noqa: E402


def running(name=None, named=None, **options):
    return Session(Request(name, options, named or {}, "marker"))


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for a minute
        yield


def state_bytes(optimizer):
    tensors = {
        x for entry in optimizer.state.values() for x in entry.values() if torch.is_tensor(x)
    }
    return sum(x.nbytes for x in tensors if x.numel() > 256)


CLASSES = [
    (AdamW, (3e-3, (0.8, 0.9)), {"fused": True}),
    (torch.optim.Adam, (), {"weight_decay": 0.1, "amsgrad": True}),
    (torch.optim.SGD, (0.1, 0.9), {"nesterov": True}),
    (bnb.Adam, (), {"weight_decay": 0.5}),
    (bnb.AdamW8bit, (3e-3,), {}),
    (bnb.Lion, (), {"weight_decay": 0.5}),
    (bnb.SGD, (0.1, 0.9), {}),
    (bnb.AdEMAMix, (), {"alpha": 2.0}),
    (bnb.AdEMAMix8bit, (), {}),
    (reference("Adafactor"), (), {}),
    (reference("Prodigy"), (), {"d0": 1e-4}),
    (reference("AdamWScheduleFree"), (), {"warmup_steps": 3}),
]


@pytest.mark.parametrize(("kind", "args", "kwargs"), CLASSES, ids=[x[0].__name__ for x in CLASSES])
def test_a_scripts_run_goes_on_from_its_own_checkpoint(kind, args, kwargs):
    theirs, signature = Network(), inspect.signature(kind)
    fit(theirs, stock := kind(theirs.parameters(), *args, **kwargs), 10)
    ours = copy.deepcopy(theirs)
    with running():
        optimizer = kind(ours.parameters(), *args, **kwargs)
        assert isinstance(optimizer, kind) and isinstance(optimizer, leanstep.Optimizer)
        assert inspect.signature(kind) == signature
        optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1) if optimizer.defaults[
            "lr"
        ] else None
        fit(theirs, stock, 10, 10, follower=optimizer)
    assert largest_drift(ours, theirs) < (0.1 if "8bit" in kind.__name__ else 0.005)
    assert type(kind(theirs.parameters(), *args, **kwargs)) is kind


@pytest.mark.parametrize(
    ("kind", "dtype", "formats"),
    [
        (AdamW, torch.float32, ("fp32", 32)),
        (AdamW, torch.bfloat16, ("int8", 24)),
        (bnb.AdamW32bit, torch.bfloat16, ("bf16", 32)),
        (reference("Prodigy"), torch.bfloat16, ("int8", 24)),
        (reference("AdamWScheduleFree"), torch.float32, ("fp32", 32)),
        (reference("Adafactor"), torch.bfloat16, ("fp32", 16)),
    ],
)
def test_the_state_is_no_larger_than_the_scripts_own(kind, dtype, formats):
    stock = train(in_training(kind(make_weights([(512, 512)], dtype))), 1)
    with running():
        ours = train(in_training(kind(make_weights([(512, 512)], dtype))), 1)
    assert (ours.param_groups[0]["moments"], ours.param_groups[0]["master_bits"]) == formats
    assert state_bytes(ours) <= state_bytes(stock)


def test_schedule_free_on_bf16_weights_offloads_what_its_z_takes_more():
    with running(), torch.device("meta"):
        weight = torch.ones(2**14, 2**14, dtype=torch.bfloat16, requires_grad=True)
        optimizer = reference("AdamWScheduleFree")([weight])
    assert optimizer.param_groups[0]["offload"] and optimizer.memory().device < 100


def test_eight_bits_stay_eight_and_pages_become_an_offload():
    with running():
        kinds = bnb.AdamW8bit, bnb.PagedAdamW8bit
        with torch.device("meta"):
            plain, paged = (
                kind([torch.ones(4096, 4096).bfloat16().requires_grad_()]) for kind in kinds
            )
        assert plain.memory().device / 4096**2 == pytest.approx(2 + 8 / 128, abs=1e-4)
        assert paged.memory().device < 100


def test_formats_follow_a_model_that_is_cast_later():
    with running():
        optimizer = AdamW((model := torch.nn.Linear(256, 256, bias=False)).parameters())
        model.bfloat16()
        assert train(optimizer, 1).memory().bytes_per_parameter < 4


def test_a_resumed_run_keeps_its_formats():
    with running(moments="int4", master_bits=24):
        first = train(AdamW(make_weights(dtype=torch.bfloat16)), 2)
    with running():
        resumed = AdamW(copy.deepcopy(first.param_groups[0]["params"]))
        resumed.load_state_dict(copy.deepcopy(first.state_dict()))
        assert_same_run(train(resumed, 2, 2), train(first, 2, 2))


def test_a_pickle_opens_without_the_command():
    with running():
        torch.save(optimizer := train(AdamW(make_weights()), 2), buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert type(loaded) is leanstep.AdamW
    assert_same_run(train(loaded, 1, 2), train(optimizer, 1, 2))


def test_other_rules_are_left_alone_and_named(capsys):
    class Halved(AdamW):
        pass

    with running():
        optimizers = [kind(make_weights()) for kind in (AdamW, Halved, torch.optim.Adafactor)]
        assert [isinstance(train(x, 1), leanstep.Optimizer) for x in optimizers] == [
            True,
            False,
            False,
        ]
    assert capsys.readouterr().err.count("is not replaced") == 2


def test_an_option_without_effect_is_not_shown_as_if_it_had_one(capsys):
    with running(master_bits=24, offload=True):
        train(AdamW(make_weights([(256, 256)]), fused=True), 1)
    chose, took, advice = filter(None, capsys.readouterr().err.splitlines())
    assert "master_bits=" not in chose + took and "offload=" not in chose and "fused" not in chose
    assert "master_bits has no effect" in chose and "offload has no effect" in chose
    assert took.startswith("leanstep: 16.00 bytes") and "master_bits=24 give 7.06" in advice


def test_what_would_change_the_result_is_refused():
    with running():
        optimizer = AdamW(make_weights())
        with pytest.raises(TypeError, match="step of its own"):
            optimizer.step = MethodType(torch.no_grad()(lambda self: None), optimizer)
        with pytest.raises(ValueError, match="argument args"):
            bnb.AdamW(make_weights(), args=object())
        manager = bnb.GlobalOptimManager.get_instance()
        manager.override_config(optimizer.param_groups[0]["params"], "lr", 0.5)
        with pytest.raises(ValueError, match="overrides lr"):
            optimizer.step()
        manager.initialize()


def test_muon_finds_the_model():
    with running("normuon"):
        model = copy.deepcopy(TinyGPT())
        optimizer = AdamW(model.parameters(), 0.01, eps=1e-5, fused=True)
    routes = (
        x.routing().splitlines() for x in (optimizer, leanstep.create_optimizer(model, "normuon"))
    )
    assert sorted(next(routes)) == sorted(next(routes))
    assert (optimizer.defaults["lr"], optimizer.defaults["adam_eps"]) == (0.01, 1e-5)


def test_muon_takes_groups_of_generators_and_of_single_tensors():
    with running("muon"):
        model = TinyGPT()
        others = list(model.children())
        groups = [{"params": child.parameters()} for child in others[:1]]
        rest = [p for p in model.parameters() if all(p is not q for q in others[0].parameters())]
        optimizer = AdamW([*groups, *({"params": param} for param in rest)])
    held = [param for group in optimizer.param_groups for param in group["params"]]
    assert sorted(map(id, held)) == sorted(map(id, model.parameters()))


@pytest.mark.parametrize("flags", ["-W ignore -I", "-X dev -E", "-u -S"])
def test_a_python_that_skips_the_start_up_code_is_noticed(flags):
    assert flags[-2:] in why_unreached(f"python {flags} train.py")
    assert why_unreached(f"python {flags[:-2]} train.py -I") is None


OWN_CLASS = """
import torch

class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5, eps=1e-3, stochastic=False):
        super().__init__(params, {"lr": lr})

weight = torch.zeros(1, requires_grad=True)
weight.grad = torch.ones(1)
Mine([weight]).step()
print(round(weight.item(), 4))
"""


def test_a_class_that_the_user_names(capsys):
    Path("a.py").write_text(OWN_CLASS)
    assert main(["run", "--replace", "a.Mine=adamw", "a.py"]) == 0
    assert capsys.readouterr().out == "-0.4995\n"


LAUNCHER = """
import os, subprocess, sys

command, own = [sys.executable, "b.py"], os.environ | {"PYTHONPATH": "own"}
subprocess.run(command, env=dict(own), check=True)
subprocess.run(iter(["true"]), check=True)
os.execvpe(sys.executable, command, own)
"""
TRAINER = """
import os, sys
assert "torch" not in sys.modules and os.environ["WAS_CUSTOMIZED"]
from torch import ones, optim
print(optim.AdamW([ones(1)]).defaults["seed"])
"""


def test_processes_that_the_command_starts_are_reached():
    Path("a.py").write_text(LAUNCHER)
    Path("b.py").write_text(TRAINER)
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("import os; os.environ['WAS_CUSTOMIZED'] = '1'")
    ran = python("-m", "leanstep", "run", "--set", "seed=3", sys.executable, "a.py")
    assert ran.stdout == "3\n3\n"


def test_a_programs_status_is_the_commands():
    before = dict(os.environ)
    Path("sh").mkdir()  # as in a checkout of the program
    with pytest.raises(SystemExit) as stop:
        main(["run", "sh", "-c", "exit 7"])
    assert (stop.value.code, dict(os.environ)) == (7, before)


def test_a_python_without_leanstep_stops_before_it_trains(capfd):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    with pytest.raises(SystemExit):
        main(["run", "bare/bin/python", "-c", "import torch"])
    assert "install leanstep there too" in capfd.readouterr().err
