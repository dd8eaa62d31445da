"""leanstep inside the real Trainer, Accelerate and Lightning, on tiny models built here."""

import re
from unittest import mock

import finetune
import lightning
import pytest
import torch
from accelerate import Accelerator
from peft import PeftModel
from support.common import (
    LEAN,
    PLAIN,
    assert_same_bits,
    assert_same_run,
    plain_and_lean,
    unchanged,
    weights_of,
)
from support.trainers import TOKENS, WORDS, arguments, flat, gpt2, isolated, tokenizer, trained  # noqa: F401
from tiny_gpt import TinyGPT
from transformers import (
    GPT2LMHeadModel,
    Trainer,
)

import leanstep
from leanstep._state import allocate

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def test_trainer_matches_its_own_adamw(tmp_path):
    """Every value is far from its default, and eps is large enough for clipping to matter."""
    values = {"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-3, "weight_decay": 0.5}
    args = arguments(tmp_path, optim="adamw_torch", max_grad_norm=0.3, warmup_steps=2, **values)
    ours, theirs = gpt2(), gpt2()
    setting = leanstep.for_trainer(args)
    args.learning_rate = 0.02  # as a hyperparameter search does
    assert type(trained(ours, args, setting)) is leanstep.AdamW
    assert type(trained(theirs, args)) is torch.optim.AdamW
    torch.testing.assert_close(flat(ours), flat(theirs), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("in_trainer", "in_optimizer"), [(0.25, None), (0, 0.25)])
def test_trainer_clips_once_on_either_side(tmp_path, in_trainer, in_optimizer):
    args = arguments(tmp_path, max_steps=1, learning_rate=1.0, max_grad_norm=in_trainer)
    model = gpt2()
    trained(model, args, leanstep.for_trainer(args, "sgd", max_grad_norm=in_optimizer))
    assert float((flat(model) - flat(gpt2())).norm()) == pytest.approx(0.25, rel=1e-4)


@pytest.mark.parametrize(
    ("storage", "lora"), [(PLAIN, False), (LEAN, False), (LEAN, True)], ids=str
)
def test_trainer_resumes_exactly(tmp_path, storage, lora):
    args = arguments(tmp_path, save_strategy="steps", save_steps=2, gradient_accumulation_steps=2)

    def train(resume=None):
        model = finetune.with_lora(gpt2(storage.dtype)) if lora else gpt2(storage.dtype)
        return trained(model, args, leanstep.for_trainer(args, **storage.options), resume)

    whole = train()
    assert_same_run(train(str(tmp_path / "checkpoint-2")), whole)
    assert {int(entry["step"]) for entry in whole.state.values()} == {4}


def test_trainer_continues_a_run_of_its_own_adamw(tmp_path):
    args = arguments(tmp_path, save_strategy="steps", save_steps=2, adam_epsilon=1e-4)
    ours, theirs = gpt2(), gpt2()
    trained(theirs, args)
    trained(ours, args, leanstep.for_trainer(args), str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(flat(ours), flat(theirs), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": 0.1}, ValueError, "learning_rate"),
        ({"betas": (0.9, 0.9)}, ValueError, "adam_beta1"),
        ({"eps": 0.1}, ValueError, "adam_epsilon"),
        ({"weight_decay": 0.1}, ValueError, "set weight_decay there"),
        ({"max_grad_norm": 1.0}, ValueError, "max_grad_norm=0"),
        ({"loss_scale": 8.0}, ValueError, "fp16=True"),
        ({"moments": "int3"}, ValueError, "int8"),
        ({"moment": "int8"}, TypeError, "nearest is 'moments'"),
        ({"name": "adamax"}, ValueError, "adamw"),
    ],
)
def test_for_trainer_refuses_what_would_be_ignored_or_doubled(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        leanstep.for_trainer(arguments(tmp_path), **options)


def test_for_trainer_wants_the_arguments_first():
    with pytest.raises(TypeError, match="TrainingArguments, not str"):
        leanstep.for_trainer("adamw")


@pytest.mark.parametrize("reentrant", [False, True])
def test_step_in_backward_with_transformers_checkpointing(reentrant):
    def train(hooked):
        model = gpt2().train()
        # The first name is that of later releases of transformers.
        names = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
        next(getattr(model, name) for name in names if hasattr(model, name))(
            {"use_reentrant": reentrant}
        )
        optimizer = leanstep.create_optimizer(model, moments="int8")
        if hooked:
            optimizer.step_in_backward()
        for batch in TOKENS.split(4):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    assert_same_run(train(hooked=True), train(hooked=False))


def small_setup(storage, **options):
    model = TinyGPT(layers=1, width=32).to(storage.dtype)
    optimizer = leanstep.create_optimizer(model, lr=0.01, **storage.options, **options)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)


def plain_loop(storage, micro_batches=1, clip=None):
    model, optimizer, schedule = small_setup(storage)
    for batches in TOKENS.view(-1, micro_batches, 1, 8):
        for batch in batches:
            (model(batch) / micro_batches).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(weights_of(optimizer), clip)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return optimizer


@plain_and_lean
@pytest.mark.parametrize("offloads", [False, True])
def test_accelerate_equals_a_plain_loop_across_a_resume(tmp_path, storage, offloads):
    def train(rows, load=None):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, schedule = accelerator.prepare(
            *small_setup(storage, offload_gradients=offloads)
        )
        if load:
            accelerator.load_state(load)
        for batch in rows.split(1):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return optimizer.optimizer

    train(TOKENS[:6])
    assert_same_run(train(TOKENS[6:], load=tmp_path), plain_loop(storage, micro_batches=2))


def test_accelerate_reports_a_step_that_its_scaler_skipped():
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # it makes one itself only on a GPU
    model, optimizer, _ = accelerator.prepare(*small_setup(PLAIN))
    with unchanged(optimizer):
        accelerator.backward(model(TOKENS) * torch.inf)
        optimizer.step()
    assert optimizer.step_was_skipped
    optimizer.zero_grad()
    accelerator.backward(model(TOKENS))
    optimizer.step()
    assert not optimizer.step_was_skipped
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {1}


class Module(lightning.LightningModule):
    def __init__(self, storage, **options):
        super().__init__()
        self.model, self.optimizer, self.schedule = small_setup(storage, **options)

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return [self.optimizer], [{"scheduler": self.schedule, "interval": "step"}]


def fit(module, rows, epochs=1, resume=None, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, **dict.fromkeys(quiet, False), **options
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows), ckpt_path=resume, weights_only=True)
    return trainer


