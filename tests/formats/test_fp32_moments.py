"""`fp32_moments` exempts single parameters from a group's format."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.common import assert_same_bits, train
from torch import nn

import leanstep
from leanstep._cli.main import main


def built(order=(0, 1, 2), flags=(False, True, False)):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 64, bias=False) for _ in range(3)))
    named = list(model.named_parameters())
    options = {"moments": "int8", "fp32_moments": [flags[index] for index in order]}
    return model, leanstep.AdamW([named[index] for index in order], **options)


def formats(model, optimizer):
    return [optimizer.state[weight]["exp_avg"].dtype for weight in model.parameters()]


EXPECTED = [torch.int8, torch.float32, torch.int8]


def test_it_takes_the_steps_of_separate_groups():
    model, optimizer = built()
    other, _ = built()
    moments = ("int8", "fp32", "int8")
    groups = [
        {"params": [x], "moments": y} for x, y in zip(other.parameters(), moments, strict=True)
    ]
    train(optimizer, 3), train(leanstep.AdamW(groups), 3)
    assert formats(model, optimizer) == EXPECTED
    assert_same_bits(model.state_dict(), other.state_dict())


@pytest.mark.parametrize("route", ["plain", "sharded", "distributed", "converted"])
def test_each_parameter_keeps_its_format_in_any_order(route, tmp_path):
    model, optimizer = built()
    train(optimizer, 2)
    other, resumed = built(order=(1, 2, 0), flags=[False] * 3)
    if route == "plain":
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    elif route == "sharded":
        resumed.load_sharded_state_dict(other, optimizer.sharded_state_dict(model))
    elif route == "distributed":
        dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
        resumed.load_distributed(other, tmp_path)
    else:
        torch.save(optimizer.state_dict(), path := tmp_path / "a.pt")
        assert main(["convert", str(path), str(path)]) == 0
        resumed.load_state_dict(torch.load(path))
    assert formats(other, resumed) == EXPECTED
    for ours, theirs in zip(other.parameters(), model.parameters(), strict=True):
        assert_same_bits(resumed.state[ours]["exp_avg"], optimizer.state[theirs]["exp_avg"])


def test_a_list_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="has 2 values, but needs one for each of the group's 1"):
        leanstep.AdamW([torch.ones(4)], fp32_moments=[True, False])
