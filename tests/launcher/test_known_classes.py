"""The classes that are replaced without being named, and the formats that they get."""

import copy
import inspect

import pytest
import torch
from support.common import (
    assert_same_run,
    in_training,
    make_weights,
    needs_grad_dtype,
    needs_torchs_muon,
    train,
    weights_of,
)
from support.real_gradients import Network, fit, largest_drift
from support.references import reference
from tiny_gpt import TinyGPT
from torch import nn
from torch.optim import AdamW

import leanstep
from leanstep import replace_optimizers

reference("AdEMAMix")  # which keeps bitsandbytes offline
import bitsandbytes.optim as bnb  # noqa: E402
from bitsandbytes.nn import StableEmbedding  # noqa: E402


def state_bytes(optimizer):
    tensors = {
        x for entry in optimizer.state.values() for x in entry.values() if torch.is_tensor(x)
    }
    return sum(x.nbytes for x in tensors if x.numel() > 256)


CLASSES = [
    (AdamW, (3e-3, (0.8, 0.9)), {"fused": True}),
    (torch.optim.Adam, (), {"weight_decay": 0.1, "amsgrad": True}),
    (torch.optim.SGD, (0.1, 0.9), {"nesterov": True}),
    (bnb.Adam, (), {"weight_decay": 0.5}),
    (bnb.AdamW8bit, (3e-3,), {}),
    (bnb.Lion, (), {"weight_decay": 0.5}),
    (bnb.SGD, (0.1, 0.9), {}),
    (bnb.SGD, (0.1, 0.9, 0.5), {"nesterov": True}),  # it ignores both
    (bnb.Adam, (), {"betas": (0.9, 0.5), "amsgrad": True}),  # and this
    (bnb.AdEMAMix, (), {"alpha": 2.0}),
    (bnb.AdEMAMix8bit, (), {}),
    (reference("Adafactor"), (), {}),
    (reference("Prodigy"), (), {"d0": 1e-4}),
    (reference("AdamWScheduleFree"), (), {"warmup_steps": 3}),
]


@pytest.mark.parametrize(("kind", "args", "kwargs"), CLASSES, ids=[x[0].__name__ for x in CLASSES])
def test_a_scripts_run_goes_on_from_its_own_checkpoint(kind, args, kwargs):
    theirs, signature = Network(), inspect.signature(kind)
    fit(theirs, stock := kind(theirs.parameters(), *args, **kwargs), 10)
    ours = copy.deepcopy(theirs)
    with replace_optimizers():
        optimizer = kind(ours.parameters(), *args, **kwargs)
        assert isinstance(optimizer, kind) and isinstance(optimizer, leanstep.Optimizer)
        assert inspect.signature(kind) == signature
        optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
        if optimizer.defaults["lr"]:
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        fit(theirs, stock, 10, 10, follower=optimizer)
    assert largest_drift(ours, theirs) < (0.1 if "8bit" in kind.__name__ else 0.005)
    assert type(kind(theirs.parameters(), *args, **kwargs)) is kind


@pytest.mark.parametrize(
    ("kind", "dtype", "formats"),
    [
        (AdamW, torch.float32, ("fp32", 32)),
        (AdamW, torch.bfloat16, ("int8", 24)),
        (bnb.AdamW32bit, torch.bfloat16, ("bf16", 32)),
        (reference("Prodigy"), torch.bfloat16, ("int8", 24)),
        (reference("AdamWScheduleFree"), torch.float32, ("fp32", 32)),
        (reference("Adafactor"), torch.bfloat16, ("fp32", 16)),
    ],
)
def test_the_state_is_no_larger_than_the_scripts_own(kind, dtype, formats):
    stock = train(in_training(kind(make_weights([(512, 512)], dtype))), 1)
    with replace_optimizers():
        ours = train(in_training(kind(make_weights([(512, 512)], dtype))), 1)
    assert (ours.param_groups[0]["moments"], ours.param_groups[0]["master_bits"]) == formats
    assert state_bytes(ours) <= state_bytes(stock)


