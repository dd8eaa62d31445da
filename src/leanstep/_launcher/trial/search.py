"""Searches for the rule and the options that take one probe's steps."""

from collections.abc import Sequence
from typing import NamedTuple

from leanstep._launcher.links import Links
from leanstep._launcher.trial.candidates import SLOTS, Sources
from leanstep._launcher.trial.recording import Probe
from leanstep._launcher.trial.replay import Outcome, replay

_MOST_SWEEPS = 3
_LEAST_GAIN = 1e-3
_LEAST_GAIN_ONCE_PASSING = 2.0
"""Options that pass give way only to clearly better ones, and not to those that noise favours."""


class Found(NamedTuple):
    name: str
    links: Links
    outcome: Outcome


def search(probe: Probe, sources: Sources, names: Sequence[str], earlier: Sequence[Found]) -> Found:
    """The first rule among `names` that passes, or else the one that comes nearest.

    What was found for `earlier` probes is tried first, since most groups have the same links.
    """
    for name, links, before in earlier:
        outcome = replay(name, [probe], [links])
        if before.passes and outcome.passes and (not outcome.score or "muon" in name):
            return Found(name, links, outcome)
    starts = [
        Found(name, links, replay(name, [probe], [links]))
        for name in names
        for links in _first_guesses(name, probe, sources)
    ]
    results = []
    for start in sorted(starts, key=lambda found: (not found.outcome.passes, _mean_score(found))):
        found = _improved(start, probe, sources)
        if found.outcome.passes:
            return found._replace(links=sources.without_doubtful(found.links, start.links))
        results.append(found)
    return min(results, key=lambda found: found.outcome.distance)


def _first_guesses(name: str, probe: Probe, sources: Sources) -> list[Links]:
    links = sources.guess(name)
    if name in ("adam", "adamw"):
        # A search that changes one option at a time would make up for this one with another eps.
        return [links, links | {"eps_hat": True}]
    if "muon" in name and probe.weights[0].dim() == 3:
        return [{"stacked": False} | links]
    return [links]


def _mean_score(found: Found) -> float:
    """A score that is fair between rules. Muon is not scored on the first third of the steps."""
    return found.outcome.score * (1.5 if "muon" in found.name else 1)


def _improved(best: Found, probe: Probe, sources: Sources) -> Found:
    """Change one option at a time, for as long as that brings the steps nearer."""
    name = best.name
    if "muon" in name and probe.weights[0].dim() < 2:
        return best
    for _ in range(_MOST_SWEEPS):
        before = best
        for slot in SLOTS.get(name, ()):
            for link in sources.alternatives(slot):
                if best.outcome.score == 0:
                    return best
                links = sources.changed(name, best.links, slot, link)
                if links == best.links:
                    continue
                gain = _LEAST_GAIN_ONCE_PASSING if best.outcome.passes else _LEAST_GAIN
                outcome = replay(name, [probe], [links], best.outcome.score - gain)
                if outcome.optimizer is not None:
                    best = Found(name, links, outcome)
        if best is before or best.outcome.passes:
            break
    return best
