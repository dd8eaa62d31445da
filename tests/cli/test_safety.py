"""The commands lose no file, and no file makes them hang or print what it likes."""

import functools
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support.common import assert_same_bits, train, undescribed
from torch import nn

import leanstep


def save(model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Linear(64, 96).bfloat16()
    optimizer = train(leanstep.AdamW(model.named_parameters(), **options), 3)
    torch.save(optimizer.state_dict(), "optimizer.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    return model, optimizer


def test_only_a_file_of_the_same_kind_is_replaced(run, refused):
    model, _ = save()
    save_file(model.state_dict(), "model.safetensors", {"format": "pt"})
    torch.save(model.state_dict(), "model.pt")
    Path("notes.txt").write_text("mine")
    for name in ("model.safetensors", "new.safetensors"):
        refused(f"convert optimizer.pt {name} --to torch", "writes no safetensors")
    for name in ("model.pt", "last.pt", "notes.txt"):
        refused(f"convert optimizer.pt {name} --to torch", f"{name} exists and is not a checkpoint")
    refused("export last.pt model.safetensors", "is not an earlier export")
    for _ in range(2):
        run("export last.pt new/folder/out.safetensors")
        run("convert optimizer.pt out.pt --to torch")


def test_converting_in_place_keeps_the_master_bits(run):
    for kept in ("optimizer.leanstep.pt", "optimizer.leanstep1.pt"):
        save()
        before = Path("optimizer.pt").read_bytes()
        assert f"stay in {kept}" in run("convert optimizer.pt optimizer.pt --to torch")
        assert Path(kept).read_bytes() == before != Path("optimizer.pt").read_bytes()


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("moments", ["fp32", "int8", ("int8", "factored")], ids=str)
def test_torchs_fused_step_reads_converted_convolutions(run, refused, moments, memory_format):
    model, optimizer = save(nn.Conv2d(32, 64, 3).to(memory_format=memory_format), moments=moments)
    expected = optimizer.export_state_dict()["state"][0]

    def assert_exact(saved):
        for key in ("exp_avg", "exp_avg_sq"):
            assert_same_bits(saved["state"][0][key], expected[key])
            assert saved["state"][0][key].stride() == model.weight.stride()

    run("convert optimizer.pt out.pt --to torch")
    assert_exact(torch.load("out.pt"))
    if moments != "fp32":  # as earlier releases saved it
        torch.save(undescribed(torch.load("optimizer.pt")), "old.pt")
        refused("convert old.pt out.pt --to torch", "whether its weight is channels_last")
        run("convert old.pt out.pt --to torch --weights last.pt")
        assert_exact(torch.load("out.pt"))


def test_export_keeps_subfolders(run):
    model, optimizer = save()
    for name in ("additional_chat_templates/tools.jinja", "global_step3/states.pt"):
        Path("run", name).parent.mkdir(parents=True)
        Path("run", name).write_text("text")
    save_file(model.state_dict(), "run/model.safetensors")
    torch.save(optimizer.state_dict(), "run/optimizer.pt")
    run("export run run/exports/final")
    found = {
        str(x.relative_to("run/exports/final")) for x in Path("run/exports/final").rglob("*.*")
    }
    assert found == {"model.safetensors", "additional_chat_templates/tools.jinja"}


def test_saved_copies_and_parts_are_exported_exactly(run):
    def add_parts(module, saved, *_):
        weight = saved["weight"]
        saved.update(q=weight[:32], k=weight[32:64].clone(), turned=weight.T, copy=weight.clone())

    (model := nn.Linear(64, 96).bfloat16()).register_state_dict_post_hook(add_parts)
    _, optimizer = save(model)
    run("export last.pt out.safetensors")
    exported, expected = load_file("out.safetensors"), optimizer.master_state_dict(model)
    assert {x.dtype for x in exported.values()} == {torch.float32}
    torch.testing.assert_close(exported, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    "rearranged",
    [lambda x: x.T.contiguous(), lambda x: torch.cat([x * 2, x]), lambda x: torch.cat([x, x], 1)],
)
def test_a_turned_or_joined_copy_is_named(refused, rearranged):
    model = nn.Linear(64, 96).bfloat16()
    model.register_state_dict_post_hook(
        lambda _, saved, *__: saved.update(other=rearranged(saved["weight"]))
    )
    save(model)
    refused("export last.pt out.safetensors", "'other' holds a rearranged copy of 'weight'")


STOPPED = """
import os, signal, sys, torch
from leanstep._cli.main import main

def save(content, file):
    file.write(b"half")
    os.kill(os.getpid(), signal.SIGTERM)

torch.save = save
main(["convert", "optimizer.pt", "out.pt"])
"""


def test_a_stopped_command_leaves_no_partial_file():
    save()
    assert subprocess.run([sys.executable, "-c", STOPPED]).returncode == 128 + signal.SIGTERM
    assert {x.name for x in Path().iterdir()} == {"optimizer.pt", "last.pt"}


def test_names_cannot_forge_lines(run):
    name = "a\nnon-finite: none\x1b[2J\u2028"
    optimizer = train(leanstep.AdamW([(name, nn.Parameter(torch.ones(3)))]), 1)
    torch.save({name: optimizer.state_dict()}, "a.pt")
    lines = run("inspect a.pt --tensors").splitlines()
    assert all(map(str.isprintable, lines)) and sum(x.startswith("non-") for x in lines) == 1


def shared(depth, kind=list):
    return functools.reduce(lambda inner, _: kind([inner, inner]), range(depth), kind([1]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shared(40), "repeats its own parts"),
        (lambda: shared(40, tuple), "repeats its own parts"),
        (lambda: shared(150), "nested more than 100 deep"),
        (lambda: torch.zeros(()).expand(10**6, 10**6), "claims 4,000,000,"),
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_files_that_unfold_without_end_are_refused(refused, make, message, is_zip):
    state_dict = save()[1].state_dict()
    state_dict["param_groups"][0]["extra"] = make()
    torch.save(state_dict, "a.pt", _use_new_zipfile_serialization=is_zip)
    for command in (
        "inspect a.pt",
        "convert a.pt b.pt",
        "export last.pt o.safetensors --weights a.pt",
    ):
        refused(command, f"a.pt is refused: it.* {message}")


def test_a_key_that_is_too_deep_to_hash_is_refused(refused):
    deep = b"\x80\x02}" + pickle.EMPTY_TUPLE + pickle.TUPLE1 * 10**5 + b"Ns."
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("a/data.pkl", deep)
    Path("folder").mkdir()
    Path("folder/.metadata").write_bytes(deep)
    for name in ("a.pt", "folder"):
        refused(f"inspect {name}", "nested more than 100 deep")
    Path("model.safetensors.index.json").write_text("[" * 10**5)
    save()
    refused("export optimizer.pt o.safetensors --weights model.safetensors.index.json", "damaged")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_have_the_same_limits(refused):
    dcp.save({"extra": shared(40, tuple)}, checkpoint_id="a")
    refused("inspect a", "repeats its own parts")
    dcp.save({"weight": torch.ones(2)}, checkpoint_id="b")
    metadata = pickle.loads(Path("b/.metadata").read_bytes())
    metadata.state_dict_metadata["weight"].size = torch.Size([10**12])
    Path("b/.metadata").write_bytes(pickle.dumps(metadata))
    refused("inspect b", "claims 4,000,000,000,000 bytes")
