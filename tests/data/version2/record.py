"""Record a checkpoint of format version 2, or of a later one, for each case that has none yet.

Every later release must load these files, so one that exists is never written again. Run it from
`tests`, as ``python -m data.version2.record FOLDER``, with a release of that version.
"""

import pickle
import sys
from pathlib import Path

import torch
from data.version1.record import (
    BF16,
    FP32,
    LEAN,
    ROWS_KEPT,
    STEPS_BEFORE,
    masters,
    moments,
    pattern,
    take_steps,
)

import leanstep

HERE = Path(__file__).parent
CASES = {
    "adamw-int4-factored": (
        "AdamW",
        BF16,
        (33, 131),
        {"moments": ("int4", "factored"), "master_bits": 16},
    ),
    "lamb-int8-factored-stack": (
        "Lamb",
        BF16,
        (2, 32, 65),
        LEAN | {"moments": ("int8", "factored")},
    ),
    "adamw-fp16-average": (
        "AdamW",
        BF16,
        (32, 131),
        LEAN | {"ema_decay": 0.9, "ema_format": "fp16"},
    ),
    "sgd-fp32-average": ("SGD", FP32, (3, 131), {"ema_decay": 0.9}),
}


def decoded(optimizer):
    (group,) = optimizer.param_groups
    averaged = group["params"] if group["ema_decay"] else ()
    averages = [optimizer.ema_weight(weight)[:ROWS_KEPT].clone() for weight in averaged]
    return {"masters": masters(optimizer), "moments": moments(optimizer), "averages": averages}


if __name__ == "__main__":
    for name, (rule, dtype, shape, options) in CASES.items():
        if not (path := HERE.with_name(sys.argv[1]) / f"{name}.pt").exists():
            weights = [pattern(torch.empty(size, dtype=dtype), 0) for size in (shape, (3,))]
            optimizer = getattr(leanstep, rule)(weights, lr=0.01, seed=7, **options)
            take_steps(optimizer, 0, STEPS_BEFORE)
            saved = {"weights": weights, "optimizer": optimizer.state_dict()}
            torch.save(saved | {"decoded": decoded(optimizer)}, path)
            if rule == "SGD":
                path.with_suffix(".pickle").write_bytes(pickle.dumps(optimizer))
