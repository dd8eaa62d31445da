"""Builds the optimizer of a Hugging Face ``Trainer`` from its ``TrainingArguments``."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.optimizer import ParamsT

from leanstep._frameworks import trainer as trainers
from leanstep._frameworks.trainer import TrainingArguments
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.building import adams_eps, framework_options, optimizer_over
from leanstep._optimizer.registry import OptimizerName, find_optimizer

_SET_IN_ARGUMENTS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "weight_decay": "weight_decay",
}
"""The options that `TrainingArguments` sets, each with the name of its field there."""


def for_trainer(
    args: TrainingArguments, name: OptimizerName = "adamw", **options: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The value for ``Trainer(optimizer_cls_and_kwargs=...)``.

    The learning rate, betas, eps and weight decay come from `args`. Trainer sorts the parameters
    into groups, as it does for its own optimizers.

    Args:
        args: The ``TrainingArguments`` that the Trainer gets.
        name: As in `create_optimizer`.
        **options: The optimizer's other options, such as ``moments``. A rule with three betas
            takes the last as ``beta3``.
    """
    if not hasattr(args, "adam_epsilon"):
        raise TypeError(f"expected the Trainer's TrainingArguments, not {type(args).__name__}")
    _refuse_conflicts(args, name, options)
    # Build an optimizer without parameters, so that bad options raise now and not in train().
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
    """A class for Trainer to call, which builds the optimizer `name` and tells `on_built` of it."""

    class FromArguments(Optimizer):
        """Reads `args` only when it is called, since a hyperparameter search edits them."""

        def __new__(cls, params: ParamsT, **options: Any) -> Any:
            trainers.refuse_options(args, options)
            trainers.prepare_resume(args)
            options = _arguments(args, name, options)
            trainer = trainers.calling_trainer()
            model = None if trainer is None else trainer.model
            with_names = trainer is not None and trainers.wants_names(trainer)
            optimizer = optimizer_over(params, name, options, model, with_names)
            on_built(optimizer)
            return optimizer

    return FromArguments


def _arguments(
    args: TrainingArguments, name: OptimizerName, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords that Trainer would give its own class of this rule, overridden by `options`."""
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
    """Raise for options that `args` sets too, or that Trainer cannot work with."""
    fields = {**_SET_IN_ARGUMENTS, adams_eps(name): "adam_epsilon"}
    for key, field in fields.items():
        if key in options:
            raise ValueError(f"{key} comes from TrainingArguments; set {field} there")
    trainers.refuse_options(args, options)
