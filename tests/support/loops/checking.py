"""Draws a loop from a seed, compares its runs, and shrinks a loop that fails."""

import random
import re
import traceback
import warnings
from functools import lru_cache
from typing import NamedTuple
from unittest import mock

import numpy as np

from leanstep._offload import buckets, transfers
from support.loops.fragments import COMPANIONS
from support.loops.training import FRAGMENTS, RULES, SHAPES, Loop, Run, Use


class Outcome(NamedTuple):
    kind: str
    """"equal", "refused", "failed", or "invalid" if the loop fails with torch's optimizer too."""
    detail: str = ""


def draw(seed):
    rng = random.Random(seed)
    steps = rng.randint(3, 6)
    favourite = rng.choice(list(SHAPES))  # fragments meet more often on one weight
    # Half of the loops have only fragments that no mode may refuse, so that long ones end too.
    names = list(FRAGMENTS)
    if rng.random() < 0.5:
        names = [name for name in names if not FRAGMENTS[name].refusals]

    def use_of(name):
        weight = favourite if rng.random() < 0.5 else rng.choice(list(SHAPES))
        count = steps if rng.random() < 0.3 else rng.randint(1, steps)
        return Use(name, weight, tuple(sorted(rng.sample(range(steps), count))))

    uses = []
    for name in rng.choices(names, k=rng.randint(1, 8)):
        uses.append(use_of(name))
        if name in COMPANIONS and rng.random() < 0.8:
            uses.append(use_of(rng.choice(COMPANIONS[name])))
    rng.shuffle(uses)
    return Loop(
        tuple(uses),
        rule=rng.choice(list(RULES)),
        steps=steps,
        groups=rng.randint(1, 3),
        dtype=rng.choice(["float64", "float64", "float32"]),
        bucket=rng.choice([1, 24, 1 << 21]),
        waiting_bytes=rng.choice([48, 1 << 28]),
    )


def _train(loop, mode):
    """The run, and the error that has ended it, if any."""
    run = Run(loop, mode)
    with (
        mock.patch.dict(buckets.BUCKET_ELEMENTS, cpu=loop.bucket),
        mock.patch.object(transfers, "WAITING_GRADIENT_BYTES", loop.waiting_bytes),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            run.train()
        except Exception as error:
            return run, error
        finally:
            run.close()
    return run, None


_train_oracle = lru_cache(maxsize=4)(_train)


def check(loop, mode):
    """Run a loop in a mode and with its oracle.

    An iteration that raises is not compared, but all before it are. So a wrong update must be
    refused by the end of its own iteration.
    """
    loop = loop._replace(uses=tuple(x for x in loop.uses if x.fragment not in mode.left_out))
    oracle, error = _train_oracle(loop, mode.oracle)
    if error is not None:
        return Outcome("invalid", repr(error))
    ours, error = _train(loop, mode)
    seen = ours.seen
    if error is not None:
        seen = [pair for pair in seen if not pair[0].endswith(f" {ours.step}")]
    if difference := _first_difference(seen, oracle.seen, mode.tolerance(loop)):
        return Outcome("failed", difference)
    if error is None:
        return Outcome("equal")
    patterns = [FRAGMENTS[name].refusals.get(mode.refuses_like or mode.name) for name in ours.begun]
    if any(pattern and re.search(pattern, str(error)) for pattern in patterns):
        return Outcome("refused", str(error))
    return Outcome("failed", "".join(traceback.format_exception(error, limit=-4)))


def _first_difference(seen, expected, tolerance):
    for (label, value), (expected_label, wanted) in zip(seen, expected, strict=False):
        is_alike = label == expected_label and np.shape(value) == np.shape(wanted)
        if not (is_alike and np.allclose(value, wanted, tolerance, tolerance, equal_nan=True)):
            return f"{label} is {value}\nwith torch, {expected_label} is {wanted}"
    return None


def shrink(loop, mode):
    """A loop that still fails, and from which nothing more can be taken."""
    while True:
        simpler = (x for x in _simpler_loops(loop) if check(x, mode).kind == "failed")
        found = next(simpler, None)
        if found is None:
            return loop
        loop = found


def _simpler_loops(loop):
    uses = loop.uses
    for index in range(len(uses)):
        yield loop._replace(uses=uses[:index] + uses[index + 1 :])
    if loop.steps > 1:
        yield loop._replace(steps=loop.steps - 1)
    for name, default in Loop._field_defaults.items():
        if name != "steps" and getattr(loop, name) != default:
            yield loop._replace(**{name: default})
    for index, use in enumerate(uses):
        for step in use.steps:
            rarer = use._replace(steps=tuple(x for x in use.steps if x != step))
            yield loop._replace(uses=(*uses[:index], rarer, *uses[index + 1 :]))


def report(seed, mode, outcome):
    """Describe the failure of a seed's loop by the smallest loop that fails too."""
    small = shrink(draw(seed), mode)
    again = check(small, mode)
    if again.kind != "failed":
        return f"seed {seed} fails with {mode.name}, but not every time\n{outcome.detail}"
    return f"seed {seed} fails with {mode.name}, and so does\n{small}\n{again.detail}"
