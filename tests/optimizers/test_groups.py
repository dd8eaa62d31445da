"""`param_groups` and `create_optimizer`, on real architectures and on awkward modules."""

import copy

import pytest
import torch
import transformers
from torch import nn

import leanstep
from leanstep import create_optimizer, param_groups

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=32, **SIZES))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=32, **SIZES))


def names_by_group(groups):
    return {group["name"]: group["param_names"] for group in groups}


def option_by_name(groups, option):
    return {name: group[option] for group in groups for name in group["param_names"]}


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 1))


@pytest.mark.parametrize(("build", "norm"), [(gpt2, ".ln_"), (bert, "LayerNorm"), (llama, "norm")])
def test_biases_and_norms_do_not_decay(build, norm):
    model = build()
    groups = param_groups(model, 0.1)
    parameters = dict(model.named_parameters())
    assert [group["name"] for group in groups] == ["decay", "no_decay"]
    assert option_by_name(groups, "weight_decay") == {
        name: 0 if name.endswith("bias") or norm in name else 0.1 for name in parameters
    }
    for group in groups:
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            assert parameter is parameters.pop(name)


@pytest.mark.parametrize(
    ("build", "embeddings", "layers"),
    [
        (gpt2, "transformer.w", ".h."),
        (bert, ".embeddings.", ".layer."),
        (llama, "embed_", ".layers."),
    ],
)
def test_layer_decay_falls_from_head_to_embeddings(build, embeddings, layers):
    model = build()
    ratios = {embeddings: 0.125, f"{layers}0.": 0.25, f"{layers}1.": 0.5}
    assert option_by_name(param_groups(model, 0.1, layer_decay=0.5), "lr_ratio") == {
        name: next((ratio for part, ratio in ratios.items() if part in name), 1.0)
        for name, _ in model.named_parameters()
    }


def test_layer_decay_counts_frozen_layers_and_ignores_declaration_order_of_embeddings():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4, bias=False)) for _ in range(3))
    blocks[1].requires_grad_(False)
    head = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False))
    model = nn.ModuleDict({"blocks": blocks, "tokens": nn.Embedding(8, 4), "head": head})
    assert option_by_name(param_groups(model, 0.1, layer_decay=0.5), "lr_ratio") == {
        "tokens.weight": 0.0625,
        "blocks.0.0.weight": 0.125,
        "blocks.2.0.weight": 0.5,
        "head.0.weight": 1.0,
        "head.1.weight": 1.0,
    }


class Unremarkable(nn.Module):
    """An RMS norm that neither its name nor its base class gives away."""

    def __init__(self, *shape):
        super().__init__()
        self.kernel = nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return self.kernel * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def test_parameters_are_judged_by_what_they_are():
    standardized_convolution = nn.Conv2d(2, 2, 3, bias=False)
    standardized_convolution.eps = 1e-6
    model = nn.ModuleDict(
        {
            "a": Unremarkable(4),
            "b": Unremarkable(1, 4, 1, 1),
            "c": nn.RMSNorm((2, 4)),
            "norm_and_bias": nn.Linear(4, 1, bias=False),
            "convolution": standardized_convolution,
            "rnn": nn.RNN(4, 4),
        }
    )
    assert names_by_group(param_groups(model, 0.1)) == {
        "decay": [
            "norm_and_bias.weight",
            "convolution.weight",
            "rnn.weight_ih_l0",
            "rnn.weight_hh_l0",
        ],
        "no_decay": ["a.kernel", "b.kernel", "c.weight", "rnn.bias_ih_l0", "rnn.bias_hh_l0"],
    }


def test_tied_weight_is_updated_once_and_counted_once_and_the_norm_keeps_its_value():
    model = nn.Sequential(nn.Embedding(8, 4), Unremarkable(4), nn.Linear(4, 8, bias=False))
    model[2].weight = model[0].weight
    before = model[0].weight.detach().clone()
    optimizer = create_optimizer(model, lr=0.5, weight_decay=0.5)
    (0 * model(torch.arange(8)).sum()).backward()
    optimizer.step()
    torch.testing.assert_close(model[0].weight.detach(), 0.75 * before)
    assert model[1].kernel.tolist() == [1, 1, 1, 1]
    assert optimizer.memory().parameters == 8 * 4 + 4


