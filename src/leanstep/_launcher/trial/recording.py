"""Steps a scratch optimizer of the original class, and records what it does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._launcher.trial.scratch import (
    Original,
    Scratch,
    Untriable,
    first_weights,
    marks_of,
    small_twin,
)
from leanstep._printing import first_sentence
from leanstep._step.settings import Group
from leanstep._torch.devices import CPU


class TrialStep(NamedTuple):
    gradient_size: float
    rate_factor: float | None
    """A multiple of the raised rate, or None for the script's own rate."""


# The gradients begin far below any eps, since an average never forgets a large one in so few steps.
# Their later drops show the betas and AMSGrad's maximum. The rate changes as under a scheduler.
STEPS = (
    *(TrialStep(size, None) for size in (1e-9, 3e-8, 1e-6, 1e-4, 1e-2, 1.0)),
    *(TrialStep(0.7, 1.0), TrialStep(1.5, 1.0), TrialStep(0.01, 0.5)),
    *(TrialStep(0.1, 0.5), TrialStep(0.01, 0.8), TrialStep(30.0, 0.8)),
)
ONE_STEP = (TrialStep(1.0, 1.0),)
_RAISED_RATE = 2e-3
"""The least rate of the later steps. At a fine-tuning rate, fp32 would round the decay away."""


@cache
def gradient(shape: torch.Size, number: int, size: float) -> Tensor:
    """The gradient of a step. It has a part that all steps share, as real ones do."""
    generator = torch.Generator(CPU)
    shared, noise = (
        torch.randn(shape, generator=generator.manual_seed(seed), dtype=torch.float32, device=CPU)
        for seed in (0, number + 1)
    )
    return size * (0.3 * shared + noise)


class _NotingGroup(dict[str, Any]):
    """A group that notes which of its keys are read, and which are written."""

    def __init__(self, group: Group, read: set[str]) -> None:
        super().__init__(group)
        self._read = read
        self.written: set[str] = set()

    def __setitem__(self, key: str, value: Any) -> None:
        self.written.add(key)
        super().__setitem__(key, value)

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self._read.add(str(key))
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self._read.update(self.keys())
        return super().__iter__()

    def items(self) -> Any:
        self._read.update(self.keys())
        return super().items()


@dataclass(eq=False)
class Probe:
    """What the original did to the twin of one parameter."""

    param: Tensor
    group: Group
    """The parameter's group in `Original.groups`."""
    steps: Sequence[TrialStep]
    rates: list[Any] = field(default_factory=list)
    """The group's ``lr`` at each step."""
    weights: list[Tensor] = field(default_factory=list)
    """The twin before the first step, and after each."""
    state: dict[str, Any] = field(default_factory=dict)
    """The twin's state after the last step."""


@dataclass
class Recording:
    probes: list[Probe]
    read_keys: set[str]
    """The keys of the groups that the steps read but did not change, which are the options."""
    steps_without_gradient: bool
    """Whether it takes a missing gradient for zeros. torch's optimizers leave that weight alone."""


def record(
    original: Original,
    params: Sequence[Tensor],
    steps: Sequence[TrialStep],
    edits: Mapping[str, Any] | None = None,
) -> Recording:
    """Step the twins of these of the script's parameters, or raise `Untriable`.

    The `edits` are made in every group before the first step, as a scheduler might make them.
    """
    try:
        return _record(original, params, steps, dict(edits or {}))
    except Untriable:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {first_sentence(error)}"
        raise Untriable(f"on small fp32 tensors it raises {reason}") from error


