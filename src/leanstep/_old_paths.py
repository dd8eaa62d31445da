"""Private paths that pickles made by earlier releases name, and where each class is now."""

import sys
from types import ModuleType

from leanstep._distributed.partition import Partition
from leanstep._qadam.optimizer import QAdam
from leanstep._state.memory import Memory, TensorMemory

_MOVED: dict[str, dict[str, type]] = {
    "leanstep._distributed.peers": {"Peers": Partition},
    "leanstep._optimizers.memory": {"Memory": Memory, "TensorMemory": TensorMemory},
    "leanstep._optimizers.qadam": {"QAdam": QAdam},
}


def restore_old_paths() -> None:
    for path, classes in _MOVED.items():
        sys.modules[path] = ModuleType(path)
        vars(sys.modules[path]).update(classes)