def test_frozen_parameters_and_empty_groups_are_left_out():
    model = mlp().requires_grad_(False)
    model[3].weight.requires_grad_(True)
    assert names_by_group(param_groups(model, 0.1, no_decay=["0.weight"])) == {
        "decay": ["3.weight"]
    }


@pytest.mark.parametrize(
    ("no_decay", "exempt"),
    [
        (["wte", "wpe"], ["wte", "wpe"]),
        ("wpe", ["wpe"]),
        (iter(["lm_head"]), ["wte"]),  # the tied weight's other name
        (["h.*.c_fc"], ["h.0.mlp.c_fc", "h.1.mlp.c_fc"]),
    ],
)
def test_no_decay_patterns(no_decay, exempt):
    model = gpt2()
    usual = names_by_group(param_groups(model, 0.1))["decay"]
    left = names_by_group(param_groups(model, 0.1, no_decay=no_decay))["decay"]
    assert set(usual) - set(left) == {f"transformer.{name}.weight" for name in exempt}


def test_lamb_has_three_groups():
    groups = create_optimizer(mlp(), "LAMB", weight_decay=0.1, max_weight_norm=10).param_groups
    assert [(g["param_names"], g["weight_decay"], g["max_weight_norm"]) for g in groups] == [
        (["0.weight", "3.weight"], 0.1, 10),
        (["1.weight"], 0, 10),
        (["0.bias", "1.bias", "3.bias"], 0, 0),
    ]


@pytest.mark.parametrize(
    ("name", "decay"), [("AdamW", 0.01), ("Adam", 0), ("SGD", 0), ("Lamb", 0.01), ("Lion", 0)]
)
def test_names_in_any_case_give_the_class_with_its_own_default_decay(name, decay):
    for spelling in (name, name.lower(), name.upper()):
        optimizer = create_optimizer(mlp(), spelling)
        assert type(optimizer) is getattr(leanstep, name)
        assert optimizer.param_groups[0]["weight_decay"] == decay


@pytest.mark.parametrize("lr_ratio", [4, lambda parameter: 4])
def test_layer_decay_multiplies_lr_ratio_in_the_step(lr_ratio):
    model = mlp()
    before = copy.deepcopy(model)
    optimizer = create_optimizer(model, "sgd", lr=1.0, layer_decay=0.5, lr_ratio=lr_ratio)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    moved = [(before[i].weight - model[i].weight).mean().item() for i in (0, 1, 3)]
    assert moved == pytest.approx([0.5, 1.0, 2.0])


def test_groups_train_gpt2_as_they_do_under_torch():
    torch.manual_seed(0)
    model = gpt2().double().eval()
    twin = copy.deepcopy(model)
    tokens = torch.randint(32, (2, 8))
    for net, optimizer in [
        (model, create_optimizer(model, weight_decay=0.5)),
        (twin, torch.optim.AdamW(param_groups(twin, 0.5), foreach=False)),
    ]:
        for _ in range(3):
            optimizer.zero_grad()
            net(tokens).logits.square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp(), {"no_decay": ["bias", "LayerNorm"]}, "'LayerNorm' matches no parameter"),
        (mlp(), {"no_decay": [""]}, "non-empty string"),
        (mlp(), {"weight_decay": -1}, "weight_decay"),
        (mlp(), {"weight_decay": float("nan")}, "weight_decay"),
        (mlp(), {"layer_decay": 0}, "layer_decay"),
        (mlp(), {"layer_decay": 75}, "layer_decay"),
        (mlp(), {"lr_ratio": [1.0, 2.0]}, "a number or a function"),
        (mlp(), {"name": "adamax"}, "'adamax'; choose from .*adam, .*adamw, .*lamb"),
        (mlp(), {"moment": "int8"}, "moments"),
        (mlp().parameters(), {}, "the model itself"),
        (mlp().requires_grad_(False), {}, "requires_grad"),
        (nn.Linear(2, 2), {"layer_decay": 0.5}, "ModuleList"),
    ],
)
def test_bad_input_names_its_cause(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_optimizer(model, **options)
