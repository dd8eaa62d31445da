"""Searches for the rule and the options that take one probe's steps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leanstep._launcher.links import Links
from leanstep._launcher.trial.candidates import SLOTS, Sources
from leanstep._launcher.trial.recording import Probe
from leanstep._launcher.trial.replay import Outcome, replay

_MOST_STARTS = 3, 1
"""For the likely rules, and for the others."""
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
    results = []
    for start in _starts(probe, sources, names):
        found = _improved(start, probe, sources)
        if found.outcome.passes:
            by_name = sources.guess(found.name)
            return found._replace(links=sources.without_doubtful(found.links, by_name))
        results.append(found)
    return min(results, key=lambda found: found.outcome.distance)


def _starts(probe: Probe, sources: Sources, names: Sequence[str]) -> Iterator[Found]:
    """Where to begin searching, the likeliest first: rules with as many moments as the original."""
    shape = probe.weights[0].shape
    moments = sum(getattr(value, "shape", None) == shape for value in probe.state.values())
    likely = [name for name in names if (name in ("adam", "adamw")) == (moments > 1)]
    unlikely = [name for name in names if name not in likely]
    for batch, count in zip(filter(None, (likely, unlikely)), _MOST_STARTS, strict=False):
        starts = [
            Found(name, links, replay(name, [probe], [links]))
            for name in batch
            for links in _first_guesses(name, probe, sources)
        ]
        starts.sort(key=lambda start: (not start.outcome.passes, _mean_score(start)))
        # Without decay Adam and AdamW begin alike, and such twins must not crowd out other starts.
        scores = list(dict.fromkeys(start.outcome.score for start in starts))[:count]
        yield from (start for start in starts if start.outcome.score in scores)


def _first_guesses(name: str, probe: Probe, sources: Sources) -> list[Links]:
    by_name, by_size = sources.guess(name), sources.guess_by_size(name)
    guesses = [by_name] if by_name == by_size else [by_size, by_name]
    if name in ("adam", "adamw"):
        if "eps" not in by_name and "eps" in by_size and by_size["weight_decay"]:
            # Both may be small, so their sizes do not tell which is which.
            swapped = {"eps": by_size["weight_decay"], "weight_decay": by_size["eps"]}
            guesses.append(by_size | swapped)
        # A search that changes one option at a time would make up for this one with another eps.
        return [*guesses, *(links | {"eps_hat": True} for links in guesses)]
    if "muon" in name and probe.weights[0].dim() == 3:
        return [{"stacked": False} | links for links in guesses]
    return guesses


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
        if best is before or (before.outcome.passes and best.outcome.passes):
            break
    return best
