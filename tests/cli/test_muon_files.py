"""Muon's checkpoints, leanstep's and torch's, through the command."""

import pytest
import torch
from safetensors.torch import load_file
from support.common import (
    MATRIX,
    assert_same_bits,
    assert_same_run,
    clones,
    make_weights,
    train,
    weights_of,
)
from torch import nn

import leanstep


def whole_model(moments):
    torch.manual_seed(0)
    layers = nn.Embedding(64, 64), nn.Conv2d(16, 32, 3), nn.Linear(65, 64), nn.Linear(64, 3)
    model = nn.Sequential(*layers).bfloat16()
    return model, leanstep.create_optimizer(model, "muon", moments=moments, master_bits=24)


@pytest.mark.parametrize("moments", ["fp32", "int4"])
def test_a_model_with_both_algorithms(run, moments):
    model, original = whole_model(moments)
    torch.save({"model": model.state_dict(), "optimizer": train(original, 3).state_dict()}, "a.pt")
    out = run("inspect a.pt --tensors")
    assert "Muon, leanstep format 4\nsteps: 3" in out
    assert f"0.weight {moments}/{moments} 24 1 4,096" in out
    assert f"1.weight {moments} 24 1 4,608" in out

    run("convert a.pt b.pt --moments int8")
    direct, through_file = whole_model("int8")[1], whole_model("int8")[1]
    direct.load_state_dict(original.state_dict())
    through_file.load_state_dict(torch.load("b.pt")["optimizer"])
    assert_same_run(train(through_file, 1, start=3), train(direct, 1, start=3))

    run("convert a.pt b.pt --to torch")
    assert_same_bits(torch.load("b.pt")["optimizer"], original.export_state_dict())
    run("export a.pt a.safetensors")
    masters = original.master_state_dict(model)
    assert_same_bits(load_file("a.safetensors"), dict(sorted(masters.items())))


def test_torchs_muon_there_and_back(run):
    original = train(torch.optim.Muon(make_weights([MATRIX]), momentum=0.8), 3)
    torch.save(original.state_dict(), "a.pt")
    assert "Muon, torch's format\nsteps: none counted" in run("inspect a.pt")
    run("convert a.pt small.pt --moments int8")
    assert "0 int8 - 1 4,290" in run("inspect small.pt")
    direct, through_file = (
        leanstep.Muon(clones(weights_of(original)), moments="int8") for _ in "ab"
    )
    direct.load_state_dict(original.state_dict())
    through_file.load_state_dict(torch.load("small.pt"))
    assert_same_run(train(through_file, 1, start=3), train(direct, 1, start=3))

    run("convert a.pt b.pt --moments fp32")
    for name in ("a.pt", "b.pt"):
        run(f"convert {name} back.pt --to torch")
        assert_same_bits(torch.load("back.pt"), original.state_dict())


def test_what_torchs_muon_lacks_is_refused(run, refused):
    optimizer = leanstep.Muon(make_weights([(2, 6, 4)]), stacked=True, split=(2, 4))
    torch.save(train(optimizer, 1).state_dict(), "a.pt")
    run("convert a.pt b.pt --moments bf16")
    refused("convert a.pt b.pt --to torch", "torch's Muon has no .*stacked")
