"""`leanstep run`, on scripts that do not mention leanstep."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from leanstep._launcher.running import setting
from safetensors.torch import load_file
from support.common import assert_same_bits
from support.processes import installed, python
from support.trainers import WORDS, gpt2, isolated, tokenizer  # noqa: F401
from transformers import Trainer

from leanstep._cli.main import main

SCRIPT = """
import torch, transformers
from support import trainers

if __name__ == "__main__":
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (args,) = parser.parse_args_into_dataclasses()
    trainers.trained(trainers.gpt2(), args, resume=args.resume_from_checkpoint)
    if torch.distributed.is_initialized():  # otherwise gloo's threads may abort the exit
        torch.distributed.destroy_process_group()
"""
# Every value is far from its default, and eps is large enough for clipping to matter.
FLAGS = (
    "--use_cpu --report_to none --disable_tqdm true --max_steps 4 --save_steps 2 "
    "--per_device_train_batch_size 2 --learning_rate 0.02 --adam_beta1 0.5 --adam_beta2 0.6 "
    "--adam_epsilon 1e-3 --weight_decay 0.5 --max_grad_norm 0.3 --warmup_steps 2"
)


@pytest.fixture(autouse=True)
def write_the_script(in_empty_directory):
    Path("train.py").write_text(SCRIPT)


def said(capsys):
    lines = capsys.readouterr().err.splitlines()
    return [line.removeprefix("leanstep: ") for line in lines if line.startswith("leanstep: ")]


def weights(folder):
    return load_file(f"{folder}/checkpoint-4/model.safetensors")


def saved(folder):
    return torch.load(f"{folder}/checkpoint-4/optimizer.pt", weights_only=True)


def unaided(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *flags.split()])
        exec(SCRIPT, {"__name__": "__main__"})


@pytest.mark.parametrize(
    ("optim", "script"),
    [
        ("adamw_torch", "train.py"),
        ("sgd", "-m train"),
        ("adafactor", "train.py"),
        ("schedule_free_adamw", "train.py"),
    ],
)
def test_the_scripts_own_settings_hold(capsys, optim, script):
    before = vars(Trainer)["get_optimizer_cls_and_kwargs"], sys.argv, sys.path[:]
    assert main(f"run {script} {FLAGS} --optim {optim} --output_dir ours".split()) == 0
    assert f") in place of {optim}\n" in capsys.readouterr().err
    assert (vars(Trainer)["get_optimizer_cls_and_kwargs"], sys.argv, sys.path) == before
    unaided(f"{FLAGS} --optim {optim} --output_dir theirs")
    assert ["moments" in saved(x)["param_groups"][0] for x in ("ours", "theirs")] == [True, False]
    ours, theirs = weights("ours"), weights("theirs")
    # The gradient of a key's bias is rounding noise, which Adafactor has no eps to damp.
    for own in (ours, theirs) if optim == "adafactor" else ():
        own["transformer.h.0.attn.c_attn.bias"][64:128] = 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 if optim == "adafactor" else 1e-6)


def test_it_says_what_it_chose_and_resumes_exactly(capsys):
    command = f"run --set seed=3 train.py {FLAGS} --optim paged_adamw_8bit --output_dir"
    assert main(f"{command} a".split()) == 0
    chose, took, advice = said(capsys)
    assert chose == (
        "AdamW(lr=0.02, betas=(0.5, 0.6), eps=0.001, weight_decay=0.5, moments='int8', seed=3) in "
        "place of paged_adamw_8bit"
    )
    state = sum(x.nbytes for entry in saved("a")["state"].values() for x in entry.values())
    assert took.startswith(f"{8 + state / gpt2().num_parameters():.2f} bytes a parameter")
    assert "bf16 weights" in advice
    assert main(f"{command} b --resume_from_checkpoint a/checkpoint-2".split()) == 0
    assert_same_bits(weights("b"), weights("a"))


def test_another_rule_must_be_asked_for():
    flags = f"train.py {FLAGS} --optim adagrad --output_dir a"
    with pytest.raises(ValueError, match=r"'adagrad'.* --optimizer"):
        main(f"run {flags}".split())
    with pytest.raises(ValueError, match="Trainer clips"):
        main(f"run --optimizer lamb --set max_grad_norm=1 {flags}".split())
    assert main(f"run --optimizer Lamb --set always_adapt=false {flags}".split()) == 0
    assert saved("a")["param_groups"][0]["always_adapt"] is False


@pytest.mark.parametrize(
    ("flags", "script_flags", "expected"),
    [
        ("--optimizer ademamix --set beta3=0.7", "", {"betas": (0.5, 0.6, 0.7)}),
        (
            "",
            "--optim paged_ademamix_8bit --optim_args beta3=0.8,alpha=2",
            {"betas": (0.5, 0.6, 0.8), "alpha": 2, "moments": "int8"},
        ),
        ("", "--optim stable_adamw", {"optimizer_class": "leanstep.StableAdamW", "eps": 1e-3}),
        ("--optimizer normuon", "", {"algorithm": "normuon"}),
        (
            "--set moments=INT8 --set accum_dtype=fp32 --set fused=no",
            "",
            {"moments": "int8", "accum_dtype": "torch.float32", "fused": False},
        ),
    ],
)
def test_options_reach_the_optimizer(flags, script_flags, expected):
    assert main(f"run {flags} train.py {FLAGS} {script_flags} --output_dir a".split()) == 0
    assert any(expected.items() <= group.items() for group in saved("a")["param_groups"])


@pytest.mark.parametrize("saves_in_eval_mode", [False, True])
def test_schedule_free_resumes_under_trainer(saves_in_eval_mode):
    class Evaluating(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            self.optimizer.eval()
            super()._save_checkpoint(*args, **kwargs)

    command = f"run --set moments=int8 train.py {FLAGS} --optim schedule_free_adamw --output_dir"
    with mock.patch("support.trainers.Trainer", Evaluating if saves_in_eval_mode else Trainer):
        assert main(f"{command} a".split()) == 0
        assert main(f"{command} b --resume_from_checkpoint a/checkpoint-2".split()) == 0
    assert saved("a")["param_groups"][0]["train_mode"] != saves_in_eval_mode
    assert_same_bits(weights("b"), weights("a"))


def test_muon(capsys):
    assert (
        main(f"run --optimizer muon --set ns_steps=3 train.py {FLAGS} --output_dir a".split()) == 0
    )
    assert "ns_steps=3, adjust_lr_fn='match_rms_adamw'" in capsys.readouterr().err
    groups = saved("a")["param_groups"]
    assert [(g["algorithm"], len(g["params"]), g["weight_decay"]) for g in groups] == [
        *[("adamw", 2, 0.5), ("muon", 4, 0.5), ("adamw", 10, 0.0)]
    ]
    assert {(g["initial_lr"], g["betas"], g["adam_eps"]) for g in groups} == {
        (0.02, (0.5, 0.6), 1e-3)
    }


def test_trls_own_script_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    gpt2().save_pretrained("model")
    tokenizer().save_pretrained("model")
    Path("data").mkdir()
    Path("data/train.jsonl").write_text((json.dumps({"text": " ".join(WORDS)}) + "\n") * 8)
    Path("sft.yaml").write_text(
        "model_name_or_path: model\ndataset_name: data\noutput_dir: a\nlearning_rate: 1e-4\n"
        "max_steps: 4\nuse_cpu: true\nbf16: false\nreport_to: none\nlr_scheduler_type: constant"
    )
    assert (
        main(["run", "--set", "moments=int8,fp16", "-m", "trl.scripts.sft", "--config", "sft.yaml"])
        == 0
    )
    group = saved("a")["param_groups"][0]
    assert (group["lr"], group["moments"]) == (1e-4, ("int8", "fp16"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, "int8") for text in ("int8", "'int8'", ' "int8"')),
        *((text, ("int8", "fp32")) for text in ("int8,fp32", "[int8, fp32]", "('int8','fp32')")),
        *[("1e-4", 1e-4), ("24", 24), ("-1,2.5", (-1, 2.5)), ("True", True), ("false", False)],
        *[("null", None), ("None", None), ("torch.float32", "torch.float32"), ("1 2", "1 2")],
    ],
)
def test_values_as_users_type_them(text, value):
    assert repr(setting(f"key={text}")) == repr(("key", value))


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("a.py", "", "a.py never asked"),
        ("a.py", "raise SystemExit(0)", "a.py never asked"),
        (
            "a.py",
            "import torch; torch.optim.Adafactor([torch.ones(1)]).step(); open('trained', 'w')",
            "about to train with torch.optim.Adafactor.* --replace",
        ),
        ("absent a.py", "", "no script or program absent"),
        (f"{sys.executable} -I a.py", "", "python -I skips"),
        ("sh -c PYTHONPATH=.", "", "replaces PYTHONPATH"),
        ("--replace AdamW a.py", "1 / 0", "MODULE.CLASS"),
        ("--replace my.Shampoo a.py", "1 / 0", "no optimizer is named 'Shampoo'"),
        ("--set cautious=true a.py", "1 / 0", "nearest is 'cautious_decay'"),
        ("--set optim_bits=8 a.py", "1 / 0", "nearest is 'moments'"),
        ("--set colour=red a.py", "1 / 0", "no option 'colour'$"),
        ("-m absent", "", "no module absent"),
        ("-m absent.inner", "", "cannot import absent.inner"),
        ("--set moment=int8 a.py", "1 / 0", "nearest is 'moments'"),
        ("--set moments=int3 a.py", "1 / 0", "moments must be"),
        ("--set lr=0.1 a.py", "1 / 0", "lr comes from the script"),
        ("--optimizer adamw --set momentum=0.9 a.py", "1 / 0", "no option 'momentum'"),
    ],
)
def test_refusals(refused, command, code, message):
    Path("a.py").write_text(code)
    refused(f"run {command}", message)


def test_the_script_runs_as_under_python():
    Path("inner").mkdir()
    Path("inner/beside_the_script.py").write_text("")
    Path("inner/a.py").write_text("import sys, beside_the_script; sys.exit(sys.argv[1:])")
    with pytest.raises(SystemExit) as stop:
        main(["run", "inner/a.py", "--set", "x", "-m", "--help", "--version"])
    assert stop.value.code == ["--set", "x", "-m", "--help", "--version"]


def test_no_framework_is_imported_before_the_script_does():
    frameworks = {"transformers", "accelerate", "timm", "torchao", "bitsandbytes", "lightning"}
    Path("a.py").write_text(f"import os, sys; os._exit(len({frameworks} & sys.modules.keys()))")
    python("-m", "leanstep", "run", "a.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1", 2),
        ("accelerate.commands.launch --cpu --num_processes 1", 1),
    ],
)
@pytest.mark.parametrize(
    "order", ["-m {0} -m leanstep run --set seed=3", "-m leanstep run --set seed=3 -m {0}"]
)
def test_under_a_launcher(launcher, ranks, order):
    flags = f"train.py {FLAGS} --optim adamw_torch --output_dir"
    said = python(*f"{order.format(launcher)} {flags} ours".split()).stderr
    python(*f"-m {launcher} {flags} theirs".split())
    assert (said.count("leanstep: AdamW("), said.count(" bytes a parameter")) == (1, 1)
    assert len(list(Path("ours/checkpoint-4").glob("rng_state*"))) == ranks
    assert saved("ours")["param_groups"][0]["seed"] == 3
    torch.testing.assert_close(weights("ours"), weights("theirs"), rtol=0, atol=1e-6)


TIMM = """
import sys, unittest.mock, torch

