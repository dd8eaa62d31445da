"""`leanstep fit` beside the peak of real training, as torch's allocator reports it."""

import itertools
import json

import diffusers
import peft
import pytest
import torch
import transformers
from support.trainers import isolated  # noqa: F401

import leanstep

TOKENS, BATCH = 256, 2
SIZES = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 384}
DECODER = SIZES | {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
ATTENTION = {"attention_head_dim": 16, "num_attention_heads": 8, "joint_attention_dim": 32}
ENCODER = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
ENCODER |= {"num_attention_heads": 4}
VISION = ENCODER | {"image_size": 64, "patch_size": 4}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "wide": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**DECODER | {"hidden_size": 512, "intermediate_size": 1536})
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=2000, n_embd=128, n_layer=3, n_head=4)
    ),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, num_hidden_layers=3, num_attention_heads=4)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=2000, d_model=128, d_ff=384, num_layers=2, decoder_start_token_id=0
        )
    ),
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**DECODER, num_local_experts=4)
    ),
    "unet": lambda: diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    ),
    "flux": lambda: diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=2, axes_dims_rope=(4, 6, 6), **ATTENTION
    ),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(depths=[1, 1, 1, 1])
    ),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(
            text_config=ENCODER | {"vocab_size": 2000, "max_position_embeddings": TOKENS},
            vision_config=VISION,
        )
    ),
    "whisper": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
            **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
            **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 384),
            **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
            vocab_size=2000,
            d_model=128,
            max_source_positions=300,
        )
    ),
    "wav2vec2": lambda: transformers.Wav2Vec2ForCTC(
        transformers.Wav2Vec2Config(**ENCODER, conv_dim=[32] * 7, layerdrop=0.0)
    ),
    "wan": lambda: diffusers.WanTransformer3DModel(
        num_attention_heads=4, attention_head_dim=24, text_dim=32, ffn_dim=256, num_layers=2
    ),
}


def loss_of(name, model):
    words = torch.randint(2000, (BATCH, TOKENS))
    if name in ("vit", "resnet"):
        return model(torch.randn(BATCH, 3, 64, 64), labels=words[:, 0] % 2).loss
    if name == "clip":
        return model(words, torch.randn(BATCH, 3, 64, 64), return_loss=True).loss
    if name == "whisper":
        return model(torch.randn(BATCH, 80, 600), labels=words, use_cache=False).loss
    if name == "wav2vec2":
        return model(torch.randn(BATCH, 320 * TOKENS), labels=words[:, :20] % 32).loss
    if name == "wan":
        inputs = torch.randn(BATCH, 16, 4, 16, 16), torch.ones(BATCH), torch.randn(BATCH, 512, 32)
    elif name == "unet":
        inputs = torch.randn(BATCH, 4, 16, 16), torch.ones(BATCH), torch.randn(BATCH, 77, 32)
    elif name == "flux":
        inputs = torch.randn(BATCH, TOKENS, 64), torch.randn(BATCH, 512, 32)
        inputs += torch.randn(BATCH, 768), torch.ones(BATCH)
        inputs += torch.zeros(TOKENS, 3), torch.zeros(512, 3)
    else:
        return model(input_ids=words, labels=words, use_cache=False).loss
    return model(*inputs).sample.float().square().mean()


def train(name, row, flags):
    """Two steps of two micro-batches, as a user would follow the row."""
    if "--load-in-4bit" in flags:
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_quant_type="nf4"
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "model", quantization_config=quantization, dtype=torch.bfloat16
        )
        for param in model.parameters():
            param.data = param.data.clone()  # the allocator does not know a file's memory
    else:
        model = MODELS[name]()
    if row["weights"] == "bf16":
        model.to(torch.bfloat16)
    if row["activation_checkpointing"] and isinstance(model, diffusers.ModelMixin):
        model.enable_gradient_checkpointing()
    elif row["activation_checkpointing"]:
        model.gradient_checkpointing_enable()
    if "--lora" in flags:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = leanstep.create_optimizer(model.train(), **row["options"])
    if row["weights"] == "cast":
        leanstep.cast_weights(model, optimizer)
    for _ in range(2):
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(name, model)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def peak_of(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)), result


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "flags", "kinds"),
    [
        ("llama", "", ["cast"]),
        slow("llama", "", ["fp32", "bf16"]),
        slow("llama", "--lora 8", ["fp32", "bf16"]),
        slow("wide", "", ["fp32", "cast", "bf16"]),
        slow("llama", "--lora 8 --load-in-4bit", ["4bit"]),
        *(slow(name, "", ["fp32", "cast", "bf16"]) for name in list(MODELS)[2:]),
    ],
    ids=str,
)
def test_the_count_is_within_a_tenth_of_the_measured_peak(run, name, flags, kinds):
    MODELS[name]().save_pretrained("model")
    tokens = 64 * 64 if name == "resnet" else TOKENS  # it has no patches, so they are its pixels
    sizes = f"--tokens {tokens} --batch-size {BATCH}"
    report = json.loads(run(f"fit model --memory 1GB {sizes} --json {flags}"))
    ratios = {}
    ways = [False] if name == "resnet" else [False, True]
    for kind, is_checkpointed in itertools.product(kinds, ways):
        row = next(
            row
            for row in report["settings"]
            if (row["weights"], row["activation_checkpointing"]) == (kind, is_checkpointed)
        )
        peak, model = peak_of(lambda row=row: train(name, row, flags))
        ratios[kind, is_checkpointed] = round(row["device_bytes"] / peak, 3)
    print(ratios)  # which pytest shows with -rP
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.1)
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    assert report["trained_parameters"] == trained