def test_schedule_free_on_bf16_weights_offloads_what_its_z_takes_more():
    with replace_optimizers(), torch.device("meta"):
        weight = torch.ones(2**14, 2**14, dtype=torch.bfloat16, requires_grad=True)
        optimizer = reference("AdamWScheduleFree")([weight])
    assert optimizer.param_groups[0]["offload"] and optimizer.memory().device < 100


def test_eight_bits_stay_eight_and_pages_become_an_offload():
    with replace_optimizers():
        weight = nn.Parameter(torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta"))
        plain, paged = bnb.AdamW8bit([weight]), bnb.PagedAdamW8bit([weight])
        assert plain.memory().device / 4096**2 == pytest.approx(2 + 8 / 128, abs=1e-4)
        assert paged.memory().device < 100


def test_formats_follow_a_model_that_is_cast_later():
    with replace_optimizers():
        optimizer = AdamW((model := torch.nn.Linear(256, 256, bias=False)).parameters())
        model.bfloat16()
        assert train(optimizer, 1).memory().bytes_per_parameter < 4


def test_a_resumed_run_keeps_its_formats():
    with replace_optimizers(moments="int4", master_bits=24):
        first = train(AdamW(make_weights(dtype=torch.bfloat16)), 2)
    with replace_optimizers():
        resumed = AdamW(copy.deepcopy(first.param_groups[0]["params"]))
        resumed.load_state_dict(copy.deepcopy(first.state_dict()))
        assert_same_run(train(resumed, 2, 2), train(first, 2, 2))


def test_other_rules_are_left_alone_and_named(capsys):
    class Halved(AdamW):
        pass

    with replace_optimizers():
        optimizers = [kind(make_weights()) for kind in (AdamW, Halved, torch.optim.Adafactor)]
        assert [isinstance(train(x, 1), leanstep.Optimizer) for x in optimizers] == [
            True,
            False,
            False,
        ]
    assert capsys.readouterr().err.count("is not replaced") == 2


def test_an_option_without_effect_is_not_shown_as_if_it_had_one(capsys):
    with replace_optimizers(master_bits=24, offload=True):
        train(AdamW(make_weights([(256, 256)]), fused=True), 1)
    chose, took, advice = filter(None, capsys.readouterr().err.splitlines())
    assert "master_bits=" not in chose + took and "offload=" not in chose and "fused" not in chose
    assert "master_bits has no effect" in chose and "offload has no effect" in chose
    assert took.startswith("leanstep: 16.00 bytes") and "master_bits=24 give 7.06" in advice


def test_what_would_change_the_result_is_refused():
    with replace_optimizers():
        optimizer = bnb.AdamW(make_weights())
        with pytest.raises(ValueError, match="argument args"):
            bnb.AdamW(make_weights(), args=object())
        manager = bnb.GlobalOptimManager.get_instance()
        manager.override_config(optimizer.param_groups[0]["params"], "lr", 0.5)
        with pytest.raises(ValueError, match="overrides lr"):
            optimizer.step()
        manager.initialize()


def test_muon_finds_the_model():
    with replace_optimizers("normuon"):
        model = copy.deepcopy(TinyGPT())
        optimizer = AdamW(model.parameters(), 0.01, eps=1e-5, fused=True)
    routes = (
        x.routing().splitlines() for x in (optimizer, leanstep.create_optimizer(model, "normuon"))
    )
    assert sorted(next(routes)) == sorted(next(routes))
    assert (optimizer.defaults["lr"], optimizer.defaults["adam_eps"]) == (0.01, 1e-5)


def test_muon_takes_groups_of_generators_and_of_single_tensors():
    with replace_optimizers("muon"):
        model = TinyGPT()
        others = list(model.children())
        groups = [{"params": child.parameters()} for child in others[:1]]
        rest = [p for p in model.parameters() if all(p is not q for q in others[0].parameters())]
        optimizer = AdamW([*groups, *({"params": param} for param in rest)])
    held = [param for group in optimizer.param_groups for param in group["params"]]
    assert sorted(map(id, held)) == sorted(map(id, model.parameters()))


def formats(optimizer):
    return [tensor.moments[0] for tensor in optimizer.memory().tensors]


@pytest.fixture
def manager():
    yield bnb.GlobalOptimManager.get_instance()
    bnb.GlobalOptimManager.get_instance().initialize()


def test_each_tensor_gets_the_precision_that_it_would_have_had(manager):
    def build():
        torch.manual_seed(0)
        tables = [StableEmbedding(128, 128), nn.Embedding(128, 128), nn.Embedding(128, 128)]
        weights = [table.weight for table in (*tables, nn.Embedding(64, 128))]
        optimizer = bnb.AdamW8bit(weights, min_8bit_size=10_000)
        manager.register_module_override(tables[2], "weight", {"optim_bits": 32})
        return optimizer

    stock = train(build(), 1)
    expected = [
        "int8" if x["state1"].dtype == torch.uint8 else "fp32" for x in stock.state.values()
    ]
    with replace_optimizers():
        first = train(build(), 2)
        assert formats(first) == expected == ["fp32", "int8", "fp32", "fp32"]
        resumed = build()
    for weight, trained in zip(*(weights_of(x) for x in (resumed, first)), strict=True):
        weight.data.copy_(trained)
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_same_run(train(resumed, 2, 2), train(first, 2, 2))


def test_eight_bits_for_one_tensor_of_a_32_bit_optimizer(manager):
    with replace_optimizers():
        optimizer = bnb.AdamW(weights := make_weights([(128, 128)] * 2))
        manager.override_config(weights[1], "optim_bits", 8)
        assert formats(train(optimizer, 1)) == ["fp32", "int8"]


def lora(rank):
    """Llama-3-8B's adapters, without memory."""
    maps = [(4096, 4096), (1024, 4096), (14336, 4096)] * 2 + [(4096, 14336)]
    shapes = [shape for rows, columns in maps for shape in ((rank, columns), (rows, rank))] * 32
    return [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]


@pytest.mark.parametrize(("rank", "is_offloaded"), [(16, False), (128, True)])
def test_only_what_would_be_paged_is_offloaded(rank, is_offloaded):
    with replace_optimizers():
        assert bnb.PagedAdamW8bit(lora(rank)).param_groups[0]["offload"] is is_offloaded


def test_the_banner_is_true(said):
    weights = lora(8)
    groups = [{"params": weights[::2], "lr": 1e-4}, {"params": weights[1::2], "lr": 2e-3}]
    with replace_optimizers():
        optimizer = bnb.AdamW8bit(groups)
    (line,) = said()
    assert "lr=0.0001 or 0.002," in line and formats(optimizer).count("bf16") == 224
    assert "224 of 448 tensors, with 52% of the parameters, get bf16 moments" in line


@needs_torchs_muon
def test_torchs_muon_is_replaced():
    expected = train(torch.optim.Muon(make_weights([(64, 32)]), 0.1), 3)
    with replace_optimizers():
        optimizer = train(torch.optim.Muon(make_weights([(64, 32)]), 0.1), 3)
    (ours,), (theirs,), (first,) = (
        weights_of(optimizer),
        weights_of(expected),
        make_weights([(64, 32)]),
    )
    assert isinstance(optimizer, leanstep.Muon)
    assert (ours - theirs).norm() < 0.04 * (theirs - first).norm()


@pytest.mark.parametrize("weights", [None, "bf16"])
@needs_grad_dtype
def test_weights_under_autocast_are_cast_or_that_is_advised(weights, said):
    model = nn.Linear(256, 256, bias=False)
    with replace_optimizers(weights=weights):
        optimizer = AdamW(model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(4, 256)).float().square().mean()
    loss.backward()
    optimizer.step()
    assert model.weight.dtype == (torch.bfloat16 if weights else torch.float32)
    assert model.state_dict()["weight"].dtype == torch.float32
    _, took, advice = said()
    assert took.startswith("14.00" if weights else "16.00") and "own choice takes 16.00" in took
    assert ('weights="bf16"' in advice) == (weights is None) and "gives 7.06" in advice
