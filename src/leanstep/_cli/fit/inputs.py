"""Runs a model's forward pass on a batch of a given size, as a training script would."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

_USUAL_TEXT_TOKENS = 2048
_USUAL_IMAGE_TOKENS = 4096
_CLIP_TOKENS = 77
_T5_TOKENS = 512


def usual_tokens(model: Any) -> int:
    """A common length of the model's sequences. For an image, that is its latent's patches."""
    config = model.config
    if not _is_of_diffusers(model):
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        return min(_USUAL_TEXT_TOKENS, longest or _USUAL_TEXT_TOKENS)
    side = config.get("sample_size")
    if not isinstance(side, int):
        return _USUAL_IMAGE_TOKENS
    return int((side // _patch_size(model)) ** 2)


def loss_of(model: Any, batch_size: int, tokens: int) -> Tensor:
    if _is_of_diffusers(model):
        output = model(**_image_inputs(model, batch_size, tokens))[0]
    else:
        outputs = model(**_text_inputs(model, batch_size, tokens))
        if getattr(outputs, "loss", None) is not None:
            return outputs.loss  # type: ignore[no-any-return]
        output = outputs[0]
    return output.float().square().mean()  # type: ignore[no-any-return]


def _is_of_diffusers(model: Any) -> bool:
    return not hasattr(model, "main_input_name")


def _patch_size(model: Any) -> int:
    size = model.config.get("patch_size")
    return size if isinstance(size, int) else 1


def _text_inputs(model: Any, batch_size: int, tokens: int) -> dict[str, Any]:
    if model.main_input_name != "input_ids":
        raise ValueError(f"it takes {model.main_input_name}, and not tokens")
    accepted = inspect.signature(model.forward).parameters
    if "pixel_values" in accepted and model.get_output_embeddings() is None:
        raise ValueError("it takes images beside its tokens")
    words = torch.ones(batch_size, tokens, dtype=torch.long)
    inputs: dict[str, Any] = {"input_ids": words}
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    if "labels" in accepted and model.get_output_embeddings() is not None:
        inputs["labels"] = words
    elif "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = words
    elif getattr(model.config, "pad_token_id", 0) is None:  # a classifier needs one for a batch
        model.config.pad_token_id = 0
    return inputs


def _image_inputs(model: Any, batch_size: int, tokens: int) -> dict[str, Any]:
    """The inputs of a UNet or a diffusion transformer, by the names that its `forward` takes."""
    config = model.config
    accepted = list(inspect.signature(model.forward).parameters)
    side = math.isqrt(tokens - 1) + 1

    def batch_of(*shape: int) -> Tensor:
        return torch.zeros(batch_size, *shape)

    inputs: dict[str, Any] = {}
    if "img_ids" in accepted:  # Flux, whose patches come as a sequence
        inputs[accepted[0]] = batch_of(tokens, config["in_channels"])
        inputs |= {"img_ids": torch.zeros(tokens, 3), "txt_ids": torch.zeros(_T5_TOKENS, 3)}
    else:
        side *= _patch_size(model)
        inputs[accepted[0]] = batch_of(config["in_channels"], side, side)
    if "timestep" in accepted:
        inputs["timestep"] = batch_of()
    if config.get("guidance_embeds"):
        inputs["guidance"] = batch_of()
    if "pooled_projections" in accepted:
        inputs["pooled_projections"] = batch_of(config["pooled_projection_dim"])
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        inputs["class_labels"] = batch_of().long()
    if width := config.get("joint_attention_dim") or config.get("caption_channels"):
        inputs["encoder_hidden_states"] = batch_of(_T5_TOKENS, width)
    elif "encoder_hidden_states" in accepted:
        width = config.get("encoder_hid_dim") or config.get("cross_attention_dim")
        if not isinstance(width, int):
            raise ValueError(f"the inputs of {type(model).__name__} are not known")
        inputs["encoder_hidden_states"] = batch_of(_CLIP_TOKENS, width)
    if config.get("addition_embed_type") == "text_time":  # SDXL, with six numbers for the crop
        width = config["projection_class_embeddings_input_dim"]
        pooled = batch_of(width - 6 * config["addition_time_embed_dim"])
        inputs["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": batch_of(6)}
    return inputs
