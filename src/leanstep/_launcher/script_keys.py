"""Keeps a script's keys in a parameter group apart from leanstep's options of the same names.

A group has two forms. In the script's form, which it has between calls of the optimizer, every key
that the script has set holds the script's value. In leanstep's form, which it has during a call,
the options hold leanstep's values, and the script's are set aside under other names.

The script's form lacks those of our options that are not in use. A script may ask for a key of its
own that only some groups have, as in ``group.get("lr_ratio", 0.1)``, and must not get our default.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from leanstep._checkpoint.saved_groups import is_saved
from leanstep._launcher.errors import refusal
from leanstep._launcher.links import Key, Links, linked_names, options_of
from leanstep._options.plain import is_same
from leanstep._options.shared import OPTIONS, WHOLE_OPTIMIZER
from leanstep._step.settings import Group

ASIDE = "script:"
"""The prefix of a key that has been set aside. Checkpoints hold the script's values under it."""
_OPTIONAL = {
    name: option.default
    for name, option in OPTIONS.items()
    if option.on_load != "constructor" and not option.is_torchs and name != "fp32_moments"
}
"""The shared options that the script's form may lack, with their defaults.

Those that tell how state is stored stay, since gradient hooks read some of them between calls.
"""


@dataclass
class GroupKeys:
    """How one group changes between its two forms. Pickles of a hybrid hold these."""

    group: Group
    links: Links
    """The options that follow a key of another name."""
    own: dict[str, Any]
    """Our values of all options that are not simply the script's keys of the same names."""
    fixed: dict[str, Any]
    """Keys that the original reads but no option follows, with the values that were tried."""
    taken: set[str] = field(default_factory=set)
    """The keys of `own` that the script uses too."""
    hidden: frozenset[str] = frozenset()
    """Keys that our class would react to, although the original does not."""
    parent: int | None = None
    """The number of the group that this was split from. The script may edit only that one."""
    inherited: frozenset[str] = frozenset()
    optional: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `own` that the script's form lacks while they have these values."""
    unused: Mapping[str, Any] = field(default_factory=dict)
    """The items of `own` that it lacks at present."""

    @classmethod
    def of(
        cls,
        group: Group,
        links: Links,
        options: Collection[str],
        read_keys: Collection[str],
        neutral_options: Mapping[str, Any],
    ) -> GroupKeys:
        """Describe a group that is in leanstep's form, and has none of the script's keys yet."""
        shared = {option for option, link in links.items() if link == Key(option)}
        our_state = group.keys() - set(options)  # such as Prodigy's `d`, which ours keeps too
        optional = _OPTIONAL | {k: x for k, x in neutral_options.items() if k not in OPTIONS}
        return cls(
            group=group,
            optional={key: x for key, x in optional.items() if key in options and key not in links},
            links={key: x for key, x in links.items() if key not in shared and _has_key(x)},
            own={option: group[option] for option in options if option not in shared},
            fixed=dict.fromkeys(set(read_keys) - linked_names(links) - our_state),
            # torch's cyclic schedulers add this key, and our Muon then takes its momentum from
            # `betas`. That is right only if the scheduler can have written there.
            hidden=frozenset() if "betas" in shared else frozenset({"base_momentum"}),
        )

    def add_script_keys(self, script_group: Group) -> None:
        """Add what else the original's group has, while ours is in leanstep's form."""
        for key, value in script_group.items():
            if key in self.own:
                self.taken.add(key)
                self.group[ASIDE + key] = value
            else:
                self.group.setdefault(key, value)
        self.fixed = {key: copy.copy(script_group.get(key)) for key in self.fixed}
        self._find_unused()

    def keep(self, keys: Collection[str]) -> None:
        """From now on, leave these keys in the script's form even if they are not in use."""
        if not self.optional.keys().isdisjoint(keys):
            self.optional = {key: x for key, x in self.optional.items() if key not in keys}
            self._find_unused()

    def _find_unused(self) -> None:
        self.unused = {
            key: self.own[key]
            for key, default in self.optional.items()
            if key not in self.taken and is_same(self.own[key], default)
        }

    def for_other(self, group: Group) -> GroupKeys:
        """The same, for a dict that a framework has put in this group's place."""
        other = copy.copy(self)
        other.group, other.own, other.taken = group, dict(self.own), set(self.taken)
        return other

    def check(self, groups: list[Group]) -> None:
        """Take up the script's edits, in the script's form. Raises if one cannot be followed."""
        group = self.group
        if self.parent is not None:
            group.update({key: groups[self.parent][key] for key in self.inherited})
        for key, tried in self.fixed.items():
            if group.get(key) is not tried and not is_same(self._scripts_value(key), tried):
                raise refusal(
                    f"the script has changed {key!r} in a group from {tried!r} to "
                    f"{group.get(key)!r}. Its own optimizer reads that key, and leanstep's "
                    "cannot follow it"
                )

    def _scripts_value(self, key: str) -> Any:
        value = self.group.get(key)
        is_ours = key in self.own and key not in self.taken and value is self.own[key]
        return None if is_ours else value

    def _has_our_values(self) -> bool:
        """This is asked twice in every step, so `map` keeps the loop out of Python."""
        return all(map(is_, map(self.group.get, self.own), self.own.values()))

    def to_leanstep(self) -> None:
        group = self.group
        if group.keys().isdisjoint(self.unused):
            group.update(self.unused)
        else:  # the script has set one of these keys, which must stay whatever its value
            self.keep(group.keys())
        if not (self.links or self.taken or self.hidden) and self._has_our_values():
            return
        followed = options_of(self.links, group)
        if not is_saved(group):  # as a wrapper leaves it that has loaded a checkpoint itself
            for key, value in self.own.items():
                if key not in group:
                    group[key] = value
                elif group[key] is not value and not is_same(group[key], value):
                    self.taken.add(key)
        for key in (*self.taken, *self.hidden):
            if key in group:
                group[ASIDE + key] = group.pop(key)
        for key in self.taken:
            group[key] = self.own[key]
        group.update(followed)

    def to_script(self) -> None:
        group = self.group
        if not self._has_our_values():
            self.own = {key: group.get(key, value) for key, value in self.own.items()}
            self._find_unused()
        for key in self.unused:
            group.pop(key, None)
        for key in (*self.taken, *self.hidden):
            if ASIDE + key in group:
                group[key] = group.pop(ASIDE + key)

    def note_loaded_keys(self) -> None:
        """After a load, also count as the script's the keys that its earlier run had taken."""
        self.taken.update(key for key in self.own if ASIDE + key in self.group)
        self._find_unused()

    def set_aside_in(self, saved: Group) -> Group:
        """A group that the original has saved, with the script's keys set aside."""
        return {ASIDE + key if key in self.own else key: value for key, value in saved.items()}


