"""The commands on the folders and files that other trainers save."""

import argparse
import collections
import enum
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support.common import assert_same_bits, assert_same_run, train, undescribed
from support.trainers import arguments, flat, gpt2, isolated, trained  # noqa: F401
from torch import nn

import leanstep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def block(*sizes):
    layers = {f"layer{i}": nn.Linear(8, size) for i, size in enumerate(sizes)}
    return nn.ModuleDict(layers).bfloat16()


def saved_run(model, **options):
    """Train, and save the optimizer in the folder "run"."""
    optimizer = train(leanstep.AdamW(model.named_parameters(), **options), 2)
    Path("run").mkdir(exist_ok=True)
    torch.save(optimizer.state_dict(), "run/optimizer.pt")
    return optimizer


def files_in(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def assert_masters(path, masters, prefix):
    found = load_file(path) if path.endswith(".safetensors") else torch.load(path)
    expected = {k.removeprefix(prefix): x for k, x in masters.items() if k.startswith(prefix)}
    assert_same_bits(dict(sorted(found.items())), dict(sorted(expected.items())))


def test_export_keeps_every_file_that_is_not_for_training(run):
    saved_run(model := block(4))
    save_file(model.state_dict(), "run/model.safetensors")
    kept = ["value_head.safetensors", "projector.bin", "ema.pt", "vocab.pkl", "a.index.json"]
    kept += ["optimizer_notes/a.txt", ".hidden/a", "exports/notes.txt", "sub/optimizer.pt"]
    for name in [*kept, "scheduler.pt", "rng_state_1.pth", "optimizer.leanstep.pt"]:
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(name)
    os.symlink(".", "run/sub/again")
    run("export run run/exports/final")
    found = files_in("run/exports/final")
    del found["model.safetensors"]
    assert found == {name: name.encode() for name in kept}


@pytest.mark.parametrize("head", ["value_head.safetensors", "value_head.bin"])
def test_a_trained_head_beside_the_model_gets_its_master_bits(run, refused, head):
    model = nn.ModuleDict({"pretrained_model": block(4, 4), "v_head": block(1)})
    masters = saved_run(model).master_state_dict(model)
    save_file(model.pretrained_model.state_dict(), "run/model.safetensors")
    refused("export run out", "no one weight has the name")
    save = save_file if head.endswith("safetensors") else torch.save
    save(model.v_head.state_dict(prefix="v_head."), f"run/{head}")
    refused("export run out.safetensors", f"{head} holds trained weights too")
    run("export run out")
    assert_masters("out/model.safetensors", masters, "pretrained_model.")
    assert_masters(f"out/{head}", {k: x for k, x in masters.items() if "v_head" in k}, "")
    shutil.copy(f"run/{head}", f"run/best_{head}")
    refused("export run again", "fits both")


@pytest.mark.parametrize("saved_prefix", ["", "base_model.model."])
def test_sentence_transformers_modules(run, refused, saved_prefix):
    dense = [nn.ModuleDict({"linear": nn.Linear(8, 8)}).bfloat16() for _ in range(2)]
    model = nn.Sequential(nn.ModuleDict({"model": block(8, 8)}), nn.Identity(), *dense)
    masters = saved_run(model).master_state_dict(model)
    save_file(model[0].model.state_dict(prefix=saved_prefix), "run/model.safetensors")
    paths = ["", "1_Pooling", "2_Dense", "3_Dense"]
    for index in (2, 3):
        Path("run", paths[index]).mkdir()
        save_file(model[index].state_dict(), f"run/{paths[index]}/model.safetensors")
    refused("export run out", "fits the state of both '2.linear.weight' and '3.linear.weight'")
    modules = [{"idx": i, "name": str(i), "path": path} for i, path in enumerate(paths)]
    Path("run/modules.json").write_text(json.dumps(modules))
    run("export run out")
    as_saved = {k.replace("0.model.", f"0.model.{saved_prefix}"): x for k, x in masters.items()}
    assert_masters("out/model.safetensors", as_saved, "0.model.")
    for index in (2, 3):
        assert_masters(f"out/{paths[index]}/model.safetensors", masters, f"{index}.")


def test_weights_that_were_all_renamed_get_advice_that_works(run, refused):
    optimizer = saved_run(model := block(4, 4))
    renamed = {name.replace("layer", "proj"): x for name, x in model.state_dict().items()}
    save_file(renamed, "run/model.safetensors")
    refused("export run out", r"pass --weights a torch.save of model.state_dict\(\)")
    torch.save(model.state_dict(), "model.pt")
    run("export run/optimizer.pt out.safetensors --weights model.pt")
    assert_masters("out.safetensors", optimizer.master_state_dict(model), "")


class Mode(enum.Enum):
    FAST = 1


class Settings(dict):
    pass


def script_arguments():
    return argparse.Namespace(
        output=Path("a/b"), mode=Mode.FAST, best=np.float64(0.5), sizes=range(3)
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_objects_are_read_and_written_back(run, is_zip):
    optimizer = saved_run(model := block(4))
    content = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    content |= {"args": script_arguments(), "history": np.arange(3)}
    content["counts"] = collections.defaultdict(list, a=[1])
    content["settings"] = Settings(rate=0.1)
    content["settings"].origin = "file"
    if is_zip:  # the older format saves the source of a module's class
        content["module"] = nn.Linear(2, 2)
    torch.save(content, "last.pth.tar", _use_new_zipfile_serialization=is_zip)
    assert "steps: 2" in run("inspect last.pth.tar")
    run("export last.pth.tar out.safetensors")
    assert_masters("out.safetensors", optimizer.master_state_dict(model), "")
    run("convert last.pth.tar last.pth.tar --to torch")
    converted = torch.load("last.pth.tar", weights_only=False)
    assert converted["args"] == script_arguments()
    assert converted["history"].tolist() == [0, 1, 2]
    assert converted["counts"] == {"a": [1]} and converted["counts"].default_factory is list
    assert type(converted["settings"]) is Settings and converted["settings"] == {"rate": 0.1}
    assert vars(converted["settings"]) == {"origin": "file"}
    if is_zip:
        assert torch.equal(converted["module"].weight, content["module"].weight)
    assert_same_bits(converted["optimizer"], optimizer.export_state_dict())


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_nothing_in_a_file_is_called(run, refused):
    state_dict = saved_run(block(4)).state_dict()
    torch.save({"optimizer": state_dict, "a": Calls(shutil.copytree, "run", "made")}, "a.pt")
    run("convert a.pt b.pt")
    run("inspect b.pt")
    torch.save({"optimizer": state_dict, "a": Calls(os.mkdir, "made")}, "a.pt")
    refused("inspect a.pt", r"holds \w+.mkdir, which cannot be read without running code")
    assert not Path("made").exists()
    torch.save({"optimizer": state_dict, "a": collections.deque([1])}, "a.pt")
    refused("inspect a.pt", "holds collections.deque")
    state_dict["param_groups"][0]["lr"] = Calls(float, "0.1")
    torch.save(state_dict, "a.pt")
    refused("convert a.pt c.pt", "own state holds builtins.float")


def test_a_pickled_model_is_not_passed_over(refused):
    state_dict = saved_run(model := block(4)).state_dict()
    torch.save({"optimizer": state_dict, "model": model, "ema": model.state_dict()}, "a.pt")
    refused("export a.pt out.safetensors", "'model' in a.pt is a pickled .*ModuleDict")


def test_trainer_resumes_a_converted_folder(run, refused):
    args = arguments("run", save_strategy="steps", save_steps=2)
    trained(model := gpt2(), args, leanstep.for_trainer(args))
    folder = "run/checkpoint-2"
    before = files_in(folder)
    refused(f"convert {folder} run --to torch", "run exists")
    run(f"convert {folder} new --to torch")
    assert files_in(folder) == before
    run(f"convert {folder} {folder} --to torch")
    after = files_in(folder)
    assert after == files_in("new")
    assert {name for name in before | after if before[name] != after[name]} == {"optimizer.pt"}
    trained(resumed := gpt2(), arguments("again"), resume="new")
    torch.testing.assert_close(flat(resumed), flat(model), rtol=0, atol=1e-3)


def test_all_optimizers_of_a_folder_are_converted_or_none(run, refused, monkeypatch):
    optimizer = saved_run(block(4))
    Path("run/optimizer.pt").rename("run/optimizer.bin")
    shutil.copy("run/optimizer.bin", "run/optimizer_1.bin")
    save = torch.save

    def fill_the_disk(content, file, **options):
        if "optimizer_1" in file.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_the_disk)
        refused("convert run run --to torch", "No space left")
    before = files_in("run")
    run("convert run run --to torch")
    for stem in ("optimizer", "optimizer_1"):
        assert_same_bits(torch.load(f"run/{stem}.bin"), optimizer.export_state_dict())
        assert Path(f"run/{stem}.leanstep.bin").read_bytes() == before[f"{stem}.bin"]


def test_a_folder_with_a_distributed_optimizer(run):
    optimizer = train(leanstep.AdamW(nn.Linear(64, 96).named_parameters()), 2)
    content = {"optimizer": optimizer.state_dict(), "args": script_arguments()}
    dcp.save(content, checkpoint_id="run/optimizer_0")
    Path("run/scheduler.pt").write_text("mine")
    Path("run/optimizer_0/notes.txt").write_text("mine")
    before = files_in("run/optimizer_0")
    for target in ("new", "run"):
        run(f"convert run {target} --moments int8")
        assert "int8/int8" in run(f"inspect {target}")
        assert files_in(target).keys() >= {"scheduler.pt", "optimizer_0/notes.txt"}
        loaded = {"args": None}
        dcp.load(loaded, checkpoint_id=f"{target}/optimizer_0")
        assert loaded["args"] == script_arguments()
    assert files_in("run/optimizer_0.leanstep") == before


@pytest.mark.parametrize("version", [3, 4])
def test_schedule_frees_distributed_checkpoint_in_training_mode(run, version):
    from data.every_class import record

    case = "ScheduleFree-training"
    saved = torch.load(record.HERE / f"{version}-{case}.pt")["state_dict"]
    dcp.save({"optimizer": saved}, checkpoint_id="old")
    run("convert old new")
    direct, resumed = record.trained(case), record.trained(case)
    direct.load_state_dict(saved)
    dcp.load({"optimizer": resumed}, checkpoint_id="new")
    assert_same_run(record.go_on(resumed, 3, 1), record.go_on(direct, 3, 1))


@pytest.mark.parametrize("master_bits", [16, 24])
@pytest.mark.parametrize("is_described", [True, False])
def test_normuon_in_int4_on_a_convolution(run, is_described, master_bits):
    def build(moments):
        torch.manual_seed(0)
        weight = nn.Conv2d(15, 32, 3).bfloat16().weight
        options = {"algorithm": "normuon", "moments": moments, "master_bits": master_bits}
        return weight, leanstep.Muon([weight], **options)

    weight, optimizer = build("int4")
    saved = train(optimizer, 2).state_dict()
    torch.save(saved if is_described else undescribed(saved), "a.pt")
    is_exact = is_described or master_bits > 16
    assert (" 4,320 " if is_exact else " ~4,352 ") in run("inspect a.pt")
    torch.save({"weight": weight}, "model.pt")
    run("convert a.pt b.pt --moments int8 --weights model.pt")
    direct, through_file = build("int8")[1], build("int8")[1]
    direct.load_state_dict(saved)
    through_file.load_state_dict(torch.load("b.pt"))
    assert_same_run(train(through_file, 1, start=2), train(direct, 1, start=2))
