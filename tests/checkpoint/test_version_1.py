"""Checkpoints of format version 1, as first released, still load and continue."""

from pathlib import Path

import pytest
import torch
from data.version1.record import CASES, STEPS_AFTER, STEPS_BEFORE, masters, moments, take_steps
from support.common import MOMENTS, RULES, assert_same_bits

import leanstep

DATA = Path(__file__).parents[1] / "data" / "version1"


def load(name):
    return torch.load(DATA / f"{name}.pt", weights_only=True)


def test_every_rule_and_format_has_a_checkpoint():
    saved = [load(name) for name in CASES]
    groups = [case["optimizer"]["param_groups"][0] for case in saved]
    assert {case["rule"] for case in saved} >= set(RULES)
    assert {group["moments"] for group in groups} >= set(MOMENTS)
    assert {group["format_version"] for group in groups} == {1}
    assert {
        (c["weights"][0].dtype, g["master_bits"]) for c, g in zip(saved, groups, strict=True)
    } >= {(dtype, bits) for dtype in (torch.bfloat16, torch.float16) for bits in (32, 24, 16)}


@pytest.mark.parametrize("name", CASES)
def test_checkpoint_loads_and_continues(backend, name):
    saved = load(name)
    group = saved["optimizer"]["param_groups"][0]
    optimizer = getattr(leanstep, saved["rule"])(
        saved["weights"],
        moments=group["moments"],
        master_bits=group["master_bits"],
        backend=backend,
    )
    optimizer.load_state_dict(saved["optimizer"])
    assert_same_bits(masters(optimizer), saved["masters"])
    assert_same_bits(moments(optimizer), saved["moments"])

    take_steps(optimizer, STEPS_BEFORE, STEPS_AFTER)
    assert_same_bits(masters(optimizer), saved["final_masters"])
