"""A trainer's own accumulation and clip, with offloaded gradients and with stepping in backward."""

from unittest import mock

import pytest
import torch
from support.common import assert_same_run, unchanged
from support.trainers import TOKENS, arguments, flat, gpt2, isolated  # noqa: F401
from transformers import Trainer, TrainerCallback

import leanstep

EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def trainer_for(folder, kind=Trainer, dtype=torch.float32, **changes):
    args = arguments(folder, logging_steps=1, adam_epsilon=1e-3, optim="adamw_torch", **changes)
    return kind(gpt2(dtype), args, train_dataset=EXAMPLES)


def logged_norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def clips_of_torch(trainer):
    torch.manual_seed(0)
    with mock.patch("torch.nn.utils.get_total_norm", wraps=torch.nn.utils.get_total_norm) as clip:
        trainer.train()
    return clip.call_count


@pytest.mark.parametrize("limit", [0.3, 0])
def test_trainer_clips_as_it_does_for_torchs_optimizer(tmp_path, limit):
    ours, theirs = (trainer_for(tmp_path, max_grad_norm=limit) for _ in range(2))
    leanstep.configure_trainer(ours)
    assert (clips_of_torch(ours), clips_of_torch(theirs)) == (4, 4)
    assert logged_norms(ours) == pytest.approx(logged_norms(theirs), rel=1e-5)
    torch.testing.assert_close(flat(ours.model), flat(theirs.model), rtol=0, atol=1e-6)
    assert ours.optimizer.state_dict()["param_groups"][0]["max_grad_norm"] is None


class Reads(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        assert torch.cat([p.grad.flatten() for p in model.parameters()]).norm() < 0.31


def test_a_callback_sees_the_clipped_gradients(tmp_path):
    trainer = trainer_for(tmp_path, max_grad_norm=0.3)
    leanstep.configure_trainer(trainer)
    trainer.add_callback(Reads)
    assert clips_of_torch(trainer) == 4


@pytest.mark.parametrize("recipe", [{}, {"max_grad_norm": 0, "gradient_accumulation_steps": 2}])
def test_stepping_in_backward_refuses_trainers_recipe_before_training(tmp_path, recipe):
    trainer = trainer_for(tmp_path, **recipe)
    with pytest.raises(ValueError, match="offload_gradients"):
        leanstep.configure_trainer(trainer, step_in_backward=True)
    trainer.optimizer = optimizer = leanstep.create_optimizer(trainer.model, step_in_backward=True)
    with unchanged(optimizer), pytest.raises(ValueError, match="offload_gradients"):
        trainer.train()


def test_stepping_in_backward_logs_true_norms(tmp_path):
    trainers = [trainer_for(tmp_path, max_grad_norm=0) for _ in range(2)]
    for trainer, in_backward in zip(trainers, (True, False), strict=True):
        leanstep.configure_trainer(trainer, step_in_backward=in_backward)
        torch.manual_seed(0)
        trainer.train()
    assert_same_run(*(trainer.optimizer.optimizer for trainer in trainers))
    assert logged_norms(trainers[0]) == pytest.approx(logged_norms(trainers[1]), rel=1e-5)
