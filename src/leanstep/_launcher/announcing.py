"""What the user is told about an optimizer that was put in place of the script's."""

import inspect
import os
import sys
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._ir.state import is_second
from leanstep._launcher.advice import memory_lines, options_without_effect
from leanstep._launcher.errors import in_users_terms
from leanstep._launcher.stock import (
    Stock,
    trained_params,
)
from leanstep._optimizer.base import Optimizer
from leanstep._options.plain import is_same, plain_value
from leanstep._options.shared import DEFAULTS
from leanstep._printing import printable

_ALWAYS_SHOWN = (
    *("lr", "betas", "eps", "adam_eps", "momentum", "weight_decay"),
    *("moments", "master_bits"),
)
_MOST_VALUES = 3
"""If the groups have more values of an option than this, only their range is shown."""
_WORTH_TELLING = 0.01
"""A format is named only if at least this share of the parameters has it."""


def say(line: str, start: str = "") -> None:
    """Print `start` and then the line to stderr, on rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        print(f"{start}leanstep: {printable(in_users_terms(line))}", file=sys.stderr)


class Announcer:
    """Says each line only once, since some scripts have an optimizer for each parameter."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._earlier_skips: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each optimizer that has skipped no step in this run, the count that it began with."""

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
        ineffective = options_without_effect(optimizer)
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
        for index, line in enumerate(memory_lines(optimizer, stock, castable)):
            # Begin on a new line, since a progress bar may be using the current one.
            self.say(line, start="\n" if index == 0 else "")

    def count_skips_from_here(self, optimizer: Optimizer) -> None:
        """Call it before the first step, since a checkpoint brings the count of earlier runs."""
        self._earlier_skips[optimizer] = optimizer.param_groups[0]["skipped_steps"]

    def tell_skips(self, optimizer: Optimizer) -> None:
        """Tell of the first step that was skipped, and of the count when the optimizer's run ends.

        The groups have the count without a wait for the device, if perhaps a step late.
        """
        groups = optimizer.param_groups
        earlier = self._earlier_skips.get(optimizer)
        if earlier is None or groups[0]["skipped_steps"] <= earlier:
            return
        del self._earlier_skips[optimizer]
        say("a step was skipped, since its gradients held inf or NaN", start="\n")
        # This runs when the optimizer is freed, or else when Python exits.
        weakref.finalize(optimizer, _tell_skip_count, optimizer._step_state, groups, earlier)


def _tell_skip_count(step_state: Any, groups: list[dict[str, Any]], earlier: int) -> None:
    step_state.synchronize(groups)
    count = groups[0]["skipped_steps"] - earlier
    say(f"{count} {'step was' if count == 1 else 'steps were'} skipped for inf or NaN gradients")


def _shown_options(optimizer: Optimizer, hidden: Collection[str]) -> Iterator[str]:
    """The main options and those that are not at their defaults, with the values of the groups."""
    parameters = inspect.signature(type(optimizer).__init__).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()} | dict(DEFAULTS)
    groups = [group for group in optimizer.param_groups if group["params"]]
    for key, fallback in optimizer.defaults.items():
        values = _distinct([group[key] for group in groups if _reads(group, key)])
        if groups and not values:
            continue
        values = values or [fallback]
        if key == "weight_decay":  # nearly every model has a group without decay
            values = [value for value in values if value] or values
        is_default = all(is_same(value, defaults.get(key, value)) for value in values)
        if key not in hidden and (key in _ALWAYS_SHOWN or not is_default):
            yield f"{key}={_listed(values)}"


def _reads(group: dict[str, Any], key: str) -> bool:
    """Whether an option matters to a group. Those of Muon have the options of two rules."""
    if "adam_eps" not in group or key in (*DEFAULTS, "lr", "weight_decay", "algorithm", "maximize"):
        return True
    is_adamw: bool = group["algorithm"] == "adamw"
    return is_adamw == (key in ("betas", "adam_eps", "eps_hat"))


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
