"""`leanstep export` of models that are saved under other names than they train with."""

import pytest
import transformers
from safetensors.torch import load_file
from support.common import LEAN, assert_same_bits
from support.trainers import VOCABULARY, arguments, isolated, trained  # noqa: F401
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlavaConfig,
    LlavaForConditionalGeneration,
)

import leanstep
from leanstep._cli.main import main

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": VOCABULARY}
OWN = {
    "mixtral": {"num_local_experts": 3, "num_key_value_heads": 1},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"num_key_value_heads": 1},
    "gpt_neox": {},
}


def assert_loads_with_its_master_bits(model):
    args = arguments("out", save_strategy="steps", save_steps=4)
    optimizer = trained(model.to(LEAN.dtype), args, leanstep.for_trainer(args, **LEAN.options))
    assert main(["export", "out/checkpoint-4", "final"]) == 0
    names = [load_file(f"{x}/model.safetensors").keys() for x in ("final", "out/checkpoint-4")]
    assert names[0] == names[1] != model.state_dict().keys()
    loaded = type(model).from_pretrained("final").state_dict()
    assert_same_bits(dict(loaded), dict(optimizer.master_state_dict(model)))


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="they keep their names there")
@pytest.mark.parametrize("kind", OWN)
def test_a_language_model(kind):
    config = AutoConfig.for_model(kind, **SIZES, **OWN[kind])
    assert_loads_with_its_master_bits(AutoModelForCausalLM.from_config(config))


def test_a_vision_language_model():
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **SIZES}
    config = LlavaConfig(vision_config=vision, text_config={"model_type": "llama", **SIZES})
    assert_loads_with_its_master_bits(LlavaForConditionalGeneration(config))
