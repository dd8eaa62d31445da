"""Turns an instance of another library's optimizer class into leanstep's, as it is constructed.

The class itself stays where it is. So it does not matter how a script has imported it, and its
signature, its subclasses and ``isinstance`` are what they were.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from leanstep._checkpoint.foreign import quantized_adam
from leanstep._checkpoint.identity import FAMILIES, Family
from leanstep._launcher.patches import Choice, Patch
from leanstep._launcher.stock import Stock
from leanstep._optimizer.building import adams_eps, framework_options, optimizer_over
from leanstep._optimizer.registry import find_optimizer, implied_options, replacement_for
from leanstep._options.plain import is_same
from leanstep._options.shared import DEFAULTS

MODULES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""The script's modules by their ids, among which Muon finds the model. A session notes them."""
_OF_STORAGE = {"optim_bits", "is_paged", "min_8bit_size", "block_size", "bf16_stochastic_round"}
_OF_STORAGE |= {"kahan_sum", "triton"}


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def subclasses(kind: type[object]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def same_rule(kind: type, named: Mapping[str, str]) -> str | None:
    """leanstep's name for a class. `named` has the user's, whose module may be a package of it."""
    for path, name in named.items():
        module, _, own = path.rpartition(".")
        if own == kind.__name__ and f"{kind.__module__}.".startswith(f"{module}."):
            return name
    return replacement_for(path_of(kind))


def needs_model(name: str) -> bool:
    """Whether the optimizer of this name divides a model's parameters by their modules."""
    return hasattr(find_optimizer(name), "_routed")


def replacing(original: type[Any], same: str, choice: Choice) -> Patch:
    construct = original.__init__

    @wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is not original:  # a subclass may have changed the rule
            construct(self, *args, **kwargs)
            return
        name, (params, own, defaults) = choice.name or same, _arguments(construct, args, kwargs)
        stock = Stock.named(path_of(original), own.get("optim_bits"), own.get("is_paged", False))
        options, unused = _options(original, name, own, defaults, choice)
        kind = _hybrid(self, find_optimizer(name), original)
        options = implied_options(name) | options
        if hasattr(kind, "_routed") and same != "Muon":  # for torch's Muon, the script has routed
            optimizer_over(params := list(params), kind, options, _owner(params))
        else:
            kind(params, **options)
        if original.__module__.startswith("torchao."):  # whose scripts fill their rate in place
            for group in self.param_groups:
                group["lr"] = torch.as_tensor(group["lr"])
        if unused:
            stock = stock._replace(name=f"{stock.name} and its {', '.join(unused)}")
        choice.on_built(self, stock)

    return original, "__init__", __init__


def _arguments(
    construct: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The parameters, all other arguments by name, and their defaults."""
    signature = inspect.signature(construct)
    (bound := signature.bind(None, *args, **kwargs)).apply_defaults()
    own: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        own |= value if kind is kind.VAR_KEYWORD else {name: value} if value != () else {}
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    return own.pop(next(iter(own))), own, defaults


def _options(
    original: type, name: str, own: dict[str, Any], defaults: dict[str, Any], choice: Choice
) -> tuple[dict[str, Any], list[str]]:
    """The arguments for leanstep's class, and those of the script's own that it goes without."""
    taken = {*inspect.signature(find_optimizer(name)).parameters, *DEFAULTS}
    given = [key for key, x in own.items() if key not in defaults or not is_same(x, defaults[key])]
    choice.refuse_conflicts(given)
    if choice.name:  # the defaults of one rule mean nothing to another
        kept = {*given, "lr", "weight_decay", "betas", "eps"}
        own = {key: x for key, x in own.items() if key in kept and x is not None}
        if isinstance(own.get("eps"), float):
            own[adams_eps(name)] = own.pop("eps")
        taken -= (
            {"eps"} if isinstance(own.get("eps"), tuple) and name.lower() != "adafactor" else set()
        )
    unused = [key for key in given if key in own and key not in taken | _OF_STORAGE]
    if unused and not choice.name:
        raise ValueError(
            f"the script gives {path_of(original)} the argument {unused[0]}, which leanstep's "
            f"{name} does not have"
        )
    options = {key: x for key, x in own.items() if key in taken} | dict(choice.options)
    values = {"relative_step": False, "scale_parameter": False}  # the script has a rate
    return framework_options(name, values, options), unused


def _owner(params: list[Any]) -> nn.Module | None:
    """The smallest module that has all these parameters, which Muon needs to route them."""
    lists = [x["params"] for x in params] if params and isinstance(params[0], dict) else [params]
    ids = {id(x[1] if isinstance(x, tuple) else x) for own in lists for x in own}
    owners = [x for x in list(MODULES.values()) if ids <= {*map(id, x.parameters())}]
    return min(owners, key=lambda owner: len([*owner.modules()]), default=None)


class _Beneath(torch.optim.Optimizer):
    """Stands between leanstep's class and the original, so that `super()` never reaches that."""

    __init__ = torch.optim.Optimizer.__init__
    __getstate__, __setstate__ = (
        torch.optim.Optimizer.__getstate__,
        torch.optim.Optimizer.__setstate__,
    )
    add_param_group = torch.optim.Optimizer.add_param_group
    state_dict, zero_grad = torch.optim.Optimizer.state_dict, torch.optim.Optimizer.zero_grad


def _hybrid(instance: Any, ours: Any, original: type) -> Any:
    """A subclass of both, whose first construction makes `instance` one of it."""
    waiting = [instance]

    class Hybrid(ours, _Beneath, original):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            self = waiting.pop() if waiting else object.__new__(cls)
            self.__class__ = cls
            return self

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (ours,), self.__getstate__()

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "step" and _bypasses(self, value):
                raise TypeError(
                    f"the script puts a step of its own on its {original.__name__}, which would "
                    "bypass leanstep's and misread its state"
                )
            super().__setattr__(name, value)

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            keys = FAMILIES.get(ours.__name__.lower(), Family()).bitsandbytes_moments
            if keys and original.__module__.startswith("bitsandbytes."):
                state_dict = quantized_adam.from_bitsandbytes(state_dict, keys, self.defaults)
            super().load_state_dict(state_dict)

    Hybrid.__name__ = Hybrid.__qualname__ = ours.__name__
    Hybrid.__module__ = ours.__module__
    return Hybrid


def _bypasses(optimizer: Any, step: object) -> bool:
    """Schedulers and scalers wrap `step`. A method with no way back to it replaces it."""
    if not isinstance(step, MethodType) or step.__func__ is type(optimizer).step:
        return False
    function = inspect.unwrap(step.__func__)
    is_kept = any(getattr(x, "__self__", None) is optimizer for x in vars(optimizer).values())
    return not (function.__closure__ or "step" in function.__code__.co_names or is_kept)


def refuse_overrides() -> None:
    """bitsandbytes takes options for single parameters from a registry of its own."""
    if module := sys.modules.get("bitsandbytes.optim"):
        manager = module.GlobalOptimManager.get_instance()
        configs = [
            *manager.pid2config.values(),
            *(x[2] for x in manager.module_weight_config_triple),
        ]
        for key in {key for config in configs for key in config} - _OF_STORAGE:
            raise ValueError(
                f"the script overrides {key} through bitsandbytes' GlobalOptimManager; leanstep "
                "takes that from a parameter group"
            )
