"""Keywords and group keys as users type them: misspelt, in capitals, or meant for another rule."""

import difflib
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from leanstep._options.checks import flag
from leanstep._options.plain import plain_options
from leanstep._options.shared import OPTIONS, PROCESS_GROUP, TORCH_SWITCHES

_OTHER_NAMES = {
    "learning_rate": "lr",
    "epsilon": "eps",
    **{option.other_name: name for name, option in OPTIONS.items() if option.other_name},
}
"""What other libraries call leanstep's options."""
_COMMON_WORDS = {"warmup_steps", "bits", "momentum", "eps", "clip_threshold"}
"""Options of some rules whose names training loops also use for their own keys in a group."""


def refuse_unknown_keywords(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Raise for a keyword that the class `owner` does not know, and suggest what was meant."""
    for name in given:
        if name not in known:
            message = f"{owner} has no option {name!r}"
            if nearest := _nearest_options(name, known):
                message += f"; the nearest is {' or '.join(map(repr, nearest))}"
            raise TypeError(message)


def _nearest_options(name: str, known: Collection[str]) -> list[str]:
    """The options that other libraries call `name`, that begin with it, or that are spelt alike."""
    nearest = [
        option
        for option in known
        if option == _OTHER_NAMES.get(name) or option.startswith(f"{name}_")
    ]
    nearest += difflib.get_close_matches(name, known, cutoff=0.8)
    return list(dict.fromkeys(nearest))


def as_typed(group: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a user typed, as plain values, with formats and choices in lower case."""
    plain = plain_options(group)
    for name in plain.keys() & OPTIONS.keys():
        if OPTIONS[name].is_choice:
            plain[name] = _lowered(plain[name])
    for name in TORCH_SWITCHES:
        if isinstance(plain.get(name), str):
            flag(plain, name)  # which refuses a string
    return plain


def _lowered(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_lowered, value))
    return value.lower() if isinstance(value, str) else value


def check_stray_keys(
    owner: str, group: Mapping[str, Any], known: Collection[str], of_other_rules: frozenset[str]
) -> None:
    """Refuse a new group's key if it is a misspelt option, or an option of another rule.

    Other unknown keys pass, since training loops keep data of their own in groups.
    """
    if PROCESS_GROUP in group:
        raise ValueError(f"{PROCESS_GROUP} is a keyword of {owner}, and no option of a group")
    for name in group:
        if name in known or not isinstance(name, str):
            continue
        if name in of_other_rules - _COMMON_WORDS:
            raise ValueError(f"{owner} has no option {name!r}")
        if name in ("momentum", "eps"):
            warnings.warn(f"{owner} keeps a group's {name!r}, but does not use it", stacklevel=2)
        # A name with words added, such as "weight_decay_end", is another name.
        candidates = [
            option
            for option in known
            if option.count("_") == name.count("_") and option not in name
        ]
        if nearest := difflib.get_close_matches(name, candidates, n=1, cutoff=0.85):
            raise ValueError(f"{owner} has no option {name!r}; the nearest is {nearest[0]!r}")
    # Frameworks give every group a weight decay, so one of zero must pass.
    if "weight_decay" not in known and group.get("weight_decay"):
        raise ValueError(f"{owner} has no option 'weight_decay'")
