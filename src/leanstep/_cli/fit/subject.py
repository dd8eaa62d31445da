"""The model as it would be trained: with its adapter, 4-bit layers and frozen companions."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from leanstep._cli.fit.building import build, library, offline
from leanstep._cli.fit.configuration import read_json

DEFAULT_RANK = 16
"""That of the adapter on a 4-bit model, which cannot be trained without one."""
_DENOISERS = ("unet", "transformer")
_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass
class Subject:
    """What is to be trained. All its tensors are on the meta device."""

    model: nn.Module
    """The model of transformers or diffusers, with any adapter's layers inside it."""
    adapter: str | None = None
    """How to name the adapter, if only that is trained."""
    four_bit: set[str] = field(default_factory=set)
    """The names of the weights that are stored in 4 bits."""
    has_nested_scales: bool = False
    """Whether the scales of those are quantized too."""
    companions: int = 0
    """The parameters of a pipeline's other models, such as its text encoders."""


def load_subject(source: str, rank: int | None, in_4_bits: bool) -> Subject:
    """Build what `source` describes. `rank` asks for a LoRA, and `in_4_bits` for QLoRA."""
    library("transformers")  # so that the error names it, and not what it would have brought
    settings = read_json(source, "config.json")
    saved_adapter = read_json(source, "adapter_config.json")
    if saved_adapter is not None and rank is not None:
        raise ValueError("it is an adapter already, so leave out --lora")
    if settings is None and saved_adapter is not None:
        settings = _settings_of_base(saved_adapter)
    companions = 0
    if settings is None:
        settings, companions = _pipeline(source)

    quantization = settings.pop("quantization_config", None) or {}
    if quantization and not quantization.get("load_in_4bit"):
        method = "8 bits" if quantization.get("load_in_8bit") else quantization.get("quant_method")
        raise ValueError(f"it is quantized to {method}, and only bitsandbytes' 4 bits are counted")
    task = (saved_adapter or {}).get("task_type")
    subject = Subject(build(settings, _CLASS_OF_TASK.get(str(task))), companions=companions)

    layers = []
    if quantization or in_4_bits:
        layers = _quantized_layers(subject.model, quantization.get("llm_int8_skip_modules"))
        subject.has_nested_scales = bool(quantization.get("bnb_4bit_use_double_quant"))
        rank = rank or DEFAULT_RANK
    if saved_adapter is not None:
        _add_saved_adapter(subject, saved_adapter)
    elif rank is not None:
        _add_lora(subject, rank)
    weights = {layer.weight for layer in layers}
    subject.four_bit = {name for name, p in subject.model.named_parameters() if p in weights}
    return subject


def _settings_of_base(saved_adapter: dict[str, Any]) -> dict[str, Any]:
    base = saved_adapter.get("base_model_name_or_path")
    if not base:
        raise ValueError("its adapter_config.json names no base model")
    try:
        settings = read_json(str(base), "config.json")
    except ValueError as error:
        raise ValueError(f"of its base model {base}, {error}") from None
    if settings is None:
        raise ValueError(f"no config.json was found for its base model {base}")
    return settings


def _pipeline(source: str) -> tuple[dict[str, Any], int]:
    """The configuration of a pipeline's denoiser, and the parameters of its other models."""
    index = read_json(source, "model_index.json")
    if index is None:
        raise ValueError("no config.json, adapter_config.json or model_index.json was found")
    parts = {}
    for name, kind in index.items():
        is_used = isinstance(kind, list) and all(kind) and name != "safety_checker"
        if is_used and name.isidentifier():
            parts[name] = read_json(source, f"{name}/config.json")
    denoiser = next(filter(None, (parts.pop(name, None) for name in _DENOISERS)), None)
    if denoiser is None:
        raise ValueError("its pipeline has no unet or transformer; name the folder of one model")
    others = [build(settings) for settings in parts.values() if settings]
    return denoiser, sum(param.numel() for model in others for param in model.parameters())


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """All linear layers but the head. GPT-2's are of the class Conv1D."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    }
    if not hasattr(model, "get_output_embeddings"):
        return layers
    # A classifier is no output embedding, but like one it is a child of the whole model.
    head = model.get_output_embeddings()  # type: ignore[operator]
    return {name: layer for name, layer in layers.items() if layer is not head and "." in name}


def _quantized_layers(model: nn.Module, skipped: list[str] | None) -> list[nn.Module]:
    return [
        layer
        for name, layer in _linear_layers(model).items()
        if not any(f".{part}." in f".{name}." for part in skipped or ())
    ]


@offline()
def _add_lora(subject: Subject, rank: int) -> None:
    peft = library("peft")
    config = peft.LoraConfig(r=rank, target_modules=list(_linear_layers(subject.model)))
    with torch.device("meta"):
        peft.get_peft_model(subject.model, config, low_cpu_mem_usage=True)
    subject.adapter = f"a LoRA of rank {rank}"


@offline()
def _add_saved_adapter(subject: Subject, settings: dict[str, Any]) -> None:
    peft = library("peft")
    # First values need the weights, and change no size.
    changes: dict[str, Any] = {"inference_mode": False}
    if "init_lora_weights" in settings:
        changes["init_lora_weights"] = True
    config = peft.PeftConfig.from_peft_type(**settings | changes)
    if config.is_prompt_learning:
        raise ValueError(f"its {settings['peft_type']} is not an adapter of the model's layers")
    with torch.device("meta"):
        peft.get_peft_model(subject.model, config, low_cpu_mem_usage=True)
    subject.adapter = "its adapter"
