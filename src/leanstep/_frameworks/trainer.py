"""The Trainer of Hugging Face transformers."""

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any, Protocol

from leanstep._frameworks import stack
from leanstep._frameworks.recipe import Recipe

_MODULE = "transformers.trainer"


class TrainingArguments(Protocol):
    """What leanstep reads of transformers' class, which it therefore need not import."""

    learning_rate: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    max_grad_norm: float


def is_training() -> bool:
    return stack.is_running(_MODULE, "train")


def calling_trainer() -> Any:
    """The Trainer that is building an optimizer, or None. It hands a class only its groups."""
    callers = stack.arguments_of(_MODULE)
    return next((x for x in callers if hasattr(x, "optimizer_cls_and_kwargs")), None)


def wants_names(trainer: Any) -> bool:
    """Whether the optimizer's groups should list their parameters' names.

    DeepSpeed flattens the groups, and FSDP's checkpoints have names of their own.
    """
    return not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def prepare_resume(args: TrainingArguments) -> None:
    """Trainer can open a checkpoint of torchao's optimizers only once torchao is imported."""
    if getattr(args, "optim", None) in ("adamw_torch_4bit", "adamw_torch_8bit"):
        with contextlib.suppress(ImportError):
            importlib.import_module("torchao.optim")


def _recipe(args: TrainingArguments, knows_micro_batches: bool) -> Recipe:
    accumulates = getattr(args, "gradient_accumulation_steps", 1) > 1
    return Recipe(
        args.max_grad_norm,
        accumulates=accumulates and not knows_micro_batches,
        scales_loss=bool(getattr(args, "fp16", False)),
    )


def running_recipes(knows_micro_batches: bool) -> list[Recipe]:
    """What each Trainer that is training does between ``backward()`` and ``step()``.

    If the optimizer `knows_micro_batches`, a subclass of Trainer tells it when to accumulate.
    """
    trainers = stack.arguments_of(_MODULE, "train", in_all_threads=True)
    return [_recipe(trainer.args, knows_micro_batches) for trainer in trainers]


def refuse_options(args: TrainingArguments, options: Mapping[str, Any]) -> None:
    """Raise for options of the optimizer that would repeat or miss what Trainer does."""
    if options.get("max_grad_norm") is not None and (args.max_grad_norm or 0) > 0:
        raise ValueError(
            f"Trainer clips to a norm of {args.max_grad_norm} already. To clip in the optimizer "
            "instead, set max_grad_norm=0 in TrainingArguments"
        )
    if options.get("step_in_backward"):
        _recipe(args, knows_micro_batches=False).refuse_step_in_backward()
    if options.get("loss_scale") is not None:
        raise ValueError(
            "Trainer would not multiply the loss by loss_scale; for its own loss scaling, set "
            "fp16=True in TrainingArguments"
        )
