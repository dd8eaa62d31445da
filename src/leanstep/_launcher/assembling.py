"""Builds leanstep's optimizer over a script's groups, as a match says."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from leanstep._formats.versions import VERSION_KEY
from leanstep._launcher.errors import refusal
from leanstep._launcher.hybrid import hybrid_class, take_over_attributes
from leanstep._launcher.links import Key, Links, linked_names, options_of
from leanstep._launcher.script_keys import GroupKeys, ScriptKeys
from leanstep._launcher.trial.candidates import own_defaults
from leanstep._launcher.trial.matching import Match, Part
from leanstep._launcher.trial.scratch import Original, path_of
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.building import add_names
from leanstep._optimizer.groups import built
from leanstep._optimizer.registry import find_optimizer, implied_options
from leanstep._options.plain import is_same
from leanstep._options.shared import DEFAULTS
from leanstep._step.settings import Group

_PART = "part of the script's groups"
"""A key that tells where a group came from, after Muon has divided the groups once more."""


def with_users_options(match: Match, options: Mapping[str, Any]) -> Match:
    """The match, with the options that the user has set in place of the script's defaults."""
    options = implied_options(match.name) | dict(options)
    parts = []
    for part in match.parts:
        links = {key: link for key, link in part.links.items() if key not in options}
        if "beta3" in options and _has_three_betas(match):
            betas = links.get("betas", (0.9, 0.999))
            first_two = (
                (Key(betas.name, 0), Key(betas.name, 1)) if isinstance(betas, Key) else betas
            )
            links["betas"] = (*first_two[:2], options["beta3"])
        if part.links.get("algorithm") == "adamw":  # "normuon" is for the hidden matrices alone
            links["algorithm"] = "adamw"
        parts.append(part._replace(links=links))
    overridden = {name for part in match.parts for name in linked_names(part.links)}
    overridden -= {name for part in parts for name in linked_names(part.links)}
    return replace(match, parts=parts, read_keys=match.read_keys - overridden)


def _has_three_betas(match: Match) -> bool:
    return find_optimizer(match.name).__name__ == "AdEMAMix"


def assemble(
    original: Original,
    match: Match,
    options: Mapping[str, Any],
    instance: Any,
    model: nn.Module | None,
    with_names: bool,
) -> Optimizer:
    """Build the optimizer.

    Args:
        original: The script's optimizer.
        match: The rule, and the options that follow from the script.
        options: The user's options.
        instance: The object that the script is constructing, which becomes a hybrid. With None, the
            result is of leanstep's plain class, and takes the script's group keys for its options.
        model: A module that has all the parameters, or None.
        with_names: Whether the groups should list the names that the parameters have there.
    """
    match = with_users_options(match, options)
    groups = [_our_group(original, part, number) for number, part in enumerate(match.parts)]
    arguments = _arguments(original, match, options)
    if model is not None and with_names:
        add_names(groups, model)
    if instance is None:
        for group, part in zip(groups, match.parts, strict=True):
            script_group = original.groups[part.group]
            further = script_group.keys() - original.defaults.keys() - group.keys()
            group.update({key: x for key, x in script_group.items() if key in further})
    else:
        original_class: Any = original.call.kind
        instance.__class__ = hybrid_class(find_optimizer(match.name), original_class)
    optimizer = built(match.name, groups, arguments, model, instance, match.needs_routes)

    parts = [match.parts[group.pop(_PART)] for group in optimizer.param_groups]
    if instance is not None:
        _complete_hybrid(instance, original, match, parts)
    if match.steps_without_gradient:
        optimizer.register_step_pre_hook(_fill_in_gradients)
    if match.was_tried:
        kind = original.call.kind
        optimizer.register_step_pre_hook(partial(_refuse_later_patch, kind, kind.step))
    if match.habits.clears_gradients:
        to_none = match.habits.clears_gradients == "to none"
        optimizer.register_step_post_hook(partial(_clear_gradients, to_none))
    if any(part.state_keys for part in parts):
        optimizer.register_load_state_dict_pre_hook(_CheckpointReader(original, parts))
    return optimizer


def _our_group(original: Original, part: Part, number: int) -> Group:
    script_group = original.groups[part.group]
    lists: Group = {
        key: [script_group[key][position] for position in part.positions]
        for key in ("params", "param_names")
        if key in script_group
    }
    return {**lists, **options_of(part.links, script_group), _PART: number}


