"""All that opens data which earlier releases have stored.

- Version 1 has moments and master bits, under their live keys.
- Version 2 adds factors, and the weight average as a lag behind the weight.
- Version 3 stores the average itself, names its class, and saves codes under keys of their own.
- Version 4 gives groups a record, and saves the wide floats that torch does not know as integers.
  Schedule-free AdamW and StableAdamW count in their groups, and the former's `z` is fp32.

The keys here are spelt out, since they must stay what they were.
"""

import json
import pkgutil
import sys
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any

RENAMED_STATE = {"ema_lag": "ema", "ema_lag_scale": "ema_scale"}
"""Version 2's keys of the average. Without a count of its steps, a live average is a lag too."""
ORDERS_KEY = "memory_orders"
"""In a group of version 3: pairs of a parameter's position and its order in memory."""
FORMER_FORMATS = {"z": ("int16",)}
"""By its key, the formats that state had in version 3, and no longer takes."""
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
        group |= {"backend": "auto"} | json.loads(packed)
    return group


def was_saved_as(key: str, found: str, second_format: str) -> bool:
    """Whether an earlier version kept state `key` in the format `found`, where today's would not.

    Version 2 kept the average's lag in fp16, and until version 3 AMSGrad could be in int4.
    """
    if found in FORMER_FORMATS.get(key, ()):
        return True
    return (key, found) == ("ema", "fp16") or found == second_format == "int4"


def without_counters(group: Mapping[str, Any]) -> dict[str, Any]:
    """A live group of an earlier version, without the counts of steps that version 4 has added.

    ZeRO loads into groups that exist, so those counts would be left from before the load.
    """
    return {key: value for key, value in group.items() if key not in ("k", "step")}


def steps_of_group(entries: Sequence[Any]) -> int:
    """A group's count of steps, from state that counted by tensor: that of its busiest one."""
    return max(map(_steps, entries), default=0)


def _steps(entry: Any) -> int:
    """An entry's count of steps, or 0 if it has no valid one, which loading then refuses."""
    try:
        return int(entry["step"])
    except (KeyError, TypeError, ValueError, OverflowError, RuntimeError):
        return 0


def schedule_free_numbers(group: Mapping[str, Any], entries: Sequence[Any]) -> dict[str, float]:
    """The numbers of a schedule-free group, which are taken out of its `entries`.

    Version 3 kept them for each tensor, with the tensor's `lr_ratio` multiplied in.
    """
    ratios = group.get("lr_ratio", 1.0)
    if not isinstance(ratios, list | tuple):
        ratios = [ratios] * len(entries)
    steps = steps_of_group(entries)
    numbers = {"k": steps, "lr_max": -1.0, "weight_sum": 0.0, "scheduled_lr": 0.0}
    most_steps = 0
    for entry, ratio in zip(entries, ratios, strict=False):
        if not isinstance(entry, dict):
            continue
        largest_rate = entry.pop("lr_max", None)
        weight_sum = entry.pop("weight_sum", None)
        if _steps(entry) <= most_steps or not ratio:
            continue
        if largest_rate is None or weight_sum is None:
            raise ValueError(
                "the checkpoint has neither 'k' in its groups nor 'lr_max' and 'weight_sum' in its "
                "state. If it is a distributed one of an earlier release, torch has skipped those: "
                "load it with optimizer.load_distributed(model, directory)"
            )
        most_steps = _steps(entry)
        numbers["lr_max"] = float(largest_rate) / ratio
        numbers["weight_sum"] = float(weight_sum) / ratio ** group.get("weight_lr_power", 2)
        warm_up = min(steps / max(group.get("warmup_steps", 0), 1), 1)
        numbers["scheduled_lr"] = float(group.get("lr", 0)) * warm_up
    return numbers


def drop_abandoned_moments(entry: dict[str, Any], keys_in_use: Collection[str]) -> None:
    """Before version 3, Muon kept the moments of an algorithm that a group had left."""
    for key in list(entry):
        if str(key).startswith(("momentum_buffer", "exp_avg")) and key not in keys_in_use:
            del entry[key]
