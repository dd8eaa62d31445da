"""Tries the options that a script has left at zero, and may raise later.

At zero an option shows nothing of its meaning: a decay may be Adam's, AdamW's or neither. A link
stays only if the steps also agree at another value. Otherwise it becomes a constant, so that the
script is stopped if it ever changes the key.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from leanstep._launcher.links import Key, keys_in, value_of, with_constant
from leanstep._launcher.trial.candidates import SLOTS
from leanstep._launcher.trial.recording import STEPS, Probe, record
from leanstep._launcher.trial.replay import replay
from leanstep._launcher.trial.scratch import Original, Untriable
from leanstep._launcher.trial.search import Found
from leanstep._options.plain import plain_value

_RAISED = 0.25
"""A value that is valid for any decay, beta, momentum or eps."""


def with_idle_keys_tried(
    original: Original, probes: Sequence[Probe], results: Sequence[Found], names: Sequence[str]
) -> list[Found]:
    """The results of the search, corrected. `names` are the rules that may be chosen."""
    results = list(results)
    users: dict[Key, list[int]] = {}
    for number, (probe, found) in enumerate(zip(probes, results, strict=True)):
        for key in dict.fromkeys(_idle_keys(probe, found)):
            users.setdefault(key, []).append(number)
    for key, numbers in users.items():
        users_probes = [probes[number] for number in numbers]
        rules = _rules_when_raised(
            original, key, users_probes, [results[number] for number in numbers], names
        )
        for place, number in enumerate(numbers):
            found = results[number]
            if rules:
                results[number] = found._replace(name=rules[place])
            else:
                group = probes[number].group
                links = {k: with_constant(x, key.name, group) for k, x in found.links.items()}
                results[number] = found._replace(links=links)
    return results


def _idle_keys(probe: Probe, found: Found) -> Iterator[Key]:
    for slot in SLOTS.get(found.name, ()):
        if slot.names and slot.option != "lr":  # a rate of zero is raised in every trial
            for key in keys_in(found.links.get(slot.option)):
                if value_of(key, probe.group) == 0:
                    yield key


def _rules_when_raised(
    original: Original,
    key: Key,
    probes: Sequence[Probe],
    results: Sequence[Found],
    names: Sequence[str],
) -> list[str] | None:
    """Each probe's rule when the key is not zero, or None if one has no such rule."""
    value: Any = _RAISED
    if key.index is not None:
        value = list(plain_value(probes[0].group[key.name]))
        value[key.index] = _RAISED
    try:
        recording = record(original, [probe.param for probe in probes], STEPS, {key.name: value})
    except Untriable:
        return None
    rules = []
    for probe, found in zip(recording.probes, results, strict=True):
        candidates = [found.name]
        if found.name == "adamw" and "adam" in names:  # without decay, the two are one rule
            candidates.append("adam")
        passing = (name for name in candidates if replay(name, [probe], [found.links]).passes)
        rule = next(passing, None)
        if rule is None:
            return None
        rules.append(rule)
    return rules
