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
from leanstep._optimizer.building import adams_eps, copied_groups, framework_options, optimizer_over
from leanstep._optimizer.registry import find_optimizer, implied_options, replacement_for
from leanstep._options.plain import is_same
from leanstep._options.shared import DEFAULTS

MODULES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""The script's modules by their ids, among which Muon's model is found. `Session` fills it."""
_STORAGE_ARGUMENTS = {
    "optim_bits",
    "is_paged",
    "min_8bit_size",
    "block_size",
    "bf16_stochastic_round",
    "kahan_sum",
    "triton",
}
"""Other libraries' arguments for how state is stored or computed. leanstep may drop them."""


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def subclasses(kind: type[object]) -> Iterator[type]:
    """The direct and indirect subclasses. One with several bases may come more than once."""
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def same_rule(kind: type, named: Mapping[str, str]) -> str | None:
    """The name of leanstep's optimizer that has the same rule as this class, if there is one.

    Args:
        kind: An optimizer class of another library.
        named: The user's ``--replace`` choices, by the class's path. Such a path may give the
            module that defines the class, or any package above that module.
    """
    for path, name in named.items():
        module, _, class_name = path.rpartition(".")
        if class_name == kind.__name__ and f"{kind.__module__}.".startswith(f"{module}."):
            return name
    return replacement_for(path_of(kind))


def needs_model(name: str) -> bool:
    """Whether the optimizer of this name divides a model's parameters by their modules."""
    return hasattr(find_optimizer(name), "_routed")


def replacing(original: type[Any], equivalent: str, choice: Choice) -> Patch:
    """A patch for the constructor of `original`, which builds leanstep's optimizer instead.

    Args:
        original: An optimizer class of another library.
        equivalent: The name of leanstep's optimizer that has the same rule.
        choice: The user's options, and perhaps another rule to use.
    """
    construct = original.__init__

    @wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is not original:  # a subclass may have changed the rule
            construct(self, *args, **kwargs)
            return
        name = choice.name or equivalent
        params, arguments, defaults = _bind_arguments(construct, args, kwargs)
        stock = Stock.named(
            path_of(original), arguments.get("optim_bits"), arguments.get("is_paged", False)
        )
        options, unused = _translate_arguments(original, name, arguments, defaults, choice)
        hybrid = _hybrid_class(self, find_optimizer(name), original)
        options = implied_options(name) | options
        # Either branch constructs `self`. A script that uses torch's Muon has already picked the
        # parameters that Muon is for, so they are not routed again.
        if hasattr(hybrid, "_routed") and equivalent != "Muon":
            groups = copied_groups(params)  # a generator could be read only once
            optimizer_over(groups, hybrid, options, _find_model(groups))
        else:
            hybrid(params, **options)
        if original.__module__.startswith("torchao."):
            # torchao keeps the learning rate in a tensor, which scripts change in place.
            for group in self.param_groups:
                group["lr"] = torch.as_tensor(group["lr"])
        if unused:
            stock = stock._replace(name=f"{stock.name} and its {', '.join(unused)}")
        choice.on_built(self, stock)

    return original, "__init__", __init__


