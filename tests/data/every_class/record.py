"""Record a state dict and a pickle of every class, with the installed release.

Every later release must open these files, so one that exists is never written again. Run it from
`tests` as ``python -m data.every_class.record``.
"""

import pickle
from pathlib import Path

import torch
from data.version1.record import pattern, take_steps

import leanstep

HERE = Path(__file__).parent
STEPS = 3
CASES = {
    "Adafactor": ("Adafactor", {"lr": 0.01, "relative_step": False}),
    "Adam": ("Adam", {"amsgrad": True}),
    "AdamW": ("AdamW", {"ema_decay": 0.5, "cautious_decay": True, "lr_ratio": [1.0, 0.5]}),
    "AdEMAMix": ("AdEMAMix", {}),
    "Lamb": ("Lamb", {}),
    "Lion": ("Lion", {}),
    "Muon": ("Muon", {"algorithm": "normuon", "muon_beta2": 0.9}),
    "Muon-routed": ("Muon", {}),
    "Prodigy": ("Prodigy", {}),
    "QAdam": ("QAdam", {"warmup_steps": 2}),
    "ScheduleFree-evaluating": ("AdamWScheduleFree", {}),
    "ScheduleFree-training": ("AdamWScheduleFree", {}),
    "SGD": ("SGD", {"momentum": 0.9}),
    "StableAdamW": ("StableAdamW", {}),
}


def build(case):
    name, options = CASES[case]
    if case == "Muon-routed":
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
        model.load_state_dict({key: pattern(x, 0) for key, x in model.state_dict().items()})
        return leanstep.create_optimizer(model, name)
    shapes = [(32, 128), (2, 3) if name == "Muon" else (3,)]
    weights = [pattern(torch.empty(shape, dtype=torch.bfloat16), 0) for shape in shapes]
    return getattr(leanstep, name)(weights, moments="int8", master_bits=24, **options)


def go_on(optimizer, start, count):
    if hasattr(optimizer, "train"):
        optimizer.train()
    take_steps(optimizer, start, count)
    optimizer.zero_grad()
    return optimizer


def trained(case):
    optimizer = go_on(build(case), 0, STEPS)
    if case.endswith("evaluating"):
        optimizer.eval()
    return optimizer


if __name__ == "__main__":
    for case in CASES:
        optimizer = trained(case)
        state_dict = optimizer.state_dict()
        version = state_dict["param_groups"][0]["format_version"]
        path = HERE / f"{version}-{case}.pt"
        if not path.exists():
            pickled = torch.frombuffer(bytearray(pickle.dumps(optimizer)), dtype=torch.uint8)
            torch.save({"state_dict": state_dict, "pickle": pickled}, path)
