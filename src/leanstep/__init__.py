"""Fused PyTorch optimizers with compact state and exact resume.

The names below are the public interface. Modules whose names begin with an underscore are not.
"""

from leanstep import rules
from leanstep._interop.paddle import load_paddle
from leanstep._interop.trainer import configure_trainer, for_trainer
from leanstep._muon.optimizer import Muon
from leanstep._old_paths import restore_old_paths as _restore_old_paths
from leanstep._optimizers.adafactor import Adafactor
from leanstep._optimizers.adam import Adam, AdamW
from leanstep._optimizers.ademamix import AdEMAMix
from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.groups import create_optimizer, param_groups
from leanstep._optimizers.lamb import Lamb
from leanstep._optimizers.lion import Lion
from leanstep._optimizers.options import Options
from leanstep._optimizers.prodigy import Prodigy
from leanstep._optimizers.schedule_free import AdamWScheduleFree
from leanstep._optimizers.sgd import SGD
from leanstep._optimizers.stable_adamw import StableAdamW
from leanstep._qadam.optimizer import QAdam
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
    "configure_trainer",
    "create_optimizer",
    "for_trainer",
    "load_paddle",
    "param_groups",
    "rules",
]
