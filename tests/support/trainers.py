"""A tiny GPT-2, its tokenizer and its Trainer."""

import huggingface_hub.constants
import pytest
import torch
from accelerate.state import AcceleratorState
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

WORDS = ["the", "cat", "sat", "on", "a", "mat"]
VOCABULARY = 70
TOKENS = torch.randint(VOCABULARY, (12, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """For every test of a module that imports it."""
    # peft imports bitsandbytes where it is installed, which looks online for kernels.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)  # a singleton


def gpt2(dtype=torch.float32, width=64):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=VOCABULARY, n_positions=8, n_embd=width, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    return GPT2LMHeadModel(config).to(dtype)


def tokenizer():
    vocabulary = [*WORDS, *map(str, range(len(WORDS), VOCABULARY))]
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "the"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="9", pad_token="8")


def arguments(folder, kind=TrainingArguments, **changes):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(folder, **defaults | changes)


def trained(model, args, optimizer=None, resume=None):
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(model, args, train_dataset=examples, optimizer_cls_and_kwargs=optimizer)
    trainer.train(resume)
    return trainer.optimizer.optimizer


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()
