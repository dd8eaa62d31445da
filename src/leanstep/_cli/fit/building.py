"""Builds a model of transformers or diffusers on the meta device, and runs none of its own code."""

import importlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

_MOST_MODULES = 100_000
_OWN_CODE = "a model's own code is never run"
_USUAL_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModel": "MODEL_MAPPING",
}
"""Each with transformers' table of the configurations that it can build."""


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"that needs {name}, which is not installed") from None


@contextmanager
def offline() -> Iterator[None]:
    """Keep libraries from the Hub. Some fetch kernels when imported, and some models a backbone."""
    with mock.patch.object(library("huggingface_hub.constants"), "HF_HUB_OFFLINE", True):
        yield


def build(settings: dict[str, Any], auto_class: str | None = None) -> nn.Module:
    """The model of a config.json, in fp32. `auto_class` overrides its architecture."""
    with offline(), _on_meta_device():
        if "_class_name" in settings:
            model = _diffusers_model(settings)
        else:
            model = _transformers_model(settings, auto_class)
            _untie_as_saved(model, settings)
    return nn.Module.float(model)


@contextmanager
def _on_meta_device() -> Iterator[None]:
    """Inside, modules take no memory for their weights, and too many of them are refused."""
    count = itertools.count()

    def on_module(*_: object) -> None:
        if next(count) > _MOST_MODULES:
            raise ValueError(f"it has more than {_MOST_MODULES:,} modules")

    with torch.device("meta"), register_module_module_registration_hook(on_module):
        yield


def _diffusers_model(settings: dict[str, Any]) -> nn.Module:
    diffusers = library("diffusers")
    model_class = _model_class(diffusers, settings["_class_name"], diffusers.ModelMixin)
    return model_class.from_config(settings)  # type: ignore[no-any-return]


def _model_class(package: Any, name: object, base: type) -> Any:
    found = getattr(package, str(name), None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{package.__name__} has no model named {name!r}; {_OWN_CODE}")
    return found


def _transformers_model(settings: dict[str, Any], auto_class: str | None) -> nn.Module:
    transformers = library("transformers")
    model_type = settings.get("model_type")
    if model_type is None:
        raise ValueError("its config.json has no model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no model_type {model_type!r}; {_OWN_CODE}")
    with tempfile.TemporaryDirectory() as folder:  # reading a file applies transformers' upgrades
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)

    names = config.architectures or []
    classes = [_model_class(transformers, name, transformers.PreTrainedModel) for name in names]
    if auto_class is not None:
        return _from_config(getattr(transformers, auto_class), config)
    if not classes:
        return _largest_model(transformers, config)
    if not isinstance(config, classes[0].config_class):
        raise ValueError(f"its architecture {names[0]} is not of its model_type {model_type!r}")
    return classes[0](config)  # type: ignore[no-any-return]


def _untie_as_saved(model: Any, settings: dict[str, Any]) -> None:
    """Give the head a weight of its own, if the model's file has one.

    transformers builds T5 1.1 and its relatives tied, and unties them when it loads their weights.
    When it saves them again, only `scale_decoder_outputs` tells of that.
    """
    is_untied = False in (
        settings.get("tie_word_embeddings"),
        settings.get("scale_decoder_outputs"),
    )
    if is_untied and getattr(model.config, "tie_word_embeddings", False):
        head = model.get_output_embeddings()
        if isinstance(head, nn.Linear):
            head.weight = nn.Parameter(torch.empty_like(head.weight))


def _from_config(auto_class: Any, config: Any) -> nn.Module:
    return auto_class.from_config(config, trust_remote_code=False)  # type: ignore[no-any-return]


def _largest_model(transformers: Any, config: Any) -> nn.Module:
    """The largest of the usual models for a configuration that names no architecture."""
    models = []
    for name, table in _USUAL_CLASSES.items():
        if type(config) in getattr(transformers, table):
            models.append(_from_config(getattr(transformers, name), config))
    if not models:
        raise ValueError("its config.json must name its architectures")
    # A head that is tied to the table adds no weights, but a model that has one is what trains.
    largest = max(models, key=lambda model: sum(x.numel() for x in model.state_dict().values()))
    used = {type(getattr(module, "config", None)) for module in largest.modules()}
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if hasattr(part, "hidden_size") and type(part) not in used:
            raise ValueError(
                f"{type(largest).__name__} would leave out its {name}, so its config.json must "
                "name its architectures"
            )
    return largest