def _bind_arguments(
    construct: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Split a constructor's call into the parameters, the other arguments, and their defaults."""
    signature = inspect.signature(construct)
    bound = signature.bind(None, *args, **kwargs)  # None stands for `self`
    bound.apply_defaults()
    arguments: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            arguments.update(value)
        elif value != ():  # an unused `*args` is left out
            arguments[name] = value
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    first_name = next(iter(arguments))
    params = arguments.pop(first_name)
    return params, arguments, defaults


def _translate_arguments(
    original: type, name: str, arguments: dict[str, Any], defaults: dict[str, Any], choice: Choice
) -> tuple[dict[str, Any], list[str]]:
    """The options for leanstep's class, and the names of the script's arguments that it lacks.

    Lacking one is an error, unless the user has chosen the rule with ``--optimizer``.
    """
    accepted = {*inspect.signature(find_optimizer(name)).parameters, *DEFAULTS}
    set_by_script = [
        key
        for key, value in arguments.items()
        if key not in defaults or not is_same(value, defaults[key])
    ]
    choice.refuse_conflicts(set_by_script)
    if choice.name:
        # Apart from these four, the defaults of one rule mean nothing to another.
        kept = {*set_by_script, "lr", "weight_decay", "betas", "eps"}
        arguments = {
            key: value for key, value in arguments.items() if key in kept and value is not None
        }
        if isinstance(arguments.get("eps"), float):
            arguments[adams_eps(name)] = arguments.pop("eps")
        if isinstance(arguments.get("eps"), tuple) and name.lower() != "adafactor":
            accepted.discard("eps")  # only Adafactor takes a pair
    known = accepted | _STORAGE_ARGUMENTS
    unused = [key for key in set_by_script if key in arguments and key not in known]
    if unused and not choice.name:
        raise ValueError(
            f"the script gives {path_of(original)} the argument {unused[0]}, which leanstep's "
            f"{name} does not have"
        )
    options = {key: value for key, value in arguments.items() if key in accepted}
    options.update(choice.options)
    # The script has a learning rate, so Adafactor is not to derive one.
    fallbacks = {"relative_step": False, "scale_parameter": False}
    return framework_options(name, fallbacks, options), unused


def _find_model(groups: list[dict[str, Any]]) -> nn.Module | None:
    """The smallest module that has all these parameters, which Muon needs to route them."""
    wanted = set()
    for group in groups:
        for item in group["params"]:
            param = item[1] if isinstance(item, tuple) else item
            wanted.add(id(param))
    owners = [
        module for module in list(MODULES.values()) if wanted <= set(map(id, module.parameters()))
    ]
    return min(owners, key=lambda owner: len(list(owner.modules())), default=None)


class _Beneath(torch.optim.Optimizer):
    """Comes between leanstep's class and the original among the bases of a hybrid class.

    So `super()` in leanstep's class finds torch's base methods, and never those of the original.
    """

    __init__ = torch.optim.Optimizer.__init__
    __getstate__ = torch.optim.Optimizer.__getstate__
    __setstate__ = torch.optim.Optimizer.__setstate__
    add_param_group = torch.optim.Optimizer.add_param_group
    state_dict = torch.optim.Optimizer.state_dict
    zero_grad = torch.optim.Optimizer.zero_grad


def _hybrid_class(instance: Any, ours: Any, original: type) -> Any:
    """Make a subclass of both `ours` and `original`.

    The first call of that class makes no new object. It changes the class of `instance`, which the
    script is constructing, and initializes that.
    """
    waiting = [instance]

    class Hybrid(ours, _Beneath, original):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            self = waiting.pop() if waiting else object.__new__(cls)
            self.__class__ = cls
            return self

        def __reduce_ex__(self, protocol: Any) -> Any:
            # The hybrid cannot be imported, so a pickle or a copy gets leanstep's plain class.
            return object.__new__, (ours,), self.__getstate__()

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "step" and _bypasses_our_step(self, value):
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


def _bypasses_our_step(optimizer: Any, step: object) -> bool:
    """Whether leanstep's step would never run if `step` were assigned to ``optimizer.step``.

    Schedulers and gradient scalers assign a wrapper, which is fine. A method counts as a
    replacement only if it has no visible way to call the step that was there before.
    """
    if not isinstance(step, MethodType) or step.__func__ is type(optimizer).step:
        return False
    function = inspect.unwrap(step.__func__)
    has_saved_method = any(
        getattr(value, "__self__", None) is optimizer for value in vars(optimizer).values()
    )
    return not (function.__closure__ or "step" in function.__code__.co_names or has_saved_method)


def refuse_overrides() -> None:
    """Refuse the options that a script has set for single parameters in bitsandbytes' registry.

    leanstep does not read that registry, so only options that concern storage may be there.
    """
    module = sys.modules.get("bitsandbytes.optim")
    if not module:
        return
    manager = module.GlobalOptimManager.get_instance()
    configs = list(manager.pid2config.values())
    configs += [config for _, _, config in manager.module_weight_config_triple]
    overridden = {key for config in configs for key in config} - _STORAGE_ARGUMENTS
    if overridden:
        key = next(iter(overridden))
        raise ValueError(
            f"the script overrides {key} through bitsandbytes' GlobalOptimManager; leanstep "
            "takes that from a parameter group"
        )
