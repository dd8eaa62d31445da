"""DeepSpeed's own engine on two gloo ranks, beside torch's AdamW in the same engine."""

import os
import sys
import warnings
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from support.common import in_training
from support.ranks import close_worlds, on_ranks
from torch import nn

import leanstep

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is for Linux")

STAGES = [1, 2, 3]
FORMATS = ["fp32", "bf16", "fp16", "int8", "int4"]


@pytest.fixture(scope="module", autouse=True)
def ranks_of_its_own():
    """DeepSpeed leaves settings behind in a process."""
    yield
    close_worlds()


def engine_of(stage, make, dtype="fp32", **config):
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_SIZE="2")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would need a compiler
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 640), nn.LayerNorm(640), nn.Tanh(), nn.Linear(640, 64))
    config |= {
        "train_micro_batch_size_per_gpu": 16,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1 << 16,
            "allgather_bucket_size": 1 << 16,
        },
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": dtype == "bf16"},
    }
    return deepspeed.initialize(model=model, optimizer=make(model), config=config)[0]


def train(engine, steps):
    losses = []
    for step in steps:
        x = torch.randn(16, 64, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        x = x.to(next(engine.parameters()).dtype)
        engine.backward(loss := (engine(x) - x.flip(1)).float().square().mean())
        engine.step()
        losses.append(loss.item())
    return losses


def trains_and_resumes(stage, dtype, folder):
    def torchs(model):
        return torch.optim.AdamW(leanstep.param_groups(model, 0.1), lr=3e-3)

    expected = train(engine_of(stage, torchs, dtype), range(16))
    assert expected[-1] < 0.7 * expected[0]
    for moments in FORMATS:

        def ours(model, moments=moments):
            return leanstep.create_optimizer(model, lr=3e-3, weight_decay=0.1, moments=moments)

        first = engine_of(stage, ours, dtype)
        losses = train(first, range(8))
        first.save_checkpoint(folder, moments)
        losses += train(first, range(8, 16))
        is_exact = (moments, dtype) == ("fp32", "fp32")
        assert losses == pytest.approx(expected, rel=1e-5 if is_exact else 0.04), moments
        held = first.optimizer.optimizer.state.values()
        assert any("exp_avg_scale" in entry for entry in held) == (moments not in ("fp32", "bf16"))

        second = engine_of(stage, ours, dtype)
        second.load_checkpoint(folder, moments)
        assert train(second, range(8, 16)) == losses[8:], moments
        first.destroy(), second.destroy()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", STAGES)
def test_adamw_in_every_format_trains_saves_and_resumes(stage, dtype, tmp_path):
    on_ranks(2, trains_and_resumes, stage, dtype, str(tmp_path))


REFUSED = [
    {"name": "lamb"},
    {"name": "muon"},
    {"name": "adamwschedulefree"},
    {"max_grad_norm": 1.0},
    {"max_grad_norm": 1.0, "clip_scope": "tensor", "skip_nonfinite": False},
    {"skip_nonfinite": True},
    {"moments": ("int8", "factored")},
    {"ema_decay": 0.99},
    {"lr_ratio": lambda weight: 1 / len(weight)},
]


def refuses(stage):
    for options in REFUSED:

        def make(model, options=options):
            return in_training(leanstep.create_optimizer(model, **options))

        with pytest.raises(ValueError, match="DeepSpeed"):
            train(engine_of(stage, make), [0])


@pytest.mark.parametrize("stage", STAGES)
def test_what_needs_whole_tensors_is_refused_by_name(stage):
    on_ranks(2, refuses, stage)


def refuses_cast_weights(stage):
    def make(model):
        optimizer = leanstep.AdamW(model.parameters())
        leanstep.cast_weights(model, optimizer)
        return optimizer

    with pytest.raises(ValueError, match="weights cannot be cast under DeepSpeed"):
        train(engine_of(stage, make), range(1))


@pytest.mark.parametrize("stage", STAGES)
def test_cast_weights_are_refused(stage):
    on_ranks(2, refuses_cast_weights, stage)
