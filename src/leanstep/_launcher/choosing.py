"""Chooses the rule and the options that stand in for a script's optimizer, or refuses."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from leanstep._launcher.errors import refusal
from leanstep._launcher.links import Key, Links, linked_names, options_of
from leanstep._launcher.trial.candidates import own_defaults
from leanstep._launcher.trial.matching import Match, Mismatch, Trials, guessed
from leanstep._launcher.trial.scratch import Original, Untriable, path_of
from leanstep._optimizer.building import adams_eps
from leanstep._optimizer.registry import OptimizerName, find_optimizer, replacement_for
from leanstep._options.plain import is_same
from leanstep._options.shared import DEFAULTS

_STORAGE_ARGUMENTS = {
    *("optim_bits", "is_paged", "min_8bit_size", "block_size"),
    *("bf16_stochastic_round", "kahan_sum", "triton"),
}
"""Other libraries' arguments for how state is stored or computed. leanstep may drop them."""
_TRAINERS_COPIES = {"llamafactory.third_party.muon.muon.Muon"}
"""Classes that the user need not name. Like those that are named, they must pass the trial."""
_CARRIED_OVER = ("lr", "weight_decay", "betas", "eps")
"""Apart from these options, the defaults of one rule mean nothing to another."""


@dataclass(frozen=True)
class Choice:
    """What the user wants in place of the script's optimizer."""

    name: OptimizerName | None = None
    """The value of ``--optimizer``. None keeps the rule that the script asks for."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The values of ``--set``."""
    named: Mapping[str, str | None] = field(default_factory=dict)
    """The classes that the user gave to ``--replace``, each with the rule's name if that was given.

    A path may give the module that defines the class, or any package above that module.
    """
    weights: str | None = None
    """The value of ``--weights``."""

    def __post_init__(self) -> None:
        if self.weights not in (None, "bf16"):
            raise ValueError(f'weights must be "bf16" or None, not {self.weights!r}')

    def path_naming(self, kind: type) -> str | None:
        """The key of `named` that stands for this class, if there is one."""
        for path in self.named:
            module, _, class_name = path.rpartition(".")
            names = (f"{name}." for name in _module_names(kind))
            if class_name == kind.__name__ and any(x.startswith(f"{module}.") for x in names):
                return path
        return None

    def replaces(self, kind: type) -> bool:
        path = path_of(kind)
        return bool(self.path_naming(kind) or replacement_for(path) or path in _TRAINERS_COPIES)

    def refuse_conflicts(self, given: Collection[str], source: str = "the script") -> None:
        """Refuse an option that the user has set, if it is also among those `given` by `source`."""
        conflicts = self.options.keys() & given
        if conflicts:
            raise refusal(f"{min(conflicts)} comes from {source}; set it there")


def _module_names(kind: type) -> list[str]:
    """The names of a class's module. The script's is "__main__", and also that of its file."""
    if kind.__module__ not in ("__main__", "__mp_main__"):
        return [kind.__module__]
    script = sys.modules[kind.__module__]
    names = ["__main__", Path(getattr(script, "__file__", None) or "__main__").stem]
    return [*names, script.__spec__.name] if script.__spec__ else names


def choose(original: Original, choice: Choice, trials: Trials) -> tuple[Match, list[str]]:
    """What stands in for the original, and the names of the script's arguments that it lacks."""
    match, unused = _match(original, choice, trials)
    path = path_of(original.call.kind)
    if replacement_for(path):
        return match, unused
    habits = trials.habits_of(original)
    if habits.survives_nan and "skip_nonfinite" not in choice.options:
        raise refusal(
            f"{path} is not replaced, since it has a way of its own with gradients that are not "
            "finite. With --set skip_nonfinite=true, leanstep's would skip such a step as a whole"
        )
    return replace(match, habits=habits), unused


def _match(original: Original, choice: Choice, trials: Trials) -> tuple[Match, list[str]]:
    call = original.call
    choice.refuse_conflicts(call.set_by_script)
    _refuse_duplicates(original)
    path = choice.path_naming(call.kind)
    known = replacement_for(path_of(call.kind))
    asked = choice.named[path] if path else None
    if known and not asked:
        if choice.name:  # other steps are wanted, so there is nothing to prove
            return _in_other_rule(original, guessed(original, known), choice.name)
        _refuse_unknown_arguments(original, known)
    try:
        if known and not asked:
            return trials.of_known(original, known), []
        match = trials.of_unknown(original, asked)
    except (Mismatch, Untriable) as failure:
        if choice.name and not asked:
            return _in_other_rule(original, guessed(original, "adamw"), choice.name)
        raise refusal(_why_not(original, failure, trials, is_rule_given=bool(asked))) from None
    return _in_other_rule(original, match, choice.name) if choice.name else (match, [])


