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
from leanstep._options.shared import PER_PARAMETER, WHOLE_OPTIMIZER, kernel_seed
from leanstep._schedule.control import CLIP_SCOPES, INITIAL_COUNTERS, StepConfig
from leanstep._schedule.stages import Scope
from leanstep._state.params import GroupConfig
from leanstep._step.settings import Group, Hyperparameters, Settings

_SCHEDULER_ROUNDING = -1e-12  # a schedule that ends at zero can land just below it


class _CheckedGroup(NamedTuple):
    """The result of checking a group, and what is needed to notice that it has changed since."""

    values: tuple[Any, ...]
    """The options' objects, whose identities are quick to compare. Empty if any is mutable."""
    snapshot: list[Any]
    """The number of parameters and a copy of each option, for the slower comparison by value."""
    options: dict[str, Any]
    """The options by name, in a form that ranks can compare."""
    config: GroupConfig
    numbers: Hyperparameters
    lr_ratios: tuple[float, ...]
    unread: frozenset[int]
    """The addresses of options that are tensors on a device.

    Kernels read those in place. Reading them here would wait for the device.
    """


class SettingsReader:
    """Turns an optimizer's groups into `Settings`.

    It runs before every step, so it checks a group again only when one of its options has changed.
    The learning rate, which schedulers change at every step, is read separately.
    """

    def __init__(self, option_names: Sequence[str], partition: Partition, owner: str) -> None:
        self._names = [name for name in option_names if name != "lr"]
        self._values = itemgetter(*self._names)  # fetches them all without a loop in Python
        self._partition = partition
        self._header = live_header(owner)
        self._checked: dict[int, _CheckedGroup] = {}

    def forget(self) -> None:
        """Make the next read check every group again."""
        self._checked.clear()

    def last_options(self, index: int) -> dict[str, Any] | None:
        """A group's options as they were when it was last read."""
        return self._checked[index].options if index in self._checked else None

    def read(
        self, groups: Sequence[Group], read_rule: ReadRule, has_scaler: bool = False
    ) -> Settings:
        """Check all groups. `has_scaler` says that a GradScaler is calling the step."""
        options = []
        configs = []
        numbers = []
        lr_ratios = []
        for index, group in enumerate(groups):
            checked = self.read_group(index, group, groups[0], read_rule)
            lr = read_lr(group, checked.config.rule, _SCHEDULER_ROUNDING)
            options.append(checked.options)
            configs.append(checked.config)
            numbers.append({"lr": lr, **checked.numbers})
            lr_ratios.append(checked.lr_ratios)
        clips = any(config.transform.clips for config in configs)
        step = self.read_step(groups[0], clips, has_scaler)
        seed = kernel_seed(groups[0]["seed"])
        return Settings(groups, options, configs, numbers, lr_ratios, step, seed, self._partition)

    def read_group(
        self, index: int, group: Group, first: Group, read_rule: ReadRule
    ) -> _CheckedGroup:
        """Check one group if it has changed, and add the keys that leanstep keeps in groups."""
        check_agreement(group, first, WHOLE_OPTIMIZER)
        checked = self._checked.get(index)
        values = self._values(group)
        # A user's `read_rule` may read anything, and so is called every time.
        is_built_in = read_rule.__module__.startswith("leanstep._")
        if checked is None or not is_built_in:
            checked = self._check_group(index, group, read_rule)
        else:
            # This is the usual path of a step, so `map` keeps the loop out of Python.
            has_same_objects = checked.values and all(map(is_, values, checked.values))
            if not has_same_objects and checked.snapshot != self._snapshot(group, checked.unread):
                checked = self._check_group(index, group, read_rule)
        group.update(self._header)  # in the live groups, since ZeRO saves those
        for key, value in checked.config.group_state.items():
            group.setdefault(key, value)
        for key, value in checked.config.step_state.items():
            first.setdefault(key, value)
            group.setdefault(key, first[key])
        return checked

    def _check_group(self, index: int, group: Group, read_rule: ReadRule) -> _CheckedGroup:
        """Check all of a group's options, and remember the result."""
        for name in PER_PARAMETER:
            self._partition.refuse_by_position(name, group[name])
        config, numbers = read_group(group, read_rule)
        for key in (*config.step_state, *config.group_state):
            if key in self._names or key in ("lr", "params", *INITIAL_COUNTERS):
                whose = "the whole step" if key in config.step_state else "a group"
                raise ValueError(f"a rule cannot call state of {whose} {key!r}: it is taken")
        lr_ratios = read_lr_ratios(group)
        unread = frozenset(x.data_ptr() for x in numbers.values() if isinstance(x, Tensor))
        options = {name: _frozen(group[name], unread, by_id=False) for name in self._names}
        values = self._values(group)  # only now, since the checks replace some values in the group
        are_immutable = all(type(value) in ATOMS or _is_plain_tuple(value) for value in values)
        checked = _CheckedGroup(
            values=values if are_immutable else (),
            snapshot=self._snapshot(group, unread),
            options=options,
            config=config,
            numbers=numbers,
            lr_ratios=lr_ratios,
            unread=unread,
        )
        self._checked[index] = checked
        return checked

    def _snapshot(self, group: Group, unread: frozenset[int]) -> list[Any]:
        return [len(group["params"]), *(_frozen(value, unread) for value in self._values(group))]

    def read_step(self, first: Group, clips: bool, has_scaler: bool = False) -> StepConfig:
        """The options of the whole optimizer, from a group that has been checked.

        `clips` says whether any group clips by a norm.
        """
        scale = first["loss_scale"]
        if scale is not None and has_scaler:
            raise ValueError("use either loss_scale or a GradScaler, not both")
        scale_kind: Any
        if has_scaler:
            scale_kind = "GradScaler"
        elif scale is None:
            scale_kind = None
        elif isinstance(scale, str):
            scale_kind = "dynamic"
        else:
            scale_kind = "fixed"
        skips_nonfinite = first["skip_nonfinite"]
        if skips_nonfinite is None:
            skips_nonfinite = clips or scale is not None
        config = StepConfig(
            clip_scope=CLIP_SCOPES[first["clip_scope"]] if clips else None,
            checks=bool(skips_nonfinite),
            loss_scale=scale_kind,
        )
        if config.checks or config.clip_scope not in (None, Scope.TENSOR):
            self._partition.require("to clip by a norm or skip a step")
        return config


def check_agreement(group: Group, first: Group, names: Sequence[str]) -> None:
    """Raise unless `group` has the same value as the `first` group for each of `names`."""
    if group is first:
        return
    for name in names:
        if group[name] != first[name]:
            raise ValueError(
                f"{name} applies to the whole optimizer, but one group has {first[name]!r} and "
                f"another {group[name]!r}"
            )


def _is_plain_tuple(value: Any) -> bool:
    return type(value) is tuple and ATOMS.issuperset(map(type, value))


def _frozen(value: Any, unread: frozenset[int], by_id: bool = True) -> Any:
    """A copy of an option's value, which compares equal to later copies until the value changes.

    A tensor at one of the `unread` addresses is represented by its identity and address. Without
    `by_id`, such tensors and other objects become None, so that the copy is equal on other ranks.
    """
    if type(value) in ATOMS:
        return value
    if isinstance(value, Tensor) and value.data_ptr() in unread:
        return (id(value), value.data_ptr()) if by_id else None
    if is_sequence(value):
        # A list of ratios has a float for each parameter, so floats are spared the call.
        return [item if type(item) is float else _frozen(item, unread, by_id) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if by_id or isinstance(value, torch.dtype) else None
