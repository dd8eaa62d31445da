"""Decides whether two runs differ by more than chance and the formats explain.

No table of tolerances can know how much a model amplifies a small error. So where the runs differ,
control runs measure that: one of the script's own optimizer with nudged gradients, and one of
leanstep's with the script's formats.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from leanstep._launcher.compare.results import Distance, Run, distance

_SAME = 1e-3
"""A distance that needs no explanation."""
_CHANCE_MARGIN = 3
"""One control run shows the size of chance only roughly."""
_DROWNED = 1 / _CHANCE_MARGIN
"""With so much chance, even runs that have nothing in common would pass."""


class Verdict(NamedTuple):
    text: str
    differs: bool = False
    chance: float | None = None
    """The distance between two runs of the script's own optimizer."""
    with_its_formats: float | None = None
    """The distance of leanstep's run with the script's formats."""


def judge(
    stock: Run,
    ours: Run,
    found: Distance,
    run_with_its_formats: Callable[[], Run],
    run_nudged: Callable[[], Run],
) -> Verdict:
    """Judge the distance that was `found`. A control run is started only if it is needed."""
    if not math.isfinite(found.stock_move):
        return Verdict(
            "Nothing can be told, since the script's own optimizer has left weights that are not "
            "finite."
        )
    if not math.isfinite(found.overall):
        return Verdict(
            "leanstep's optimizer has left weights that are not finite, and the script's own has "
            "not. That is a real difference.",
            differs=True,
        )
    if not (found.stock_move or found.overall):
        return Verdict(
            "Nothing can be told, since neither run has moved the weights. Try more steps."
        )
    if found.overall <= _SAME:
        return Verdict("leanstep's optimizer moves the weights as the script's own does.")
    exact = None
    if not ours.ranks[0].is_exact:
        control = run_with_its_formats()
        if control.failure:
            return _undecided(found, control)
        exact = distance(stock, control).overall
        if exact <= _SAME:
            return Verdict(_by_formats(found, exact), with_its_formats=exact)
    control = run_nudged()
    if control.failure:
        return _undecided(found, control)
    chance = distance(stock, control).overall
    by_chance = (
        f"two runs of the script's own optimizer, apart only by rounding, differ by {share(chance)}"
    )
    is_drowned = chance >= _DROWNED or math.isnan(chance)
    if is_drowned or (not found.has_same_start and found.overall <= _CHANCE_MARGIN * chance):
        advice = "Try fewer steps" if found.has_same_start else "Give the script a fixed seed"
        return Verdict(f"Nothing can be told, since {by_chance}. {advice}.", False, chance, exact)
    if found.overall <= _CHANCE_MARGIN * chance:
        text = f"The moves differ by {share(found.overall)}, which is chance: {by_chance}."
        return Verdict(text, False, chance, exact)
    if exact is not None and exact <= _CHANCE_MARGIN * chance:
        return Verdict(
            f"{_by_formats(found, exact)} That is chance: {by_chance}.", False, chance, exact
        )
    text = f"The moves differ by {share(found.overall)}, which is a real difference: {by_chance}"
    if exact is not None:
        text += f", and with the script's formats leanstep is still {share(exact)} away"
    return Verdict(f"{text}.", True, chance, exact)


def _by_formats(found: Distance, exact: float) -> str:
    return (
        f"The moves differ by {share(found.overall)}, which the formats explain. With fp32 moments "
        f"and without master bits, leanstep is {share(exact)} from the script's own optimizer."
    )


def _undecided(found: Distance, control: Run) -> Verdict:
    what = "ran out of memory" if control.failure == "out of memory" else "failed"
    return Verdict(
        f"The moves differ by {share(found.overall)}. The control run that could have explained "
        f"that {what}.",
        differs=True,
    )


def share(value: float) -> str:
    """A distance as a percentage."""
    if 0 < value < 1e-5:
        return "under 0.001%"
    return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%"
