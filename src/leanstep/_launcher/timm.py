"""A replacement for the method through which timm builds its optimizers."""

import inspect
import re
from types import ModuleType
from typing import Any

from torch import nn

from leanstep._launcher.replacer import Asker, Replacer
from leanstep._launcher.stock import Stock
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.building import adams_eps, framework_options, optimizer_over
from leanstep._optimizer.registry import OptimizerName, find_optimizer

_WITHOUT_PACKAGE = r"fusedadamw|bnbadamw(8bit)?"
"""timm's names for the AdamW of apex and of bitsandbytes, for which we need neither package."""


def patch_for(module: ModuleType, replacer: Replacer) -> tuple[type, str, object]:
    """timm still makes the groups and the arguments, and usually constructs its own class."""
    create = module.OptimizerRegistry.create_optimizer

    def create_optimizer(
        self: Any, model_or_params: Any, opt: str, *args: Any, **kwargs: Any
    ) -> Any:
        opt = opt.lower()
        model = model_or_params if isinstance(model_or_params, nn.Module) else None
        name = replacer.choice.name
        if (
            not name
            and re.fullmatch(_WITHOUT_PACKAGE, opt)
            and not _can_replace(self, opt, replacer)
        ):
            name = "adamw"
        with replacer.asked_by(Asker(opt, model, with_names=True)):
            if not name:
                return create(self, model_or_params, opt, *args, **kwargs)
            registry = _registry_of_one(module, name, opt, model, replacer)
            optimizer = create(registry, model_or_params, "leanstep", *args, **kwargs)
            replacer.adopt(optimizer, Stock.named(opt, {}, opt.startswith("bnb")), [])
            return optimizer

    return module.OptimizerRegistry, "create_optimizer", create_optimizer


def _can_replace(registry: Any, opt: str, replacer: Replacer) -> bool:
    try:
        return replacer.choice.replaces(registry.get_optimizer_class(opt, bind_defaults=False))
    except (AssertionError, ImportError):  # timm asserts that there is a GPU
        return False


def _registry_of_one(
    module: ModuleType, name: OptimizerName, opt: str, model: nn.Module | None, replacer: Replacer
) -> Any:
    """A registry of timm's whose only entry, "leanstep", is our optimizer `name`."""
    choice = replacer.choice

    def build(params: Any, **given: Any) -> Optimizer:
        if "eps" in given:
            given[adams_eps(name)] = given.pop("eps")
        choice.refuse_conflicts(given)
        options = framework_options(name, {}, given | dict(choice.options))
        return optimizer_over(params, name, options, model)

    accepted = inspect.signature(find_optimizer(name)).parameters
    traits = {f"has_{key}": key in accepted for key in ("eps", "betas", "momentum")}
    defaults = None
    if "dampening" in accepted and opt in ("sgd", "nesterov"):
        defaults = {"nesterov": True}  # timm's "sgd" uses Nesterov momentum too
    registry = module.OptimizerRegistry()
    registry.register(module.OptimInfo("leanstep", build, defaults=defaults, **traits))
    return registry
