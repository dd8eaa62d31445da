"""What ``leanstep run`` tells the user about an optimizer that it has put in place."""

import inspect
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from leanstep._formats.floats import HALVES
from leanstep._launcher.stock import Stock, state_bytes, trained
from leanstep._optimizer.base import Optimizer
from leanstep._options.plain import is_same
from leanstep._options.shared import DEFAULTS, TORCH_SWITCHES
from leanstep._printing import printable, size
from leanstep._state.params import ParamInfo

_ALWAYS = ("lr", "betas", "eps", "adam_eps", "momentum", "weight_decay", "moments", "master_bits")


def say(line: str, start: str = "") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"{start}leanstep: {printable(line)}", file=sys.stderr)


def choice_line(optimizer: Optimizer, stock: Stock, given: Collection[str]) -> str:
    own = inspect.signature(type(optimizer).__init__).parameters
    defaults = {key: parameter.default for key, parameter in own.items()} | dict(DEFAULTS)
    idle, groups = _without_effect(optimizer), optimizer.param_groups
    values = optimizer.defaults | {"weight_decay": max(x.get("weight_decay", 0) for x in groups)}
    listed = ", ".join(
        f"{key}={value!r}"
        for key, value in values.items()
        if key not in idle and (key in _ALWAYS or not is_same(value, defaults.get(key, value)))
    )
    notes = "".join(f"; {key} has no effect {idle[key]}" for key in idle if key in given)
    return f"{type(optimizer).__name__}({listed}) in place of {stock.name}{notes}"


def _without_effect(optimizer: Optimizer) -> dict[str, str]:
    """The options that change nothing for these weights, each with the reason."""
    infos, groups = trained(optimizer), optimizer.param_groups
    idle = dict.fromkeys(TORCH_SWITCHES, "here")
    if not any(info.param.dtype.to_real() in HALVES for info in infos):
        idle["master_bits"] = "on weights wider than 16 bits"
    if not any(info.rule.moments for info in infos):
        idle["moments"] = "on a rule that keeps none"
    if all(info.param.is_cpu for info in infos):
        idle |= dict.fromkeys(("offload", "offload_gradients"), "on weights in the host's memory")
    if not any(group.get("weight_decay") for group in groups):
        idle["cautious_decay"] = "without weight decay"
    if all(group["ema_decay"] is None for group in groups):
        idle["ema_format"] = "without ema_decay"
    return idle


def memory_lines(optimizer: Optimizer, stock: Stock) -> Iterator[str]:
    """After a step, since sharding and a checkpoint's formats may come between."""
    infos, memory, first = trained(optimizer), optimizer.memory(), optimizer.param_groups[0]
    if not (count := sum(info.param.numel() for info in infos)):
        return
    weights = sum(info.param.numel() * info.param.itemsize for info in infos) / count
    gradients = 0 if first["step_in_backward"] else sum(map(_gradient_bytes, infos)) / count
    idle, state = _without_effect(optimizer), memory.bytes_per_parameter
    total, theirs = (
        weights + gradients + state,
        2 * weights + sum(map(stock.state_bytes, infos)) / count,
    )
    formats = ", ".join(f"{x}={first[x]!r}" for x in ("moments", "master_bits") if x not in idle)
    on_host = memory.host / max(1, memory.parameters) + gradients * first["offload_gradients"]
    place = f", of which {on_host:.2f} on the host" if on_host and "offload" not in idle else ""
    yield (
        f"{total:.2f} bytes a parameter{place}, where the script's own choice takes {theirs:.2f}: "
        f"weights {weights:.3g}, gradients {gradients:.3g}, state {state:.2f} "
        f"({', '.join(filter(None, (formats, size(memory.total))))} in this process)"
    )
    if advice := list(_advice(optimizer, infos, total, "offload" not in idle)):
        yield f"to take less: {'; '.join(advice)}"


def _gradient_bytes(info: ParamInfo) -> int:
    return info.param.numel() * (info.config.accum_dtype or info.param.dtype).itemsize


def _advice(
    optimizer: Optimizer, infos: list[ParamInfo], total: float, is_on_device: bool
) -> Iterator[str]:
    def total_with(own: list[ParamInfo]) -> float:
        weights = sum(info.param.numel() * info.param.itemsize for info in own)
        return (2 * weights + state_bytes(own, "int8", 24)) / sum(x.param.numel() for x in own)

    first: dict[str, Any] = optimizer.param_groups[0]
    has_halves = any(info.param.dtype in HALVES for info in infos)
    if (lean := total_with(infos)) < 0.95 * total:
        yield f"--set moments=int8{' --set master_bits=24' * has_halves} gives {lean:.2f}"
    if any(info.param.dtype == torch.float32 for info in infos):
        halved = [
            replace(x, param=torch.empty(x.param.shape, dtype=torch.bfloat16, device="meta"))
            for x in infos
        ]
        flag = " (TRL's --dtype bfloat16)" if "trl" in sys.modules else ""
        if (narrow := total_with(halved)) < 0.95 * min(lean, total):
            lean_flags = "--set moments=int8 --set master_bits=24"
            yield f"bf16 weights{flag} with {lean_flags} give {narrow:.2f}"
    if is_on_device and (left := [x for x in ("offload", "offload_gradients") if not first[x]]):
        yield f"{' '.join(f'--set {x}=true' for x in left)} moves bytes to the host"
