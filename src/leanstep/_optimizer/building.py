"""Builds an optimizer over the parameter groups that a framework has made."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.optimizer import ParamsT

from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.groups import built
from leanstep._optimizer.registry import OptimizerName, find_optimizer


def optimizer_over(
    params: ParamsT,
    name: OptimizerName,
    options: Mapping[str, Any],
    model: object,
    with_names: bool = True,
) -> Optimizer:
    """`model`, if it is one, routes Muon's parameters and names them for ``leanstep export``."""
    given: list[Any] = list(params)
    groups = (
        [dict(x) for x in given] if given and isinstance(given[0], dict) else [{"params": given}]
    )
    for group in groups:
        own = group["params"]
        group["params"] = [own] if isinstance(own, nn.Parameter) else list(own)
    named = model.named_parameters() if isinstance(model, nn.Module) else ()
    names = {id(param): name for name, param in named}
    has_model = all(id(param) in names for group in groups for param in group["params"])
    if has_model and with_names:
        for group in groups:
            group["param_names"] = [names[id(param)] for param in group["params"]]
    own_model = model if has_model and isinstance(model, nn.Module) else None
    return built(name, groups, dict(options), own_model)


def adams_eps(name: OptimizerName) -> str:
    """The option that a framework's eps is for. Muon's `eps` and Adafactor's are other numbers."""
    taken = inspect.signature(find_optimizer(name)).parameters
    is_other = "adam_eps" in taken or ("eps" in taken and isinstance(taken["eps"].default, tuple))
    return "adam_eps" if is_other else "eps"


def framework_options(
    name: OptimizerName, values: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """The user's `options`, over those of a framework's `values` that the class takes.

    Frameworks know two betas. A third is the option ``beta3``, or else the class's default.
    """
    taken = inspect.signature(find_optimizer(name)).parameters
    merged = {key: value for key, value in values.items() if key in taken} | dict(options)
    default = taken["betas"].default if "betas" in taken else ()
    if isinstance(default, tuple) and len(default) > 2:
        betas = [*(given := merged.get("betas", ())), *default[len(given) :]]
        betas[2] = betas[2] if "beta3" in taken else merged.pop("beta3", betas[2])
        merged["betas"] = tuple(betas)
    return merged
