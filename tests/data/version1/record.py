"""Record a checkpoint of format version 1 for each rule and format that has none yet.

Every later release must load these files, so one that exists is never written again.
"""

import copy
from pathlib import Path

import torch

import leanstep

HERE = Path(__file__).parent
STEPS_BEFORE, STEPS_AFTER = 5, 2
ROWS_KEPT = 3  # of the expected values, to keep the files small

FP64, FP32, BF16, FP16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
LEAN = {"moments": "int8", "master_bits": 24}
CASES = {
    "adamw-fp32": ("AdamW", FP32, {}),
    "adamw-fp64": ("AdamW", FP64, {}),
    "adamw-fp32-bf16-32": ("AdamW", BF16, {}),
    "adamw-bf16-bf16-16": ("AdamW", BF16, {"moments": "bf16", "master_bits": 16}),
    "adamw-fp16-fp16-32": ("AdamW", FP16, {"moments": "fp16", "loss_scale": 4.0}),
    "adamw-pair-fp16-24": ("AdamW", FP16, {"moments": ("fp16", "fp32"), "master_bits": 24}),
    "adamw-int8-bf16-24": ("AdamW", BF16, LEAN),
    "adamw-int4-fp16-16": ("AdamW", FP16, {"moments": "int4", "master_bits": 16}),
    "adam-int8-bf16-24": ("Adam", BF16, LEAN | {"amsgrad": True}),
    "lamb-int8-bf16-24": ("Lamb", BF16, LEAN),
    "sgd-int8-bf16-24": ("SGD", BF16, LEAN | {"momentum": 0.9, "nesterov": True}),
    "lion-int4-bf16-24": ("Lion", BF16, LEAN | {"moments": "int4"}),
    "qadam-int8-bf16-24": ("QAdam", BF16, LEAN | {"warmup_steps": 3}),
}


def pattern(like, number):
    """Values in (-1, 1) that depend on no random generator, and that 16-bit floats hold exactly."""
    index = torch.arange(like.numel()).view(like.shape) + 1009 * number
    return ((index * index % 251 - 125) / 128).to(like.dtype)


def take_steps(optimizer, first, count):
    for step in range(first, first + count):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad = pattern(weight, 1 + step)
        optimizer.step()


def masters(optimizer):
    weights = optimizer.param_groups[0]["params"]
    return [optimizer.master_weight(weight)[:ROWS_KEPT].clone() for weight in weights]


def moments(optimizer):
    return [
        {key: value[:ROWS_KEPT].clone() for key, value in entry.items() if key != "step"}
        for entry in optimizer.export_state_dict()["state"].values()
    ]


def record(path, rule, dtype, options):
    # Integer formats need 4,096 elements. Rows end in a partial block, and in half a byte of int4.
    rows = 32 if options.get("moments") in ("int8", "int4") else ROWS_KEPT
    weights = [pattern(torch.empty(shape, dtype=dtype), 0) for shape in [(rows, 131), (3,)]]
    optimizer = getattr(leanstep, rule)(weights, lr=0.01, weight_decay=0.1, seed=7, **options)
    take_steps(optimizer, 0, STEPS_BEFORE)
    saved = {"rule": rule, "weights": weights, "optimizer": optimizer.state_dict()}
    saved = copy.deepcopy(saved) | {"masters": masters(optimizer), "moments": moments(optimizer)}
    take_steps(optimizer, STEPS_BEFORE, STEPS_AFTER)
    torch.save(saved | {"final_masters": masters(optimizer)}, path)


if __name__ == "__main__":
    for name, case in CASES.items():
        if not (path := HERE / f"{name}.pt").exists():
            record(path, *case)
