"""Which class, and which rule, a saved group belongs to."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from leanstep._ir.rule import Rule

CLASS_KEY = "optimizer_class"
"""The class that saved the group, as in "leanstep.AdamW" or "my.Rule".

A subclass of a built-in optimizer is named with its base, as in "my.Sub(leanstep.AdamW)".
"""
RULE_KEY = "user_rule"
"""The name of the rule's class, if that is not one of ours."""
DECLARED_KEY = "user_moments"
"""The moments that a user's rule declares, so that the commands can read them without its code."""


Translate: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], None]
"""Rewrites as leanstep's a copy of one parameter's state that a package saved, given its group."""


class Family(NamedTuple):
    """How to recognize and read the files of one optimizer class. Adam and AdamW are one family."""

    signature: frozenset[str] = frozenset()
    """Options that together identify a saved group that names no class, such as one of torch's."""
    never_has: frozenset[str] = frozenset()
    """Options that rule the family out.

    A family that lists any is chosen by its signature only if no other family fits.
    """
    switches: frozenset[str] = frozenset()
    """Further options of this family, which the other classes must refuse."""
    from_package: Translate | None = None
    bitsandbytes_moments: tuple[str, ...] = ()
    """The moments that bitsandbytes keeps as `state1` and `state2`, unless they are Adam's."""


FAMILIES: dict[str, Family] = {}
"""Each family, by its class's name in lower case. A rule's file adds its own through `register`."""


def rule_options() -> frozenset[str]:
    """The options that only some optimizers have."""
    options = (family.signature | family.switches for family in FAMILIES.values())
    return frozenset().union(*options)


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "leanstep"


def class_name(kind: type) -> str:
    """What a saved group calls an optimizer's class; see `CLASS_KEY`."""
    base = next(parent for parent in kind.__mro__ if is_ours(parent) and hasattr(parent, "step"))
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
    saved_class = group.get(CLASS_KEY)
    if isinstance(saved_class, str):
        return family_of_class(saved_class)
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
    """The entries by which a saved group describes a user's rule. A built-in rule needs none.

    `for_shapes` are the variants of the rule that the group's parameters get for their shapes.
    """
    if is_ours(type(rule)):
        return {}
    moments = {moment.key: moment for form in (rule, *for_shapes) for moment in form.moments}
    declared = []
    for moment in moments.values():
        scaled_by = moment.scaled_by.key if moment.scaled_by else None
        declared.append((moment.key, moment.second, scaled_by, moment.formats))
    return {RULE_KEY: user_rule(rule), DECLARED_KEY: tuple(declared)}
