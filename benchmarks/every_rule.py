"""The CPU step of every rule and format on many models' shapes, over torch's fused fp32 AdamW.

Rules have bf16 weights, int8 moments and 24-bit masters. Formats are those of AdamW. The two steps
take turns, and a figure is the median of each round's ratio.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from harness.report import describe_machine
from harness.workloads import (
    ADAFACTOR,
    BF16,
    FACTORS,
    INT4,
    INT8,
    channels_last,
    lora,
    mobilenet,
    resnet50,
    unet,
)

import leanstep
from leanstep._cli.timing import Shape, distilgpt2_shapes, interleave, make_parameters


class Model(NamedTuple):
    shapes: list[Shape]
    layout: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor

    def parameters(self, dtype: torch.dtype) -> list[torch.nn.Parameter]:
        parameters = make_parameters(self.shapes, dtype)
        for parameter in parameters:
            parameter.data, parameter.grad = map(self.layout, (parameter.data, parameter.grad))
        return parameters


MODELS = {
    "policy": Model([(64, 17), (64,), (64, 64), (64,), (6, 64), (6,)] * 2),
    "mobilenet": Model(mobilenet()),
    "lora-8": Model(lora(8, 112)),
    "lora-32": Model(lora(32, 100)),
    "odd-sides": Model([(1000, 100), (333, 777), (5003, 50), (77,)] * 4),
    "audio": Model([(384, 80, 3), (384, 384, 3), (256, 256, 7), (512, 1, 31), (384,)] * 2),
    "experts": Model([(16, 352, 256), (16, 256, 176), (16, 256)] * 3),
    "resnet-nhwc": Model(resnet50(), channels_last),
    "unet": Model(unet()),
    "distilgpt2": Model(distilgpt2_shapes()),
}
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp32": ("AdamW", {"dtype": torch.float32}),
    "bf16": ("AdamW", BF16),
    "fp16": ("AdamW", INT8 | {"moments": "fp16"}),
    "int8": ("AdamW", INT8),
    "int8-clip": ("AdamW", INT8 | {"max_grad_norm": 1.0}),
    "int4": ("AdamW", INT4),
    "int4-factored": ("AdamW", FACTORS),
    "SGD": ("SGD", INT8 | {"lr": 0.01, "momentum": 0.9}),
    "Adafactor": ("Adafactor", INT8 | ADAFACTOR),
    **{
        rule: (rule, INT8)
        for rule in ("Lion", "Lamb", "Prodigy", "AdamWScheduleFree", "StableAdamW", "AdEMAMix")
    },
}
"""Muon is in muon.py: its time is that of its matrix products. QAdam's step is AdamW's."""


def ratio(setting: str, model: Model, baseline: torch.optim.Optimizer, rounds: int) -> float:
    rule, options = SETTINGS[setting]
    options = dict(options)
    parameters = model.parameters(options.pop("dtype"))
    optimizer = getattr(leanstep, rule)(parameters, backend="cpu", **options)
    if rule == "AdamWScheduleFree":
        optimizer.train()
    timings = interleave({"ours": optimizer.step, "torch": baseline.step}, rounds=rounds)
    return timings.ratio("ours", "torch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    print(describe_machine())
    print(f"| Shapes | Millions | {' | '.join(arguments.settings)} |")
    print("|---" * (2 + len(arguments.settings)) + "|")
    for name in arguments.models:
        model = MODELS[name]
        baseline = torch.optim.AdamW(model.parameters(torch.float32), fused=True)
        ratios = [ratio(each, model, baseline, arguments.rounds) for each in arguments.settings]
        millions = sum(map(math.prod, model.shapes)) / 1e6
        print(f"| {name} | {millions:.2g} | {' | '.join(f'{x:.2f}' for x in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
