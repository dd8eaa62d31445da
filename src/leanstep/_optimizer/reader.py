"""Reads parameter groups before each step, since users and schedulers edit them freely."""

from collections.abc import Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._checkpoint.saved_groups import live_header
from leanstep._distributed.partition import Partition
from leanstep._optimizer.group_config import ReadRule, read_group, read_lr
from leanstep._options.checks import is_sequence
from leanstep._options.lr_ratio import read_lr_ratios
from leanstep._options.plain import ATOMS
from leanstep._options.shared import WHOLE_OPTIMIZER, kernel_seed
from leanstep._schedule.control import CLIP_SCOPES, INITIAL_COUNTERS, StepConfig
from leanstep._schedule.stages import Scope
from leanstep._state.params import GroupConfig
from leanstep._step.settings import Group, Hyperparameters, Settings

_SCHEDULER_ROUNDING = -1e-12  # a schedule that ends at zero can land just below it


class _Seen(NamedTuple):
    values: tuple[Any, ...]
    """The options themselves, if none can change in place. Comparing their identities is quick."""
    snapshot: list[Any]
    options: dict[str, Any]
    config: GroupConfig
    numbers: Hyperparameters
    lr_ratios: tuple[float, ...]
    unread: frozenset[int]
    """The addresses of the tensors that kernels follow where they are."""


class SettingsReader:
    """Checks a group again only when one of its options has changed."""

    def __init__(self, option_names: Sequence[str], partition: Partition, owner: str) -> None:
        self._names = [name for name in option_names if name != "lr"]
        self._values = itemgetter(*self._names)
        self._partition = partition
        self._header = live_header(owner)
        self._seen: dict[int, _Seen] = {}

    def forget(self) -> None:
        self._seen.clear()

    def last_options(self, index: int) -> dict[str, Any] | None:
        """A group's options as they were when it was last read."""
        return self._seen[index].options if index in self._seen else None

    def read(
        self, groups: Sequence[Group], read_rule: ReadRule, has_scaler: bool = False
    ) -> Settings:
        options, configs, numbers, lr_ratios = [], [], [], []
        for index, group in enumerate(groups):
            seen = self.read_group(index, group, groups[0], read_rule)
            lr = read_lr(group, seen.config.rule, _SCHEDULER_ROUNDING)
            options.append(seen.options)
            configs.append(seen.config)
            numbers.append({"lr": lr, **seen.numbers})
            lr_ratios.append(seen.lr_ratios)
        clips = any(config.transform.clips for config in configs)
        step, seed = self.read_step(groups[0], clips, has_scaler), kernel_seed(groups[0]["seed"])
        return Settings(groups, options, configs, numbers, lr_ratios, step, seed, self._partition)

    def read_group(self, index: int, group: Group, first: Group, read_rule: ReadRule) -> _Seen:
        check_agreement(group, first, WHOLE_OPTIMIZER)
        seen = self._seen.get(index)
        is_ours = read_rule.__module__.startswith("leanstep._")  # a user's may read anything
        values = self._values(group)
        is_same = seen and seen.values and all(map(is_, values, seen.values))
        if not (
            seen and is_ours and (is_same or seen.snapshot == self._snapshot(group, seen.unread))
        ):
            self._partition.refuse_ratios_by_position(group["lr_ratio"])
            config, numbers = read_group(group, read_rule)
            ratios = read_lr_ratios(group)
            unread = frozenset(x.data_ptr() for x in numbers.values() if isinstance(x, Tensor))
            options = {name: _frozen(group[name], unread, by_id=False) for name in self._names}
            is_fixed = all(type(x) in ATOMS or _is_plain_tuple(x) for x in self._values(group))
            fixed = self._values(group) if is_fixed else ()
            seen = _Seen(
                fixed, self._snapshot(group, unread), options, config, numbers, ratios, unread
            )
            self._seen[index] = seen
        group.update(self._header)  # in the live groups, since ZeRO saves those
        for key, value in seen.config.step_state.items():
            if key in self._names or key in ("lr", "params", *INITIAL_COUNTERS):
                raise ValueError(f"a rule cannot call state of the whole step {key!r}: it is taken")
            group.setdefault(key, first.setdefault(key, value))
        return seen

    def _snapshot(self, group: Group, unread: frozenset[int]) -> list[Any]:
        return [len(group["params"]), *(_frozen(x, unread) for x in self._values(group))]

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
            self._partition.require("to clip by a norm or skip a step")
        return config


def check_agreement(group: Group, first: Group, names: Sequence[str]) -> None:
    for name in () if group is first else names:
        if group[name] != first[name]:
            raise ValueError(
                f"{name} applies to the whole optimizer, but one group has {first[name]!r} and "
                f"another {group[name]!r}"
            )


def _is_plain_tuple(value: Any) -> bool:
    return type(value) is tuple and ATOMS.issuperset(map(type, value))


def _frozen(value: Any, unread: frozenset[int], by_id: bool = True) -> Any:
    """Something that compares equal for as long as `value` means the same.

    Without `by_id` it is equal on other ranks too, and so leaves out objects and their addresses.
    """
    if type(value) in ATOMS:
        return value
    if isinstance(value, Tensor) and value.data_ptr() in unread:
        return (id(value), value.data_ptr()) if by_id else None
    if is_sequence(value):
        return [x if type(x) is float else _frozen(x, unread, by_id) for x in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if by_id or isinstance(value, torch.dtype) else None
