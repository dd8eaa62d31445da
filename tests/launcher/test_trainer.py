"""Trainer's and timm's optimizers, in scripts that do not mention leanstep."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.common import assert_same_bits, needs_grad_dtype
from support.processes import installed, python
from support.trainers import WORDS, arguments, gpt2, isolated, tokenizer  # noqa: F401
from transformers import Trainer

import leanstep
from leanstep import replace_optimizers

SCRIPT = """
import os, torch, transformers
from support import trainers

if __name__ == "__main__":
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (args,) = parser.parse_args_into_dataclasses()
    trainers.trained(trainers.gpt2(), args, resume=args.resume_from_checkpoint)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)  # DDP keeps gloo's threads running, and they may abort Python's shutdown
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


def weights(folder):
    return load_file(f"{folder}/checkpoint-4/model.safetensors")


def saved(folder):
    return torch.load(f"{folder}/checkpoint-4/optimizer.pt", weights_only=True)


def unaided(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *flags.split()])
        exec(SCRIPT, {"__name__": "__main__"})


class Evaluating(Trainer):
    """Saves a schedule-free optimizer's average, as any Trainer does with leanstep's."""

    def _save_checkpoint(self, *args, **kwargs):
        self.optimizer.eval()
        super()._save_checkpoint(*args, **kwargs)


def replaced(flags, name=None, **options):
    with replace_optimizers(name, **options):
        unaided(f"{FLAGS} {flags}")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("optim", ["adamw_torch", "sgd", "adafactor", "schedule_free_adamw"])
def test_the_scripts_own_settings_hold(capsys, optim):
    before = vars(Trainer)["get_optimizer_cls_and_kwargs"]
    replaced(f"--optim {optim} --output_dir ours")
    assert f") in place of {optim}\n" in capsys.readouterr().err
    assert vars(Trainer)["get_optimizer_cls_and_kwargs"] is before
    with mock.patch("support.trainers.Trainer", Evaluating):
        unaided(f"{FLAGS} --optim {optim} --output_dir theirs")
    assert ["moments" in saved(x)["param_groups"][0] for x in ("ours", "theirs")] == [True, False]
    ours, theirs = weights("ours"), weights("theirs")
    # The gradient of a key's bias is rounding noise, which Adafactor has no eps to damp.
    if optim == "adafactor":
        for own in (ours, theirs):
            own["transformer.h.0.attn.c_attn.bias"][64:128] = 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 if optim == "adafactor" else 1e-6)


def test_it_says_what_it_chose_and_resumes_exactly(said):
    flags = "--optim paged_adamw_8bit --output_dir"
    replaced(f"{flags} a", seed=3)
    chose, took, advice = said()
    assert chose == (
        "AdamW(lr=0.02, betas=(0.5, 0.6), eps=0.001, weight_decay=0.5, moments='int8', seed=3) in "
        "place of paged_adamw_8bit; 12 of 16 tensors, with 11% of the parameters, get fp32 moments"
    )
    state = sum(x.nbytes for entry in saved("a")["state"].values() for x in entry.values())
    assert took.startswith(f"{8 + state / gpt2().num_parameters():.2f} bytes a parameter")
    assert "bf16 weights" in advice and "TRL" not in advice
    replaced(f"{flags} b --resume_from_checkpoint a/checkpoint-2", seed=3)
    assert_same_bits(weights("b"), weights("a"))


def test_another_rule_must_be_asked_for():
    flags = "--optim adagrad --output_dir a"
    with pytest.raises(ValueError, match=r"Adagrad, and none of leanstep's rules"):
        replaced(flags)
    with pytest.raises(ValueError, match="Trainer clips"):
        replaced(flags, "lamb", max_grad_norm=1)
    replaced(flags, "Lamb", always_adapt=False)
    assert saved("a")["param_groups"][0]["always_adapt"] is False


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("options", "script_flags", "expected"),
    [
        ({"name": "ademamix", "beta3": 0.7}, "", {"betas": (0.5, 0.6, 0.7)}),
        (
            {},
            "--optim paged_ademamix_8bit --optim_args beta3=0.8,alpha=2",
            {"betas": (0.5, 0.6, 0.8), "alpha": 2, "moments": "int8"},
        ),
        ({}, "--optim stable_adamw", {"optimizer_class": "leanstep.StableAdamW", "eps": 1e-3}),
        ({"name": "normuon"}, "", {"algorithm": "normuon"}),
        pytest.param(
            {"moments": "INT8", "accum_dtype": "fp32"},
            "",
            {"moments": "int8", "accum_dtype": "torch.float32"},
            marks=needs_grad_dtype,
        ),
    ],
)
def test_options_reach_the_optimizer(options, script_flags, expected):
    replaced(f"{script_flags} --output_dir a", **options)
    assert any(expected.items() <= group.items() for group in saved("a")["param_groups"])


