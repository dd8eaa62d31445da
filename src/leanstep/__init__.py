"""Fused PyTorch optimizers with compact state and exact resume.

The names below are the public interface. Modules whose names begin with an underscore are not.
"""

import sys as _sys

# `python -m leanstep` imports the package first, and its help should not wait for torch.
if _sys.argv[:1] == ["-m"]:  # which holds until Python has found its module
    import _leanstep_command

    _leanstep_command.exit_early_under_python_m()

from leanstep import rules
from leanstep._algorithms.adafactor.optimizer import Adafactor
from leanstep._algorithms.adam import Adam, AdamW
from leanstep._algorithms.ademamix import AdEMAMix
from leanstep._algorithms.lamb import Lamb
from leanstep._algorithms.lion import Lion
from leanstep._algorithms.muon.optimizer import Muon
from leanstep._algorithms.prodigy import Prodigy
from leanstep._algorithms.qadam.optimizer import QAdam
from leanstep._algorithms.schedule_free import AdamWScheduleFree
from leanstep._algorithms.sgd import SGD
from leanstep._algorithms.stable_adamw import StableAdamW
from leanstep._launcher.session import replace_optimizers
from leanstep._launcher.trainer import configure_trainer, for_trainer
from leanstep._legacy import restore_old_paths as _restore_old_paths
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.cast_weights import cast_weights
from leanstep._optimizer.groups import create_optimizer, param_groups
from leanstep._options.shared import Options
from leanstep._paddle.loading import load_paddle
from leanstep._version import VERSION as _VERSION

__version__ = _VERSION

_restore_old_paths()

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Lamb",
    "Lion",
    "Muon",
    "Optimizer",
    "Options",
    "Prodigy",
    "QAdam",
    "StableAdamW",
    "cast_weights",
    "configure_trainer",
    "create_optimizer",
    "for_trainer",
    "load_paddle",
    "param_groups",
    "replace_optimizers",
    "rules",
]

# A pickle names the module of its class. With the public one, no file's move can break it.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
