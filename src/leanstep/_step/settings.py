"""What an optimizer's groups ask for at one moment."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

from torch import Tensor

from leanstep._distributed.partition import Partition
from leanstep._schedule.control import StepConfig
from leanstep._state.params import ELSEWHERE, GroupConfig, ParamInfo, apply_accum_dtype

Group: TypeAlias = dict[str, Any]
Hyperparameters: TypeAlias = dict[str, Any]
"""By name: a group's numbers, as floats or as tensors on an accelerator, and its functions."""

# Settings are read at every step, and `map` with these keeps the loops over the groups in C.
_FUNCTIONS = attrgetter("functions")
_GROUP_STATE = attrgetter("group_state")
_OFFLOADS_GRADIENTS = itemgetter("offload_gradients")

SHARED_NUMBERS = ("lr", "min_grad_value", "max_grad_value", "max_grad_norm", "rescale_grad", "seed")
"""The numbers that every group has, beside those of its rule."""


@dataclass
class Settings:
    """The optimizer's groups, as they were read for one step or other call.

    Each field that is a list has an item for each group. A parameter's index counts through all
    groups.
    """

    groups: Sequence[Group]
    options: list[dict[str, Any]]
    """The options except `lr`, as plain values. A tensor that is not on the CPU is None."""
    configs: list[GroupConfig]
    hyperparameters: list[Hyperparameters]
    lr_ratios: list[tuple[float, ...]]
    """A group has one ratio for all its parameters, or one for each."""
    step: StepConfig
    seed: int
    partition: Partition

    def __post_init__(self) -> None:
        lists = [group["params"] for group in self.groups]
        self.params: list[Tensor] = list(chain.from_iterable(lists))
        self.bounds = list(accumulate(map(len, lists), initial=0))
        """The index of each group's first parameter, and then the number of all."""
        self.group_of: Callable[[int], int] = partial(bisect_right, self.bounds[1:])
        """Gives the number of a parameter's group from the parameter's index."""
        self.step_state = {
            key: value for config in self.configs for key, value in config.step_state.items()
        }
        """The initial values of the state that the groups' rules keep for the whole step."""
        self.has_group_state = any(map(_GROUP_STATE, self.configs))
        self.offloads_gradients = any(map(_OFFLOADS_GRADIENTS, self.options))

    def of_groups(self, groups: slice) -> tuple[object, ...]:
        """All that decides a step over these groups, apart from numbers that are inputs."""
        bounds = self.bounds[groups.start : groups.stop + 1]
        return bounds, self.configs[groups], self.lr_ratios[groups], self.step, self.alike(groups)

    def alike(self, groups: slice) -> tuple[int, ...]:
        """For each of these groups, the first of them that has equal functions.

        Such groups can share batches. The result is empty if no group has functions.
        """
        configs = self.configs[groups]
        if not any(map(_FUNCTIONS, configs)):
            return ()
        hyperparameters = self.hyperparameters[groups]
        first_with: dict[object, int] = {}
        firsts = []
        for number, config in enumerate(configs):
            functions = tuple(map(hyperparameters[number].get, config.functions))
            firsts.append(first_with.setdefault(functions, number))
        return tuple(firsts)

    def refuse_duplicates(self) -> None:
        if len({*map(id, self.params)}) < len(self.params):
            refuse_duplicates(self.infos)

    def apply_accum_dtype(self) -> None:
        for group, config in zip(self.groups, self.configs, strict=True):
            apply_accum_dtype(group["params"], config.accum_dtype)

    def lr_ratio(self, index: int, group: int) -> float:
        ratios = self.lr_ratios[group]
        return ratios[index - self.bounds[group] if len(ratios) > 1 else 0]

    def info(self, index: int) -> ParamInfo:
        group = self.group_of(index)
        position = index - self.bounds[group]
        config = self.configs[group]
        return param_info(
            self.groups[group], group, position, index, config, self.hyperparameters[group]
        )

    @cached_property
    def infos(self) -> list[ParamInfo]:
        return list(map(self.info, range(len(self.params))))

    def infos_of_every_group(self) -> list[ParamInfo]:
        """`infos`, followed by another rank's parameter for each group that is empty on this rank.

        Groups can be empty in that way under ZeRO.
        """
        stand_ins = [
            ParamInfo(whole["params"][0], None, ELSEWHERE, index, 0, self.configs[index], {})
            for index, whole in enumerate(self.partition.whole_groups()[: len(self.groups)])
            if whole["params"] and not self.groups[index]["params"]
        ]
        return self.infos + stand_ins


def param_info(
    group: Group,
    number: int,
    position: int,
    index: int,
    config: GroupConfig,
    hyperparameters: Hyperparameters,
) -> ParamInfo:
    """Describe the parameter at `position` in `group`, which is the optimizer's group `number`."""
    labels = group.get("param_names", ())
    label = labels[position] if position < len(labels) else None
    return ParamInfo(
        group["params"][position], label, index, number, position, config, hyperparameters
    )


def refuse_duplicates(infos: Sequence[ParamInfo]) -> None:
    seen: dict[int, ParamInfo] = {}
    for info in infos:
        first = seen.setdefault(id(info.param), info)
        if first is not info:
            raise ValueError(f"{info.name} is a duplicate of {first.name}")
