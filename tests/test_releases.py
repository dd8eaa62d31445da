"""leanstep installs beside the releases that users have, and says what an older torch lacks."""

import sys
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from support.common import assert_same_bits, make_weights, train
from support.pages import ROOT

import leanstep
from leanstep._torch import releases

# What pip must find good enough, or it would replace it.
INSTALLED = {
    "torch": [
        "2.8.0+cu128",  # kohya's
        "2.8.0a0+5228986c39.nv25.5",  # NVIDIA's containers have pre-releases
        "2.11.0a0+eb65b36914.nv26.2",
        "2.16.0",
        "2.17.0.dev20270101+cu132",
    ],
    "llvmlite": ["0.44.0"],  # Colab's numba takes no newer one
    "numpy": ["1.26.4", "2.0.2"],
    "psutil": ["5.9.5"],
    "safetensors": ["0.4.5"],
    "typing-extensions": ["4.10.0"],
    "wrapt": ["1.14.1"],  # TensorFlow 2.15 takes no newer one
}


def test_the_requirements_accept_what_users_have():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = {x.name: x.specifier for x in map(Requirement, project["dependencies"])}
    assert requirements.keys() == INSTALLED.keys()
    for name, versions in INSTALLED.items():
        assert list(requirements[name].filter(versions)) == versions


@pytest.fixture
def before_torch_2_10(monkeypatch):
    monkeypatch.setattr(releases, "HAS_GRAD_DTYPE", False)


def refused(feature):
    return pytest.raises(ValueError, match=f"{feature} needs torch 2.10 .* this is torch 2")


def test_accum_dtype_is_refused_by_the_version_before_anything_changes(before_torch_2_10):
    (weight, _) = weights = make_weights(dtype=torch.bfloat16)
    with refused("accum_dtype"):
        leanstep.AdamW(weights, accum_dtype=torch.float32)

    optimizer = leanstep.AdamW(weights)
    weight.grad = torch.ones_like(weight)
    before = weight.detach().clone()
    optimizer.param_groups[0]["accum_dtype"] = torch.float32
    with refused("accum_dtype"):
        optimizer.step()
    assert_same_bits(weight.detach(), before)


def test_casting_is_refused_by_the_version(before_torch_2_10):
    model = torch.nn.Linear(4, 4)
    with refused("casting weights"):
        leanstep.cast_weights(model, leanstep.AdamW(model.parameters()))
    with refused("casting weights"), leanstep.replace_optimizers(weights="bf16"):
        pass


def test_an_older_transformers_is_refused_by_its_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="4.46.3"))
    for configure in (leanstep.configure_trainer, leanstep.for_trainer):
        with pytest.raises(ValueError, match=r"4\.54 or newer, and this is transformers 4\.46\.3"):
            configure(object())


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no such module")
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_flattened_state_loads_or_is_refused_by_the_version(monkeypatch, moments):
    from torch.distributed.checkpoint import state_dict as dcp

    monkeypatch.setattr(releases, "UNFLATTENS_RENAMED_STATE", False)
    model = torch.nn.Linear(128, 64)
    saved, fresh = (leanstep.AdamW(model.parameters(), moments=moments) for _ in range(2))
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    flat = dcp.get_optimizer_state_dict(model, train(saved, 2), options=options)
    if moments == "int8":
        with refused("flatten_optimizer_state_dict"):
            dcp.set_optimizer_state_dict(model, fresh, flat, options=options)
    else:
        dcp.set_optimizer_state_dict(model, fresh, flat, options=options)
        assert_same_bits(dict(fresh.state[model.weight]), dict(saved.state[model.weight]))
