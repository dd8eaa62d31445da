"""The Trainer of Hugging Face transformers."""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Mapping
from functools import partial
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


def save_the_average(optimizer: Any, is_under_zero: Callable[[], bool]) -> None:
    """If a Trainer is training with this schedule-free optimizer, make it save the average.

    Trainer calls ``eval()`` only to evaluate, so by itself it would save the training weights.
    """
    for trainer in stack.arguments_of(_MODULE, "train"):
        callbacks = getattr(trainer, "callback_handler", None)
        if callbacks is None or not _wraps(trainer.optimizer, optimizer):
            continue
        if any(isinstance(callback, _ModeSwitch) for callback in callbacks.callbacks):
            continue
        if is_under_zero():
            warnings.warn(
                "under ZeRO, eval() cannot reach the whole model, so Trainer will save the "
                "training weights and not their average; use FSDP2",
                stacklevel=1,
            )
            continue
        trainer.add_callback(_ModeSwitch())
        trainer.save_model = partial(_save_average, trainer, vars(trainer).get("save_model"))


def _wraps(outer: Any, optimizer: Any) -> bool:
    """Whether `outer` is `optimizer`, or wraps it as Accelerate and DeepSpeed do."""
    while outer is not None and outer is not optimizer:
        outer = vars(outer).get("optimizer")
    return outer is optimizer


def _switch(optimizer: Any, mode: str) -> None:
    """Call the optimizer's method `mode`. A later run of the same Trainer may have another rule."""
    if hasattr(optimizer, mode):
        getattr(optimizer, mode)()


def _save_average(trainer: Any, replaced: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for ``save_model``, or for what someone else had `replaced` that by.

    The optimizer stays in evaluation mode, since a checkpoint must have it as it has the model.
    """
    _switch(trainer.optimizer, "eval")
    if replaced is not None:
        return replaced(*args, **kwargs)
    return type(trainer).save_model(trainer, *args, **kwargs)


class _ModeSwitch:
    """A callback that leaves the average in the model when training ends."""

    def on_step_begin(self, *_: Any, optimizer: Any = None, **others: Any) -> None:
        _switch(optimizer, "train")

    def on_epoch_end(
        self, args: Any, state: Any, control: Any, optimizer: Any = None, **others: Any
    ) -> None:
        # Trainer loads its best checkpoint before `on_train_end`, and that is an average already.
        if control.should_training_stop or args.load_best_model_at_end:
            _switch(optimizer, "eval")

    def on_train_end(self, *_: Any, optimizer: Any = None, **others: Any) -> None:
        _switch(optimizer, "eval")

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **others: None
