"""What a replaced optimizer's memory comes to, and which options would change that."""

import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from leanstep._formats.floats import HALVES
from leanstep._launcher.stock import (
    Stock,
    as_in_script,
    has_16_bit_weights,
    planned_state_bytes,
    trained_params,
    with_dtype,
)
from leanstep._optimizer.base import Optimizer
from leanstep._options.shared import TORCH_SWITCHES
from leanstep._printing import size
from leanstep._state.memory import total_bytes
from leanstep._state.params import ParamInfo

_WORTH_ADVISING = 0.95
"""A setting is advised only if it takes less than this share of the memory."""


def options_without_effect(optimizer: Optimizer) -> dict[str, str]:
    """The options that change nothing for these weights, each with the reason."""
    infos = trained_params(optimizer)
    groups = optimizer.param_groups
    reasons = dict.fromkeys(TORCH_SWITCHES, "here")
    if not (has_16_bit_weights(infos) or optimizer._casting.is_started):
        reasons["master_bits"] = "on weights wider than 16 bits"
    if not any(info.rule.moments for info in infos):
        reasons["moments"] = "on a rule that keeps none"
    if all(info.param.is_cpu for info in infos):
        for key in ("offload", "offload_gradients"):
            reasons[key] = "on weights in the host's memory"
    if not any(group.get("weight_decay") for group in groups):
        reasons["cautious_decay"] = "without weight decay"
    if all(group["ema_decay"] is None for group in groups):
        reasons["ema_format"] = "without ema_decay"
    return reasons


def memory_lines(optimizer: Optimizer, stock: Stock, castable: Collection[Tensor]) -> Iterator[str]:
    """A line on the memory that training takes, and another if some options would take less.

    Call it after the first step. Until then, the model may still be sharded, and a checkpoint may
    still change the formats.
    """
    infos = trained_params(optimizer)
    memory = Optimizer.memory(optimizer)  # the script may have an attribute of that name
    first_group = optimizer.param_groups[0]
    count = sum(info.param.numel() for info in infos)
    if not count:
        return
    ineffective = options_without_effect(optimizer)
    can_offload = "offload" not in ineffective

    # All of these figures are bytes for each parameter.
    weights = total_bytes(info.param for info in infos) / count
    gradients = 0 if first_group["step_in_backward"] else sum(map(_gradient_bytes, infos)) / count
    state = memory.bytes_per_parameter
    total = weights + gradients + state
    scripts = as_in_script(optimizer)
    stock_bytes = 2 * total_bytes(info.param for info in scripts)
    stock_total = (stock_bytes + sum(map(stock.state_bytes, scripts))) / count
    on_host = memory.host / max(1, memory.parameters)
    if first_group["offload_gradients"]:
        on_host += gradients

    host_part = f", of which {on_host:.2f} on the host" if on_host and can_offload else ""
    formats = [key for key in ("moments", "master_bits") if key not in ineffective]
    details = [f"{key}={first_group[key]!r}" for key in formats]
    details.append(size(memory.total))
    yield (
        f"{total:.2f} bytes a parameter{host_part}, "
        f"where the script's own choice takes {stock_total:.2f}: "
        f"weights {weights:.3g}, gradients {gradients:.3g}, state {state:.2f} "
        f"({', '.join(details)} in this process)"
    )
    advice = list(_advice(optimizer, infos, total, can_offload, castable))
    if advice:
        yield f"to take less: {'; '.join(advice)}"


def _gradient_bytes(info: ParamInfo) -> int:
    dtype = info.config.accum_dtype or info.param.dtype
    return info.param.numel() * dtype.itemsize


def _advice(
    optimizer: Optimizer,
    infos: list[ParamInfo],
    total: float,
    can_offload: bool,
    castable: Collection[Tensor],
) -> Iterator[str]:
    """Ways to take less memory than now, which is `total` bytes for each parameter."""
    lean_flags = "--set moments=int8 --set master_bits=24"
    lean_total = _lean_bytes_per_parameter(infos)
    if lean_total < _WORTH_ADVISING * total:
        has_masters = any(info.param.dtype in HALVES for info in infos)
        flags = lean_flags if has_masters else "--set moments=int8"
        yield f"{flags} gives {lean_total:.2f}"

    if castable:
        cast = [with_dtype(x, torch.bfloat16) if x.param in castable else x for x in infos]
        cast_total = _lean_bytes_per_parameter(cast)
        if cast_total < _WORTH_ADVISING * min(lean_total, total):
            flags = f"--weights bf16 {lean_flags}"
            yield f"{flags} gives {cast_total:.2f}, and spares autocast's copies"
    elif not optimizer._casting.weights and any(x.param.dtype == torch.float32 for x in infos):
        bf16_total = _lean_bytes_per_parameter([with_dtype(x, torch.bfloat16) for x in infos])
        if bf16_total < _WORTH_ADVISING * min(lean_total, total):
            hint = " (TRL's --dtype bfloat16)" if _is_trls_command() else ""
            yield f"bf16 weights{hint} with {lean_flags} give {bf16_total:.2f}"

    if can_offload:
        first_group = optimizer.param_groups[0]
        unset = [key for key in ("offload", "offload_gradients") if not first_group[key]]
        if unset:
            flags = " ".join(f"--set {key}=true" for key in unset)
            yield f"{flags} moves bytes to the host"


def _is_trls_command() -> bool:
    """Whether the program is one of TRL's own. Other trainers import TRL, but lack its flags."""
    program = Path(sys.argv[0])
    return program.name == "trl" or program.parent.parts[-2:] == ("trl", "scripts")


def _lean_bytes_per_parameter(infos: list[ParamInfo]) -> float:
    """What weights, gradients and state would take with int8 moments and 24-bit master weights."""
    weights_and_gradients = 2 * total_bytes(info.param for info in infos)
    state = planned_state_bytes(infos, "int8", 24)
    return (weights_and_gradients + state) / sum(info.param.numel() for info in infos)