def _record(
    original: Original, params: Sequence[Tensor], steps: Sequence[TrialStep], edits: Group
) -> Recording:
    scratch = Scratch(original.call, small_twin)
    _refuse_other_layout(original, scratch)
    optimizer = scratch.optimizer
    group_of = {id(param): group for group in original.groups for param in group["params"]}
    if edits:
        group_of = {id(param): group_of[id(param)] | edits for param in params}
        for group in optimizer.param_groups:
            group.update(edits)
    probes = [Probe(param, group_of[id(param)], steps) for param in params]
    twins = list(map(scratch.twin, params))
    read_keys: set[str] = set()
    groups = keep_only(optimizer, twins, read_keys)
    before = [dict(dict.items(group)) for group in groups]
    rates = [_Rates(group, before) for group in before]
    number_of = {id(twin): n for n, group in enumerate(before) for twin in group["params"]}

    if hasattr(optimizer, "train"):  # a schedule-free rule
        optimizer.train()
    for probe, twin in zip(probes, twins, strict=True):
        probe.weights.append(first_weights(twin.shape))
    for number, step in enumerate(steps):
        for group, group_rates in zip(groups, rates, strict=True):
            group_rates.apply(group, step)
        for twin in twins:
            twin.grad = gradient(twin.shape, number, step.gradient_size).to(twin, copy=True)
        optimizer.step()
        for probe, twin in zip(probes, twins, strict=True):
            probe.rates.append(rates[number_of[id(twin)]].at(step))
            probe.weights.append(twin.detach().to(CPU, copy=True))
    for probe, twin in zip(probes, twins, strict=True):
        state = optimizer.state.get(twin, {})
        probe.state = {key: _copied(value) for key, value in state.items()}

    written = {key for group in groups for key in group.written} - {"lr"}
    options = read_keys - written - {"params", "param_names"}
    return Recording(probes, options, steps is STEPS and _moves_without_gradients(optimizer, twins))


def _copied(value: Any) -> Any:
    return value.detach().to(CPU, copy=True) if type(value) is Tensor else value


def _refuse_other_layout(original: Original, scratch: Scratch) -> None:
    """Raise if the class has sorted the small twins otherwise than the script's parameters."""

    def layout(groups: list[Group]) -> list[set[int]]:
        return [set(map(id, group["params"])) for group in groups]

    groups = [{"params": scratch.real(group["params"])} for group in scratch.optimizer.param_groups]
    if layout(groups) != layout(original.groups) or marks_of(scratch) != original.marks:
        raise Untriable("it treats tensors by their sizes, which small ones cannot show")


def keep_only(optimizer: Any, twins: list[Tensor], read_keys: set[str]) -> list[_NotingGroup]:
    """Take all other parameters out of the optimizer, and make its groups note what is read."""
    wanted = set(map(id, twins))
    groups = []
    for group in optimizer.param_groups:
        is_kept = [id(param) in wanted for param in group["params"]]
        if any(is_kept):
            lists = {
                key: [item for item, keep in zip(group[key], is_kept, strict=True) if keep]
                for key in ("params", "param_names")
                if key in group
            }
            groups.append(_NotingGroup(group | lists, read_keys))
    optimizer.param_groups[:] = groups
    return groups


class _Rates:
    """The learning rates of one group in a trial. All groups are raised by the same factor."""

    def __init__(self, group: Group, groups: list[Group]) -> None:
        self._own = None if group.get("lr") is None else float(group["lr"])
        largest = max(float(other.get("lr") or 0) for other in groups) or _RAISED_RATE
        if self._own == 0:  # a warm-up may begin so, but a rate of zero would show nothing
            self._own = largest
        self._factor = max(1, _RAISED_RATE / largest)

    def at(self, step: TrialStep) -> float | None:
        if self._own is None or step.rate_factor is None:
            return self._own
        return self._own * self._factor * step.rate_factor

    def apply(self, group: Group, step: TrialStep) -> None:
        rate = self.at(step)
        if rate is None:
            return
        held = dict.get(group, "lr")
        if isinstance(held, Tensor):
            held.fill_(rate)
        else:
            group["lr"] = rate


def _moves_without_gradients(optimizer: Any, twins: list[Tensor]) -> bool:
    before = twins[0].clone()
    for twin in twins:
        twin.grad = None
    try:
        optimizer.step()
    except Exception:  # then the script never steps without gradients
        return False
    return not torch.equal(twins[0], before)
