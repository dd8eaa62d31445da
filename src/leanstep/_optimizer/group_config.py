"""Turns a group's options into the configuration and the numbers that a step takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from leanstep._checkpoint.groups import has_average
from leanstep._checkpoint.loading import Formats
from leanstep._formats.versions import VERSION_KEY
from leanstep._ir.rule import Rule, check_rule, rule_name
from leanstep._ir.state import FACTORED
from leanstep._options.checks import flag, number, one_of, scheduled
from leanstep._options.shared import read_moments, read_shared
from leanstep._schedule.control import INITIAL_COUNTERS
from leanstep._state.params import GroupConfig
from leanstep._step.settings import SHARED_NUMBERS, Group, Hyperparameters
from leanstep._transforms.average import AVERAGE_FORMATS, Average
from leanstep._transforms.gradients import GradTransform

ReadRule: TypeAlias = Callable[[Group], tuple[Rule, Hyperparameters]]


def read_lr(group: Group, rule: Rule, low: float = 0) -> Any:
    """A group's learning rate, checked to be at least `low`. It is 1 for a rule that needs none."""
    if group["lr"] is None and not rule.needs_lr:
        return 1.0
    lr = scheduled(group["lr"], "lr", "learning rate", low)
    return lr if rule.needs_lr else 1.0


def read_formats(group: Mapping[str, Any]) -> Formats:
    """The formats in which a group's moments and its weight average are stored."""
    observer = None
    if has_average(group):
        ema_format = one_of(group.get("ema_format"), "ema_format", AVERAGE_FORMATS)
        observer = Average(AVERAGE_FORMATS[ema_format])
    return Formats(read_moments(group.get("moments")), observer)


def saved_formats(state_dict: Mapping[str, Any]) -> list[Formats | None]:
    """The formats that each saved group declares, or None for one that leanstep did not save."""
    groups = state_dict["param_groups"]
    return [
        read_formats(group) if group.keys() >= {VERSION_KEY, "moments"} else None
        for group in groups
    ]


def read_step_state(group: Group, names: Iterable[str]) -> list[float]:
    """Check and return numbers that belong to the whole step, which the groups keep.

    leanstep's counters cannot be negative, and the loss scale must be positive. A rule's own
    numbers need only be finite.
    """
    values = []
    for name in names:
        low = 0 if name in INITIAL_COUNTERS else -math.inf
        values.append(number(group[name], name, low, above=name == "dynamic_scale"))
    return values


def _check_factoring(rule: Rule) -> None:
    """Raise unless the rule has a moment that can be factored, and all its second moments can."""
    lacking = [
        moment.key for moment in rule.moments if moment.second and FACTORED not in moment.formats
    ]
    if lacking or not any(FACTORED in moment.formats for moment in rule.moments):
        what = " or ".join(lacking) or "moment"
        raise ValueError(
            f"{rule_name(rule)} cannot have a 'factored' {what}; "
            "Adam, AdamW, StableAdamW and Lamb can, without amsgrad"
        )


def _cautious(rule: Any) -> Rule:
    """The same rule with cautious weight decay."""
    if not hasattr(rule, "cautious") or getattr(rule, "is_l2", False):
        raise ValueError(
            f"cautious_decay needs a rule with decoupled weight decay, which this "
            f"{rule_name(rule)} is not"
        )
    return replace(rule, cautious=True)  # type: ignore[no-any-return]


_group_config = cache(GroupConfig)
"""Makes a `GroupConfig`, and gives groups that are configured alike the same object."""


def _read_rule(group: Group, read_rule: ReadRule) -> tuple[Rule, Hyperparameters]:
    """Call a class's `read_rule`, which may be a user's, and check what it returns."""
    found: Any = read_rule(group)
    if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping)):
        raise TypeError(f"read_rule must return a rule and a dict of its numbers, not {found!r}")
    rule = found[0]
    numbers = dict(found[1])
    check_rule(rule)
    for name, value in numbers.items():
        if name in (*SHARED_NUMBERS, "ema_decay") or not name.isidentifier():
            raise ValueError(f"a rule cannot call a hyperparameter of its own {name!r}")
        if callable(value):
            if not isinstance(value, Hashable):
                raise TypeError(f"the function {name!r} must be hashable, as a frozen dataclass is")
        elif type(value) is not float or math.isnan(value):
            numbers[name] = scheduled(value, name, name, -math.inf)
    return rule, numbers


def read_group(group: Group, read_rule: ReadRule) -> tuple[GroupConfig, Hyperparameters]:
    """Check a group's options, except `lr` and `lr_ratio`. Return its configuration and numbers."""
    rule, numbers = _read_rule(group, read_rule)
    shared = read_shared(group)
    if shared["cautious_decay"]:
        rule = _cautious(rule)
    observer = None
    if shared["ema_decay"] is not None:
        observer = Average(AVERAGE_FORMATS[shared["ema_format"]])
        numbers["ema_decay"] = shared["ema_decay"]
    is_lazy = "lazy" in group and flag(group, "lazy")
    is_factored = shared["moments"][1] == FACTORED
    if is_lazy and (observer or is_factored):
        what = "ema_decay" if observer else "a 'factored' moment"
        raise ValueError(f"{what} must visit every row, so it cannot go with lazy=True")
    if is_factored:
        _check_factoring(rule)

    norm_limit = shared["max_grad_norm"]
    rescale = shared["rescale_grad"]
    if flag(group, "maximize"):
        rescale = -rescale
    clamps = group["max_grad_value"] is not None
    config = _group_config(
        rule=rule,
        observer=observer,
        hyperparameters=tuple(name for name, value in numbers.items() if not callable(value)),
        functions=tuple(name for name, value in numbers.items() if callable(value)),
        moments=shared["moments"],
        fp32_moments=shared["fp32_moments"],
        master_bits=shared["master_bits"],
        transform=GradTransform(clamps, norm_limit is not None, rescale != 1),
        lazy=is_lazy,
        accum_dtype=shared["accum_dtype"],
        backend=shared["backend"],
        offload=shared["offload"],
    )
    low, high = shared["max_grad_value"]
    return config, numbers | {
        "min_grad_value": low,
        "max_grad_value": high,
        "max_grad_norm": norm_limit or 0.0,
        "rescale_grad": rescale,
        "seed": shared["seed"],
    }
