"""Merges the programs of all kinds of parameter into one list of stages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from leanstep._ir.program import Program
from leanstep._schedule import control
from leanstep._schedule.control import StepConfig
from leanstep._schedule.stages import Control, Factor, Matrix, Reduce, Scope, Stage, Sweep
from leanstep._schedule.trace import KernelSpec, trace_rule, trace_squares

_P = TypeVar("_P", bound=Program | Matrix)


@lru_cache(maxsize=256)
def schedule(
    specs: tuple[KernelSpec, ...], config: StepConfig, clipping: tuple[bool, ...]
) -> tuple[Stage, ...]:
    """The stages of a step over parameters of `specs`. `clipping` says which groups clip."""
    stages = list(_decisions(specs, config, clipping))
    traced = {spec: trace_rule(spec, config) for spec in specs}
    if marginals := {spec: own.marginals for spec, own in traced.items() if own.marginals}:
        stages += [*(Sweep(*item) for item in _by_program(marginals)), Factor()]
    rounds = {spec: own.rounds for spec, own in traced.items()}
    for number in range(max(map(len, rounds.values()), default=0)):
        summing = {spec: own[number] for spec, own in rounds.items() if number < len(own)}
        names = sorted({name for program in summing.values() for name in program.sums})
        stages += [Sweep(*item) for item in _by_program(summing)]
        stages.append(Reduce(tuple(names), Scope.TENSOR))
    # No weight changes until every reduction has ended.
    updates = _by_program({spec: own.update for spec, own in traced.items()})
    stages += [replace(x, specs=own) for x, own in updates if isinstance(x, Matrix)]
    stages += [Sweep(x, own) for x, own in updates if isinstance(x, Program)]
    counts = {spec: control.trace_count(spec.count, config) for spec in specs}
    return *stages, *(Control(program, Scope.TENSOR, own) for program, own in _by_program(counts))


def _decisions(
    specs: tuple[KernelSpec, ...], config: StepConfig, clipping: tuple[bool, ...]
) -> Iterator[Stage]:
    """Measures the gradients, and widens their sums scope by scope up to the whole step."""
    unscales, norms = config.loss_scale is not None, (*control.SQUARES, *control.CLAMPED_SQUARES)
    squares = {
        spec: trace_squares(spec.grad_dtype, unscales, spec.transform.clamps)
        for spec in specs
        if config.checks or spec.transform.clips
    }
    yield from (Sweep(*item) for item in _by_program(squares))
    # A norm covers the groups that clip, or all if none does.
    counted = tuple(group for group, clips in enumerate(clipping) if clips)
    only_groups = {norms: counted} if 0 < len(counted) < len(clipping) else None
    shared_at = Scope.GROUP if config.clip_scope is Scope.GROUP else Scope.STEP
    for scope in Scope:
        if config.measures:
            yield Reduce((*norms, control.FINITE_SUM), scope, scope is shared_at, only_groups)
        if program := control.trace_decisions(config, scope):
            yield Control(program, scope, frozenset(specs))


def _by_program(programs: Mapping[KernelSpec, _P]) -> list[tuple[_P, frozenset[object]]]:
    """Parameters that have a program in common share its launch."""
    specs: dict[_P, set[object]] = defaultdict(set)
    for spec, program in programs.items():
        specs[program].add(spec)
    return [(program, frozenset(own)) for program, own in specs.items()]
