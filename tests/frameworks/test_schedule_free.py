"""Trainer and ``leanstep export`` write schedule-free's average, and not its training weights."""

import itertools

import pytest
import torch
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from support.common import LEAN, PLAIN, assert_same_bits, build, drift, make_weights, train
from support.trainers import TOKENS, arguments, flat, gpt2, isolated  # noqa: F401
from transformers import GPT2LMHeadModel, Trainer

import leanstep
from leanstep._cli.main import main

EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def trainer_with(kind, folder, **changes):
    model = gpt2()
    args = arguments(folder, **{"max_steps": 8, "lr_scheduler_type": "constant"} | changes)
    optimizers = kind(model.parameters(), lr=0.01, eps=1e-5), None
    return Trainer(model, args, None, EXAMPLES, EXAMPLES, optimizers=optimizers)


def saved_in(folder):
    return flat(GPT2LMHeadModel.from_pretrained(folder))


def test_checkpoints_and_the_final_model_hold_the_average_and_resume_exactly(tmp_path):
    theirs = trainer_with(AdamWScheduleFree, tmp_path)
    theirs.train()
    training_weights = flat(theirs.model)
    theirs.optimizer.eval()
    average, start = flat(theirs.model), flat(gpt2())
    assert drift(training_weights, average, start) > 0.03

    ours = trainer_with(leanstep.AdamWScheduleFree, tmp_path, save_strategy="steps", save_steps=4)
    ours.train()
    ours.save_model(tmp_path / "final")
    for weights in (flat(ours.model), *(saved_in(tmp_path / x) for x in ("final", "checkpoint-8"))):
        assert drift(weights, average, start) < 1e-3

    resumed = trainer_with(leanstep.AdamWScheduleFree, tmp_path)
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert_same_bits(flat(resumed.model), flat(ours.model))


def worse_each_time(evaluate):
    losses = itertools.count(1.0)
    return lambda **options: evaluate(**options) | {"eval_loss": next(losses)}


def test_the_best_checkpoint_is_saved_as_it_was(tmp_path):
    trainer = trainer_with(
        leanstep.AdamWScheduleFree,
        tmp_path,
        max_steps=5,
        save_strategy="best",
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
    )
    trainer.evaluate = worse_each_time(trainer.evaluate)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert trainer.state.best_global_step == 2
    assert_same_bits(saved_in(tmp_path / "final"), saved_in(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("storage", [PLAIN, LEAN], ids=str)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_export_writes_the_average_from_either_mode(tmp_path, storage, mode):
    model = torch.nn.ParameterList(make_weights(dtype=storage.dtype))
    optimizer = build("AdamWScheduleFree", model.named_parameters(), lr=0.1, **storage.options)
    getattr(train(optimizer, 5), mode)()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    assert main(["export", str(tmp_path / "a.pt"), str(tmp_path / "a.safetensors")]) == 0
    optimizer.eval()
    expected = dict(optimizer.master_state_dict(model))
    torch.testing.assert_close(
        load_file(tmp_path / "a.safetensors"), expected, rtol=1e-4, atol=1e-6
    )