def _arguments(original: Original, match: Match, options: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments: the options that all groups have, and the user's."""
    first = match.parts[0]
    values = options_of(first.links, original.groups[first.group] | original.defaults)
    shared = {key: x for key, x in values.items() if all(key in y.links for y in match.parts)}
    if _has_three_betas(match):
        options = {key: value for key, value in options.items() if key != "beta3"}
    return shared | dict(options)


def _complete_hybrid(optimizer: Any, original: Original, match: Match, parts: list[Part]) -> None:
    """Give a hybrid the script's keys and the original's attributes, in the script's own dicts."""
    groups = optimizer.param_groups
    firsts: dict[int, int] = {}
    all_keys = []
    for number, part in enumerate(parts):
        given = original.given[part.group]
        if given is not None and part.group not in firsts:
            given.clear()
            given.update(groups[number])
            groups[number] = given
        keys = _keys_of(optimizer, groups[number], part.links, match.read_keys)
        keys.add_script_keys(original.groups[part.group])
        first = firsts.setdefault(part.group, number)
        if first != number and not match.needs_routes:
            keys.parent = first
            keys.inherited = frozenset(linked_names(part.links))
        all_keys.append(keys)
    take_over_attributes(optimizer, original.attributes, match.habits)
    optimizer._add_scripts_group = _GroupAdder(match)
    optimizer._script_keys = ScriptKeys(optimizer, all_keys, original.defaults)


def _keys_of(optimizer: Any, group: Group, links: Links, read_keys: frozenset[str]) -> GroupKeys:
    known = {*own_defaults(optimizer._ours), *DEFAULTS, "maximize"}
    # This leaves out the state that a hybrid keeps in its groups, as the original's package does.
    options = [name for name in optimizer.defaults if name in known]
    return GroupKeys.of(group, links, options, read_keys, optimizer._neutral_options)


class _GroupAdder:
    """Adds a group that the script gives later, with the links that its first groups have."""

    def __init__(self, match: Match) -> None:
        self._links: Links = match.parts[0].links
        self._is_uniform = all(part.links == self._links for part in match.parts)
        self._read_keys = match.read_keys

    def __call__(self, optimizer: Any, param_group: Group) -> None:
        script_keys = optimizer._script_keys
        script_group = script_keys.scripts_defaults | param_group
        tried = script_keys.groups[0].fixed
        if not self._is_uniform or any(
            not is_same(script_group.get(key), value) for key, value in tried.items()
        ):
            raise refusal(
                "the script adds a group that its own optimizer may treat unlike those that were "
                "tried. Give that group to the constructor"
            )
        ours = {key: script_group[key] for key in ("params", "param_names") if key in script_group}
        ours |= options_of(self._links, script_group)
        optimizer._ours.add_param_group(optimizer, ours)
        param_group.clear()
        param_group.update(ours)
        optimizer.param_groups[-1] = param_group
        keys = _keys_of(optimizer, param_group, self._links, self._read_keys)
        keys.add_script_keys(script_group)
        script_keys.groups.append(keys)


def _fill_in_gradients(optimizer: Any, *_: object) -> None:
    """A hook before each step, for an original that takes a missing gradient for zeros."""
    if optimizer._in_backward is None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)


def _refuse_later_patch(kind: type[Any], tried_step: Any, *_: object) -> None:
    """A hook before each step. torch itself wraps and unwraps a class's step, which is no patch."""
    if kind.step is not tried_step and inspect.unwrap(kind.step) is not inspect.unwrap(tried_step):
        raise refusal(
            f"the script has patched the step of {path_of(kind)} after it built its optimizer, "
            "and leanstep's would not run the patch. Patch it before, so that it can be tried"
        )


def _clear_gradients(to_none: bool, optimizer: Any, *_: object) -> None:
    """A hook after each step, for an original whose step does that."""
    torch.optim.Optimizer.zero_grad(optimizer, to_none)


class _CheckpointReader:
    """A hook before loading, which rewrites what a class that we do not know has saved."""

    def __init__(self, original: Original, parts: list[Part]) -> None:
        self._sizes = [len(group["params"]) for group in original.groups]
        self._parts = parts

    def __call__(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        saved_groups = state_dict.get("param_groups", ())
        if any(VERSION_KEY in group for group in saved_groups):
            return None
        if [len(group["params"]) for group in saved_groups] != self._sizes:
            return None  # loading says what does not fit
        groups, state = [], {}
        for part in self._parts:
            saved = saved_groups[part.group]
            ids = [saved["params"][position] for position in part.positions]
            groups.append({key: x for key, x in saved.items() if key != "param_names"})
            groups[-1]["params"] = ids
            for saved_id in ids:
                entry = state_dict["state"].get(saved_id, {})
                keys = part.state_keys
                state[saved_id] = keys.translated(entry, saved) if keys else entry
        return {"state": state, "param_groups": groups}
