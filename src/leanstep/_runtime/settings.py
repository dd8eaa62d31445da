"""What an optimizer's groups ask for at one moment."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, TypeAlias

from torch import Tensor

from leanstep._distributed.partition import Partition
from leanstep._rules.average import EMA_DECAY
from leanstep._schedule.control import StepConfig
from leanstep._state.params import ELSEWHERE, GroupConfig, ParamInfo, apply_accum_dtype

Group: TypeAlias = dict[str, Any]
Hyperparameters: TypeAlias = dict[str, float | Tensor]
"""A group's numbers under the names that programs use. A tensor is one that is not on the CPU."""

SHARED_NUMBERS = (
    *("lr", "min_grad_value", "max_grad_value", "max_grad_norm", "rescale_grad", "seed"),
    EMA_DECAY,
)
"""Those that every group has, beside its rule's."""


@dataclass
class Settings:
    """The lists have an item for each group. Parameters are numbered through all groups."""

    groups: Sequence[Group]
    options: list[dict[str, Any]]
    """All but `lr`, as plain values. A tensor that is not on the CPU is None."""
    configs: list[GroupConfig]
    numbers: list[Hyperparameters]
    lr_ratios: list[tuple[float, ...]]
    """One for all the group's parameters, or one for each."""
    step: StepConfig
    seed: int
    partition: Partition

    def __post_init__(self) -> None:
        lists = [group["params"] for group in self.groups]
        self.params: list[Tensor] = list(chain.from_iterable(lists))
        self.bounds = list(accumulate(map(len, lists), initial=0))
        """The number of each group's first parameter, and then of all."""
        self.group_of: Callable[[int], int] = partial(bisect_right, self.bounds[1:])

    def of_groups(self, groups: slice) -> tuple[object, ...]:
        """All that decides a step over these groups, apart from numbers that are inputs."""
        bounds = self.bounds[groups.start : groups.stop + 1]
        return bounds, self.configs[groups], self.lr_ratios[groups], self.step

    def refuse_duplicates(self) -> None:
        if len({*map(id, self.params)}) < len(self.params):
            refuse_duplicates(self.infos)

    def apply_accum_dtype(self) -> None:
        for group, config in zip(self.groups, self.configs, strict=True):
            apply_accum_dtype(group["params"], config.accum_dtype)

    def lr_ratio(self, number: int, group: int) -> float:
        ratios = self.lr_ratios[group]
        return ratios[number - self.bounds[group] if len(ratios) > 1 else 0]

    def info(self, number: int) -> ParamInfo:
        index = self.group_of(number)
        position = number - self.bounds[index]
        return param_info(self.groups[index], index, position, number, self.configs[index])

    @cached_property
    def infos(self) -> list[ParamInfo]:
        return list(map(self.info, range(len(self.params))))

    def infos_of_every_group(self) -> list[ParamInfo]:
        """Under ZeRO a group can be empty here, and another rank's parameter then stands for it."""
        stand_ins = [
            ParamInfo(whole["params"][0], None, ELSEWHERE, index, 0, self.configs[index])
            for index, whole in enumerate(self.partition.whole_groups()[: len(self.groups)])
            if whole["params"] and not self.groups[index]["params"]
        ]
        return self.infos + stand_ins


def param_info(
    group: Group, index: int, position: int, number: int, config: GroupConfig
) -> ParamInfo:
    labels = group.get("param_names", ())
    label = labels[position] if position < len(labels) else None
    return ParamInfo(
        group["params"][position],
        label,
        number,
        index,
        position,
        config,
        group.get("betas", ParamInfo.betas),
    )


def refuse_duplicates(infos: Sequence[ParamInfo]) -> None:
    seen: dict[int, ParamInfo] = {}
    for info in infos:
        if seen.setdefault(id(info.param), info) is not info:
            raise ValueError(f"{info.name} is a duplicate of {seen[id(info.param)].name}")
