"""Builds an optimizer over the parameter groups that a framework has made."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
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
    """Build the optimizer `name` over a framework's parameters or groups.

    `model` is used only if it is a module that has all the parameters. Muon then finds its hidden
    matrices there, and `with_names` gives the groups the names that ``leanstep export`` needs.
    """
    groups = copied_groups(params)
    module = model if isinstance(model, nn.Module) and has_all(model, groups) else None
    if module is not None and with_names:
        add_names(groups, module)
    return built(name, groups, dict(options), module)


def has_all(model: nn.Module, groups: list[dict[str, Any]]) -> bool:
    """Whether every parameter of the groups is one of the model's."""
    ids = set(map(id, model.parameters()))
    return all(id(param) in ids for group in groups for param in group["params"])


def add_names(groups: list[dict[str, Any]], model: nn.Module) -> None:
    """Give the groups the names that their parameters have in the model."""
    names = {id(param): name for name, param in model.named_parameters()}
    for group in groups:
        group["param_names"] = [names[id(param)] for param in group["params"]]


def copied_groups(params: ParamsT) -> list[dict[str, Any]]:
    """Parameters or groups as new groups, each with a new list of its parameters."""
    given: list[Any] = list(params)
    if given and isinstance(given[0], dict):
        groups = [dict(group) for group in given]
    else:
        groups = [{"params": given}]
    for group in groups:
        members = group["params"]
        group["params"] = [members] if isinstance(members, Tensor) else list(members)
    return groups


def adams_eps(name: OptimizerName) -> str:
    """The name of the option that means Adam's epsilon, which is the one that frameworks set.

    Muon's `eps` and Adafactor's, which is a pair, are other numbers. For those the result is
    "adam_eps", which Muon takes and Adafactor does not.
    """
    accepted = inspect.signature(find_optimizer(name)).parameters
    is_pair = "eps" in accepted and isinstance(accepted["eps"].default, tuple)
    return "adam_eps" if "adam_eps" in accepted or is_pair else "eps"


def framework_options(
    name: OptimizerName, values: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Those of a framework's `values` that the class takes, overridden by the user's `options`.

    Frameworks know two betas. A third is the option ``beta3``, or else the class's default.
    """
    accepted = inspect.signature(find_optimizer(name)).parameters
    merged = {key: value for key, value in values.items() if key in accepted}
    merged.update(options)
    default_betas = accepted["betas"].default if "betas" in accepted else ()
    if isinstance(default_betas, tuple) and len(default_betas) > 2:
        given_betas = merged.get("betas", ())
        betas = [*given_betas, *default_betas[len(given_betas) :]]
        if "beta3" in merged and "beta3" not in accepted:
            betas[2] = merged.pop("beta3")
        merged["betas"] = tuple(betas)
    return merged
