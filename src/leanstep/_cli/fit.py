"""``leanstep fit``: tells which options fit a model's training into a device's memory."""

import argparse
import re
from typing import Any

import torch
from torch import nn

from leanstep._offload import transfers
from leanstep._optimizer.groups import create_optimizer, find_blocks
from leanstep._printing import Refusal, first_sentence, printable, table
from leanstep._state.memory import total_bytes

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
"""The weights' dtype and the options of each row, from the fastest and most exact to the smallest.

All of them allow gradient accumulation and clipping.
"""
_FOR_ACTIVATIONS = 0.1
"""A setting is recommended only if it leaves this share of the memory for activations."""


def memory_size(text: str) -> float:
    """Parse a size such as "24GB" or "80GiB" into bytes. A bare number means gigabytes."""
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([mgt]i?)b?)?", text.strip().lower())
    if not (found and float(found[1])):
        raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 80GiB, not {text!r}")
    return float(found[1]) * _UNITS[found[2] or ""]


def fit(source: str, memory: float, ranks: int, name: str) -> None:
    """Print the memory that each setting takes, and recommend the first that leaves enough room.

    Args:
        source: A Hugging Face folder or model name.
        memory: The bytes of each device.
        ranks: The number of ranks that FSDP2 shards the model over.
        name: The optimizer's name.
    """
    model = _empty_model(source)
    rows = [["weights", "options", "device GB", "host GB", "left GB"]]
    recommendation = None
    for dtype, options in _SETTINGS:
        try:
            device, host = _bytes_per_rank(model.to(dtype), name, options, ranks)
        except ValueError as error:
            raise Refusal(f"--optimizer: {error}") from None
        flags = " ".join(f"--set {key}={str(value).lower()}" for key, value in options.items())
        weights = "fp32" if dtype == torch.float32 else "bf16"
        left = f"{(memory - device) / 1e9:.1f}" if device <= memory else "too big"
        rows.append([weights, flags or "none", f"{device / 1e9:.1f}", f"{host / 1e9:.1f}", left])
        if recommendation is None and memory - device >= _FOR_ACTIVATIONS * memory:
            recommendation = f"With {weights} weights: {_run_command(name, flags)}"

    count = sum(param.numel() for param in model.parameters())
    title = f"{source}: {count:,} parameters, all trained by {name}, in {memory / 1e9:.1f} GB"
    if ranks > 1:
        title += f" on each of {ranks} ranks of FSDP2"
    print(printable(title))
    print(table(rows, text_columns=2))
    print("What is left must hold the activations. Every row allows accumulation and a clip.")
    if recommendation is None:
        print("No setting leaves a tenth of the memory; add ranks, or train an adapter.")
    else:
        print(recommendation)


def _run_command(name: str, flags: str) -> str:
    """The ``leanstep run`` command line for this optimizer and these ``--set`` flags."""
    words = ["leanstep run"]
    if name != "adamw":
        words.append(f"--optimizer {name}")
    if flags:
        words.append(flags)
    words.append("SCRIPT")
    return " ".join(words)


def _empty_model(source: str) -> nn.Module:
    """Build the model from its configuration on the meta device, so that no weights are loaded."""
    try:
        import transformers
    except ImportError:
        raise Refusal("fit needs transformers, to read the configuration") from None
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(config.get_text_config(), "num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"it has more than {_MOST_LAYERS:,} layers")
        # Take the first architecture that transformers has, or else a causal language model.
        architectures = (getattr(transformers, name, None) for name in config.architectures or ())
        build = next(filter(None, architectures), transformers.AutoModelForCausalLM.from_config)
        with torch.device("meta"):
            return build(config)  # type: ignore[no-any-return]
    except Exception as error:  # a configuration can raise nearly anything
        raise Refusal(f"cannot build the model of {source}: {first_sentence(error)}") from None


def _bytes_per_rank(
    model: nn.Module, name: str, options: dict[str, Any], ranks: int
) -> tuple[float, float]:
    """The bytes that each rank takes on its device and on the host, not counting activations."""
    state = create_optimizer(model, name, **options).memory()
    weights = total_bytes(model.parameters())
    gradients = weights / ranks
    device = (weights + state.device) / ranks
    host = state.host / ranks
    # An offload also takes buffers on the device, which are never larger than what it moves.
    if options.get("offload_gradients"):
        host += gradients
        largest_gradient = max(param.nbytes for param in model.parameters()) / ranks
        waiting = max(largest_gradient, min(transfers.WAITING_GRADIENT_BYTES, gradients))
        device += waiting + min(transfers.ring_bytes_for_gradients(), host)
    else:
        device += gradients + min(transfers.BUFFER_BYTES, host)
    if ranks > 1:
        # FSDP2 gathers two blocks and all that lies outside the blocks, each with its gradients.
        blocks = [total_bytes(block.parameters()) for block in find_blocks(model)]
        outside_blocks = max(0, weights - sum(blocks))
        gathered = 2 * max(blocks, default=0) + outside_blocks
        device += 2 * gathered
    return device, host
