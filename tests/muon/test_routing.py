"""create_optimizer(model, "muon") on real architectures."""

import re

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import leanstep

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 24, "num_key_value_heads": 1}


def causal(kind, **options):
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **options)
    )


def lora():
    targets = ["q_proj", "lm_head", "embed_tokens"]
    return get_peft_model(causal("llama", **DECODER), LoraConfig(r=2, target_modules=targets))


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(2), nn.Conv1d(8, 4, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 8), nn.Linear(8, 2))


# Each with a pattern for just the names that Muon should get, and one for the stacks among them.
MODELS = {
    "tied head and Conv1D": (lambda: causal("gpt2", **SMALL), r"\.c_\w+\.weight", None),
    "own head": (lambda: causal("llama", **DECODER), r"_proj\.weight", None),
    "no head": (lambda: causal("llama", **DECODER).model, r"_proj\.weight", None),
    "experts": (lambda: causal("mixtral", **DECODER), r"_proj(\.weight)?$", "experts"),
    "shared experts": (
        lambda: causal(
            "qwen2_moe",
            **DECODER,
            num_experts=4,
            moe_intermediate_size=8,
            shared_expert_intermediate_size=8,
        ),
        r"_proj(\.weight)?$",
        r"\.experts",
    ),
    "LoRA": (lora, r"q_proj\.lora_", None),
    "classifier": (
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**DECODER)),
        r"(query|key|value|dense)\.weight",
        None,
    ),
    "convolutions": (convolutions, r"^[035]\.weight", None),
}


@pytest.mark.parametrize("name", MODELS)
def test_hidden_matrices_go_to_muon_and_the_rest_to_adamw(name):
    make, hidden, stacks = MODELS[name]
    optimizer = leanstep.create_optimizer(model := make(), "muon")
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert groups.keys() == {name for name, x in model.named_parameters() if x.requires_grad}
    for name, group in groups.items():
        assert (group["algorithm"] == "muon") == bool(re.search(hidden, name)), name
        assert bool(group["stacked"]) == bool(stacks and re.search(stacks, name)), name
        assert group["adjust_lr_fn"] == "match_rms_adamw"


def test_it_trains_and_shows_what_went_where():
    torch.manual_seed(0)
    model, words = causal("mixtral", **DECODER), torch.randint(50, (2, 8))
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
