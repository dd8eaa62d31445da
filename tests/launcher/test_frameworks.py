"""A replaced optimizer under other frameworks' wrappers, and its files under the commands."""

import copy

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import copies
from support.common import assert_same_bits, make_weights, train
from support.ranks import on_ranks
from support.references import reference
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import leanstep
from leanstep import replace_optimizers
from leanstep._cli.main import main

reference("AdEMAMix")  # which keeps bitsandbytes offline
import bitsandbytes.optim as bnb  # noqa: E402


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))


def with_own_key(model):
    return torch.optim.AdamW([{"params": model.parameters(), "lr_ratio": 0.1}], lr=0.01)


class Manual(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.network = network()

    def configure_optimizers(self):
        return with_own_key(self)

    def training_step(self, batch):
        optimizer = self.optimizers()  # a wrapper whose class derives from the optimizer's
        optimizer.zero_grad()
        self.manual_backward(self.network(batch).square().mean())
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.filterwarnings("ignore")
def test_lightnings_wrapper():
    def trained():
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(max_steps=3, accelerator="cpu", **quiet)
        trainer.fit(module := Manual(), DataLoader(torch.randn(12, 64), 4))
        return module.state_dict(), trainer.optimizers[0]

    expected, _ = trained()
    with replace_optimizers():
        weights, optimizer = trained()
    assert isinstance(optimizer, leanstep.AdamW) and optimizer.param_groups[0]["lr_ratio"] == 0.1
    torch.testing.assert_close(weights, expected)


def resume_under_fsdp(folder):
    def build():
        model = fully_shard(network())
        return model, with_own_key(model)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, 64)).square().mean().backward()
        optimizer.step()
        return {name: x.full_tensor() for name, x in model.state_dict().items()}

    stock = build()
    expected = [step(*stock) for _ in range(2)]
    with replace_optimizers():
        first, resumed = build(), build()
    step(*first)
    dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=folder)
    dcp.load(loaded := dict(enumerate(get_state_dict(*resumed))), checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=loaded[0], optim_state_dict=loaded[1])
    assert_same_bits(weights := step(*resumed), step(*first))
    torch.testing.assert_close(weights, expected[1])


def test_a_distributed_checkpoint_under_fsdp(tmp_path):
    on_ranks(2, resume_under_fsdp, tmp_path)


@pytest.mark.parametrize(
    "kind", [bnb.AdamW8bit, bnb.Lion8bit, lambda x: bnb.SGD(x, 0.1, 0.9), copies.OwnSGD]
)
def test_the_originals_keys_do_not_hinder_the_commands_or_a_plain_optimizer(kind):
    def groups():
        return [{"params": make_weights([(128, 128)]), "max_grad_norm": "the script's"}]

    with replace_optimizers(replace=["support.copies.OwnSGD"]):
        optimizer = train(kind(groups()), 2)
    torch.save(optimizer.state_dict(), "a.pt")
    for command in ("inspect a.pt", "convert a.pt b.pt --moments bf16"):
        assert main(command.split()) == 0
    plain = getattr(leanstep, type(optimizer).__name__)(make_weights([(128, 128)]))
    plain.load_state_dict(torch.load("b.pt"))
    assert train(plain, 1).state_dict()["state"][0]["step"] == 3
