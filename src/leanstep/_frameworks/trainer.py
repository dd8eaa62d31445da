"""Builds the optimizer of a Hugging Face ``Trainer`` from its ``TrainingArguments``."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch.optim.optimizer import ParamsT

from leanstep._frameworks.hosts import refuse_trainer_in_backward
from leanstep._frameworks.trainer_clip import FusedClip
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.building import adams_eps, framework_options, optimizer_over
from leanstep._optimizer.registry import OptimizerName, find_optimizer
from leanstep._torch.private import callers_in

_SET_IN_ARGUMENTS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "weight_decay": "weight_decay",
}


class TrainingArguments(Protocol):
    """What is read of transformers' class, which so need not be imported."""

    learning_rate: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    max_grad_norm: float


def for_trainer(
    args: TrainingArguments, name: OptimizerName = "adamw", **options: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The value for ``Trainer(optimizer_cls_and_kwargs=...)``.

    The learning rate, betas, eps and weight decay come from `args`. Trainer sorts the parameters
    into groups, as it does for its own optimizers. Its clip runs inside the step, unless other code
    could tell the difference.

    Args:
        args: The ``TrainingArguments`` that the Trainer gets.
        name: As in `create_optimizer`.
        **options: The optimizer's other options, such as ``moments``. A rule with three betas
            takes the last as ``beta3``.
    """
    if not hasattr(args, "adam_epsilon"):
        raise TypeError(f"expected the Trainer's TrainingArguments, not {type(args).__name__}")
    _refuse_conflicts(args, name, options)
    # Bad options are reported now.
    find_optimizer(name)([{"params": []}], **_arguments(args, name, options))
    return trainers_class(args, name), options


def configure_trainer(trainer: Any, name: OptimizerName = "adamw", **options: Any) -> None:
    """`for_trainer` for a Trainer that exists already, or whose class lacks the argument.

    Args:
        trainer: A ``Trainer`` or a subclass, such as TRL's ``DPOTrainer``, before ``train()``.
        name: As in `create_optimizer`.
        **options: The optimizer's other options, such as ``moments``.
    """
    if not hasattr(trainer, "optimizer_cls_and_kwargs"):
        raise TypeError(f"expected a Hugging Face Trainer, not {type(trainer).__name__}")
    if trainer.optimizer is not None:
        raise ValueError(
            "the trainer has an optimizer already; leave out its `optimizers` argument, and "
            "configure it before train()"
        )
    trainer.optimizer_cls_and_kwargs = for_trainer(trainer.args, name, **options)


def trainers_class(
    args: TrainingArguments,
    name: OptimizerName,
    on_built: Callable[[Optimizer], object] = lambda _: None,
) -> type[Optimizer]:
    class FromArguments(Optimizer):
        """Trainer wants a class. `args` is read late, since a hyperparameter search edits it."""

        def __new__(cls, params: ParamsT, **options: Any) -> Any:
            _refuse_doubles(args, options)
            if getattr(args, "optim", None) in ("adamw_torch_4bit", "adamw_torch_8bit"):
                with contextlib.suppress(ImportError):  # Trainer opens its checkpoints only then
                    importlib.import_module("torchao.optim")
            options = _arguments(args, name, options)
            trainer = _calling_trainer()
            # DeepSpeed flattens the groups, and FSDP's checkpoints have names of their own.
            with_names = trainer and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
            optimizer = optimizer_over(params, name, options, trainer and trainer.model, with_names)
            if trainer:
                FusedClip(trainer, optimizer)
            on_built(optimizer)
            return optimizer

    return FromArguments


def _calling_trainer() -> Any:
    """Trainer hands a class only its groups."""
    callers = callers_in("", "create_optimizer")
    return next((x for x in callers if hasattr(x, "optimizer_cls_and_kwargs")), None)


def _arguments(
    args: TrainingArguments, name: OptimizerName, options: Mapping[str, Any]
) -> dict[str, Any]:
    """`options` over what Trainer would give its own class of this rule."""
    values = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        adams_eps(name): args.adam_epsilon,
        "weight_decay": args.weight_decay,
        "relative_step": False,
        "scale_parameter": False,
    }
    if hasattr(find_optimizer(name), "eval"):  # a schedule-free rule does its own warm-up
        values["warmup_steps"] = getattr(args, "warmup_steps", 0)
    return framework_options(name, values, options)


def _refuse_conflicts(
    args: TrainingArguments, name: OptimizerName, options: dict[str, Any]
) -> None:
    for key, field in (_SET_IN_ARGUMENTS | {adams_eps(name): "adam_epsilon"}).items():
        if key in options:
            raise ValueError(f"{key} comes from TrainingArguments; set {field} there")
    _refuse_doubles(args, options)


def _refuse_doubles(args: TrainingArguments, options: Mapping[str, Any]) -> None:
    if options.get("max_grad_norm") is not None and (args.max_grad_norm or 0) > 0:
        raise ValueError(
            f"Trainer clips to a norm of {args.max_grad_norm} already. To clip in the optimizer "
            "instead, set max_grad_norm=0 in TrainingArguments"
        )
    if options.get("step_in_backward"):
        refuse_trainer_in_backward(args)
    if options.get("loss_scale") is not None:
        raise ValueError(
            "Trainer would not multiply the loss by loss_scale; for its own loss scaling, set "
            "fp16=True in TrainingArguments"
        )
