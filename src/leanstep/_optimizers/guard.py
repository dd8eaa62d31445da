"""The loss scale and the count of skipped steps."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep._backends.transfer import is_capturing, refuse_capture, upload
from leanstep._kernel.plan import Verdict
from leanstep._optimizers.options import Group, number

INITIAL_COUNTERS = {
    "dynamic_scale": 2.0**16,
    "steps_at_scale": 0,
    "skipped_steps": 0,
    "skips_in_a_row": 0,
    "skips_at_lowest_scale": 0,
}
"""Kept in every parameter group, the one place besides `state` that all checkpoint tools save."""

_GROWTH_INTERVAL = 2000
_LOWEST_SCALE, _HIGHEST_SCALE = 1.0, 2.0**24
_WARN_AFTER, _RAISE_AFTER = 10, 100


class LastStep:
    """What the latest step did. Reading a field waits for the device, if there is one."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict

    @property
    def skipped(self) -> bool:
        """Whether it was skipped for an inf or NaN gradient."""
        return self._verdict.skipped is not None and bool(self._verdict.skipped)

    @property
    def grad_norm(self) -> float | None:
        """The gradients' L2 norm, unscaled and before clipping; None if it was not computed."""
        return None if self._verdict.grad_norm is None else float(self._verdict.grad_norm)

    def __repr__(self) -> str:
        return f"LastStep(skipped={self.skipped}, grad_norm={self.grad_norm})"


def read_counters(group: Group) -> list[float]:
    return [number(group[name], name, above=name == "dynamic_scale") for name in INITIAL_COUNTERS]


class Guard:
    """Advances the counters where the step runs, and mirrors them into the groups.

    On a GPU the mirror lags a little, so that no step waits. Numbers in the groups that the guard
    did not write there were loaded or edited, and replace its own.
    """

    def __init__(self) -> None:
        self._counters = torch.zeros(len(INITIAL_COUNTERS), dtype=torch.float64, device="cpu")
        self._published: list[float] | None = None
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None
        self.was_read = False

    def scale(self, groups: Sequence[Group], device: torch.device) -> Tensor | None:
        setting = groups[0]["loss_scale"]
        if setting is None:
            return None
        if setting == "dynamic":
            return self._on(device, groups)[0].to(device)
        return torch.full((), float(setting), dtype=torch.float64, device=device)

    def warn_if_unread(self, groups: Sequence[Group]) -> None:
        """A fixed scale can be applied by hand, but a dynamic one must have been asked for."""
        if not self.was_read and groups[0]["loss_scale"] == "dynamic":
            self.was_read = True
            warnings.warn(
                "loss_scale='dynamic', from the constructor or a checkpoint, divides the gradients "
                "by a scale that the loss never got: use optimizer.scale(loss).backward()",
                RuntimeWarning,
                stacklevel=2,
            )

    def record(self, groups: Sequence[Group], skipped: Tensor) -> None:
        counters = self._on(skipped.device, groups)
        skipped = skipped.to(counters.device)
        scale, steady, total, in_a_row, at_lowest = counters.unbind()
        if groups[0]["loss_scale"] == "dynamic":
            at_lowest = (at_lowest + (scale <= _LOWEST_SCALE)) * skipped
            grows = steady + 1 >= _GROWTH_INTERVAL
            grown = torch.where(grows, (scale * 2).clamp(max=_HIGHEST_SCALE), scale)
            scale = torch.where(skipped, (scale / 2).clamp(min=_LOWEST_SCALE), grown)
            steady = (steady + 1) * ~(skipped | grows)
        updated = [scale, steady, total + skipped, (in_a_row + 1) * skipped, at_lowest]
        counters.copy_(torch.stack(updated))
        if (numbers := self._latest_known()) is not None:
            before = groups[0]["skips_in_a_row"]
            self._publish(groups, numbers)
            _complain(groups[0], before)

    def synchronize(self, groups: Sequence[Group]) -> None:
        """Bring the groups fully up to date."""
        self._publish(groups, self._on(self._counters.device, groups).tolist())
        self._in_flight = None

    def adopt(self, groups: Sequence[Group]) -> None:
        """Take the groups' numbers. In place, since a captured graph may hold the tensor."""
        refuse_capture(self._counters.device, "take up an edited loss scale or skip count")
        self._published, self._in_flight = read_counters(groups[0]), None
        self._counters.copy_(upload(self._published, torch.float64, self._counters.device))

    def _on(self, device: torch.device, groups: Sequence[Group]) -> Tensor:
        """The counters. They stay on the first GPU that asks, since a graph may hold them."""
        if self._counters.is_cpu and device.type != "cpu":
            refuse_capture(device, "set up its loss scale and skip counts")
            self._counters = upload(self._counters.tolist(), torch.float64, device)
        if [groups[0][name] for name in INITIAL_COUNTERS] != self._published:
            self.adopt(groups)
        return self._counters

    def _latest_known(self) -> list[float] | None:
        counters = self._counters
        if counters.is_cpu:
            return counters.tolist()
        if is_capturing(counters.device):
            return None
        with torch.cuda.device(counters.device):
            if self._in_flight is not None and not self._in_flight[1].query():
                return None
            arrived = None if self._in_flight is None else self._in_flight[0].tolist()
            self._in_flight = counters.to("cpu", non_blocking=True), torch.cuda.Event()
            self._in_flight[1].record()
        return arrived

    def _publish(self, groups: Sequence[Group], numbers: list[float]) -> None:
        self._published = numbers
        pairs = zip(INITIAL_COUNTERS.items(), numbers, strict=True)
        counters = {name: type(initial)(value) for (name, initial), value in pairs}
        for group in groups:
            group.update(counters)


def _complain(group: Group, skips_before: int) -> None:
    skips = group["skips_in_a_row"]
    message = f"{skips} steps in a row were skipped for inf or NaN gradients"
    if group["skips_at_lowest_scale"]:
        raise FloatingPointError(
            f"{message}, and the loss scale can fall no further than {_LOWEST_SCALE:g}: the model "
            "itself is producing them"
        )
    if skips >= _RAISE_AFTER:
        raise FloatingPointError(f"{message}: the model has diverged, or a loss scale is too high")
    if skips_before < _WARN_AFTER <= skips:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
