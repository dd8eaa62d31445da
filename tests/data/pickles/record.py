"""Record pickles of whole objects. They name private paths, which later releases must resolve."""

import pickle
from pathlib import Path

import torch
import torch.distributed as dist
from data.version1.record import pattern, take_steps
from support.common import RULES, build
from support.ranks import on_ranks

HERE = Path(__file__).parent
STEPS_BEFORE = 3


def trained(rule, **options):
    weights = [pattern(torch.empty(shape, dtype=torch.bfloat16), 0) for shape in [(3, 131), (3,)]]
    optimizer = build(rule, weights, moments="fp16", master_bits=24, max_grad_norm=1.0, **options)
    take_steps(optimizer, 0, STEPS_BEFORE)
    optimizer.zero_grad()
    return optimizer


def with_process_group():
    return pickle.dumps(trained("AdamW", process_group=dist.group.WORLD))


def record():
    pickles = {rule: pickle.dumps(trained(rule)) for rule in [*RULES, "QAdam"]}
    (pickles["with_process_group"],) = on_ranks(1, with_process_group)
    pickles["memory"] = pickle.dumps(trained("AdamW").memory())
    for name, content in pickles.items():
        if not (path := HERE / f"{name}.pickle").exists():
            path.write_bytes(content)