@plain_and_lean
def test_lightning_equals_a_plain_loop_across_a_resume(tmp_path, storage):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    fit(Module(storage), TOKENS[:6], **options).save_checkpoint(tmp_path / "half.ckpt")
    resumed = Module(storage)
    fit(resumed, TOKENS[6:], epochs=2, resume=tmp_path / "half.ckpt", **options)
    assert_same_run(resumed.optimizer, plain_loop(storage, micro_batches=2, clip=0.5))


def test_lightning_accumulates_and_clips_offloaded_gradients():
    module = Module(LEAN, offload_gradients=True)
    fit(module, TOKENS, accumulate_grad_batches=2, gradient_clip_val=0.5)
    assert_same_run(module.optimizer, plain_loop(LEAN, micro_batches=2, clip=0.5))


def test_lightning_with_step_in_backward():
    module = Module(LEAN, step_in_backward=True)
    for recipe in ({"gradient_clip_val": 0.5}, {"accumulate_grad_batches": 2}):
        with pytest.raises(ValueError, match="offload_gradients"):
            fit(module, TOKENS, **recipe)
    fit(module, TOKENS)
    assert_same_run(module.optimizer, plain_loop(LEAN))


@pytest.fixture
def example_arguments(tmp_path):
    """A model in a folder, with a token for each word of a short text."""
    tokenizer().save_pretrained(tmp_path / "model")
    gpt2().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text((" ".join(WORDS) + "\n") * 30, encoding="utf-16")
    paths = [f"--{name}={tmp_path / name}" for name in ("model", "text", "out")]
    return [*paths, "--encoding=utf-16", "--context=8", "--steps=5", "--lr=0.01"]


