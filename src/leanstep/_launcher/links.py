"""How the options of leanstep's optimizer follow from the keys of a script's group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Key:
    """Stands for the value of a key in the script's group, or for one item of that value."""

    name: str
    index: int | None = None


Links: TypeAlias = dict[str, Any]
"""By option: a `Key`, a constant, or a tuple of those."""


def value_of(link: Any, group: Mapping[str, Any]) -> Any:
    if isinstance(link, Key):
        value = group[link.name]
        return value if link.index is None else value[link.index]
    if isinstance(link, tuple):
        return tuple(value_of(item, group) for item in link)
    return link


def options_of(links: Links, group: Mapping[str, Any]) -> dict[str, Any]:
    return {option: value_of(link, group) for option, link in links.items()}


def with_constant(link: Any, name: str, group: Mapping[str, Any]) -> Any:
    """The link, with the group's present value wherever it follows the key of this name."""
    if isinstance(link, tuple):
        return tuple(with_constant(item, name, group) for item in link)
    return value_of(link, group) if isinstance(link, Key) and link.name == name else link


def keys_in(link: Any) -> Iterator[Key]:
    if isinstance(link, Key):
        yield link
    elif isinstance(link, tuple):
        for item in link:
            yield from keys_in(item)


def linked_names(links: Links) -> set[str]:
    """The names of the script's keys that any option follows."""
    return {key.name for link in links.values() for key in keys_in(link)}
