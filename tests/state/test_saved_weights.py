"""`master_state_dict` and `ema_state_dict` of models that edit or rename their weights."""

import pytest
import torch
from support.common import assert_same_bits, train
from torch import nn

import leanstep


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_pruned_weights_are_zero(dtype):
    model, mask = nn.Linear(64, 64).to(dtype), torch.arange(64) % 2
    optimizer = leanstep.AdamW(model.parameters())
    for step in range(3):
        train(optimizer, 1, start=step)
        model.weight.data *= mask
    master = optimizer.master_state_dict(model)["weight"]
    assert not master[:, ::2].any()
    assert_same_bits(master[:, 1::2], optimizer.master_weight(model.weight)[:, 1::2])


def split(module, saved, prefix, _):
    parts = saved.pop(f"{prefix}weight").detach().chunk(3)
    saved.update({prefix + name: part.clone() for name, part in zip("qkv", parts, strict=True)})


@pytest.mark.parametrize("wanted", ["master", "ema"])
def test_a_hook_that_splits_a_weight_sees_its_new_value(wanted):
    model = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8)).bfloat16()
    model[0].register_state_dict_post_hook(split)
    optimizer, weight = train(leanstep.AdamW(model.parameters(), ema_decay=0.9), 5), model[0].weight
    saved = getattr(optimizer, f"{wanted}_state_dict")(model)
    expected = getattr(optimizer, f"{wanted}_weight")(weight)
    torch.testing.assert_close(
        torch.cat([saved[f"0.{x}"] for x in "qkv"]), expected, rtol=2e-7, atol=0
    )
    assert model[0].weight is weight and saved["1.weight"].dtype == torch.float32


def test_a_hook_that_holds_the_weight_itself_is_named():
    weight = (model := nn.Linear(8, 8).bfloat16()).weight
    model.register_state_dict_post_hook(lambda _, saved, *__: saved.update(turned=weight.T))
    with pytest.raises(ValueError, match="a hook saves 'turned'"):
        train(leanstep.AdamW(model.parameters()), 1).master_state_dict(model)
