"""What the user is told about an optimizer that was put in place of the script's."""

import inspect
import os
import sys
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanstep._formats.floats import HALVES
from leanstep._ir.state import is_second
from leanstep._launcher.errors import in_users_terms
from leanstep._launcher.stock import (
    Stock,
    as_in_script,
    has_16_bit_weights,
    planned_state_bytes,
    trained_params,
    with_dtype,
)
from leanstep._optimizer.base import Optimizer
from leanstep._options.plain import is_same, plain_value
from leanstep._options.shared import DEFAULTS, TORCH_SWITCHES
from leanstep._printing import printable, size
from leanstep._state.memory import total_bytes
from leanstep._state.params import ParamInfo

_ALWAYS_SHOWN = (
    *("lr", "betas", "eps", "adam_eps", "momentum", "weight_decay"),
    *("moments", "master_bits"),
)
_MOST_VALUES = 3
"""If the groups have more values of an option than this, only their range is shown."""
_WORTH_TELLING = 0.01
"""A format is named only if at least this share of the parameters has it."""
_WORTH_ADVISING = 0.95
"""A setting is advised only if it takes less than this share of the memory."""


def say(line: str, start: str = "") -> None:
    """Print `start` and then the line to stderr, on rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        print(f"{start}leanstep: {printable(in_users_terms(line))}", file=sys.stderr)


class Announcer:
    """Says each line only once, since some scripts have an optimizer for each parameter."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._skipping: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def say(self, line: str, start: str = "") -> None:
        if line not in self._said:
            self._said.add(line)
            say(line, start)

    def tell_choice(
        self,
        optimizer: Optimizer,
        stock: Stock,
        given: Collection[str],
        unused: Sequence[str],
        is_trusted: bool,
    ) -> None:
        """Name the new optimizer, its options, and the one that it replaces.

        Args:
            optimizer: leanstep's optimizer.
            stock: The optimizer that the script asked for.
            given: The options that the user has set. The line says which of them have no effect.
            unused: The script's arguments that leanstep's optimizer lacks.
            is_trusted: Whether the two should take the same steps, but could not be tried.
        """
        ineffective = _options_without_effect(optimizer)
        shown = ", ".join(_shown_options(optimizer, hidden={*ineffective, "fp32_moments"}))
        line = f"{type(optimizer).__name__}({shown}) in place of {stock.name}"
        if unused:
            line += f" and its {', '.join(unused)}"
        if is_trusted:
            line += ", which could not be tried here and is trusted"
        for key, reason in ineffective.items():
            if key in given:
                line += f"; {key} has no effect {reason}"
        self.say(line + _other_formats(optimizer))

    def tell_memory(self, optimizer: Optimizer, stock: Stock, castable: Collection[Tensor]) -> None:
        """`castable` are the weights that autocast has rounded, if they are not cast already."""
        for index, line in enumerate(_memory_lines(optimizer, stock, castable)):
            # Begin on a new line, since a progress bar may be using the current one.
            self.say(line, start="\n" if index == 0 else "")

    def tell_skips(self, optimizer: Optimizer) -> None:
        """Tell of the first step that was skipped, and of the count when the optimizer's run ends.

        The groups have the count without a wait for the device, if perhaps a step late.
        """
        group = optimizer.param_groups[0]
        if not group["skipped_steps"] or optimizer in self._skipping:
            return
        self._skipping.add(optimizer)
        say("a step was skipped, since its gradients held inf or NaN", start="\n")
        # This runs when the optimizer is freed, or else when Python exits.
        weakref.finalize(optimizer, _tell_skip_count, optimizer._step_state, optimizer.param_groups)


def _tell_skip_count(step_state: Any, groups: list[dict[str, Any]]) -> None:
    step_state.synchronize(groups)
    count = groups[0]["skipped_steps"]
    say(f"{count} {'step was' if count == 1 else 'steps were'} skipped for inf or NaN gradients")


def _shown_options(optimizer: Optimizer, hidden: Collection[str]) -> Iterator[str]:
    """The main options and those that are not at their defaults, with the values of the groups."""
    parameters = inspect.signature(type(optimizer).__init__).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()} | dict(DEFAULTS)
    groups = [group for group in optimizer.param_groups if group["params"]]
    for key, fallback in optimizer.defaults.items():
        values = _distinct([group[key] for group in groups] or [fallback])
        if key == "weight_decay":  # nearly every model has a group without decay
            values = [value for value in values if value] or values
        is_default = all(is_same(value, defaults.get(key, value)) for value in values)
        if key not in hidden and (key in _ALWAYS_SHOWN or not is_default):
            yield f"{key}={_listed(values)}"


def _distinct(values: list[Any]) -> list[Any]:
    plain = (x.tolist() if isinstance(x, torch.Tensor) else plain_value(x) for x in values)
    return list({repr(value): value for value in plain}.values())


def _listed(values: list[Any]) -> str:
    if len(values) > _MOST_VALUES and all(type(value) in (int, float) for value in values):
        return f"{min(values)!r} to {max(values)!r}"
    return " or ".join(map(repr, values))


def _other_formats(optimizer: Optimizer) -> str:
    """A remark on the tensors whose first moment does not get the format that was asked for."""
    infos = trained_params(optimizer)
    tensors: Counter[str] = Counter()
    elements: Counter[str] = Counter()
    for info in infos:
        moments = [state for state in info.rule.moments if not is_second(state)]
        if moments and info.param.dtype != torch.float64:
            name = dict(info.layout.state.codecs)[moments[0]].name
            if name != info.config.moments[0]:
                tensors[name] += 1
                elements[name] += info.param.numel()
    total = max(1, sum(info.param.numel() for info in infos))
    remarks = [
        f"; {tensors[name]} of {len(infos)} tensors, with {count / total:.0%} of the parameters, "
        f"get {name} moments"
        for name, count in elements.most_common()
        if count >= _WORTH_TELLING * total
    ]
    return "".join(remarks)


def _options_without_effect(optimizer: Optimizer) -> dict[str, str]:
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


def _memory_lines(
    optimizer: Optimizer, stock: Stock, castable: Collection[Tensor]
) -> Iterator[str]:
    """A line on the memory that training takes, and another if some options would take less.

    Call it after the first step. Until then, the model may still be sharded, and a checkpoint may
    still change the formats.
    """
    infos = trained_params(optimizer)
    memory = optimizer.memory()
    first_group = optimizer.param_groups[0]
    count = sum(info.param.numel() for info in infos)
    if not count:
        return
    ineffective = _options_without_effect(optimizer)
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