@pytest.mark.parametrize("saves_in_eval_mode", [False, True])
def test_schedule_free_resumes_under_trainer(saves_in_eval_mode):
    flags = "--optim schedule_free_adamw --output_dir"
    with mock.patch("support.trainers.Trainer", Evaluating if saves_in_eval_mode else Trainer):
        replaced(f"{flags} a", moments="int8")
        replaced(f"{flags} b --resume_from_checkpoint a/checkpoint-2", moments="int8")
    assert not saved("a")["param_groups"][0]["train_mode"]
    assert_same_bits(weights("b"), weights("a"))


@pytest.mark.parametrize("optim", ["ademamix", "lion_32bit"])
def test_a_checkpoint_of_bitsandbytes_resumes(optim):
    flags = f"--optim {optim} --output_dir"
    unaided(f"{FLAGS} {flags} theirs")
    replaced(f"{flags} ours --resume_from_checkpoint theirs/checkpoint-2")
    ours, theirs = weights("ours"), weights("theirs")
    for own in (ours, theirs):  # the gradient of a key's bias is noise, whose sign Lion takes
        own["transformer.h.0.attn.c_attn.bias"][64:128] = 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("has_package", [True, False])
@pytest.mark.parametrize("optim", ["adamw_8bit", "adafactor", "lion_32bit", "adamw_torch"])
def test_configure_trainer_chooses_as_run_does(optim, has_package, monkeypatch):
    def described(trainer):
        optimizer = trainer.create_optimizer()
        formats = [(x.name, x.moments, x.master_bits) for x in optimizer.memory().tensors]
        return type(optimizer).__name__, formats

    def trainer():
        return Trainer(gpt2(torch.bfloat16), arguments("out", optim=optim))

    with replace_optimizers():
        name, formats = expected = described(trainer())
    if not has_package:
        monkeypatch.setitem(sys.modules, "bitsandbytes.optim", None)
    leanstep.configure_trainer(configured := trainer())
    assert described(configured) == expected and optim.startswith(name.lower())
    if optim == "adamw_8bit":  # Trainer exempts the embedding
        assert [moments[0] for _, moments, _ in formats[:3]] == ["fp32", "fp32", "int8"]


def test_for_trainer_takes_options_from_the_groups_of_a_subclass():
    kind, options = leanstep.for_trainer(arguments("out"))
    optimizer = kind([{"params": gpt2().parameters(), "lr_ratio": 0.5, "name": "all"}], **options)
    assert type(optimizer) is leanstep.AdamW
    assert {"lr_ratio": 0.5, "name": "all"}.items() <= optimizer.param_groups[0].items()


def test_configure_trainer_needs_a_name_for_a_rule_that_we_lack():
    with pytest.raises(ValueError, match="'adagrad', which leanstep does not have"):
        leanstep.for_trainer(arguments("out", optim="adagrad"))


def test_muon(capsys):
    replaced("--output_dir a", "muon", ns_steps=3)
    assert "ns_steps=3, adjust_lr_fn='match_rms_adamw'" in capsys.readouterr().err
    groups = saved("a")["param_groups"]
    assert [(g["algorithm"], len(g["params"]), g["weight_decay"]) for g in groups] == [
        *[("adamw", 2, 0.5), ("muon", 4, 0.5), ("adamw", 10, 0.0)]
    ]
    assert {(g["initial_lr"], g["betas"], g["adam_eps"]) for g in groups} == {
        (0.02, (0.5, 0.6), 1e-3)
    }


def test_trls_own_script_from_yaml(tmp_path, monkeypatch):
    pytest.importorskip("trl")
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
    monkeypatch.setattr(sys, "argv", ["sft.py", "--config", "sft.yaml"])
    with replace_optimizers(moments=("int8", "fp16")):
        runpy.run_module("trl.scripts.sft", run_name="__main__", alter_sys=True)
    group = saved("a")["param_groups"][0]
    assert (group["lr"], group["moments"]) == (1e-4, ("int8", "fp16"))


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