def _has_key(link: Any) -> bool:
    return bool(linked_names({"": link}))


def _read_between_calls(optimizer: Any) -> Collection[str]:
    """The further options that leanstep's hooks read during a forward or backward pass."""
    if optimizer._extension is not None:
        return _OPTIONAL
    if optimizer._in_backward is not None or optimizer._casting.is_started:
        return WHOLE_OPTIMIZER
    return ()


class ScriptsDefaults(dict[str, Any]):
    """The original's ``defaults``, which schedulers inspect and scripts pass to other classes.

    leanstep's further options can be looked up in it, but are not listed.
    """

    ours: dict[str, Any]

    def __missing__(self, key: str) -> Any:
        return self.ours[key]


class ScriptKeys:
    """A context in which all of an optimizer's groups, and its defaults, have leanstep's form."""

    def __init__(self, optimizer: Any, groups: list[GroupKeys], defaults: dict[str, Any]) -> None:
        """The optimizer is in leanstep's form, and this puts it into the script's."""
        self.groups = groups
        self.scripts_defaults: dict[str, Any] = ScriptsDefaults(defaults)
        self.scripts_defaults.ours = optimizer.defaults
        self._seen: dict[int, GroupKeys] = {}
        self._depth = 1
        self.leave(optimizer)

    def enter(self, optimizer: Any) -> None:
        if not self._depth:
            self._follow_list(optimizer.param_groups)
            for keys in self.groups:
                keys.check(optimizer.param_groups)
            for keys in self.groups:
                keys.to_leanstep()
            self.scripts_defaults = optimizer.defaults
            optimizer.defaults = self._our_defaults
        self._depth += 1

    def leave(self, optimizer: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._follow_list(optimizer.param_groups)
            needed = _read_between_calls(optimizer)
            for keys in self.groups:
                if needed:
                    keys.keep(needed)
                keys.to_script()
            self._our_defaults: dict[str, Any] = optimizer.defaults
            optimizer.defaults = self.scripts_defaults

    def _follow_list(self, groups: list[Group]) -> None:
        """Scripts and frameworks may drop, reorder or replace the groups."""
        known = self.groups
        if len(known) == len(groups) and all(
            keys.group is group for keys, group in zip(known, groups, strict=True)
        ):
            return
        if not groups:  # a list that is empty for a moment has nothing to tell
            return
        # DeepSpeed shows the optimizer one group at a time, so absent groups are remembered. Their
        # dicts are not held, since those hold parameters.
        self._seen |= {id(keys.group): keys.for_other({}) for keys in known}
        self.groups = [
            self._seen.get(id(group), known[min(number, len(known) - 1)]).for_other(group)
            for number, group in enumerate(groups)
        ]
