"""Merges the work of all kinds of parameter into one list of stages."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, TypeAlias

from leanstep._ir.program import Program
from leanstep._schedule import control
from leanstep._schedule.control import StepConfig
from leanstep._schedule.groups import GroupSpec, group_stages
from leanstep._schedule.rounds import Round, rounds_of
from leanstep._schedule.stages import Action, Reduce, Scope, Stage
from leanstep._schedule.trace import KernelSpec

Closing: TypeAlias = Callable[[KernelSpec], Program]
"""A function that returns the sweep which an optimizer adds to the end of the step."""

_CONTROL_ACTIONS = {
    Scope.TENSOR: Action.EACH_TENSOR,
    Scope.GROUP: Action.EACH_GROUP,
    Scope.STEP: Action.ONCE,
}


@lru_cache(maxsize=256)
def schedule(
    specs: tuple[KernelSpec, ...],
    config: StepConfig,
    clipping: tuple[bool, ...],
    closing: Closing | None = None,
    groups: tuple[GroupSpec, ...] = (),
    advances_groups: bool = True,
) -> tuple[Stage | Reduce, ...]:
    """The stages of a step over parameters of `specs`. `clipping` says which groups clip.

    The first stage is always the sweep that measures gradients.
    """
    before, after = group_stages(groups, config, advances_groups)
    stages = [*_decisions(specs, config, clipping), *before, *_rounds(specs, config), *after]
    if closing is not None:
        sweeps = {spec: closing(spec) for spec in specs if spec.rule}
        stages.append(Stage(Action.FLAT_SWEEP, sweeps))
    return tuple(stages)


def _rounds(specs: tuple[KernelSpec, ...], config: StepConfig) -> Iterator[Stage | Reduce]:
    """The stages that apply the rules.

    All kinds of parameter take each round together, so that its sums travel in one collective.
    """
    kinds = {spec: rounds_of(spec, config) for spec in specs}
    merged: dict[tuple[Round, Action, str], dict[KernelSpec, Any]] = defaultdict(dict)
    for spec, kind in kinds.items():
        for key, work in kind.work.items():
            merged[key][spec] = work

    for barriers, keys_before_barrier in groupby(sorted(merged), key=lambda key: key[0].barriers):
        for when, keys_of_round in groupby(keys_before_barrier, key=lambda key: key[0]):
            for _, action, name in keys_of_round:
                yield Stage(action, merged[when, action, name], name)
            tensor_sums = _sorted_union(kind.tensor_sums.get(when, ()) for kind in kinds.values())
            if tensor_sums:
                yield Reduce(tensor_sums, Scope.TENSOR)
        sums_of_all = _sorted_union(kind.sums_of_all.get(barriers, ()) for kind in kinds.values())
        if sums_of_all:
            for scope in Scope:
                yield Reduce(sums_of_all, scope, spans_partitions=scope is Scope.STEP)


def _sorted_union(name_lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(sorted(set(chain.from_iterable(name_lists))))


def _decisions(
    specs: tuple[KernelSpec, ...], config: StepConfig, clipping: tuple[bool, ...]
) -> Iterator[Stage | Reduce]:
    """The stages that measure the gradients, and decide from that how to clip and whether to skip.

    The sums are added up scope by scope: for each tensor, for each group, and for the whole step.
    """
    unscales = config.loss_scale is not None
    squares = {
        spec: control.trace_squares(spec.grad_dtype, unscales, spec.transform.clamps)
        for spec in specs
        if config.measures_gradient(spec.transform) and spec.rule
    }
    yield Stage(Action.SWEEP, squares)

    # A norm covers the groups that clip, or all groups if none does.
    clipping_groups = tuple(group for group, clips in enumerate(clipping) if clips)
    only_groups = None
    if 0 < len(clipping_groups) < len(clipping):
        norm_sums = (*control.SQUARES, *control.CLAMPED_SQUARES)
        only_groups = {norm_sums: clipping_groups}

    shared_at = Scope.GROUP if config.clip_scope is Scope.GROUP else Scope.STEP
    for scope, action in _CONTROL_ACTIONS.items():
        if config.measures:
            yield Reduce(control.MEASURES, scope, scope is shared_at, only_groups)
        if program := control.trace_decisions(config, scope):
            yield Stage(action, dict.fromkeys([*specs, None], program))
