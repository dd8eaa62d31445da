"""Which class, and which rule, a saved group belongs to."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from leanstep._ir.rule import Rule

CLASS_KEY = "optimizer_class"
"""As in "leanstep.AdamW", "my.Rule" or, for a subclass of ours, "my.Sub(leanstep.AdamW)"."""
RULE_KEY = "user_rule"
"""The name of the rule's class, if that is not one of ours."""
DECLARED_KEY = "user_moments"
"""With it, the rule's moments, by which commands read them without running the user's code."""

SIGNATURES = {
    "qadam": {"betas", "eps", "warmup_steps", "bits"},
    "lamb": {"betas", "eps", "max_weight_norm", "always_adapt"},
    "adam": {"betas", "eps", "amsgrad"},
    "sgd": {"momentum", "dampening", "nesterov"},
    "lion": {"betas"},
    "muon": {"momentum", "nesterov", "ns_coefficients", "ns_steps"},
    "adafactor": {"clip_threshold", "relative_step", "scale_parameter"},
    "prodigy": {"d_coef", "safeguard_warmup"},
    "adamwschedulefree": {"betas", "warmup_steps", "weight_lr_power"},
}
"""The options by which to guess the class of a file that names none, as torch's do not."""


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("leanstep.")


def class_name(kind: type) -> str:
    base = next(x for x in kind.__mro__ if _is_ours(x))
    if base is kind:
        return f"leanstep.{kind.__name__}"
    suffix = "" if base.__name__ == "Optimizer" else f"(leanstep.{base.__name__})"
    return f"{kind.__module__}.{kind.__qualname__}{suffix}"


def family_of(group: Mapping[str, Any]) -> str | None:
    """The name in lower case of our class that a group is of. Adam and AdamW are one."""
    if isinstance(name := group.get(CLASS_KEY), str):
        ours = re.search(r"(?:^|\()leanstep\.(\w+)\)?$", name)
        return ours and {"adamw": "adam"}.get(ours[1].lower(), ours[1].lower())
    found = [name for name, options in SIGNATURES.items() if options <= group.keys()]
    # Many of torch's optimizers have betas as Lion has, but all of those have eps too.
    found = [name for name in found if name != "lion" or (len(found) == 1 and "eps" not in group)]
    return found[0] if len(found) == 1 and RULE_KEY not in group else None


def user_rule(rule: Rule) -> str | None:
    return None if _is_ours(type(rule)) else type(rule).__name__


def describe(rule: Rule, for_shapes: Iterable[Rule]) -> dict[str, Any]:
    """What a saved group says of its rule. `for_shapes` are the forms that its parameters get."""
    if _is_ours(type(rule)):
        return {}
    moments = {x.key: x for own in (rule, *for_shapes) for x in own.moments}.values()
    declared = tuple((x.key, x.second, x.scaled_by and x.scaled_by.key, x.formats) for x in moments)
    return {RULE_KEY: user_rule(rule), DECLARED_KEY: declared}
