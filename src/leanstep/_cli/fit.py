"""``leanstep fit``."""

import argparse
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from leanstep._offload import transfers
from leanstep._optimizer.groups import create_optimizer, find_blocks
from leanstep._printing import Refusal, first_sentence, printable, table

_UNITS = {"": 10**9, "m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_MOST_LAYERS = 1000
_LEAN = {"moments": "int8", "master_bits": 24}
_SETTINGS: list[tuple[torch.dtype, dict[str, Any]]] = [
    (torch.float32, {}),
    (torch.float32, {"moments": "int8"}),
    (torch.bfloat16, _LEAN),
    (torch.bfloat16, {"moments": "int8", "master_bits": 16}),
    (torch.bfloat16, _LEAN | {"offload": True}),
    (torch.bfloat16, _LEAN | {"offload": True, "offload_gradients": True}),
]
"""From the fastest and most exact to the smallest. All keep accumulation and a clip."""
_FOR_ACTIVATIONS = 0.1
"""The least share of the memory that a recommended setting leaves."""


def memory_size(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([mgt]i?)b?)?", text.strip().lower())
    if not (found and float(found[1])):
        raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 80GiB, not {text!r}")
    return float(found[1]) * _UNITS[found[2] or ""]


def fit(source: str, memory: float, ranks: int, name: str) -> None:
    model = _empty_model(source)
    rows, chosen = [["weights", "options", "device GB", "host GB", "left GB"]], None
    for dtype, options in _SETTINGS:
        try:
            device, host = _bytes(model.to(dtype), name, options, ranks)
        except ValueError as error:
            raise Refusal(f"--optimizer: {error}") from None
        flags = " ".join(f"--set {key}={str(value).lower()}" for key, value in options.items())
        weights = "fp32" if dtype == torch.float32 else "bf16"
        left = f"{(memory - device) / 1e9:.1f}" if device <= memory else "too big"
        rows.append([weights, flags or "none", f"{device / 1e9:.1f}", f"{host / 1e9:.1f}", left])
        if not chosen and memory - device >= _FOR_ACTIVATIONS * memory:
            words = ["leanstep run", f"--optimizer {name}" * (name != "adamw"), flags, "SCRIPT"]
            chosen = f"With {weights} weights: {' '.join(filter(None, words))}"
    count = sum(param.numel() for param in model.parameters())
    each = f" on each of {ranks} ranks of FSDP2" * (ranks > 1)
    print(
        printable(
            f"{source}: {count:,} parameters, all trained by {name}, in {memory / 1e9:.1f} GB{each}"
        )
    )
    print(table(rows, text_columns=2))
    print("What is left must hold the activations. Every row allows accumulation and a clip.")
    print(chosen or "No setting leaves a tenth of the memory; add ranks, or train an adapter.")


def _empty_model(source: str) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise Refusal("fit needs transformers, to read the configuration") from None
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(config.get_text_config(), "num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"it has more than {_MOST_LAYERS:,} layers")
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        build = next(filter(None, named), transformers.AutoModelForCausalLM.from_config)
        with torch.device("meta"):
            return build(config)  # type: ignore[no-any-return]
    except Exception as error:  # a configuration can raise nearly anything
        raise Refusal(f"cannot build the model of {source}: {first_sentence(error)}") from None


def _bytes(model: nn.Module, name: str, options: dict[str, Any], ranks: int) -> tuple[float, float]:
    """On each rank's device, and on the host for each rank."""
    state, sizes = create_optimizer(model, name, **options).memory(), [*_sizes(model)]
    device, host = (sum(sizes) + state.device) / ranks, state.host / ranks
    gradients = sum(sizes) / ranks
    if options.get("offload_gradients"):
        host += gradients
        staged = max(max(sizes) / ranks, min(transfers.WAITING_GRADIENT_BYTES, gradients))
        device += staged + min(transfers.ring_bytes_for_gradients(), host)
    else:
        device += gradients + min(transfers.BUFFER_BYTES, host)
    if ranks > 1:  # FSDP2 gathers two blocks and what lies outside all blocks, with their gradients
        blocks = [sum(_sizes(block)) for block in find_blocks(model)]
        device += 2 * (2 * max(blocks, default=0) + max(0, sum(sizes) - sum(blocks)))
    return device, host


def _sizes(module: nn.Module) -> Iterator[int]:
    return (param.nbytes for param in module.parameters())
