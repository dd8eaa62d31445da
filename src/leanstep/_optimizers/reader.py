"""Reads parameter groups before each step, since users and schedulers edit them freely."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from leanstep._distributed.partition import Partition
from leanstep._optimizers.options import (
    WHOLE_OPTIMIZER,
    kernel_seed,
    read_group,
    read_lr_ratios,
    scheduled,
)
from leanstep._rules.base import Rule
from leanstep._runtime.settings import Group, Hyperparameters, Settings
from leanstep._schedule.control import CLIP_SCOPES, StepConfig
from leanstep._schedule.stages import Scope
from leanstep._state.params import GroupConfig

ReadRule = Callable[[Group], tuple[Rule, Hyperparameters]]

_SCHEDULER_ROUNDING = -1e-12  # a schedule that ends at zero can land just below it


class _Seen(NamedTuple):
    options: list[Any]
    config: GroupConfig
    numbers: Hyperparameters
    lr_ratios: tuple[float, ...]


class SettingsReader:
    """Checks a group again only when one of its options has changed."""

    def __init__(self, option_names: Sequence[str], partition: Partition) -> None:
        self._names = [name for name in option_names if name != "lr"]
        self._partition = partition
        self._seen: dict[int, _Seen] = {}

    def read(
        self, groups: Sequence[Group], read_rule: ReadRule, has_scaler: bool = False
    ) -> Settings:
        configs, numbers, lr_ratios = [], [], []
        for index, group in enumerate(groups):
            seen = self.read_group(index, group, groups[0], read_rule)
            lr = scheduled(group["lr"], "lr", "learning rate", _SCHEDULER_ROUNDING)
            configs.append(seen.config)
            numbers.append({"lr": lr, **seen.numbers})
            lr_ratios.append(seen.lr_ratios)
        clips = any(config.transform.clips for config in configs)
        step, seed = self.read_step(groups[0], clips, has_scaler), kernel_seed(groups[0]["seed"])
        return Settings(groups, configs, numbers, lr_ratios, step, seed, self._partition)

    def read_group(self, index: int, group: Group, first: Group, read_rule: ReadRule) -> _Seen:
        check_agreement(group, first, WHOLE_OPTIMIZER)
        options = [len(group["params"]), *(_frozen(group[name]) for name in self._names)]
        if index not in self._seen or self._seen[index].options != options:
            self._partition.refuse_ratios_by_position(group["lr_ratio"])
            config, numbers = read_group(group, *read_rule(group))
            self._seen[index] = _Seen(options, config, numbers, read_lr_ratios(group))
        return self._seen[index]

    def read_step(self, first: Group, clips: bool, has_scaler: bool = False) -> StepConfig:
        """The options of the whole optimizer, from a group that has been checked."""
        scale, checks = first["loss_scale"], first["skip_nonfinite"]
        if scale is not None and has_scaler:
            raise ValueError("use either loss_scale or a GradScaler, not both")
        own_scale: Any = None if scale is None else "dynamic" if isinstance(scale, str) else "fixed"
        config = StepConfig(
            clip_scope=CLIP_SCOPES[first["clip_scope"]] if clips else None,
            checks=clips or scale is not None if checks is None else bool(checks),
            loss_scale="GradScaler" if has_scaler else own_scale,
        )
        if config.checks or config.clip_scope not in (None, Scope.TENSOR):
            self._partition.require()
        return config


def check_agreement(group: Group, first: Group, names: Sequence[str]) -> None:
    for name in () if group is first else names:
        if group[name] != first[name]:
            raise ValueError(
                f"{name} applies to the whole optimizer, but one group has {first[name]!r} and "
                f"another {group[name]!r}"
            )


def _frozen(value: Any) -> Any:
    """Something that compares equal for as long as `value` means the same."""
    if value is None or type(value) in (float, bool, int, str):
        return value
    if isinstance(value, tuple | list):
        return [x if type(x) is float else _frozen(x) for x in value]
    if isinstance(value, Tensor) and not value.is_cpu:
        return id(value), value.data_ptr()
    return value.tolist() if hasattr(value, "tolist") else value
