"""The packages that leanstep's rules stand in for."""

import importlib
import os
from functools import partial

import torch

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # bitsandbytes looks online for kernels

MODULES = {
    "Adafactor": "transformers.optimization",
    "Prodigy": "prodigyopt",
    "AdamWScheduleFree": "schedulefree",
    "StableAdamW": "optimi",
    "AdEMAMix": "bitsandbytes.optim",
    "Lion": "optimi",
    **dict.fromkeys(("AdamW", "Adam", "SGD", "Muon"), "torch.optim"),
}


def reference(rule):
    kind = getattr(importlib.import_module(MODULES[rule]), rule)
    # Without a real GPU, optimi would still try Triton.
    has_gpu = torch.backends.cuda.is_built() and torch.cuda.is_available()
    is_plain = MODULES[rule] == "optimi" and not has_gpu
    return partial(kind, triton=False) if is_plain else kind
