"""All that opens data which earlier releases have stored.

- Version 1 has moments and master bits, under their live keys.
- Version 2 adds factors, and the weight average as a lag behind the weight.
- Version 3 stores the average itself, names its class, and saves codes under keys of their own.
- Version 4 gives groups a record, and saves the wide floats that torch does not know as integers.

The keys here are spelt out, since they must stay what they were.
"""

import json
import pkgutil
import sys
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

RENAMED_STATE = {"ema_lag": "ema", "ema_lag_scale": "ema_scale"}
"""Version 2's keys of the average. Without a count of its steps, a live average is a lag too."""
ORDERS_KEY = "memory_orders"
"""In a group of version 3: pairs of a parameter's position and its order in memory."""
_RENAMED_OPTIONS = {"dampening.compact": "dampening", "ns_steps.compact": "ns_steps"}
_RENAMED_ATTRIBUTES = {"_peers": "_partition"}

# The modules that earlier pickles name, and where each of their classes is now.
_MOVED_CLASSES = {
    "_distributed.peers": {"Peers": "_distributed.partition:Partition"},
    "_muon.optimizer": {"Muon": ":Muon"},
    "_muon.routing": {"Route": "_algorithms.muon.routing:Route"},
    "_optimizers.adafactor": {"Adafactor": ":Adafactor"},
    "_optimizers.adam": {"Adam": ":Adam", "AdamW": ":AdamW"},
    "_optimizers.ademamix": {"AdEMAMix": ":AdEMAMix"},
    "_optimizers.base": {"Optimizer": ":Optimizer"},
    "_optimizers.core": {"_RatioFunction": "_options.lr_ratio:RatioFunction"},
    "_optimizers.lamb": {"Lamb": ":Lamb"},
    "_optimizers.lion": {"Lion": ":Lion"},
    "_optimizers.memory": {
        "Memory": "_state.memory:Memory",
        "TensorMemory": "_state.memory:TensorMemory",
    },
    "_optimizers.prodigy": {"Prodigy": ":Prodigy"},
    "_optimizers.qadam": {"QAdam": ":QAdam"},
    "_optimizers.schedule_free": {"AdamWScheduleFree": ":AdamWScheduleFree"},
    "_optimizers.sgd": {"SGD": ":SGD"},
    "_optimizers.stable_adamw": {"StableAdamW": ":StableAdamW"},
    "_qadam.optimizer": {"QAdam": ":QAdam"},
    "_runtime.results": {
        "LastStep": "_step.results:LastStep",
        "StepResult": "_step.results:StepResult",
    },
}


class _MovedModule(ModuleType):
    """Stands in `sys.modules` for a module that is gone, and finds its classes when asked."""

    def __getattr__(self, name: str) -> Any:
        moved = _MOVED_CLASSES[self.__name__.removeprefix("leanstep.")]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"leanstep.{moved[name]}".replace(".:", ":"))


def restore_old_paths() -> None:
    """Let pickle import the modules that earlier releases kept their classes in."""
    for path in _MOVED_CLASSES:
        sys.modules[f"leanstep.{path}"] = _MovedModule(f"leanstep.{path}")


def pickled_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled optimizer's attributes under today's names."""
    return {_RENAMED_ATTRIBUTES.get(name, name): value for name, value in attributes.items()}


def added_options(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a pickled optimizer's class that came before version 4, but may be missing."""
    return {"muon_beta2": 0.95} if "ns_steps" in defaults else {}


def live_group(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A group of version 3 or earlier, with its options under the keys of a live group.

    Version 3 renamed an option of SGD and Muon beside compact moments. For a distributed checkpoint
    it packed what version 1 lacked into a JSON string, which stood in place of `backend`.
    """
    group = {_RENAMED_OPTIONS.get(key, key): value for key, value in saved.items()}
    packed = group.get("backend")
    if group.get("muon_beta2") == {}:
        del group["muon_beta2"]
    if isinstance(packed, str) and packed.startswith("{"):
        group |= json.loads(packed)
    return group


def was_saved_as(key: str, found: str, second_format: str) -> bool:
    """Whether an earlier version kept state `key` in the format `found`, where today's would not.

    Version 2 kept the average's lag in fp16, and until version 3 AMSGrad could be in int4.
    """
    return (key, found) == ("ema", "fp16") or found == second_format == "int4"


def drop_abandoned_moments(entry: dict[str, Any], keys_in_use: Collection[str]) -> None:
    """Before version 3, Muon kept the moments of an algorithm that a group had left."""
    for key in list(entry):
        if str(key).startswith(("momentum_buffer", "exp_avg")) and key not in keys_in_use:
            del entry[key]
