"""Accelerate and Trainer with FSDP2, through their own code on two gloo ranks."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import LEAN, PLAIN, assert_same_bits, normal
from support.ranks import on_ranks

import leanstep
from leanstep._state import allocate, manager

STATE_DICT_TYPES = ["SHARDED_STATE_DICT", "FULL_STATE_DICT"]


@contextmanager
def fsdp2(state_dict_type):
    """Accelerate selects FSDP only on accelerators, so each new `Accelerator` is told to."""
    from accelerate import (
        Accelerator,
        DistributedType,
        FullyShardedDataParallelPlugin,
        PartialState,
    )
    from accelerate.state import AcceleratorState

    construct = Accelerator.__init__

    def with_fsdp2(self, *args, **kwargs):
        AcceleratorState._reset_state(reset_partial_state=True)
        PartialState(cpu=True)
        construct(self, *args, **kwargs)
        PartialState().distributed_type = self.state.distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=state_dict_type
        )

    rank = str(dist.get_rank())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    variables |= {"ACCELERATE_USE_CPU": "true", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(Accelerator, "__init__", with_fsdp2),
    ):
        try:
            yield Accelerator
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def only_shards_get_state(largest):
    """`largest` is the number of elements of the model's largest weight."""
    sizes = []

    def with_huge_pages(tensor, original=allocate.with_huge_pages):
        sizes.append(tensor.numel())
        return original(tensor)

    with (
        mock.patch.object(allocate, "with_huge_pages", with_huge_pages),
        mock.patch.object(manager, "with_huge_pages", with_huge_pages),
    ):
        yield
    assert max(sizes) == largest // 2


def contents(model, optimizer):
    state = [dict(optimizer.state[param]) for param in model.parameters()]
    assert len(optimizer.state) == len(state)
    return [param.to_local().detach() for param in model.parameters()], state


def check_accelerate(folder, storage, state_dict_type):
    def run(accelerator, first_step):
        torch.manual_seed(first_step)
        layers = torch.nn.Linear(200, 300), torch.nn.GELU(), torch.nn.Linear(300, 200)
        model = torch.nn.Sequential(*layers).to(storage.dtype)
        optimizer = leanstep.AdamW(model.parameters(), max_grad_norm=0.1, **storage.options)
        model, prepared = accelerator.prepare(model, optimizer)
        assert not optimizer.state
        if first_step:
            accelerator.load_state(folder)
        for step in range(first_step, 4):
            if (step, first_step) == (2, 0):
                accelerator.save_state(folder)
                dist.barrier()
            batch = normal((4, 200), step + 10 * dist.get_rank(), storage.dtype)
            accelerator.backward((model(batch) - batch).float().square().mean())
            prepared.step()
            prepared.zero_grad()
        return contents(model, optimizer)

    with fsdp2(state_dict_type) as make, only_shards_get_state(200 * 300):
        assert_same_bits(*(run(make(cpu=True), first_step) for first_step in (0, 2)))


@pytest.mark.parametrize(
    ("storage", "state_dict_type"),
    [(PLAIN, STATE_DICT_TYPES[0]), *((LEAN, kind) for kind in STATE_DICT_TYPES)],
    ids=str,
)
def test_accelerate_trains_saves_and_resumes_exactly(tmp_path, storage, state_dict_type):
    on_ranks(2, check_accelerate, str(tmp_path), storage, state_dict_type)


def check_hooks_follow_the_swap(option):
    def run(accelerator, **options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(200, 300), torch.nn.Linear(300, 200))
        optimizer = leanstep.AdamW(model.parameters(), moments="int8", **options)
        model, prepared = accelerator.prepare(model, optimizer)
        for step in range(2):
            accelerator.backward(
                model(normal((4, 200), step + 10 * dist.get_rank())).square().mean()
            )
            assert {type(p.grad.to_local()) is torch.Tensor for p in model.parameters()} == {
                not options
            }
            prepared.step()
            prepared.zero_grad()
        return contents(model, optimizer)

    with fsdp2(STATE_DICT_TYPES[0]) as make:
        assert_same_bits(run(make(cpu=True), **{option: True}), run(make(cpu=True)))


@pytest.mark.parametrize("option", ["offload_gradients", "step_in_backward"])
def test_even_the_first_gradients_are_freed_after_accelerate_has_sharded(option):
    on_ranks(2, check_hooks_follow_the_swap, option)


def check_trainer(folder, state_dict_type):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def run(resume, **options):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=70, n_positions=8, n_embd=64, n_layer=1, n_head=2)
        model = GPT2LMHeadModel(config).to(LEAN.dtype)
        args = TrainingArguments(
            folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        tokens = torch.randint(70, (16, 8), generator=torch.Generator().manual_seed(0))
        examples = [{"input_ids": row, "labels": row} for row in tokens]
        setting = leanstep.for_trainer(args, **LEAN.options, **options)
        trainer = Trainer(model, args, train_dataset=examples, optimizer_cls_and_kwargs=setting)
        assert trainer.is_fsdp_enabled
        trainer.train(resume)
        dist.barrier()
        return contents(trainer.model, trainer.optimizer.optimizer)

    with fsdp2(state_dict_type), only_shards_get_state(64 * 256):
        assert_same_bits(run(None), run(f"{folder}/checkpoint-2", offload_gradients=True))


@pytest.mark.parametrize("state_dict_type", STATE_DICT_TYPES)
def test_trainer_trains_saves_and_resumes_exactly(tmp_path, state_dict_type):
    on_ranks(2, check_trainer, str(tmp_path), state_dict_type)
