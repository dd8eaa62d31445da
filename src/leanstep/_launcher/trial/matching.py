"""Decides which of leanstep's optimizers, with which options, takes the original's steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from leanstep._launcher.links import Key, Links
from leanstep._launcher.trial import recording as recordings
from leanstep._launcher.trial.candidates import SLOTS, Sources, own_defaults
from leanstep._launcher.trial.habits import Habits, find_habits
from leanstep._launcher.trial.idle_keys import with_idle_keys_tried
from leanstep._launcher.trial.isolation import unnoticed
from leanstep._launcher.trial.recording import Probe, Recording, record
from leanstep._launcher.trial.replay import replay
from leanstep._launcher.trial.scratch import Original, Untriable, small_shape
from leanstep._launcher.trial.search import Found, search
from leanstep._launcher.trial.state_keys import StateKeys, find_state_keys
from leanstep._optimizer.registry import OptimizerName
from leanstep._options.plain import plain_value
from leanstep._step.settings import Group

_MOST_PROBES = 8
"""A known class is tried on no more kinds of tensors and groups than this at once."""
_MOST_TRIALS = 12
"""A known class that has passed so often is trusted. Some scripts build one for each weight."""
_BY_NAMES_ONLY = ("adafactor", "adamwschedulefree", "ademamix", "lamb", "prodigy", "stableadamw")


class Part(NamedTuple):
    """Parameters of one of the script's groups that the original treats alike."""

    group: int
    positions: list[int]
    links: Links
    state_keys: StateKeys | None = None


@dataclass(frozen=True)
class Match:
    name: OptimizerName
    """leanstep's class."""
    parts: list[Part]
    read_keys: frozenset[str]
    """The keys of the groups on which the original's steps depend."""
    was_tried: bool = True
    steps_without_gradient: bool = False
    needs_routes: bool = False
    """Whether Muon has yet to find the hidden matrices, since the script has another rule."""
    habits: Habits = field(default_factory=Habits)


class Mismatch(Exception):
    """None of the rules that were tried takes the original's steps."""

    def __init__(self, name: str, distance: float) -> None:
        super().__init__(name, distance)
        self.name = name
        """The rule that came nearest."""
        self.distance = distance


