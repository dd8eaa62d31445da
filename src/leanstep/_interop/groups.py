"""Builds an optimizer over the parameter groups that a framework has made."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.optimizer import ParamsT

from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.registry import find_optimizer


def optimizer_over(
    params: ParamsT, name: str, options: Mapping[str, Any], model: object, with_names: bool = True
) -> Optimizer:
    """Names from `model`, if it is one, let ``leanstep export`` match state to weights."""
    given: list[Any] = list(params)
    groups = (
        [dict(x) for x in given] if given and isinstance(given[0], dict) else [{"params": given}]
    )
    for group in groups:
        own = group["params"]
        group["params"] = [own] if isinstance(own, nn.Parameter) else list(own)
    if isinstance(model, nn.Module) and with_names:
        names = {id(param): name for name, param in model.named_parameters()}
        if all(id(param) in names for group in groups for param in group["params"]):
            for group in groups:
                group["param_names"] = [names[id(param)] for param in group["params"]]
    return find_optimizer(name)(groups, **options)
