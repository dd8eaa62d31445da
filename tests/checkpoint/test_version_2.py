"""Checkpoints of format version 2, with factors or an average, still mean what they did."""

import pytest
import torch
from data.version2.record import CASES, HERE, decoded
from support import assert_same_bits

import leanstep


@pytest.mark.filterwarnings("ignore:torch's optimizers have no")
@pytest.mark.parametrize("name", CASES)
def test_checkpoint_loads(name):
    saved, (rule, _, _, options) = torch.load(HERE / f"{name}.pt", weights_only=True), CASES[name]
    assert saved["optimizer"]["param_groups"][0]["format_version"] == 2
    optimizer = getattr(leanstep, rule)(saved["weights"], **options)
    optimizer.load_state_dict(saved["optimizer"])
    assert_same_bits(decoded(optimizer), saved["decoded"])
    assert_same_bits(optimizer.state_dict()["state"], saved["optimizer"]["state"])
