"""Proposes the options of leanstep's with which a class might have the same rule.

Names only decide what is tried first. Any number of the script's is tried wherever it could fit.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from leanstep._launcher.links import Key, Links, keys_in, value_of
from leanstep._launcher.trial.scratch import Original
from leanstep._optimizer.registry import find_optimizer, implied_options
from leanstep._options.plain import is_same, plain_value
from leanstep._options.shared import TORCH_SWITCHES
from leanstep._step.settings import Group


class Slot(NamedTuple):
    """One option of a rule, or one item of it, whose value is searched for."""

    option: str
    usual: tuple[Any, ...]
    """Values that a class may have written into its code."""
    names: str = ""
    """A pattern for what scripts call it. If it is empty, only the usual values are tried."""
    low: float = 0
    high: float = math.inf
    item: int | None = None
    typical: tuple[float, float] | None = None
    """The range in which its value usually lies."""


_FLAG = (False, True)
_SLOW = (0.5, 1)
_LARGEST_COMPLEMENT = 0.2
_RATE = Slot("lr", (), r"lr|learning_?rate|.*_lr", typical=(1e-7, 0.4))
_DECAY = Slot("weight_decay", (0.0,), r"(.*_)?(weight_?decay|wd|decay|l2)", typical=(0, 1))
_MAXIMIZE = Slot("maximize", _FLAG)
_BETAS = (
    Slot("betas", (0.9, 0.95), r"(.*_)?(betas\[0\]|b(eta)?_?1)", 0, 1, 0, _SLOW),
    Slot("betas", (0.999, 0.99, 0.98, 0.95), r"(.*_)?(betas\[1\]|b(eta)?_?2)", 0, 1, 1, _SLOW),
)
_MOMENTUM = Slot(
    "momentum", (0.0, 0.9, 0.95), r"mom(entum)?|mu|beta1?|betas\[0\]", 0, 1, typical=_SLOW
)
_ADAM = (
    _RATE,
    *_BETAS,
    Slot("eps", (1e-8, 1e-6, 1e-7, 1e-10), r"(.*_)?e(ps(ilon)?)?", 0, 1, typical=(1e-30, 1e-3)),
    _DECAY,
    *(Slot(name, _FLAG) for name in ("bias_correction", "eps_hat", "amsgrad")),
    _MAXIMIZE,
)
_MUON = (
    Slot("adjust_lr_fn", ("original", "match_rms_adamw")),
    _RATE,
    _MOMENTUM,
    _DECAY,
    Slot("nesterov", _FLAG),
    Slot("ns_steps", (5, 6), r"(ns|backend|newton_schulz)_?(steps|iters)", 1, 20),
    Slot("ns_coefficients", ((3.4445, -4.7750, 2.0315), "polar_express")),
    Slot("stacked", _FLAG),
)
SLOTS: dict[str, tuple[Slot, ...]] = {
    "adamw": _ADAM,
    "adam": _ADAM,
    "lion": (_RATE, *_BETAS, _DECAY, _MAXIMIZE),
    "sgd": (
        *(_RATE, _MOMENTUM, _DECAY, Slot("nesterov", _FLAG)),
        *(Slot("dampening", (0.0,), "dampening", 0, 1), _MAXIMIZE),
    ),
    "muon": _MUON,
    "normuon": (*_MUON, Slot("muon_beta2", (0.95,), r"(.*_)?b(eta)?_?2", 0, 1)),
}
"""The rules whose options are found whatever a class calls them. Others need our names."""


@cache
def own_defaults(name: Any) -> dict[str, Any]:
    """The options that only this class of ours has, with their defaults."""
    parameters = inspect.signature(find_optimizer(name)).parameters.values()
    return {x.name: x.default for x in parameters if x.default is not x.empty}


class Sources:
    """The values from which the original may have taken the options of one group.

    Args:
        original: The script's optimizer.
        group: One of its groups.
        keys: The keys of the group that may be options of the class.
    """

    def __init__(self, original: Original, group: Group, keys: Collection[str]) -> None:
        self._group = group
        self._keys = [key for key in group if key in keys]
        self._constants = {
            name: value
            for name, value in (original.call.arguments | original.attributes).items()
            if name not in self._keys
        }
        self._numbers: dict[str, Any] = dict(_numbers_in(self._constants, as_keys=False))
        """Each number as a link, by a name such as "betas[0]". The group's come first."""
        in_group = dict(_numbers_in({key: group[key] for key in self._keys}, as_keys=True))
        self._numbers = in_group | {k: x for k, x in self._numbers.items() if k not in in_group}

    def guess(self, name: str, uses_constants: bool = True) -> Links:
        """The links that the names suggest. Without `uses_constants`, only the group counts."""
        defaults = own_defaults(name)
        links: Links = {}
        for option in (*defaults, *TORCH_SWITCHES):
            if option in self._keys:
                links[option] = Key(option)
            elif uses_constants and option in self._constants and option in defaults:
                links[option] = plain_value(self._constants[option])
        named_alike = set(links)
        for slot in SLOTS.get(name, ()):
            if not slot.names or slot.option in named_alike:
                continue
            for label, link in self._fitting(slot):
                if re.fullmatch(slot.names, label) and (uses_constants or isinstance(link, Key)):
                    links = self.changed(name, links, slot, link)
                    break
        if "weight_decay" in defaults:
            links.setdefault("weight_decay", 0.0)
        return links | implied_options(name)

    def guess_by_size(self, name: str) -> Links:
        """`guess`, with the script's other numbers in the open slots for which they are typical."""
        links = self.guess(name)
        is_named = {slot: self._is_named(slot) for slot in SLOTS[name] if slot.typical}
        unused = [
            link
            for label, link in self._numbers.items()
            if not any(re.fullmatch(slot.names, label) for slot in is_named)
        ]
        if all(is_named.values()) or not unused:
            return links
        for slot in sorted(is_named, key=lambda slot: slot is _DECAY):  # which takes what is left
            low, high = slot.typical or (0, 0)
            fitting = [link for link in unused if low <= value_of(link, self._group) <= high]
            if fitting and not is_named[slot]:
                # The rate is usually the first number. Of two betas, the first is the smaller.
                link = fitting[0] if slot is _RATE else min(fitting, key=self._number)
                links = self.changed(name, links, slot, link)
                unused.remove(link)
        return links

    def _is_named(self, slot: Slot) -> bool:
        return any(re.fullmatch(slot.names, label) for label, _ in self._fitting(slot))

    def _number(self, link: Any) -> float:
        return float(value_of(link, self._group))

    def _fitting(self, slot: Slot) -> Iterator[tuple[str, Any]]:
        for label, link in self._numbers.items():
            if slot.low <= value_of(link, self._group) <= slot.high:
                yield label, link

    def alternatives(self, slot: Slot) -> list[Any]:
        """The links to try for a slot, of which no two have the same value."""
        links = [link for _, link in self._fitting(slot)] if slot.names else []
        if slot.typical == _SLOW:  # a small number is no beta, but some classes take 1 - beta
            small = [link for link in links if 0 < self._number(link) <= _LARGEST_COMPLEMENT]
            links = [link for link in links if link not in small]
            links += [1 - self._number(link) for link in small if self._number(link) >= 1e-5]
        by_value: dict[Any, Any] = {}
        for link in (*links, *slot.usual):
            by_value.setdefault(plain_value(_as_number(value_of(link, self._group))), link)
        if slot is _RATE:  # a class may go on with the rate that it was constructed with
            return [*by_value.values(), *(x for x in by_value if by_value[x] == Key("lr"))]
        return list(by_value.values())

    def changed(self, name: str, links: Links, slot: Slot, link: Any) -> Links:
        """A copy of `links` that has `link` in the slot."""
        if slot.item is None:
            return links | {slot.option: link}
        whole = links.get(slot.option, own_defaults(name)[slot.option])
        if isinstance(whole, Key):
            whole = (Key(whole.name, 0), Key(whole.name, 1))
        items = list(whole)
        items[slot.item] = link
        return links | {slot.option: tuple(items)}

    def without_doubtful(self, links: Links, guess: Links) -> Links:
        """The links, with a constant in place of a key that another of equal value may stand for.

        The trial cannot tell such keys apart, and following the wrong one would be worse than
        refusing when either changes.
        """

        def settled(link: Any, expected: list[Key]) -> Any:
            if isinstance(link, tuple):
                return tuple(settled(item, expected) for item in link)
            if not isinstance(link, Key) or link.name in [key.name for key in expected]:
                return link
            value = value_of(link, self._group)
            keys = [other for other in self._numbers.values() if isinstance(other, Key)]
            equal = [key for key in keys if is_same(value_of(key, self._group), value)]
            return link if len(equal) == 1 else value

        return {
            option: settled(link, list(keys_in(guess.get(option))))
            for option, link in links.items()
        }


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and not value.is_meta
    return type(value) in (int, float)


def _numbers_in(values: Mapping[str, Any], as_keys: bool) -> Iterator[tuple[str, Any]]:
    """Yield a name and a link for each number among the values, and in their short sequences."""
    for name, given in values.items():
        if not isinstance(name, str) or name in ("state", "defaults", "param_groups"):
            continue
        value = plain_value(given)
        if _is_number(value):
            yield name, Key(name) if as_keys else _as_number(value)
        elif isinstance(value, list | tuple) and len(value) <= 3:
            for index, item in enumerate(value):
                if _is_number(item):
                    yield f"{name}[{index}]", Key(name, index) if as_keys else _as_number(item)
