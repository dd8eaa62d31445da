"""Fused PyTorch optimizers with compact state and exact resume.

The names below are the public interface. Modules whose names begin with an underscore are not.
"""

from leanstep._checkpoint.paddle import load_paddle
from leanstep._optimizers.adam import Adam, AdamW
from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.groups import create_optimizer, param_groups
from leanstep._optimizers.lamb import Lamb
from leanstep._optimizers.lion import Lion
from leanstep._optimizers.options import Options
from leanstep._optimizers.qadam import QAdam
from leanstep._optimizers.sgd import SGD
from leanstep._optimizers.trainer import for_trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Lamb",
    "Lion",
    "Optimizer",
    "Options",
    "QAdam",
    "create_optimizer",
    "for_trainer",
    "load_paddle",
    "param_groups",
]
