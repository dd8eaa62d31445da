"""All that opens data which earlier releases have stored."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

# The modules that earlier pickles name, and where each of their classes is now.
_MOVED_CLASSES = {
    "_distributed.peers": {"Peers": "_distributed.partition:Partition"},
    "_muon.iteration": {"NewtonSchulz": "_algorithms.muon.iteration:NewtonSchulz"},
    "_muon.optimizer": {"Muon": ":Muon"},
    "_optimizers.adafactor": {"Adafactor": ":Adafactor"},
    "_optimizers.adam": {"Adam": ":Adam", "AdamW": ":AdamW"},
    "_optimizers.ademamix": {"AdEMAMix": ":AdEMAMix"},
    "_optimizers.base": {"Optimizer": ":Optimizer"},
    "_optimizers.core": {"_RatioFunction": "_optimizer.core:_RatioFunction"},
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
