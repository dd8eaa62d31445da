"""Replacements for the functions through which Trainer and timm choose their optimizer."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from leanstep._launcher.stock import Stock
from leanstep._launcher.values import read_setting
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.building import adams_eps, framework_options, optimizer_over
from leanstep._optimizer.for_trainer import trainers_class
from leanstep._optimizer.registry import find_optimizer

# The names of leanstep's optimizers, each with a pattern for what Trainer and timm call that rule.
# timm's LAMB and Muon, and the Adam of bitsandbytes and apex, are missing: their formulas differ.
_SAME_RULE = {
    "adamw": r"(paged_)?adamw(_\w+)?|adamwlegacy|fusedadamw|bnbadamw(8bit)?",
    "adam": r"adam",
    "lion": r"(paged_)?lion(_\w+)?",
    "sgd": r"sgd|nesterov|momentum",
}
_ONLY_IN_TRAINER = {
    "adafactor": r"adafactor",
    "adamwschedulefree": r"schedule_free_adamw",
    "stableadamw": r"stable_adamw",
    "ademamix": r"(paged_)?ademamix(_\w+)?",
}

Patch = tuple[type, str, object]
"""A class, the name of its attribute, and the new value."""


@dataclass(frozen=True)
class Choice:
    """What the user wants in place of the script's optimizer."""

    name: str | None
    """The value of ``--optimizer``. None keeps the rule that the script asks for."""
    options: Mapping[str, Any]
    """The values of ``--set``."""
    on_built: Callable[[Optimizer, Stock], object]
    """Called with each new optimizer, and a description of the one that it replaces."""

    def in_place_of(self, asked: str, rules: Mapping[str, str]) -> str:
        """The name of leanstep's optimizer for a script that asks a framework for `asked`."""
        if self.name:
            return self.name
        for name, pattern in rules.items():
            if re.fullmatch(pattern, asked):
                return name
        raise ValueError(
            f"the script asks for {asked!r}, which leanstep does not have; to train with "
            "another rule, name it with --optimizer"
        )

    def refuse_conflicts(self, given: Collection[str], source: str = "the script") -> None:
        """Refuse an option that the user has set, if it is also among those `given` by `source`."""
        conflicts = self.options.keys() & given
        if conflicts:
            key = next(iter(conflicts))
            raise ValueError(f"{key} comes from {source}; set it there")


def _trainer_patch(module: ModuleType, choice: Choice) -> Patch:
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        asked = getattr(args.optim, "value", args.optim)  # a member of an enum, or a string
        name = choice.in_place_of(asked, _SAME_RULE | _ONLY_IN_TRAINER)
        options, unused = _trainer_options(args, name, choice)
        stock = Stock.named(asked, 32 if asked == "ademamix" else None)
        if unused:
            stock = stock._replace(name=f"{asked} and its optim_args {', '.join(unused)}")
        optimizer_class = trainers_class(
            args, name, lambda optimizer: choice.on_built(optimizer, stock)
        )
        # Subclasses of Trainer read "lr" from the result.
        return optimizer_class, options | {"lr": args.learning_rate}

    return (
        module.Trainer,
        "get_optimizer_cls_and_kwargs",
        staticmethod(get_optimizer_cls_and_kwargs),
    )


def _trainer_options(args: Any, name: str, choice: Choice) -> tuple[dict[str, Any], list[str]]:
    """The user's options merged with the script's ``optim_args``, and the keys that are unused."""
    settings = (args.optim_args or "").split(",")
    remaining = dict(read_setting(text) for text in settings if text.strip())
    choice.refuse_conflicts(remaining, "the script's optim_args")
    accepted = inspect.signature(find_optimizer(name)).parameters
    options = dict(choice.options)
    for key in list(remaining):
        if key in accepted:
            options[key] = remaining.pop(key)
    if name.lower() == "ademamix" and remaining.keys() & {"beta1", "beta2", "beta3"}:
        betas = [remaining.pop("beta1", args.adam_beta1), remaining.pop("beta2", args.adam_beta2)]
        if "beta3" in remaining:
            betas.append(remaining.pop("beta3"))
        options["betas"] = tuple(betas)
    return options, list(remaining)


def _timm_patch(module: ModuleType, choice: Choice) -> Patch:
    """timm still makes the groups and the arguments, from a registry that has only our entry."""
    original = module.OptimizerRegistry.create_optimizer

    def create_optimizer(_: Any, model_or_params: Any, opt: str, *args: Any, **kwargs: Any) -> Any:
        opt = opt.lower()
        name = choice.in_place_of(opt, _SAME_RULE)

        def build(params: Any, **given: Any) -> Optimizer:
            if "eps" in given:
                given[adams_eps(name)] = given.pop("eps")
            choice.refuse_conflicts(given)
            options = framework_options(name, {}, given | dict(choice.options))
            return optimizer_over(params, name, options, model_or_params)

        accepted = inspect.signature(find_optimizer(name)).parameters
        traits = {f"has_{key}": key in accepted for key in ("eps", "betas", "momentum")}
        defaults = None
        if name.lower() == "sgd" and opt in ("sgd", "nesterov"):
            defaults = {"nesterov": True}  # timm's "sgd" uses Nesterov momentum too
        registry = module.OptimizerRegistry()
        registry.register(module.OptimInfo("leanstep", build, defaults=defaults, **traits))
        optimizer = original(registry, model_or_params, "leanstep", *args, **kwargs)
        choice.on_built(optimizer, Stock.named(opt))
        return optimizer

    return module.OptimizerRegistry, "create_optimizer", create_optimizer


PATCHES = {"transformers.trainer": _trainer_patch, "timm.optim._optim_factory": _timm_patch}
"""The functions that make the patches, each by the module that must be imported first."""
