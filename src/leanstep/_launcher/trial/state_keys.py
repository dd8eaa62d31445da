"""Finds what a class calls its moments, so that the checkpoints of its earlier runs load."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._launcher.trial.recording import Probe
from leanstep._optimizer.base import Optimizer
from leanstep._state.params import STEP

_TOLERANCE = 1e-3


class StateKeys(NamedTuple):
    moments: dict[str, tuple[str, float]]
    """For each of our moments, the original's key and the factor that turns its values into ours.

    Copies of Muon, for one, keep a sum of gradients where leanstep keeps their average.
    """
    step: str | None
    """The key of the count of steps, if the original keeps one for each parameter."""

    def translated(self, entry: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """One parameter's state as the original saved it, under our keys."""
        if not any(key in entry for key, _ in self.moments.values()):
            return {}  # the parameter has taken no step
        result = {ours: entry[key].float() * scale for ours, (key, scale) in self.moments.items()}
        count = entry[self.step] if self.step else group.get(STEP)
        if count is not None:
            result[STEP] = torch.tensor(float(count), device="cpu")
        return result


def find_state_keys(probe: Probe, optimizer: Optimizer | None) -> StateKeys | None:
    """Compare the two states after a replay of one probe. None if a moment has no counterpart."""
    if optimizer is None or len(optimizer.param_groups) != 1:
        return None
    weight = optimizer.param_groups[0]["params"][0]
    moments = {}
    for key, ours in optimizer.state[weight].items():
        if not (isinstance(ours, Tensor) and ours.shape == weight.shape):
            continue
        counterpart = _counterpart(ours, probe.state)
        if counterpart is None:
            return None
        moments[key] = counterpart
    counts = [key for key, value in probe.state.items() if _is_count(value, len(probe.steps))]
    return StateKeys(moments, next(iter(counts), None))


def _counterpart(ours: Tensor, state: Mapping[str, Any]) -> tuple[str, float] | None:
    for key, theirs in state.items():
        if not (type(theirs) is Tensor and theirs.shape == ours.shape and theirs.any()):
            continue
        scale = float(ours.norm() / theirs.float().norm())
        if (scale * theirs - ours).norm() <= _TOLERANCE * ours.norm():
            return key, float(f"{scale:.4g}")  # so that a factor of 1 is exactly that
    return None


def _is_count(value: Any, count: int) -> bool:
    is_single = value.numel() == 1 if isinstance(value, Tensor) else type(value) in (int, float)
    return is_single and bool(value == count)
