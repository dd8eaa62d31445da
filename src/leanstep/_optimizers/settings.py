"""Reads parameter groups before each step, since users and schedulers edit them freely."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from leanstep._distributed.peers import Peers
from leanstep._kernel.member import ELSEWHERE, Hyperparameters, Member, Structure
from leanstep._optimizers.options import WHOLE_OPTIMIZER, Group, read_shared, scheduled
from leanstep._rules.base import Rule

ReadRule = Callable[[Group], tuple[Rule, Hyperparameters]]

_SCHEDULER_ROUNDING = -1e-12  # a schedule that ends at zero can land just below it


@dataclass
class Settings:
    """What the groups ask for at one moment."""

    groups: Sequence[Group]
    structures: list[Structure]
    numbers: list[Hyperparameters]
    peers: Peers = field(default_factory=Peers)

    def members(self, first_group: int = 0) -> list[Member]:
        members: list[Member] = []
        before = sum(len(group["params"]) for group in self.groups[:first_group])
        for index in range(first_group, len(self.groups)):
            group, structure = self.groups[index], self.structures[index]
            labels = group.get("param_names", ())
            for position, param in enumerate(group["params"]):
                label = labels[position] if position < len(labels) else None
                number = before + len(members)
                members.append(Member(param, label, number, index, position, structure))
        return members

    def members_of_every_group(self) -> list[Member]:
        """Under ZeRO a group can be empty here, and another rank's parameter then stands for it."""
        stand_ins = [
            Member(whole["params"][0], None, ELSEWHERE, index, 0, self.structures[index])
            for index, whole in enumerate(self.peers.whole_groups()[: len(self.groups)])
            if whole["params"] and not self.groups[index]["params"]
        ]
        return self.members() + stand_ins


class SettingsReader:
    """Checks a group again only when one of its options has changed."""

    def __init__(
        self, read_rule: ReadRule, option_names: Sequence[str], peers: Peers | None = None
    ) -> None:
        self._read_rule, self._peers = read_rule, peers or Peers()
        self._names = [name for name in option_names if name != "lr"]
        self._seen: dict[int, tuple[list[Any], Structure, Hyperparameters]] = {}

    def read(self, groups: Sequence[Group], *, has_scaler: bool = False) -> Settings:
        any_clips = any(group["max_grad_norm"] is not None for group in groups)
        settings = Settings(groups, [], [], self._peers)
        for index, group in enumerate(groups):
            _check_agreement(group, groups[0])
            context = [any_clips, has_scaler, len(group["params"])]
            fingerprint = context + [_frozen(group[name]) for name in self._names]
            if index not in self._seen or self._seen[index][0] != fingerprint:
                rule, own = self._read_rule(group)
                self._peers.refuse_ratios_by_position(group["lr_ratio"])
                structure, shared = read_shared(
                    group, rule, any_clips=any_clips, has_scaler=has_scaler
                )
                if structure.checks or (any_clips and group["clip_scope"] != "tensor"):
                    self._peers.require()
                self._seen[index] = fingerprint, structure, own | shared
            _, structure, numbers = self._seen[index]
            lr = scheduled(group["lr"], "lr", "learning rate", _SCHEDULER_ROUNDING)
            settings.structures.append(structure)
            settings.numbers.append({"lr": lr, **numbers})
        return settings


def _check_agreement(group: Group, first: Group) -> None:
    for name in WHOLE_OPTIMIZER:
        if group is not first and group[name] != first[name]:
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