@dataclass
class Trials:
    """Runs the trials of one process, and does not repeat one that has passed."""

    _passed: dict[Hashable, dict[Hashable, frozenset[str]]] = field(default_factory=dict)
    """For a known class and each signature that has passed, the keys that its steps read."""
    _found: dict[Hashable, tuple[Found, StateKeys | None, bool]] = field(default_factory=dict)
    """For other classes, what the search has found for each kind of parameter."""

    _habits: dict[Hashable, Habits] = field(default_factory=dict)

    def habits_of(self, original: Original) -> Habits:
        signature = _identity(original), _frozen_arguments(original)
        if signature not in self._habits:
            self._habits[signature] = find_habits(original)
        return self._habits[signature]

    def of_known(self, original: Original, name: str) -> Match:
        """Check that a class has the rule `name`. One that cannot be tried is trusted."""
        trusted = guessed(original, name)
        kinds = _kinds_by_options(original)
        passed = self._passed.setdefault(_identity(original), {})
        signature = (_frozen_arguments(original), *kinds)
        if signature not in passed and len(passed) < _MOST_TRIALS:
            params = list(kinds.values())
            params = params[:: len(params) // _MOST_PROBES + 1]
            if not params:
                return trusted
            with unnoticed():
                try:
                    recording = record(original, params, recordings.STEPS)
                except Untriable:
                    return trusted
                links = [_known_links(original, probe.group, name) for probe in recording.probes]
                outcome = replay(name, recording.probes, links)
            if not outcome.passes or recording.steps_without_gradient:
                return self.of_unknown(original, name)  # it was patched, or its package has changed
            passed[signature] = frozenset(recording.read_keys)
        read_keys = passed.get(signature, next(iter(passed.values())))
        return Match(name, trusted.parts, read_keys)

    def of_unknown(self, original: Original, name: str | None) -> Match:
        """Find the options, and without a `name` the rule. Raises `Mismatch` or `Untriable`."""
        params = [param for group in original.groups for param in group["params"]]
        if not params:
            raise Untriable("it has no parameters yet")
        with unnoticed():
            # One step on every parameter shows which of them the class treats alike.
            survey = record(original, params, recordings.ONE_STEP)
            kinds = {id(x.param): _kind_of(original, x, survey.read_keys) for x in survey.probes}
            self._search_new_kinds(original, name, survey, kinds)
            results = {key: self._found[name, kind] for key, kind in kinds.items()}
            for key, kind in kinds.items():
                if not isinstance(results[key][0].links.get("lr"), Key):
                    self._found.pop((name, kind), None)  # it holds for this rate alone
            class_name = _class_for([found.name for found, _, _ in results.values()])
            links = {key: _in_class(class_name, result[0]) for key, result in results.items()}
            _check_survey(class_name, survey, links)
        parts = _parts(original, links, {key: result[1] for key, result in results.items()})
        fills = any(result[2] for result in results.values())
        return Match(class_name, parts, frozenset(survey.read_keys), steps_without_gradient=fills)

    def _search_new_kinds(
        self, original: Original, name: str | None, survey: Recording, kinds: dict[int, Hashable]
    ) -> None:
        new = {
            kinds[id(probe.param)]: probe.param
            for probe in survey.probes
            if (name, kinds[id(probe.param)]) not in self._found
        }
        if not new:
            return
        recording = record(original, list(new.values()), recordings.STEPS)
        names = _rules_to_try(name, recording.read_keys)
        results = _solved(original, recording, names)
        results = with_idle_keys_tried(original, recording.probes, results, names)
        for kind, probe, found in zip(new, recording.probes, results, strict=True):
            state_keys = find_state_keys(probe, found.outcome.optimizer)
            found = found._replace(outcome=found.outcome._replace(optimizer=None))
            self._found[name, kind] = found, state_keys, recording.steps_without_gradient


def guessed(original: Original, name: str) -> Match:
    """The match that the names of the options suggest, without a trial."""
    parts = [
        Part(number, list(range(len(group["params"]))), _known_links(original, group, name))
        for number, group in enumerate(original.groups)
    ]
    return Match(name, parts, frozenset(), was_tried=False)


def _known_links(original: Original, group: Group, name: str) -> Links:
    # An argument that a known class does not put into its groups is one that it ignores.
    keys = original.defaults or group
    return Sources(original, group, keys).guess(name.lower(), uses_constants=False)


def _rules_to_try(name: str | None, read_keys: set[str]) -> list[str]:
    if name is None:
        # Another rule is worth a try only if the class has an option that Adam lacks.
        special = read_keys - own_defaults("adam").keys()
        return [
            *SLOTS,
            *(other for other in _BY_NAMES_ONLY if special & own_defaults(other).keys()),
        ]
    name = name if "." in name else name.lower()
    return [name, "adamw"] if name in ("muon", "normuon") else [name]


def _solved(original: Original, recording: Recording, names: list[str]) -> list[Found]:
    """What takes the steps of each probe. Raises `Mismatch` if one has nothing."""
    probes = recording.probes
    sources = [Sources(original, probe.group, recording.read_keys) for probe in probes]
    nearest = []
    for name in names:
        if name not in SLOTS:  # its tensors may depend on each other, so all are tried at once
            links = [probe_sources.guess(name) for probe_sources in sources]
            outcome = replay(name, probes, links)
            if outcome.passes:
                return [Found(name, probe_links, outcome) for probe_links in links]
            nearest.append(Mismatch(name, outcome.distance))
    searched = [name for name in names if name in SLOTS]
    results: list[Found] = []
    if searched:
        distinct: dict[str, Found] = {}
        for probe, probe_sources in zip(probes, sources, strict=True):
            found = search(probe, probe_sources, searched, list(distinct.values()))
            if not found.outcome.passes:
                nearest.append(Mismatch(found.name, found.outcome.distance))
                break
            results.append(found)
            distinct[repr(found[:2])] = found
    if len(results) < len(probes):
        raise min(nearest, key=lambda mismatch: mismatch.distance)
    return results


def _class_for(names: Sequence[str]) -> str:
    """The one class of ours that has all these rules."""
    rules = set(names)
    if rules & {"muon", "normuon"} and rules <= {"muon", "normuon", "adamw"}:
        return "muon"
    if rules == {"adam", "adamw"}:
        return "adam"
    if len(rules) > 1:
        raise Untriable(
            f"it mixes the rules {' and '.join(sorted(rules))}, as no class of ours does"
        )
    return names[0]


def _in_class(class_name: str, found: Found) -> Links:
    """The links of what was found, in the terms of a class that has its rule among others."""
    links = dict(found.links)
    if found.name == "adamw" and class_name == "adam":
        return links | {"decoupled_weight_decay": True}
    if found.name == "adamw" and class_name == "muon":
        adamw = own_defaults("adamw")
        links = {"betas": adamw["betas"]} | links
        links |= {"algorithm": "adamw", "adam_eps": links.pop("eps", adamw["eps"])}
        # Muon's AdamW lacks the other options. If one matters, the check of the survey fails.
        return {option: link for option, link in links.items() if option in own_defaults("muon")}
    return links


def _check_survey(class_name: str, survey: Recording, links: dict[int, Links]) -> None:
    """Raise unless the links give the move of every parameter, and not only of those searched."""
    distinct: dict[Hashable, Probe] = {}
    for probe in survey.probes:
        move = probe.weights[-1].numpy().tobytes()
        distinct.setdefault((id(probe.group), repr(links[id(probe.param)]), move), probe)
    probes = list(distinct.values())
    outcome = replay(class_name, probes, [links[id(probe.param)] for probe in probes])
    if not outcome.passes:
        raise Mismatch(class_name, outcome.distance)


def _parts(
    original: Original, links: dict[int, Links], state_keys: dict[int, StateKeys | None]
) -> list[Part]:
    """Divide the groups by their parameters' links. Each group's first part keeps its place."""
    firsts, further = [], []
    for number, group in enumerate(original.groups):
        parts: dict[str, Part] = {}
        for position, param in enumerate(group["params"]):
            param_links = links[id(param)]
            empty = Part(number, [], param_links, state_keys[id(param)])
            parts.setdefault(repr(param_links), empty).positions.append(position)
        first, *others = parts.values() or [Part(number, [], next(iter(links.values())))]
        firsts.append(first)
        further += others
    return firsts + further


def _identity(original: Original) -> tuple[Any, Any]:
    """The class, together with its step, since a script may patch that."""
    return original.call.kind, original.call.kind.step


def _frozen(values: dict[str, Any]) -> str:
    """Options as text, without the rate, since scripts with many optimizers vary that."""
    return repr({key: plain_value(value) for key, value in values.items() if key != "lr"})


def _frozen_arguments(original: Original) -> str:
    return _frozen(original.call.arguments)


def _kinds_by_options(original: Original) -> dict[Hashable, Tensor]:
    """One parameter for each set of options and each number of dimensions."""
    kinds: dict[Hashable, Tensor] = {}
    for group in original.groups:
        options = _frozen({key: group.get(key) for key in original.defaults})
        for param in group["params"]:
            kinds.setdefault((options, len(small_shape(param))), param)
    return kinds


def _kind_of(original: Original, probe: Probe, read_keys: set[str]) -> Hashable:
    """All that may decide how the class treats a parameter."""
    return (
        _identity(original),
        _frozen_arguments(original),
        _frozen({key: probe.group.get(key) for key in sorted(read_keys)}),
        repr(original.marks.get(id(probe.param))),
        tuple(probe.state),
        probe.weights[0].shape,
    )