for part in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
    sys.modules["torchvision" + part] = unittest.mock.MagicMock()  # optimizers do not use it
import timm.optim, timm.scheduler

runs = {}
for opt in ("adamw", "adam", "sgd", "momentum", "lion"):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, depth=2, num_classes=3)
    optimizer = timm.optim.create_optimizer_v2(
        model, opt, lr=0.01, weight_decay=0.5, momentum=0.7, betas=(0.5, 0.6), eps=1e-3,
        layer_decay=0.5,
    )
    schedule = timm.scheduler.CosineLRScheduler(optimizer, 4)
    for step in range(3):
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
        schedule.step(step + 1)
    runs[opt] = model.state_dict()
torch.save(runs, sys.argv[1])
"""


@pytest.mark.slow
def test_timm(tmp_path):
    path = installed(tmp_path / "packages", "timm")
    Path("a.py").write_text(TIMM)
    said = python("-m", "leanstep", "run", "a.py", "ours.pt", path=path).stderr
    python("a.py", "theirs.pt", path=path)
    assert said.count("in place of") == 5
    muon = python("-m", "leanstep", "run", "--optimizer=muon", "a.py", "muon.pt", path=path).stderr
    assert (
        muon.count("weight_decay=0.5, momentum=0.7, eps=1e-07") == muon.count("adam_eps=0.001") == 5
    )
    torch.testing.assert_close(torch.load("ours.pt"), torch.load("theirs.pt"), rtol=0, atol=1e-6)
