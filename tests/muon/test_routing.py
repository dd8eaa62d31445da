"""create_optimizer(model, "muon") on real architectures."""

import copy
import re
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from architectures import DECODER, MODELS, convolutions, layers, module, of
from torch import nn

import leanstep


def algorithms(model):
    groups = leanstep.create_optimizer(model, "muon").param_groups
    return {param: group["algorithm"] for group in groups for param in group["params"]}


@pytest.mark.parametrize("name", MODELS)
def test_hidden_matrices_go_to_muon_and_the_rest_to_adamw(name):
    make, hidden = MODELS[name]
    optimizer = leanstep.create_optimizer(model := make(), "muon")
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert groups.keys() == {name for name, x in model.named_parameters() if x.requires_grad}
    for_muon = {name for name, group in groups.items() if group["algorithm"] == "muon"}
    assert for_muon == {name for name in groups if re.search(hidden, name)}
    for name, group in groups.items():
        assert bool(group["stacked"]) == bool(re.search(r"\.experts\.\w+_proj$", name)), name
        assert group["adjust_lr_fn"] == "match_rms_adamw"

    outer_names = ("text_embedder", "classifier", "head", "router", "experts", "bias")
    wrapped = [module(**{outer: model}) for outer in outer_names]
    expected = [*algorithms(model).values()]
    for wrapper in (*wrapped, nn.Sequential(model), nn.ModuleDict({"lm_head": model})):
        assert [*map(algorithms(wrapper).get, algorithms(model))] == expected


def test_each_parameter_is_shown_with_its_reason():
    tables = {"positions": nn.Parameter(torch.zeros(9, 16)), "words": nn.Embedding(9, 16)}
    model = module(**tables, layers=layers(), out=nn.Linear(16, 9))
    model.layers[0].decay = nn.Parameter(torch.zeros(16, 4))
    optimizer = leanstep.create_optimizer(model, "muon")
    rows = dict(re.split(" +", line, maxsplit=1) for line in optimizer.routing().splitlines())
    assert rows.keys() == dict(model.named_parameters()).keys()
    assert rows["positions"] == rows["layers.0.decay"] == "adamw  not the weight of a linear map"
    assert rows["words.weight"] == "adamw  an embedding"
    assert rows["layers.1.linear1.weight"] == "muon   in a block"
    assert rows["out.weight"] == "adamw  may be an input or output of the model"
    assert optimizer.routing() in repr(copy.deepcopy(optimizer))


def test_a_model_without_a_hidden_matrix_is_refused():
    model = module(layers=layers().requires_grad_(False), out=nn.Linear(16, 9))
    with pytest.raises(ValueError, match=r"(?s)Muon would get none.*out.weight +adamw"):
        leanstep.create_optimizer(model, "muon")


@pytest.mark.parametrize("distributed", [False, True])
def test_a_run_keeps_the_routes_that_it_began_with(distributed, tmp_path):
    """Earlier releases gave the first of two heads to Muon."""
    models = [torch.manual_seed(0) and MODELS["two heads"][0]() for _ in range(2)]
    named = dict(models[0].named_parameters())
    hidden = [x for x in named if named[x].dim() > 1 and x != "b.weight"]
    parts = {"muon": hidden, "adamw": [x for x in named if x not in hidden]}
    groups = [{"params": [(x, named[x]) for x in parts[own]], "algorithm": own} for own in parts]
    first, second = leanstep.Muon(groups), leanstep.create_optimizer(models[1], "muon")

    def step(model, optimizer):
        for param in model.parameters():
            param.grad = param.detach().cos()
        optimizer.step()

    step(models[0], first)
    models[1].load_state_dict(models[0].state_dict())
    if distributed:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp.save({"optimizer": first.sharded_state_dict(models[0])}, checkpoint_id=tmp_path)
        second.load_distributed(models[1], tmp_path)
    else:
        second.load_state_dict(first.state_dict())
    step(models[0], first), step(models[1], second)
    torch.testing.assert_close(*(x.state_dict() for x in models), rtol=0, atol=0)


def test_it_trains_and_shows_what_went_where():
    torch.manual_seed(0)
    model, words = of("mixtral", **DECODER)(), torch.randint(50, (2, 8))
    optimizer, losses = leanstep.create_optimizer(model, "muon", lr=0.02, layer_decay=0.9), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(words, labels=words).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert {"Muon", "Adam"} <= set(str(optimizer.memory()).split())


def test_options_that_routing_would_override_are_refused():
    with pytest.raises(ValueError, match="stacked differs from weight to weight"):
        leanstep.create_optimizer(convolutions(), "muon", stacked=True)


def test_a_convolution_under_weight_norm_is_still_one_matrix():
    conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(8, 8, 3))
    groups = leanstep.create_optimizer(
        torch.nn.Sequential(conv, torch.nn.Linear(8, 2)), "muon"
    ).param_groups
    assert {group["stacked"] for group in groups if group["algorithm"] == "muon"} == {False}


def test_adamw_groups_load_their_export_and_refuse_the_wrong_eps():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    first, second = (leanstep.create_optimizer(model, "muon", adam_eps=x) for x in (1e-3, 1e-8))
    model(torch.ones(8)).sum().backward()
    first.step()
    second.load_state_dict(first.export_state_dict())
    assert second.param_groups[-1]["adam_eps"] == 1e-3
    torch.testing.assert_close(*(x.export_state_dict()["state"] for x in (first, second)))
    with pytest.raises(ValueError, match="takes adam_eps"):
        leanstep.Muon([{"params": [model[0].bias], "algorithm": "adamw", "eps": 1e-3}])
