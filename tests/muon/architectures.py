"""Tiny instances of real architectures, each with a pattern for just its hidden matrices."""

import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 24, "num_key_value_heads": 1, "pad_token_id": 0}
EXPERTS = DECODER | {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
VISION = SMALL | {"intermediate_size": 24, "image_size": 16, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "pad_token_id": 0} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
PROJECTIONS = r"_proj(\.weight)?$"


def of(kind, task="ForCausalLM", **options):
    def make():
        config = transformers.AutoConfig.for_model(kind, **options)
        return getattr(transformers, f"AutoModel{task}").from_config(config)

    return make


def lora(make, **options):
    return lambda: get_peft_model(make(), LoraConfig(r=2, **options))


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(2), nn.Conv1d(8, 4, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 8), nn.Linear(8, 2))


def module(**children):
    result = nn.Module()
    for name, child in children.items():
        setattr(result, name, child() if isinstance(child, type) else child)
    return result


def layers():
    return nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 24) for _ in range(2))


def small_head(width):
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, width))


LAYERS = r"layers\.\d\.(self_attn\.\S+|linear\d\.)weight"

MODELS = {
    # Language
    "GPT-2": (of("gpt2", **SMALL), r"\.c_\w+\.weight"),
    "Llama": (of("llama", **DECODER), PROJECTIONS),
    "Llama with one layer": (of("llama", **DECODER | {"num_hidden_layers": 1}), PROJECTIONS),
    "Llama without a head": (of("llama", "", **DECODER), PROJECTIONS),
    "GPT-NeoX": (of("gpt_neox", **DECODER), r"(query_key_value|dense\w*)\.weight"),
    "Phi-3": (of("phi3", **DECODER), PROJECTIONS),
    "Gemma 3": (of("gemma3_text", **DECODER, head_dim=8), PROJECTIONS),
    "BERT": (
        of("bert", "ForSequenceClassification", **DECODER),
        r"(query|key|value|dense)\.weight",
    ),
    "T5": (
        of(
            "t5",
            "ForSeq2SeqLM",
            **T5,
        ),
        r"\.([qkvo]|wi|wo)\.weight",
    ),
    # Experts
    "Mixtral": (of("mixtral", **DECODER), PROJECTIONS),
    "Qwen2-MoE": (
        of("qwen2_moe", **EXPERTS, num_experts=4, shared_expert_intermediate_size=8),
        PROJECTIONS,
    ),
    "Qwen3-MoE": (of("qwen3_moe", **EXPERTS, num_experts=4), PROJECTIONS),
    "gpt-oss": (of("gpt_oss", **DECODER, num_local_experts=4, head_dim=8), PROJECTIONS),
    "Switch": (
        of(
            "switch_transformers",
            "ForSeq2SeqLM",
            **T5,
            num_decoder_layers=2,
            num_sparse_encoder_layers=1,
            num_sparse_decoder_layers=1,
            num_experts=3,
        ),
        r"\.([qkvo]|wi|wo)\.weight",
    ),
    # State space and recurrent
    "Mamba": (of("mamba", **SMALL, state_size=4, time_step_rank=2), PROJECTIONS),
    "Mamba-2": (
        of("mamba2", **SMALL, num_heads=4, head_dim=8, n_groups=1, state_size=4),
        PROJECTIONS,
    ),
    "RWKV": (of("rwkv", **SMALL), r"(key|value|receptance|output)\.weight"),
    "LSTM": (
        lambda: module(words=nn.Embedding(50, 16), rnn=nn.LSTM(16, 16, 2), out=nn.Linear(16, 50)),
        r"rnn\.weight",
    ),
    # Vision
    "ViT": (
        of("vit", "ForImageClassification", **VISION),
        r"layers?\.\d.*(query|key|value|dense|proj|fc\d)\.weight",
    ),
    "Swin": (
        of(
            "swin",
            "ForImageClassification",
            image_size=16,
            embed_dim=8,
            depths=[2, 2],
            num_heads=[2, 2],
            window_size=2,
        ),
        r"layers\.\d.*(query|key|value|dense|proj|fc\d|reduction)\.weight",
    ),
    "ResNet": (
        of(
            "resnet",
            "ForImageClassification",
            embedding_size=8,
            hidden_sizes=[16, 32],
            depths=[2, 2],
        ),
        r"stages.*convolution\.weight",
    ),
    "ConvNeXt": (
        of("convnext", "ForImageClassification", num_stages=2, hidden_sizes=[8, 16], depths=[2, 2]),
        r"(pwconv\d|downsampling_layer\.1)\.weight",
    ),
    "CLIP": (
        of("clip", "", text_config=DECODER, vision_config=VISION, projection_dim=16),
        r"(_proj|fc\d)\.weight",
    ),
    "convolutions": (convolutions, r"^[035]\.weight"),
    # Audio
    "Whisper": (of("whisper", "ForSpeechSeq2Seq", **SEQ2SEQ), r"layers.*(_proj|fc\d)\.weight"),
    "AST": (
        of(
            "audio-spectrogram-transformer",
            "ForAudioClassification",
            **VISION,
            max_length=32,
            num_mel_bins=32,
        ),
        r"layers?\.\d.*(query|key|value|dense|proj|fc\d)\.weight",
    ),
    # Several heads
    "BERT for pretraining": (
        of("bert", "ForPreTraining", **DECODER),
        r"(query|key|value|dense)\.weight",
    ),
    "two heads": (lambda: module(layers=layers(), a=nn.Linear(16, 16), b=nn.Linear(16, 3)), LAYERS),
    "one layer, last": (
        lambda: module(words=nn.Embedding(9, 16), layer=layers()[0]),
        r"layer\.(self_attn\.\S+|linear\d\.)weight",
    ),
    "heads before the body": (lambda: module(a=nn.Linear(16, 5), layers=layers()), LAYERS),
    "a list of heads": (
        lambda: module(layers=layers(), outs=nn.ModuleList(map(small_head, (5, 16)))),
        LAYERS + r"|outs\.\d\.0\.weight",
    ),
    "actor and critic": (
        lambda: module(
            fc1=nn.Linear(4, 16), fc2=nn.Linear(16, 16), pi=nn.Linear(16, 3), v=nn.Linear(16, 2)
        ),
        r"fc\d\.weight",
    ),
    # PEFT
    "LoRA": (
        lora(of("llama", **DECODER), target_modules=["q_proj", "lm_head", "embed_tokens"]),
        r"q_proj\.lora_",
    ),
    "DoRA with a new head": (
        lora(
            of("llama", "ForSequenceClassification", **DECODER), task_type="SEQ_CLS", use_dora=True
        ),
        r"_proj\.lora_[AB]",
    ),
}


def unet():
    import diffusers

    kinds = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DModel(block_out_channels=(8, 16), norm_num_groups=2, **kinds)


def flux():
    import diffusers

    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=12,
        pooled_projection_dim=12,
        **sizes,
    )


MODELS |= {
    "UNet": (unet, r"^(down|mid|up)_block(?!.*norm).*weight"),
    "Flux": (flux, r"transformer_blocks(?!.*\.norm_(added_)?[qk]).*weight"),
}
