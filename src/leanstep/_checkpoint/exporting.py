"""State in the form that torch's own optimizers load."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint.saved_groups import HEADER_KEYS
from leanstep._ir.rule import declared
from leanstep._options.checks import is_sequence
from leanstep._options.plain import is_same, plain_options
from leanstep._options.shared import OPTIONS
from leanstep._schedule.control import INITIAL_COUNTERS
from leanstep._state.convert import decoded
from leanstep._state.params import STEP, ParamInfo


def exported_state(infos: Sequence[ParamInfo], state: Mapping[Tensor, Any]) -> dict[int, Any]:
    """A decoded copy of each parameter's state, under the parameter's index."""
    exported = {}
    for info in infos:
        entry = state.get(info.param)
        # torch takes missing state to mean that a parameter has yet to take its first step.
        if entry and int(entry[STEP]):
            tensors = decoded(info, entry, declared(info.rule))
            exported[info.index] = {STEP: exported_step(entry[STEP]), **tensors}
    return exported


def exported_step(count: Tensor) -> Tensor:
    """A step count as an exact float, since torch's multi-tensor steps take only floats."""
    return count.to("cpu", torch.float32 if count <= 2**24 else torch.float64)


def exported_groups(
    groups: Sequence[Mapping[str, Any]], ids: Sequence[list[Any]], neutral: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The groups without leanstep's own options. Raises if torch would then take other steps.

    Args:
        groups: The live or unpacked groups.
        ids: For each group, its parameters' keys in the exported state.
        neutral: The options of this class that torch's class lacks, each at the value with which
            the two behave alike.
    """
    ours = {name: option.default for name, option in OPTIONS.items() if not option.is_torchs}
    dropped = {*ours, *neutral, *INITIAL_COUNTERS, *HEADER_KEYS, "params"}
    exported = []
    lost_loop_options: dict[str, None] = {}  # an ordered set
    for index, (group, saved_ids) in enumerate(zip(groups, ids, strict=True)):
        kept = {key: value for key, value in group.items() if key not in dropped}
        kept = copy.deepcopy(plain_options(kept)) | {"params": saved_ids}
        for name, default in {**ours, **neutral}.items():
            option = OPTIONS.get(name)
            changes = "the rule" if option is None else option.changes
            if changes == "nothing" or is_same(group.get(name, default), default):
                continue
            if changes == "the loop":
                lost_loop_options[name] = None
            elif name == "lr_ratio":
                kept |= _folded_rate(index, group)
            else:
                raise ValueError(
                    f"torch's optimizers have no {name}, and would take other steps. To go on "
                    f"without it, first set {name}={default!r} in group {index}"
                )
        exported.append(kept)
    if lost_loop_options:
        names = ", ".join(lost_loop_options)
        warnings.warn(
            f"torch's optimizers have no {names}, so the run will go on without",
            stacklevel=3,
        )
    return exported


def _folded_rate(index: int, group: Mapping[str, Any]) -> dict[str, Any]:
    """The options that multiply a group's `lr_ratio` into its `lr`. Raises if that cannot be done.

    They set `lr_ratio` to 1, in case leanstep loads the exported state dict again.
    """
    ratios = set(group["lr_ratio"]) if is_sequence(group["lr_ratio"]) else {group["lr_ratio"]}
    if len(ratios) > 1:
        problem = "differs between its parameters; put those into groups of their own"
    elif "initial_lr" in group:
        problem = (
            "would be lost at its scheduler's next step. Multiply the group's lr and the "
            "scheduler's base_lrs by it, and set it to 1"
        )
    elif group["lr"] is None:
        problem = "has no lr to be multiplied into"
    else:
        return {"lr": group["lr"] * next(iter(ratios), 1.0), "lr_ratio": 1.0}
    raise ValueError(f"torch's optimizers have no lr_ratio, and that of group {index} {problem}")
