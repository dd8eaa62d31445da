"""Runs recorded from PaddlePaddle 3.3.1 are reproduced."""

import json
from pathlib import Path

import pytest
import torch

import leanstep

RECORDINGS = sorted((Path(__file__).parents[1] / "data" / "paddle").glob("*.json"))
CLASSES = {"Adam": "Adam", "AdamW": "AdamW", "Lamb": "Lamb", "Momentum": "SGD"}
OUR_NAMES = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "lamb_weight_decay": "weight_decay",
    "lazy_mode": "lazy",
    "use_nesterov": "nesterov",
}


def clipping(grad_clip):
    if grad_clip["class"] == "ClipGradByValue":
        return {"max_grad_value": (grad_clip["min"], grad_clip["max"])}
    scope = {"ClipGradByGlobalNorm": "group", "ClipGradByNorm": "tensor"}[grad_clip["class"]]
    return {"max_grad_norm": grad_clip["clip_norm"], "clip_scope": scope}


def translate(case, weights):
    """Our groups and options for a recording. An option left untranslated makes them invalid."""
    options = {OUR_NAMES.get(name, name): value for name, value in case["options"].items()}
    options.pop("use_multi_tensor", None)
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    if "grad_clip" in options:
        options |= clipping(options.pop("grad_clip"))
    if case["optimizer"] == "Lamb":
        options.setdefault("always_adapt", False)
    if attributes := options.pop("ParamAttr", None):
        options["lr_ratio"] = [attributes.get(n, {}).get("learning_rate", 1.0) for n in weights]

    groups = options.pop("parameters", [{"params": list(weights)}])
    for function, decays in (
        ("apply_decay_param_fun", True),
        ("exclude_from_weight_decay_fn", False),
    ):
        if function in options:
            named = options.pop(function)["true_for"]
            groups = [
                {"params": [name for name in weights if (name in named) == decays]},
                {"params": [name for name in weights if (name in named) != decays]},
            ]
            groups[1]["weight_decay"] = 0.0
    for group in groups:
        group["params"] = [weights[name] for name in group["params"]]
        if "learning_rate" in group:
            group["lr_ratio"] = group.pop("learning_rate")
        if "beta1" in group:
            group["betas"] = group.pop("beta1"), options["betas"][1]
    return groups, options


def as_lookups(dense, rows):
    """The sparse gradient of looking `rows` up: a repeated row appears once per lookup."""
    rows = torch.tensor(rows)
    shares = dense[rows] / rows.bincount()[rows, None]
    return torch.sparse_coo_tensor(rows[None], shares, dense.shape, check_invariants=True)


def test_every_recording_is_present():
    assert len(RECORDINGS) == 17


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_recording(backend, path):
    case = json.loads(path.read_text())
    dtype = getattr(torch, case["dtype"])

    def tensors(lists):
        return [torch.tensor(values, dtype=dtype) for values in lists]

    params = [torch.nn.Parameter(values) for values in tensors(case["initial"])]
    groups, options = translate(case, dict(zip(case["names"], params, strict=True)))
    optimizer = getattr(leanstep, CLASSES[case["optimizer"]])(groups, backend=backend, **options)
    for step, grads in enumerate(case["grads"]):
        for param, grad in zip(params, tensors(grads), strict=True):
            param.grad = as_lookups(grad, case["rows"][step]) if "rows" in case else grad
        optimizer.step()
    torch.testing.assert_close(params, tensors(case["final"]), rtol=0, atol=1e-5)