@pytest.mark.parametrize("lora", [False, True])
def test_the_example_learns_and_saves(tmp_path, capsys, example_arguments, lora):
    finetune.main([*example_arguments, *["--lora"] * lora])
    losses = re.search(r"loss: ([\d.]+) before, ([\d.]+) after", capsys.readouterr().out)
    assert float(losses[2]) < float(losses[1]) - 0.1
    if lora:
        saved = PeftModel.from_pretrained(gpt2(), tmp_path / "out").merge_and_unload()
        assert_same_bits(saved.lm_head.weight, gpt2().lm_head.weight)
    else:
        saved = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert not torch.equal(flat(saved), flat(gpt2()))


def test_the_example_compares_bf16_with_torch(capsys, example_arguments):
    for flag in ("--bf16", "--torch"):
        finetune.main([*example_arguments, flag])
    out = capsys.readouterr().out
    ours, theirs = map(float, re.findall(r"([\d.]+) after", out))
    assert ours == pytest.approx(theirs, rel=0.02)
    assert (out.count("int8/int8"), out.count("Peak memory")) == (1, 2)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--text=missing.txt", "cannot read"),
        ("--context=100", "too short"),
        ("--context=9", "at most 8"),
        ("--moments=int3", "moments must be"),
    ],
)
def test_the_example_explains_bad_input(example_arguments, argument, message):
    with pytest.raises(SystemExit, match=message):
        finetune.main([*example_arguments, argument])


def test_accelerate_prepares_a_fresh_optimizer_without_making_state():
    model = torch.nn.Linear(4, 4)
    optimizer = leanstep.AdamW(model.parameters())
    with mock.patch.object(allocate, "with_huge_pages") as allocating:
        Accelerator(cpu=True).prepare(model, optimizer)
    assert not (allocating.called or optimizer.state)


def test_trainer_routes_muon_as_create_optimizer_does(tmp_path):
    values = {"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-3, "weight_decay": 0.5}
    args = arguments(tmp_path, max_grad_norm=0.3, warmup_steps=2, save_steps=2, **values)
    args.save_strategy = "steps"
    setting = leanstep.for_trainer(args, "muon", momentum=0.8, eps=1e-6)
    whole = trained(ours := gpt2(), args, setting)
    assert_same_run(trained(gpt2(), args, setting, str(tmp_path / "checkpoint-2")), whole)

    numbers = {"lr": 0.01, "betas": (0.5, 0.6), "adam_eps": 1e-3, "weight_decay": 0.5}
    by_hand = leanstep.create_optimizer(theirs := gpt2(), "muon", momentum=0.8, eps=1e-6, **numbers)
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    Trainer(theirs, args, train_dataset=examples, optimizers=(by_hand, None)).train()
    assert_same_bits(flat(ours), flat(theirs))
    assert [group["algorithm"] for group in whole.param_groups] == ["adamw", "muon", "adamw"]

    with pytest.raises(ValueError, match="adam_epsilon"):
        leanstep.for_trainer(args, "muon", adam_eps=0.1)
    with pytest.raises(ValueError, match="given only parameters"):
        setting[0](gpt2().parameters())


def test_accelerate_prepares_an_optimizer_with_an_accum_dtype():
    model = torch.nn.Linear(4, 4).bfloat16()
    optimizer = leanstep.AdamW(model.parameters(), accum_dtype=torch.float32)
    model, prepared = Accelerator(cpu=True).prepare(model, optimizer)
    model(torch.ones(4).bfloat16()).sum().backward()
    prepared.step()
    assert model.weight.grad.dtype == torch.float32 and optimizer.state[model.weight]["step"] == 1
