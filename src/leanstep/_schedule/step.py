"""Merges the work of all kinds of parameter into one list of stages."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeAlias

from leanstep._ir.program import Program
from leanstep._schedule import control
from leanstep._schedule.control import StepConfig
from leanstep._schedule.rounds import Round, rounds_of
from leanstep._schedule.stages import Action, Reduce, Scope, Stage
from leanstep._schedule.trace import KernelSpec

Closing: TypeAlias = Callable[[KernelSpec], Program]
"""Gives a sweep that an optimizer adds to the end of the step."""

_CONTROLS = dict(zip(Scope, (Action.EACH_TENSOR, Action.EACH_GROUP, Action.ONCE), strict=True))


@lru_cache(maxsize=256)
def schedule(
    specs: tuple[KernelSpec, ...],
    config: StepConfig,
    clipping: tuple[bool, ...],
    closing: Closing | None = None,
) -> tuple[Stage | Reduce, ...]:
    """The stages of a step over parameters of `specs`. `clipping` says which groups clip.

    The first stage is always the sweep that measures gradients.
    """
    stages = [*_decisions(specs, config, clipping), *_rounds(specs, config)]
    if closing is not None:
        stages.append(Stage(Action.FLAT_SWEEP, {x: closing(x) for x in specs if x.rule}))
    return tuple(stages)


def _rounds(specs: tuple[KernelSpec, ...], config: StepConfig) -> Iterator[Stage | Reduce]:
    """All kinds take a round together, so that its sums travel in one collective."""
    kinds = {spec: rounds_of(spec, config) for spec in specs}
    merged: dict[tuple[Round, Action, str], dict[KernelSpec, Any]] = defaultdict(dict)
    for spec, kind in kinds.items():
        for place, work in kind.work.items():
            merged[place][spec] = work
    for barriers, epoch in groupby(sorted(merged), key=lambda place: place[0].barriers):
        for when, places in groupby(epoch, key=lambda place: place[0]):
            yield from (Stage(place[1], merged[place], place[2]) for place in places)
            if names := {x for kind in kinds.values() for x in kind.tensor_sums.get(when, ())}:
                yield Reduce(tuple(sorted(names)), Scope.TENSOR)
        if names := {x for kind in kinds.values() for x in kind.sums_of_all.get(barriers, ())}:
            yield from (Reduce(tuple(sorted(names)), x, x is Scope.STEP) for x in Scope)


def _decisions(
    specs: tuple[KernelSpec, ...], config: StepConfig, clipping: tuple[bool, ...]
) -> Iterator[Stage | Reduce]:
    """Measures the gradients, and widens their sums scope by scope up to the whole step."""
    unscales, norms = config.loss_scale is not None, (*control.SQUARES, *control.CLAMPED_SQUARES)
    squares = {
        spec: control.trace_squares(spec.grad_dtype, unscales, spec.transform.clamps)
        for spec in specs
        if config.measures_gradient(spec.transform) and spec.rule
    }
    yield Stage(Action.SWEEP, squares)
    # A norm covers the groups that clip, or all if none does.
    counted = tuple(group for group, clips in enumerate(clipping) if clips)
    only_groups = {norms: counted} if 0 < len(counted) < len(clipping) else None
    shared_at = Scope.GROUP if config.clip_scope is Scope.GROUP else Scope.STEP
    for scope, action in _CONTROLS.items():
        if config.measures:
            yield Reduce(control.MEASURES, scope, scope is shared_at, only_groups)
        if program := control.trace_decisions(config, scope):
            yield Stage(action, dict.fromkeys([*specs, None], program))
