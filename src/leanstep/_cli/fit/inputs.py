"""Runs a model's forward pass on a batch of a given size, as a training script would.

transformers and diffusers give an input the same name in all their models. So the names that
`forward` takes say which inputs to make, and the configuration gives their sizes.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_USUAL_TEXT_TOKENS = 2048
_USUAL_LATENT_TOKENS = 4096
_USUAL_IMAGE_SIDE = 224
_USUAL_AUDIO_FRAMES = 1500
"""Thirty seconds, at the usual 50 frames a second."""
_CLIP_TOKENS = 77
_T5_TOKENS = 512
_TEXT_WIDTHS = (
    *("joint_attention_dim", "caption_channels", "text_dim", "text_embed_dim"),
    *("encoder_hid_dim", "cross_attention_dim"),
)
"""A denoiser's names for the width of its prompt. The first one that it sets holds."""


def usual_tokens(model: Any) -> int:
    """A common length of the model's sequences. Of an image, that is the number of its patches."""
    config = model.config
    if _is_of_diffusers(model):
        side = config.get("sample_size")
        if not isinstance(side, int):
            return _USUAL_LATENT_TOKENS
        return (side // _patch(config)[-1]) ** 2
    accepted = _accepted(model)
    if _takes_text(accepted):
        text = config.get_text_config()
        longest = _setting(text, "max_position_embeddings", "max_target_positions")
        return min(_USUAL_TEXT_TOKENS, longest or _USUAL_TEXT_TOKENS)
    if "pixel_values" in accepted:
        return math.prod(_image_size(config)) // math.prod(_patch(config)[-2:])
    return _USUAL_AUDIO_FRAMES


def forward(model: Any, batch_size: int, tokens: int) -> tuple[Tensor, Any]:
    """The loss, and all that the model has returned."""
    outputs = model(**_inputs(model, batch_size, tokens))
    if getattr(outputs, "loss", None) is not None:
        return outputs.loss, outputs
    predictions = outputs[0] if isinstance(outputs[0], list | tuple) else [outputs[0]]
    losses = [prediction.float().square().mean() for prediction in predictions]
    return torch.stack(losses).sum(), outputs


def sample_shape(model: Any, tokens: int) -> tuple[int, ...] | None:
    """The shape of the image, sound or latent that each sample has, or None for a text alone."""
    with torch.device("meta"):
        inputs = _inputs(model, 1, tokens)
    for value in inputs.values():
        if isinstance(value, Tensor) and value.is_floating_point():
            return tuple(value.shape[1:])
    return None


def _inputs(model: Any, batch_size: int, tokens: int) -> dict[str, Any]:
    if _is_of_diffusers(model):
        return _Denoising(model, batch_size, tokens).inputs()
    return _transformers_inputs(model, batch_size, tokens)


def _is_of_diffusers(model: Any) -> bool:
    return not hasattr(model, "main_input_name")


def _accepted(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _takes_text(accepted: list[str]) -> bool:
    return "input_ids" in accepted or "decoder_input_ids" in accepted


def _setting(config: Any, *names: str) -> Any:
    """The first of these settings that the configuration has, or None."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _patch(config: Any) -> tuple[int, ...]:
    """A patch's size, which ends in its height and width. A convolutional model's is one pixel."""
    return _pair(_setting(config, "patch_size") or 1)


def _image_size(config: Any) -> tuple[int, ...]:
    return _pair(_setting(config, "image_size") or _USUAL_IMAGE_SIDE)


def _square_side(tokens: int) -> int:
    """The side of the smallest square that has so many patches."""
    return math.isqrt(tokens - 1) + 1


# transformers


def _transformers_inputs(model: Any, batch_size: int, tokens: int) -> dict[str, Any]:
    """`tokens` sizes the text if there is one, and else the image or the sound."""
    accepted = _accepted(model)
    config = model.config
    has_text = _takes_text(accepted)
    inputs = _text(model, batch_size, tokens) if has_text else {}
    # A language model that can also see or hear needs marks in its text for that. It gets none.
    if model.main_input_name == "input_ids" and model.get_output_embeddings() is not None:
        return inputs
    if "pixel_values" in accepted:
        vision = _setting(config, "vision_config", "encoder") or config
        size = _image_size(vision)
        if not has_text and tokens != usual_tokens(model):
            size = tuple(_square_side(tokens) * side for side in _patch(vision)[-2:])
            if "interpolate_pos_encoding" in accepted:
                inputs["interpolate_pos_encoding"] = True
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        channels = _setting(vision, "num_channels") or 3
        inputs["pixel_values"] = torch.zeros(batch_size, *frames, channels, *size)
        if type(model).__name__.endswith("ForSemanticSegmentation"):  # its loss has every pixel
            inputs["labels"] = torch.zeros(batch_size, *size, dtype=torch.long)
    elif model.main_input_name in ("input_features", "input_values"):
        shape = _sound_shape(config, _USUAL_AUDIO_FRAMES if has_text else tokens)
        inputs[model.main_input_name] = torch.zeros(batch_size, *shape)
    elif model.main_input_name != "input_ids":
        raise ValueError(f"the shape of its {model.main_input_name} is not known")
    return inputs


def _text(model: Any, batch_size: int, tokens: int) -> dict[str, Any]:
    accepted = _accepted(model)
    words = torch.ones(batch_size, tokens, dtype=torch.long)
    config = model.config
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int):  # BART's classifier reads the state at this token
        words.fill_(2 if end == 1 else 1)
        words[:, -1] = end
    # A script sets these if they are missing. A classifier needs the first, and labels need both.
    for name in ("pad_token_id", "decoder_start_token_id"):
        if getattr(config, name, None) is None:
            setattr(config, name, 0)
    inputs: dict[str, Any] = {}
    if "input_ids" in accepted:
        inputs["input_ids"] = words
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    if "labels" in accepted and model.get_output_embeddings() is not None:
        inputs["labels"] = words
    elif "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = words
    return inputs


def _sound_shape(config: Any, frames: int) -> tuple[int, ...]:
    if hasattr(config, "conv_stride"):  # a waveform, as in wav2vec 2.0
        return (frames * math.prod(config.conv_stride),)
    if hasattr(config, "feature_projection_input_dim"):
        return frames, config.feature_projection_input_dim
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions  # Whisper pads every sound
    raise ValueError("the shape of its sound is not known")


# diffusers


class _Denoising:
    """Makes the inputs of a UNet or a diffusion transformer. A video has a single frame."""

    def __init__(self, model: Any, batch_size: int, tokens: int) -> None:
        self._model = model
        self._config = model.config
        self._batch_size = batch_size
        self._side = _square_side(tokens)
        self._entry = self._first_layer()
        self._tokens = tokens if "img_ids" in _accepted(model) else self._side**2

    def inputs(self) -> dict[str, Any]:
        config, side = self._config, self._side
        axes = len(config.get("axes_dims_rope", ()))
        makers: dict[str, Callable[[], Any]] = {
            "timestep": self._batch_of,
            "encoder_hidden_states": self._prompt,
            "pooled_projections": lambda: self._batch_of(config["pooled_projection_dim"]),
            # Those that follow place the patches of a latent which comes as a sequence.
            "img_ids": lambda: torch.zeros(self._tokens, axes),
            "txt_ids": lambda: torch.zeros(self._prompt_tokens(), axes),
            "img_shapes": lambda: [[(1, side, side)]] * self._batch_size,
            "num_frames": lambda: 1,
            "height": lambda: side,
            "width": lambda: side,
        }
        if config.get("guidance_embeds"):
            makers["guidance"] = self._batch_of
        if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
            makers["class_labels"] = lambda: self._batch_of().long()
        if config.get("addition_embed_type") == "text_time":
            makers["added_cond_kwargs"] = self._size_and_pooled_prompt
        if getattr(self._model, "use_additional_conditions", False):  # PixArt
            sizes = {"resolution": self._batch_of(2), "aspect_ratio": self._batch_of(1)}
            makers["added_cond_kwargs"] = lambda: sizes
        required: dict[str, Callable[[], Any]] = {
            "encoder_attention_mask": lambda: self._batch_of(self._prompt_tokens()).long() + 1,
            "controlnet_cond": self._control_image,
        }

        first, *others = inspect.signature(self._model.forward).parameters.values()
        inputs = {first.name: self._latent()}
        for argument in others:
            if argument.name in makers:
                inputs[argument.name] = makers[argument.name]()
            elif argument.default is argument.empty and argument.name in required:
                inputs[argument.name] = required[argument.name]()
        return inputs

    def _batch_of(self, *shape: int) -> Tensor:
        return torch.zeros(self._batch_size, *shape)

    def _first_layer(self) -> nn.Module:
        """The layer that takes the latent. Its kind tells how that is laid out."""
        channels = self._config.get("in_channels")
        for module in self._model.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d) and module.in_channels == channels:
                return module
        for module in self._model.modules():
            if isinstance(module, nn.Linear) and module.in_features == channels:
                return module
        raise ValueError(f"the inputs of {type(self._model).__name__} are not known")

    def _latent(self) -> Tensor:
        channels = self._config["in_channels"]
        if isinstance(self._entry, nn.Linear):
            return self._batch_of(self._tokens, channels)
        height, width = (self._side * size for size in _patch(self._config)[-2:])
        if isinstance(self._entry, nn.Conv3d):
            return self._batch_of(channels, self._entry.stride[0], height, width)
        if "sample_frames" in self._config:  # CogVideoX, whose convolution takes a frame at a time
            return self._batch_of(1, channels, height, width)
        return self._batch_of(channels, height, width)

    def _prompt_tokens(self) -> int:
        is_unet = "down_block_types" in self._config
        return self._config.get("max_text_seq_length") or (_CLIP_TOKENS if is_unet else _T5_TOKENS)

    def _prompt(self) -> Tensor:
        width = _setting(self._config, *_TEXT_WIDTHS)
        if not isinstance(width, int):
            raise ValueError(f"the inputs of {type(self._model).__name__} are not known")
        return self._batch_of(self._prompt_tokens(), width)

    def _size_and_pooled_prompt(self) -> dict[str, Tensor]:
        """SDXL's further inputs, with six numbers for the size and the crop."""
        width = self._config["projection_class_embeddings_input_dim"]
        pooled = self._batch_of(width - 6 * self._config["addition_time_embed_dim"])
        return {"text_embeds": pooled, "time_ids": self._batch_of(6)}

    def _control_image(self) -> Tensor:
        halvings = len(self._config["conditioning_embedding_out_channels"]) - 1
        side = self._side * 2**halvings
        return self._batch_of(self._config["conditioning_channels"], side, side)
