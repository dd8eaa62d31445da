"""State that a rule keeps for each parameter group, such as the group's count of steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from leanstep._backends.base import Operands
from leanstep._distributed.partition import Partition
from leanstep._schedule.groups import group_variable
from leanstep._step.settings import Group, Settings
from leanstep._torch.devices import CPU, LaggingCopy, refuse_capture, upload, upload_into

ReadNumbers: TypeAlias = Callable[[Group, Iterable[str]], list[float]]
"""A function that checks some named numbers of a group, and returns them."""


class GroupState:
    """Keeps the groups' numbers in one tensor where the step runs, and mirrors each to its group.

    As in `StepState`, a number that differs from what was last mirrored was loaded or edited.
    Groups are known by their identity, since users add, remove and reorder them.
    """

    def __init__(self, partition: Partition, read: ReadNumbers) -> None:
        self._partition = partition
        self._read = read
        self._owners: list[tuple[int, dict[str, float]]] = []
        """Each group's id, and the names and first values of its numbers."""
        self._places: dict[int, dict[str, int]] = {}
        """By a group's id and a number's name, the place of that number in the tensor."""
        self._mirrored: list[float] = []
        self._numbers = torch.zeros(0, dtype=torch.float64, device=CPU)
        self._on_host = LaggingCopy()
        self._operands = Operands({}, {})

    def operands(self, settings: Settings, device: torch.device) -> Operands:
        """The numbers on `device`, as operands for the programs that run once for each group."""
        groups = settings.groups
        owners = [
            (id(group), config.group_state)
            for group, config in zip(groups, settings.configs, strict=True)
        ]
        if owners != self._owners or self._numbers.device != device:
            refuse_capture(device, "set up the state of its groups")
            if self._numbers.is_cuda:  # a step in backward may have written it on another stream
                torch.cuda.synchronize(self._numbers.device)
            self.synchronize(groups)
            self._lay_out(groups, owners, device)
        self._adopt_edits(groups)
        return self._operands

    def _lay_out(
        self,
        groups: Sequence[Group],
        owners: list[tuple[int, dict[str, float]]],
        device: torch.device,
    ) -> None:
        """Make a new tensor from the numbers that the groups show."""
        numbers: list[float] = []
        places = {}
        for group, (_, names) in zip(groups, owners, strict=True):
            places[id(group)] = {name: place for place, name in enumerate(names, len(numbers))}
            numbers += self._read(group, names)
        self._numbers = upload(numbers, torch.float64, device)
        self._mirrored = numbers
        self._owners = owners
        self._places = places

        views: dict[str, list[Tensor | None]] = {}
        for index, group in enumerate(groups):
            for name, place in places[id(group)].items():
                column = views.setdefault(group_variable(name).name, [None] * len(groups))
                column[index] = self._numbers[place]
        self._operands = Operands.of(views)

    def after_step(self, groups: Sequence[Group]) -> None:
        """Mirror the numbers if they have reached the host."""
        numbers = self._on_host.latest(self._numbers)
        if numbers is not None:
            self._mirror(groups, numbers)

    def synchronize(self, groups: Sequence[Group]) -> None:
        """Wait for the device, and bring the groups fully up to date."""
        if self._mirrored:
            self._adopt_edits(groups)
            self._mirror(groups, self._numbers.tolist())
            self._on_host.forget()

    def _adopt_edits(self, groups: Sequence[Group]) -> None:
        """Copy each edited number into the tensor. The others may lag, and so are left alone."""
        for group in groups:
            for name, place in self._places.get(id(group), {}).items():
                if name in group and group[name] != self._mirrored[place]:
                    refuse_capture(self._numbers.device, f"take up an edit of {name!r}")
                    (self._mirrored[place],) = self._read(group, [name])
                    upload_into(self._numbers[place], self._mirrored[place])
                    self._on_host.forget()

    def _mirror(self, groups: Sequence[Group], numbers: list[float]) -> None:
        self._mirrored = numbers
        first_values = dict(self._owners)
        wrappers_groups = self._partition.whole_groups()
        for index, group in enumerate(groups):
            for name, place in self._places.get(id(group), {}).items():
                group[name] = shown(numbers[place], first_values[id(group)][name])
                if index < len(wrappers_groups):  # ZeRO copies those over ours before each step
                    wrappers_groups[index][name] = group[name]


def shown(number: float, first: float) -> float:
    """`number` as a group shows it: an int if it is whole and its `first` value is an int."""
    return int(number) if type(first) is int and number % 1 == 0 else number
