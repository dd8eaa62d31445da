"""Record a digest of weights and state for each short run below that has none yet.

All back ends must give these bits. A digest changes only if the arithmetic or the rounding noise
is meant to.
"""

import hashlib
import json
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from data.version1.record import pattern
from support.common import (
    LEAN,
    PLAIN,
    PORTED_RULES,
    RULES,
    STORAGES,
    Storage,
    build,
    stored_state,
    weights_of,
)
from support.ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import leanstep
from leanstep._algorithms.muon.iteration import Orthogonalize

FILE = Path(__file__).with_name("digests.json")
SHAPES = [(33, 131), (16, 32, 3, 3), (300, 15), (7,), ()]
STEPS = 4

# The fp64 state that comes from sums, whose order shows in its last bits.
FROM_SUMS = ("RMS",)

CLIP = {"max_grad_norm": 3.0}
OPTIONS = {
    "amsgrad": ("Adam", {"amsgrad": True, "maximize": True}),
    "nesterov": ("SGD", {"nesterov": True, "lr_ratio": 0.5}),
    "clip": ("AdamW", CLIP),
    "clip-groups": ("AdamW", CLIP | {"clip_scope": "group", "max_grad_value": 0.5}),
    "clip-tensors": ("Lamb", CLIP | {"clip_scope": "tensor", "rescale_grad": 0.25}),
    "overflow": ("AdamW", CLIP | {"loss_scale": "dynamic"}),
    "absent": ("Lamb", CLIP),
    "channels-last": ("Lamb", {}),
    "sparse": ("AdamW", CLIP),
    "lazy": ("AdamW", {"lazy": True}),
    "backward": ("AdamW", {}),
}
CASES = {
    f"{rule}-{storage}": (rule, storage, {"warmup_steps": 2} if rule == "QAdam" else {})
    for rule in [*RULES, "QAdam"]
    for storage in STORAGES
    # LAMB's sums show their order in fp64 weights, and the order follows the width of vectors.
    if (rule, storage.dtype) != ("Lamb", torch.float64)
}
CASES |= {
    f"{name}-{storage}": (rule, storage, options)
    for name, (rule, options) in OPTIONS.items()
    for storage in (PLAIN, LEAN)
}
CASES |= {
    f"{rule}-{storage}": (rule, storage, {})
    for rule in [*PORTED_RULES, "Muon"]
    for storage in (PLAIN, LEAN, Storage(torch.float16, "int4", 16))
}
CASES["momentum-Adafactor"] = ("Adafactor", LEAN, {"beta1": 0.9})
CASES["factored"] = ("AdamW", LEAN._replace(moments=("int8", "factored")), {"ema_decay": 0.9})
CASES["clip-float64"] = ("AdamW", Storage(torch.float64), CLIP)


def digest(optimizer):
    result = hashlib.sha256()
    state = stored_state(optimizer)
    tensors = [(key, entry[key]) for _, entry in sorted(state.items()) for key in sorted(entry)]
    for key, tensor in [*enumerate(weights_of(optimizer)), *tensors]:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if key in FROM_SUMS:
            whole = whole.float()
        result.update(f"{key} {whole.dtype} {tuple(whole.shape)}".encode())
        result.update(whole.detach().reshape(-1).view(torch.uint8).numpy().tobytes())
    result.update(repr((optimizer.loss_scale, optimizer.skipped_steps)).encode())
    return result.hexdigest()[:24]


def patterned(shapes, dtype):
    weights = [pattern(torch.empty(shape, dtype=dtype), n) for n, shape in enumerate(shapes)]
    return list(map(torch.nn.Parameter, weights))


def take_signs(_, matrices):
    """Stands in for Muon's products of matrices, whose bits depend on the CPU and its BLAS."""
    matrices.sign_()


@mock.patch.object(Orthogonalize, "__call__", take_signs)
def run(name, backend):
    rule, storage, options = CASES[name]
    weights = patterned(SHAPES, storage.dtype)
    if name.startswith("channels-last"):
        weights[1].data = weights[1].data.to(memory_format=torch.channels_last)
    groups = [{"params": weights[:2], "weight_decay": 0.1}, {"params": weights[2:], "lr": 0.03}]
    if rule == "Adafactor":
        options = options | {"relative_step": False}
    elif rule == "Prodigy":
        groups[1]["lr"] = 0.01
    elif rule == "Muon":
        groups[1]["algorithm"] = "adamw"
    optimizer = build(rule, groups, lr=0.01, seed=7, backend=backend, **storage.options, **options)
    if name.startswith("backward"):
        optimizer.step_in_backward()
    for step in range(STEPS):
        optimizer.zero_grad()
        optimizer.scale(sum((w * pattern(w, 9 + step)).sum() for w in weights)).backward()
        if name.startswith("overflow") and step == 1:
            weights[3].grad[0] = torch.inf
        if name.startswith("absent"):
            weights[step].grad = None
        if name.startswith(("sparse", "lazy")):
            weights[0].grad[step::3] = 0
            weights[0].grad = weights[0].grad.to_sparse(1)
        optimizer.step()
    return digest(optimizer)


def sharded(rule, moments):
    """The vectors have blocks that the cut splits."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    wholes = patterned([(33, 131), (32771,), (7,)], torch.bfloat16)
    weights = [distribute_tensor(whole, mesh, [Shard(0)]) for whole in wholes]
    optimizer = build(rule, weights, lr=0.01, moments=moments, master_bits=24, **CLIP)
    for step in range(STEPS):
        for weight, whole in zip(weights, wholes, strict=True):
            weight.grad = distribute_tensor(pattern(whole, 9 + step), mesh, [Shard(0)])
        optimizer.step()
    return digest(optimizer)


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(patterned(SHAPES, torch.float32))

    def forward(self, number):
        return sum((weight * pattern(weight, number)).sum() for weight in self.weights)


def exchanged(bits, moments):
    model = torch.nn.parallel.DistributedDataParallel(Linear())
    options = {"bits": bits, "moments": moments, "loss_scale": 4.0, **CLIP}
    optimizer = leanstep.QAdam(model.parameters(), lr=0.01, warmup_steps=2, **options)
    optimizer.attach(model)
    for step in range(2 + STEPS):
        optimizer.zero_grad()
        optimizer.scale(model(9 + 2 * step + dist.get_rank())).backward()
        optimizer.step()
    return digest(optimizer)


CASES_ON_RANKS = {
    "sharded-AdamW-int8": (sharded, "AdamW", "int8"),
    "sharded-Lamb-fp16": (sharded, "Lamb", "fp16"),
    "exchanged-8-fp32": (exchanged, 8, "fp32"),
    "exchanged-1-int8": (exchanged, 1, "int8"),
}


def run_on_ranks(name):
    return on_ranks(2, *CASES_ON_RANKS[name])


def recorded():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def record():
    digests = recorded()
    digests |= {name: run(name, "cpu") for name in CASES if name not in digests}
    digests |= {name: run_on_ranks(name) for name in CASES_ON_RANKS if name not in digests}
    FILE.write_text(json.dumps(digests, indent=2) + "\n")
