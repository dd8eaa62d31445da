"""Trainer, `leanstep run` and a model on two devices, on the simulated GPUs."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.common import LEAN, assert_same_bits, assert_same_run, normal
from support.processes import on_simulated_gpu
from support.ranks import on_simulated_ranks
from support.sharded import mesh, outcome
from torch import nn
from torch.distributed.fsdp import fully_shard

import leanstep
from leanstep._distributed.sharding import local_part
from leanstep._offload.stand_ins import StandIn

BOTH_OFFLOADS = {"offload": True, "offload_gradients": True}


@contextmanager
def environment(**variables):
    """Accelerate reads its variables into a singleton."""
    from accelerate.state import AcceleratorState

    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", **variables):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def trainer_for(folder, callbacks=(), **changes):
    from support.trainers import TOKENS, arguments, gpt2
    from transformers import Trainer

    changes = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.3, "use_cpu": False} | changes
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    args = arguments(folder, logging_steps=1, **changes)
    return Trainer(gpt2(LEAN.dtype), args, train_dataset=examples, callbacks=list(callbacks))


def logged_norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


@pytest.mark.load_bytes(1 << 16)
@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_with_both_offloads_trains_and_resumes(gpu, tmp_path, reentrant):
    """GPT-2 ties its head to its embedding."""

    def train(name, resume=None, **options):
        changes = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        changes |= {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
        trainer = trainer_for(tmp_path / name, **changes)
        leanstep.configure_trainer(trainer, **LEAN.options, **options)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
        return trainer

    with environment(CUDA_VISIBLE_DEVICES="0"):
        reference, ours = train("reference"), train("ours", **BOTH_OFFLOADS)
        state = [x for entry in ours.optimizer.state.values() for x in entry.values()]
        gradients = sum(weight.nbytes for weight in ours.model.parameters())
        assert gpu.copied - gpu.copied_of(state) == 4 * 6 * gradients
        resumed = [train("resumed", source, **BOTH_OFFLOADS) for source in ("ours", "reference")]
    assert ours.model.device.type == "cuda" and logged_norms(ours) == logged_norms(reference)
    for trainer in (ours, *resumed):
        assert_same_run(trainer.optimizer.optimizer, reference.optimizer.optimizer)


def trainer_under_fsdp(folder, route):
    from transformers import TrainerCallback

    class SeesEachMicroBatchOffloaded(TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            assert all(isinstance(local_part(x.grad), StandIn) for x in model.parameters())

    def train(callbacks=(), sync_each_batch=False, **options):
        plugin = {"gradient_accumulation_kwargs": {"sync_each_batch": sync_each_batch}}
        sharding = {"fsdp": True, "fsdp_config": {"version": 2}, "accelerator_config": plugin}
        with environment(**variables):
            trainer = trainer_for(folder, callbacks, max_steps=2, max_grad_norm=0, **sharding)
            if route == "configured":
                leanstep.configure_trainer(trainer, **LEAN.options, **options)
            else:
                trainer.optimizer = leanstep.create_optimizer(
                    trainer.model, **LEAN.options, **options
                )
            trainer.train()
            assert trainer.is_fsdp_enabled
            return outcome(trainer.optimizer.optimizer)

    rank = str(dist.get_rank())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ours = train([SeesEachMicroBatchOffloaded()], **BOTH_OFFLOADS)
    assert_same_bits(ours, train(sync_each_batch=True))


@pytest.mark.parametrize("route", ["configured", "given"])
def test_trainer_under_fsdp2_reduces_and_offloads_each_micro_batch(tmp_path, route):
    on_simulated_ranks(2, trainer_under_fsdp, str(tmp_path), route, load_bytes=1 << 16)


def own_loop_without_sync(is_off):
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda(), mesh=mesh())
    optimizer = leanstep.SGD(model.parameters(), offload_gradients=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for micro in range(6):
            loss = model(normal((2, 8), micro)).sum()
            model.set_requires_gradient_sync(micro % 3 == 2 or not is_off)
            loss.backward()
            if micro % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    return sum("FSDP keeps whole gradients" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("is_off", [False, True])
def test_any_other_loop_that_turns_fsdps_sync_off_is_told_once(is_off):
    assert on_simulated_ranks(2, own_loop_without_sync, is_off) == [is_off, is_off]


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0.1, "loss_scale": "dynamic"},
        {"max_grad_norm": 0.1, **BOTH_OFFLOADS},
        BOTH_OFFLOADS,
        {"step_in_backward": True},
        {"step_in_backward": True, "offload": True},
    ],
    ids=str,
)
def test_a_model_split_over_two_devices(gpu, options):
    def train(devices, options):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(130, 130).to(x, LEAN.dtype) for x in devices)
        optimizer = leanstep.AdamW(layers.parameters(), **LEAN.options, **options)
        for step in range(3):
            for micro in range(1 if options.get("step_in_backward") else 2):
                x = normal((4, 130), 2 * step + micro, LEAN.dtype)
                for layer in layers:
                    x = layer(x.to(layer.weight.device)).tanh()
                optimizer.scale(x.float().square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    resident = {name: value for name, value in options.items() if name not in BOTH_OFFLOADS}
    split = train(["cuda:1", "cuda:0", "cuda:1", "cuda:0"], options)
    assert_same_run(split, train(["cuda:0"] * 4, resident))


SCRIPT = """
import torch, transformers
from support import trainers

parser = transformers.HfArgumentParser(transformers.TrainingArguments)
(args,), model = parser.parse_args_into_dataclasses(), trainers.gpt2(torch.bfloat16, width=384)
optimizer = trainers.trained(model, args, resume=args.resume_from_checkpoint)
weight = optimizer.param_groups[0]["params"][0]
print(type(optimizer).__module__, weight.device, optimizer.state[weight]["exp_avg"].is_pinned())
"""


def test_run_offloads_in_place_of_a_paged_optimizer(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    flags = "--report_to none --max_steps 4 --save_steps 2 --optim paged_adamw_8bit --output_dir"

    def run(folder, *more):
        result = on_simulated_gpu("-m", "leanstep", "run", script, *flags.split(), folder, *more)
        assert "in place of paged_adamw_8bit" in result.stderr
        module, device, is_pinned = result.stdout.split()[-3:]
        assert module.startswith("leanstep") and (device, is_pinned) == ("cuda:0", "True")
        return load_file(folder / "checkpoint-4/model.safetensors")

    unbroken = run(tmp_path / "a")
    resumed = run(tmp_path / "b", "--resume_from_checkpoint", tmp_path / "a/checkpoint-2")
    assert_same_bits(resumed, unbroken)
