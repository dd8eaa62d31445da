"""State of the whole step: the loss scale, the counts of skipped steps, and what rules declare."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from leanstep._backends.base import Operands
from leanstep._distributed.partition import Partition
from leanstep._schedule.control import INITIAL_COUNTERS, LOWEST_SCALE
from leanstep._step.settings import Group, Settings
from leanstep._torch.devices import CPU, HostCopy, is_capturing, refuse_capture, upload, upload_into

_WARN_AFTER, _RAISE_AFTER = 10, 100
_NOTHING = Operands({}, {})


class StepState:
    """Keeps the numbers in a tensor where the step runs, and mirrors them into every group.

    Groups are the one place besides `state` that all checkpoint tools save. On a GPU the mirror
    lags a little, so that no step waits. Numbers in the groups that were not written from here
    were loaded or edited, and replace its own. `read` checks and returns those of a group.
    """

    def __init__(
        self, partition: Partition, read: Callable[[Group, Iterable[str]], list[float]]
    ) -> None:
        self._partition, self._read = partition, read
        self._first: dict[str, float] = INITIAL_COUNTERS
        self._mirrored: list[float] | None = None
        self._in_flight: HostCopy | None = None
        self._keep(torch.zeros(len(INITIAL_COUNTERS), dtype=torch.float64, device=CPU))
        self.was_read = False
        self.last_given = INITIAL_COUNTERS["dynamic_scale"]
        """The dynamic scale as it was last loaded or edited."""

    def operands(self, settings: Settings, device: torch.device) -> Operands:
        """The variables of the programs that run once in a step."""
        if not (settings.step.may_skip or settings.step_state):
            return _NOTHING
        if list(first := INITIAL_COUNTERS | settings.step_state) != list(self._first):
            refuse_capture(device, "set up the state of its whole step")
            self.synchronize(settings.groups)
            self._first, self._mirrored = first, None
            self._keep(self._counters.new_zeros(len(first)))
        if self._counters.device != device:
            refuse_capture(device, "set up its loss scale and skip counts")
            self._keep(upload(self._counters.tolist(), torch.float64, device))
        self._adopt_edits(settings.groups)
        return self._operands

    def scale(self, groups: Sequence[Group]) -> Tensor | float | None:
        setting = groups[0]["loss_scale"]
        if setting != "dynamic":
            return None if setting is None else float(setting)
        self._adopt_edits(groups)
        return self._counters[0]

    def warn_if_unread(self, groups: Sequence[Group]) -> None:
        """Only a warning, since a loop may multiply by a scale that it knows."""
        # In a pipeline, only the last stage has a loss.
        if (scale := groups[0]["loss_scale"]) not in (None, 1) and not (
            self.was_read or self._partition.is_partial
        ):
            self.was_read = True
            warnings.warn(
                f"loss_scale={scale!r}, from the constructor or a checkpoint, divides gradients "
                "by a scale that the loss never got: use optimizer.scale(loss).backward()",
                RuntimeWarning,
                stacklevel=2,
            )

    def after_step(self, groups: Sequence[Group]) -> None:
        """Mirror what has arrived of the counters, and complain of too many skipped steps."""
        if (numbers := self._latest_known()) is not None:
            before = groups[0]["skips_in_a_row"]
            self._mirror(groups, numbers)
            _complain(groups[0], before)

    def synchronize(self, groups: Sequence[Group]) -> None:
        """Bring the groups fully up to date."""
        self._adopt_edits(groups)
        self._mirror(groups, self._counters.tolist())
        self._in_flight = None

    def adopt(self, groups: Sequence[Group]) -> None:
        """Take the groups' numbers. In place, since a captured graph may hold the tensor."""
        refuse_capture(self._counters.device, "take up an edited loss scale or skip count")
        self._mirrored, self._in_flight = self._read(groups[0], self._first), None
        upload_into(self._counters, self._mirrored)
        self.last_given = self._mirrored[0]

    def _adopt_edits(self, groups: Sequence[Group]) -> None:
        if [groups[0][name] for name in self._first] != self._mirrored:
            self.adopt(groups)

    def _keep(self, counters: Tensor) -> None:
        views = {name: [x] for name, x in zip(self._first, counters, strict=True)}
        self._counters, self._operands = counters, Operands.of(views)

    def _latest_known(self) -> list[float] | None:
        counters = self._counters
        if is_capturing(counters.device):
            return None
        if counters.is_cpu:
            return counters.tolist()
        arrived = self._in_flight.arrived() if self._in_flight else None
        if self._in_flight is None or arrived is not None:
            self._in_flight = HostCopy(counters)
        return None if arrived is None else arrived.tolist()

    def _mirror(self, groups: Sequence[Group], numbers: list[float]) -> None:
        self._mirrored = numbers
        pairs = zip(self._first.items(), numbers, strict=True)
        counters = {name: type(initial)(value) for (name, initial), value in pairs}
        # ZeRO copies its own groups over ours before each step, which would look like an edit.
        for group in (*groups, *self._partition.whole_groups()):
            group.update(counters)


def _complain(group: Group, skips_before: int) -> None:
    skips = group["skips_in_a_row"]
    message = f"{skips} steps in a row were skipped for inf or NaN gradients"
    if group["skips_at_lowest_scale"]:
        raise FloatingPointError(
            f"{message}, and the loss scale can fall no further than {LOWEST_SCALE:g}: the model "
            "itself is producing them"
        )
    if skips >= _RAISE_AFTER:
        raise FloatingPointError(f"{message}: the model has diverged, or a loss scale is too high")
    if skips_before < _WARN_AFTER <= skips:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
