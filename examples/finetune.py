"""Fine-tune a pretrained language model on a text file, with Hugging Face's Trainer and leanstep.

Needs `pip install transformers accelerate`, and `peft` for --lora.
"""

import argparse
import contextlib
import math
import sys
from pathlib import Path

import torch
from tiny_gpt import TextError, load_text
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import leanstep

VALIDATION_WINDOWS = 32


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", help="a text file (default: Python's language reference)")
    add("--encoding", help="of that file (default: utf-8)")
    add("--model", default="distilbert/distilgpt2", help="name or folder (default: %(default)s)")
    add("--lora", action="store_true", help="train a LoRA adapter and leave the model as it is")
    add("--steps", type=int, default=30, help="default: %(default)s")
    add("--batch-size", type=int, default=4, help="default: %(default)s")
    add("--context", type=int, default=128, help="tokens per example (default: %(default)s)")
    add("--lr", type=float, help="default: 1e-4, or 1e-3 with --lora")
    add("--moments", default="int8", help="how moments are stored (default: %(default)s)")
    add("--bf16", action="store_true", help="bf16 weights, with 24-bit masters")
    add("--torch", action="store_true", help="train with torch's fused AdamW, to compare")
    add("--out", type=Path, default="out/finetuned", help="for the result (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.batch_size, arguments.context - 1) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --context at least 2")
    if arguments.encoding and arguments.text is None:
        parser.error("--encoding needs --text")
    if arguments.lr is None:
        arguments.lr = 1e-3 if arguments.lora else 1e-4
    return arguments


def split_examples(tokens: list[int], context: int) -> tuple[list[dict], list[dict]]:
    """Windows of tokens to train on, and the last few to validate."""
    if len(tokens) < 2 * context:
        raise TextError(
            f"the text is too short: {len(tokens):,} tokens, and --context {context} needs at "
            f"least {2 * context:,}"
        )
    windows = torch.tensor(tokens).unfold(0, context, context)
    examples = [{"input_ids": window, "labels": window} for window in windows]
    held_out = min(math.ceil(len(examples) / 10), VALIDATION_WINDOWS)
    return examples[:-held_out], examples[-held_out:]


def with_lora(model: torch.nn.Module) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    transposed = any(isinstance(module, Conv1D) for module in model.modules())  # as in GPT-2
    config = LoraConfig(
        task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear", fan_in_fan_out=transposed
    )
    return get_peft_model(model, config)


class ProductsInFp32(TorchDispatchMode):
    """Most CPUs multiply bf16 matrices far slower than fp32 ones. Results are bf16 either way."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if is_product and args[0].dtype == torch.bfloat16:
            return func(*(x.float() for x in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def peak_memory(device: torch.device) -> int:
    """Bytes: the GPU's tensors, or else the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    args = TrainingArguments(
        arguments.out,
        max_steps=arguments.steps,
        learning_rate=arguments.lr,
        weight_decay=0.01,
        warmup_steps=arguments.steps // 10,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        logging_steps=max(1, arguments.steps // 10),
        max_grad_norm=1.0 if arguments.torch else 0.0,  # leanstep clips inside its step
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    )
    set_seed(args.seed)
    try:
        options = {"moments": arguments.moments, "master_bits": 24, "max_grad_norm": 1.0}
        optimizer = None if arguments.torch else leanstep.for_trainer(args, **options)
        text = load_text(arguments.text, arguments.encoding)
        arguments.out.mkdir(parents=True, exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = tokenizer(text, verbose=False)["input_ids"]
        training, validation = split_examples(tokens, arguments.context)
        dtype = torch.bfloat16 if arguments.bf16 else torch.float32
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    longest = getattr(model.config, "max_position_embeddings", math.inf)
    if arguments.context > longest:
        sys.exit(f"error: --context must be at most {longest} for {arguments.model}")

    trainer = Trainer(
        with_lora(model) if arguments.lora else model,
        args,
        train_dataset=training,
        eval_dataset=validation,
        optimizer_cls_and_kwargs=optimizer,
    )
    bf16_on_cpu = arguments.bf16 and args.device.type == "cpu"
    with ProductsInFp32() if bf16_on_cpu else contextlib.nullcontext():
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    tokenizer.save_pretrained(arguments.out)

    if not arguments.torch:
        print(f"\n{trainer.optimizer.optimizer.memory()}\n")  # inside Accelerate's wrapper
    if args.device.type == "cuda" or sys.platform != "win32":
        print(f"Peak memory: {peak_memory(args.device) / 1e6:,.0f} MB")
    print(f"Validation loss: {before:.4f} before, {after:.4f} after {arguments.steps} steps")
    print(f"Saved the {'adapter' if arguments.lora else 'model'} in {arguments.out}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
