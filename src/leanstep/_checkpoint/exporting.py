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
    exported = {}
    for info in infos:
        entry = state.get(info.param)
        # torch takes missing state to mean that a parameter has yet to take its first step.
        if entry and int(entry[STEP]):
            own = decoded(info, entry, declared(info.rule))
            exported[info.index] = {STEP: exported_step(entry[STEP]), **own}
    return exported


def exported_step(count: Tensor) -> Tensor:
    """torch's multi-tensor steps take only floats."""
    return count.to("cpu", torch.float32 if count <= 2**24 else torch.float64)


def exported_groups(
    groups: Sequence[Mapping[str, Any]], ids: Sequence[list[Any]], neutral: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The groups without leanstep's own options. Raises if torch would then take other steps.

    `neutral` has the options of the class that torch's lacks, each at the value that torch has.
    """
    ours = {name: option.default for name, option in OPTIONS.items() if not option.is_torchs}
    dropped = {*ours, *neutral, *INITIAL_COUNTERS, *HEADER_KEYS, "params"}
    exported = []
    of_the_loop: dict[str, None] = {}
    for index, (group, saved_ids) in enumerate(zip(groups, ids, strict=True)):
        kept = {key: value for key, value in group.items() if key not in dropped}
        kept = copy.deepcopy(plain_options(kept)) | {"params": saved_ids}
        for name, default in {**ours, **neutral}.items():
            option = OPTIONS.get(name)
            changes = "the rule" if option is None else option.changes
            if changes == "nothing" or is_same(group.get(name, default), default):
                continue
            if changes == "the loop":
                of_the_loop[name] = None
            elif name == "lr_ratio":
                kept |= _folded_rate(index, group)
            else:
                raise ValueError(
                    f"torch's optimizers have no {name}, and would take other steps. To go on "
                    f"without it, first set {name}={default!r} in group {index}"
                )
        exported.append(kept)
    if of_the_loop:
        warnings.warn(
            f"torch's optimizers have no {', '.join(of_the_loop)}, so the run will go on without",
            stacklevel=3,
        )
    return exported


def _folded_rate(index: int, group: Mapping[str, Any]) -> dict[str, Any]:
    """The group's `lr` times its ratio. The ratio of 1 is for leanstep, should that load it."""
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
