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
    for key, match in counterparts(optimizer.state[weight], probe).items():
        if match is None or match.distance > _TOLERANCE:
            return None
        moments[key] = match.key, float(f"{match.scale:.4g}")  # a factor of 1 must be exactly that
    counts = [key for key, value in probe.state.items() if _is_count(value, len(probe.steps))]
    return StateKeys(moments, next(iter(counts), None))


class Counterpart(NamedTuple):
    distance: float
    key: str
    scale: float


def counterparts(entry: Mapping[str, Any], probe: Probe) -> dict[str, Counterpart | None]:
    """For each moment in our entry, the original's tensor that is nearest to a multiple of it."""
    shape = probe.weights[0].shape
    theirs = {key: x.double() for key, x in probe.state.items() if _is_moment(x, shape)}
    result = {}
    for our_key, moment in entry.items():
        if _is_moment(moment, shape):
            ours = moment.double()
            candidates = []
            for key, other in theirs.items():
                scale = float(ours.norm() / other.norm())
                distance = float((scale * other - ours).norm() / ours.norm())
                candidates.append(Counterpart(distance, key, scale))
            result[our_key] = min(candidates, default=None)
    return result


def _is_moment(value: Any, shape: torch.Size) -> bool:
    is_float = type(value) is Tensor and value.is_floating_point()
    return is_float and value.shape == shape and bool(value.any() and value.isfinite().all())


def _is_count(value: Any, count: int) -> bool:
    is_single = value.numel() == 1 if isinstance(value, Tensor) else type(value) in (int, float)
    return is_single and bool(value == count)
