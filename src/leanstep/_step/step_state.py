"""State of the whole step: the loss scale, the counts of skipped steps, and what rules declare."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep._backends.base import Operands
from leanstep._distributed.partition import Partition
from leanstep._schedule.control import INITIAL_COUNTERS, LOWEST_SCALE
from leanstep._step.group_state import GroupState, ReadNumbers, shown
from leanstep._step.settings import Group, Settings
from leanstep._torch.devices import CPU, LaggingCopy, refuse_capture, upload, upload_into

_WARN_AFTER = 10  # skipped steps in a row
_RAISE_AFTER = 100
_NO_OPERANDS = Operands({}, {})


class StepState:
    """Keeps the state of the whole step in a tensor where the step runs, and mirrors it to groups.

    Groups are the one place besides `state` that all checkpoint tools save. On a GPU the mirror
    lags a little, so that no step waits for it. If the groups hold other numbers than were last
    mirrored, those were loaded or edited, and they replace the numbers in the tensor.
    """

    def __init__(self, partition: Partition, read: ReadNumbers) -> None:
        self._partition = partition
        self._read = read
        self.of_groups = GroupState(partition, read)
        self._joined = (_NO_OPERANDS, _NO_OPERANDS, _NO_OPERANDS)
        """The operands of the whole step, those of the groups, and both together."""
        self._initial: dict[str, float] = INITIAL_COUNTERS
        """The name and the first value of each number, in the order of the tensor."""
        self._mirrored: list[float] | None = None
        """The numbers that were last written to the groups, or taken from them."""
        self._on_host = LaggingCopy()
        self._set_counters(torch.zeros(len(INITIAL_COUNTERS), dtype=torch.float64, device=CPU))
        self.scale_was_read = False
        """Whether the user has asked for the loss scale, or has been warned for not asking."""
        self.last_loaded_scale = INITIAL_COUNTERS["dynamic_scale"]
        """The dynamic scale as it was last loaded or edited."""

    def operands(self, settings: Settings, device: torch.device) -> Operands:
        """The numbers on `device`, as operands for the programs of the step and of the groups.

        The result stays the same object while the tensors do.
        """
        of_step = self._operands_of_step(settings, device)
        if not settings.has_group_state:
            return of_step
        of_groups = self.of_groups.operands(settings, device)
        if of_step is not self._joined[0] or of_groups is not self._joined[1]:
            self._joined = of_step, of_groups, of_step.beside(of_groups)
        return self._joined[2]

    def _operands_of_step(self, settings: Settings, device: torch.device) -> Operands:
        if not (settings.step.may_skip or settings.step_state):
            return _NO_OPERANDS
        initial = INITIAL_COUNTERS | settings.step_state
        if list(initial) != list(self._initial):
            refuse_capture(device, "set up the state of its whole step")
            self.synchronize(settings.groups)
            self._initial = initial
            self._mirrored = None
            self._set_counters(self._counters.new_zeros(len(initial)))
        if self._counters.device != device:
            refuse_capture(device, "set up its loss scale and skip counts")
            self._set_counters(upload(self._counters.tolist(), torch.float64, device))
        self._adopt_edits(settings.groups)
        return self._operands

    def scale(self, groups: Sequence[Group]) -> Tensor | float | None:
        """The loss scale: None if there is none, a float if it is fixed, and a tensor otherwise."""
        setting = groups[0]["loss_scale"]
        if setting != "dynamic":
            return None if setting is None else float(setting)
        self._adopt_edits(groups)
        return self._counters[0]

    def warn_if_unread(self, groups: Sequence[Group]) -> None:
        """Warn once if there is a loss scale, but the user has never asked for it.

        This is no error, since a loop may multiply the loss by a scale that it knows.
        """
        scale = groups[0]["loss_scale"]
        # In a pipeline, only the last stage has a loss to scale.
        if scale in (None, 1) or self.scale_was_read or self._partition.is_partial:
            return
        self.scale_was_read = True
        warnings.warn(
            f"loss_scale={scale!r}, from the constructor or a checkpoint, divides gradients "
            "by a scale that the loss never got: use optimizer.scale(loss).backward()",
            RuntimeWarning,
            stacklevel=2,
        )

    def after_step(self, groups: Sequence[Group]) -> None:
        """Mirror the numbers if they have reached the host, and report too many skipped steps."""
        numbers = self._on_host.latest(self._counters)
        if numbers is not None:
            skips_before = groups[0]["skips_in_a_row"]
            self._mirror(groups, numbers)
            _report_skips(groups[0], skips_before)

    def synchronize(self, groups: Sequence[Group]) -> None:
        """Wait for the device, and bring the groups fully up to date."""
        self.of_groups.synchronize(groups)
        self._adopt_edits(groups)
        self._mirror(groups, self._counters.tolist())
        self._on_host.forget()

    def adopt(self, groups: Sequence[Group]) -> None:
        """Copy the groups' numbers into the tensor, in place, since a CUDA graph may use it."""
        refuse_capture(self._counters.device, "take up an edited loss scale or skip count")
        self._mirrored = self._read(groups[0], self._initial)
        self._on_host.forget()
        upload_into(self._counters, self._mirrored)
        self.last_loaded_scale = self._mirrored[0]

    def _adopt_edits(self, groups: Sequence[Group]) -> None:
        if [groups[0][name] for name in self._initial] != self._mirrored:
            self.adopt(groups)

    def _set_counters(self, counters: Tensor) -> None:
        views = {name: [view] for name, view in zip(self._initial, counters, strict=True)}
        self._operands = Operands.of(views)
        self._counters = counters

    def _mirror(self, groups: Sequence[Group], numbers: list[float]) -> None:
        """Write `numbers` to every group, each as an int or a float like its first value."""
        self._mirrored = numbers
        pairs = zip(self._initial.items(), numbers, strict=True)
        counters = {name: shown(value, initial) for (name, initial), value in pairs}
        # ZeRO's groups get them too. It copies those over ours before each step, and old numbers
        # in them would look like an edit.
        for group in (*groups, *self._partition.whole_groups()):
            group.update(counters)


def _report_skips(group: Group, skips_before: int) -> None:
    """Warn or raise if too many steps in a row were skipped."""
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