def _refuse_duplicates(original: Original) -> None:
    """The trial would notice them too, but could give only the distance."""
    for number, group in enumerate(original.groups):
        if len(set(map(id, group["params"]))) < len(group["params"]):
            raise refusal(
                f"the script lists a parameter twice in group {number}, as it may a tied weight. "
                "Its own optimizer would step that twice, which leanstep's cannot. List it once"
            )


def _refuse_unknown_arguments(original: Original, name: str) -> None:
    """An argument may take effect only after more steps than a trial takes."""
    accepted = {*own_defaults(name), *DEFAULTS, *_STORAGE_ARGUMENTS}
    for key in original.call.set_by_script:
        if key not in accepted:
            raise refusal(
                f"the script gives {path_of(original.call.kind)} the argument {key}, which "
                f"leanstep's {name} does not have"
            )


def _why_not(original: Original, failure: Exception, trials: Trials, is_rule_given: bool) -> str:
    path = path_of(original.call.kind)
    if not isinstance(failure, Mismatch):
        return f"{path} is not replaced, since it cannot be tried against leanstep's: {failure}"
    reason = (
        f"{path} is not replaced: in a trial, its steps were {failure.distance:.1%} away from the "
        f"nearest that leanstep's {find_optimizer(failure.name).__name__} can take"
    )
    passing = passing_rule(original, trials) if is_rule_given else None
    if passing:
        reason += f". It has the rule of {passing}, which --replace {path} would use"
    return reason


def passing_rule(original: Original, trials: Trials) -> str | None:
    """The name of our class that passes the trial against the original, if one does."""
    try:
        return find_optimizer(trials.of_unknown(original, None).name).__name__
    except (Mismatch, Untriable):
        return None


def _in_other_rule(
    original: Original, match: Match, name: OptimizerName
) -> tuple[Match, list[str]]:
    """Carry the script's rate, decay and the like over to the rule that the user has chosen."""
    if find_optimizer(name) is find_optimizer(match.name):
        return replace(match, name=name), []
    parts = []
    used: set[str] = set()
    for part in match.parts:
        links = _carried_over(part.links, original.groups[part.group], match.name, name)
        used |= links.keys() | linked_names(links)
        parts.append(part._replace(links=links, state_keys=None))
    ignored = {*used, *DEFAULTS, *_STORAGE_ARGUMENTS}
    unused = [key for key in original.call.set_by_script if key not in ignored]
    needs_routes = hasattr(find_optimizer(name), "_routed")
    return Match(name, parts, frozenset(), was_tried=False, needs_routes=needs_routes), unused


def _carried_over(links: Links, group: dict[str, Any], old: Any, new: Any) -> Links:
    old_defaults, accepted = own_defaults(old), own_defaults(new)
    values = options_of(links, group)
    if adams_eps(old) != "eps":  # Muon's `eps` and Adafactor's are other numbers than Adam's
        links = {key: link for key, link in links.items() if key != "eps"}
    result: Links = {}
    for option, link in links.items():
        value = values[option]
        is_set = not is_same(value, old_defaults.get(option, DEFAULTS.get(option)))
        target = adams_eps(new) if option in ("eps", "adam_eps") else option
        is_taken = target in accepted or target in DEFAULTS
        if is_taken and value is not None and (is_set or option in _CARRIED_OVER):
            result[target] = link
    count = len(accepted.get("betas") or ())
    if "betas" in result and len(values["betas"]) != count:
        given = result["betas"]
        if isinstance(given, Key):
            given = tuple(Key(given.name, index) for index in range(len(values["betas"])))
        result["betas"] = (*given, *accepted["betas"][len(given) :])[:count]
    if "lr" in result and "relative_step" in accepted:  # Adafactor is not to derive a rate
        result = {"relative_step": False, "scale_parameter": False} | result
    return result
