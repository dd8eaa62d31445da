"""Keywords and group keys as users type them: misspelt, in capitals, or meant for another rule."""

import difflib
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from leanstep._options.checks import flag
from leanstep._options.plain import plain_options
from leanstep._options.shared import OPTIONS, PROCESS_GROUP, TORCH_SWITCHES

_OTHER_NAMES = {"learning_rate": "lr", "epsilon": "eps"} | {
    option.other_name: name for name, option in OPTIONS.items() if option.other_name
}
"""What other libraries call leanstep's options."""
_COMMON_WORDS = {"warmup_steps", "bits", "momentum", "eps", "clip_threshold"}
"""Options of some rules that loops also use for their own ends."""


def refuse_unknown_keywords(owner: str, given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            meant = [
                *(x for x in known if x == _OTHER_NAMES.get(name) or x.startswith(f"{name}_")),
                *difflib.get_close_matches(name, known, cutoff=0.8),
            ]
            hint = f"; the nearest is {' or '.join(map(repr, dict.fromkeys(meant)))}" * bool(meant)
            raise TypeError(f"{owner} has no option {name!r}{hint}")


def as_typed(group: Mapping[str, Any]) -> dict[str, Any]:
    """Options as plain values. Names of formats and other choices may come in any case."""
    plain = plain_options(group)
    for name in plain.keys() & OPTIONS.keys():
        if OPTIONS[name].is_choice:
            plain[name] = _lowered(plain[name])
    for name in (name for name in TORCH_SWITCHES if isinstance(plain.get(name), str)):
        flag(plain, name)
    return plain


def _lowered(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_lowered, value))
    return value.lower() if isinstance(value, str) else value


def check_stray_keys(
    owner: str, group: Mapping[str, Any], known: Collection[str], of_other_rules: frozenset[str]
) -> None:
    """A new group keeps the loop's own keys, but no misspelt option or other rule's switch."""
    if PROCESS_GROUP in group:
        raise ValueError(f"{PROCESS_GROUP} is a keyword of {owner}, and no option of a group")
    for name in (name for name in group if name not in known and isinstance(name, str)):
        if name in of_other_rules - _COMMON_WORDS:
            raise ValueError(f"{owner} has no option {name!r}")
        if name in ("momentum", "eps"):
            warnings.warn(f"{owner} keeps a group's {name!r}, but does not use it", stacklevel=2)
        # A name with words added, such as "weight_decay_end", is another name.
        alike = [x for x in known if x.count("_") == name.count("_") and x not in name]
        for nearest in difflib.get_close_matches(name, alike, n=1, cutoff=0.85):
            raise ValueError(f"{owner} has no option {name!r}; the nearest is {nearest!r}")
    # Frameworks give every group one, so a decay of zero must pass.
    if "weight_decay" not in known and group.get("weight_decay"):
        raise ValueError(f"{owner} has no option 'weight_decay'")
