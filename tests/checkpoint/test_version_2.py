"""Checkpoints of format version 2, with factors or an average, still mean what they did."""

import pytest
import torch
from data.version2.record import CASES, HERE, decoded
from support.common import assert_same_bits, drift, stored_state

import leanstep


@pytest.mark.filterwarnings("ignore:torch's optimizers have no")
@pytest.mark.parametrize("name", CASES)
def test_checkpoint_loads(name):
    saved, (rule, _, _, options) = torch.load(HERE / f"{name}.pt", weights_only=True), CASES[name]
    assert saved["optimizer"]["param_groups"][0]["format_version"] == 2
    optimizer = getattr(leanstep, rule)(saved["weights"], **options)
    optimizer.load_state_dict(saved["optimizer"])
    found, expected = decoded(optimizer), saved["decoded"]
    if options.get("ema_format") == "fp16":  # whose lag is rounded once more, to become a value
        for ours, theirs, master in zip(
            found.pop("averages"), expected.pop("averages"), expected["masters"], strict=True
        ):
            assert drift(ours, theirs, master) < 0.005
    assert_same_bits(found, expected)
    for index, entry in saved["optimizer"]["state"].items():
        kept = {key: x for key, x in entry.items() if not key.startswith("ema")}
        assert_same_bits({key: stored_state(optimizer)[index][key] for key in kept}, kept)


@pytest.mark.parametrize("name", ["adamw-fp16-average", "sgd-fp32-average"])
def test_a_lag_becomes_an_average_whichever_is_loaded_first(name):
    saved, (rule, _, _, options) = torch.load(HERE / f"{name}.pt", weights_only=True), CASES[name]
    weights = [torch.zeros_like(weight) for weight in saved["weights"]]
    optimizer = getattr(leanstep, rule)(weights, **options)
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.load_state_dict(optimizer.state_dict())  # as Accelerate does
    for weight, value in zip(weights, saved["weights"], strict=True):
        weight.copy_(value.detach())
    (expected, _), (master, _) = saved["decoded"]["averages"], saved["decoded"]["masters"]
    average = optimizer.ema_weight(weights[0])
    assert drift(average[: len(expected)], expected, master) < 0.005
    weights[0].fill_(5)
    assert_same_bits(optimizer.ema_weight(weights[0]), average)
