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

# timm's LAMB and Muon, and the Adam of bitsandbytes and apex, follow other formulas than ours.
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
    options: Mapping[str, Any]
    on_built: Callable[[Optimizer, Stock], object]

    def in_place_of(self, asked: str, rules: Mapping[str, str]) -> str:
        same = (name for name, pattern in rules.items() if re.fullmatch(pattern, asked))
        if (name := self.name or next(same, None)) is None:
            raise ValueError(
                f"the script asks for {asked!r}, which leanstep does not have; to train with "
                "another rule, name it with --optimizer"
            )
        return name

    def refuse_conflicts(self, given: Collection[str], source: str = "the script") -> None:
        for key in self.options.keys() & given:
            raise ValueError(f"{key} comes from {source}; set it there")


def _trainer(module: ModuleType, choice: Choice) -> Patch:
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        asked = getattr(args.optim, "value", args.optim)
        name = choice.in_place_of(asked, _SAME_RULE | _ONLY_IN_TRAINER)
        given = dict(map(read_setting, filter(str.strip, (args.optim_args or "").split(","))))
        choice.refuse_conflicts(given, "the script's optim_args")
        taken = inspect.signature(find_optimizer(name)).parameters
        options = dict(choice.options) | {
            key: given.pop(key) for key in list(given) if key in taken
        }
        if name.lower() == "ademamix" and given.keys() & {"beta1", "beta2", "beta3"}:
            betas = (given.pop(f"beta{n}", getattr(args, f"adam_beta{n}")) for n in (1, 2))
            options["betas"] = (*betas, *([given.pop("beta3")] if "beta3" in given else []))
        stock = Stock.named(asked, 32 if asked == "ademamix" else None)
        if given:
            stock = stock._replace(name=f"{asked} and its optim_args {', '.join(given)}")
        made = trainers_class(args, name, lambda optimizer: choice.on_built(optimizer, stock))
        return made, options | {"lr": args.learning_rate}  # which subclasses read

    return (
        module.Trainer,
        "get_optimizer_cls_and_kwargs",
        staticmethod(get_optimizer_cls_and_kwargs),
    )


def _timm(module: ModuleType, choice: Choice) -> Patch:
    original = module.OptimizerRegistry.create_optimizer

    def create_optimizer(_: Any, model_or_params: Any, opt: str, *args: Any, **kwargs: Any) -> Any:
        name = choice.in_place_of(opt := opt.lower(), _SAME_RULE)

        def build(params: Any, **given: Any) -> Optimizer:
            if "eps" in given:
                given[adams_eps(name)] = given.pop("eps")
            choice.refuse_conflicts(given)
            options = framework_options(name, {}, given | dict(choice.options))
            return optimizer_over(params, name, options, model_or_params)

        taken = inspect.signature(find_optimizer(name)).parameters
        has = {f"has_{key}": key in taken for key in ("eps", "betas", "momentum")}
        # timm's "sgd" is Nesterov's.
        defaults = (
            {"nesterov": True} if name.lower() == "sgd" and opt in ("sgd", "nesterov") else None
        )
        registry = module.OptimizerRegistry()
        registry.register(module.OptimInfo("leanstep", build, defaults=defaults, **has))
        optimizer = original(registry, model_or_params, "leanstep", *args, **kwargs)
        choice.on_built(optimizer, Stock.named(opt))
        return optimizer

    return module.OptimizerRegistry, "create_optimizer", create_optimizer


PATCHES = {"transformers.trainer": _trainer, "timm.optim._optim_factory": _timm}
"""By the module that must have been imported."""
