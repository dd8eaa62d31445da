"""Which class, and which rule, a saved group belongs to."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from leanstep._ir.rule import Rule

CLASS_KEY = "optimizer_class"
"""As in "leanstep.AdamW", "my.Rule" or, for a subclass of ours, "my.Sub(leanstep.AdamW)"."""
RULE_KEY = "user_rule"
"""The name of the rule's class, if that is not one of ours."""
DECLARED_KEY = "user_moments"
"""A user's moments, by which the commands read them without running the user's code."""


class PackageState(NamedTuple):
    """How to read the state of the package that a rule follows."""

    translate: Callable[[dict[str, Any], dict[str, Any]], None]
    """Takes a copy of one parameter's state and its group, and makes the state leanstep's."""
    stale_keys: tuple[str, ...] = ()
    """Keys of the package's groups that leanstep would never update, and so drops."""


class Family(NamedTuple):
    """How to recognize and read the files of one optimizer class. Adam and AdamW are one family."""

    signature: frozenset[str] = frozenset()
    """Options that together identify a saved group that names no class, as torch's do not."""
    never_has: frozenset[str] = frozenset()
    """Options that rule the family out. With any, a signature counts only if no other fits."""
    switches: frozenset[str] = frozenset()
    """Further options of this family, which the other classes must refuse."""
    package_state: PackageState | None = None
    bitsandbytes_moments: tuple[str, ...] = ()
    """The moments that bitsandbytes keeps as `state1` and `state2`, unless they are Adam's."""


FAMILIES: dict[str, Family] = {}
"""By the class's name in lower case. Each rule's file adds its own, through `register`."""


def rule_options() -> frozenset[str]:
    """The options that only some optimizers have."""
    options = (family.signature | family.switches for family in FAMILIES.values())
    return frozenset().union(*options)


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "leanstep"


def class_name(kind: type) -> str:
    """What a saved group calls an optimizer's class; see `CLASS_KEY`."""
    base = next(parent for parent in kind.__mro__ if is_ours(parent))
    if base is kind:
        return f"leanstep.{kind.__name__}"
    suffix = "" if base.__name__ == "Optimizer" else f"(leanstep.{base.__name__})"
    return f"{kind.__module__}.{kind.__qualname__}{suffix}"


def family_of_class(name: str) -> str | None:
    """The family of a `class_name`, or None for a class that has only `Optimizer` as its base."""
    found = re.search(r"(?:^|\()leanstep\.(\w+)\)?$", name)
    if found is None:
        return None
    family = found[1].lower()
    return "adam" if family == "adamw" else family


def family_of(group: Mapping[str, Any]) -> str | None:
    """The family of a saved group: by the class that it names, or else by its options."""
    if isinstance(name := group.get(CLASS_KEY), str):
        return family_of_class(name)
    if RULE_KEY in group:
        return None
    fitting = [
        name
        for name, family in FAMILIES.items()
        if family.signature
        and family.signature <= group.keys()
        and family.never_has.isdisjoint(group)
    ]
    if len(fitting) > 1:
        fitting = [name for name in fitting if not FAMILIES[name].never_has]
    return fitting[0] if len(fitting) == 1 else None


def user_rule(rule: Rule) -> str | None:
    """The name of a rule's class, unless the rule is built in."""
    return None if is_ours(type(rule)) else type(rule).__name__


def describe(rule: Rule, for_shapes: Iterable[Rule]) -> dict[str, Any]:
    """What a saved group says of its rule. `for_shapes` are the forms that its parameters get."""
    if is_ours(type(rule)):
        return {}
    moments = {moment.key: moment for form in (rule, *for_shapes) for moment in form.moments}
    declared = tuple(
        (moment.key, moment.second, moment.scaled_by and moment.scaled_by.key, moment.formats)
        for moment in moments.values()
    )
    return {RULE_KEY: user_rule(rule), DECLARED_KEY: declared}
