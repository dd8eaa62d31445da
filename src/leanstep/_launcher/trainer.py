"""Builds the optimizer of a Hugging Face ``Trainer`` from its ``TrainingArguments``."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import nn
from torch.optim.optimizer import ParamsT

from leanstep._frameworks import trainer as trainers
from leanstep._frameworks import transformers_releases
from leanstep._frameworks.trainer import TrainingArguments
from leanstep._launcher.choosing import Choice
from leanstep._launcher.errors import refusal
from leanstep._launcher.replacer import Asker, Replacer
from leanstep._launcher.stock import Stock
from leanstep._launcher.trial.scratch import Call
from leanstep._launcher.values import read_setting
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.building import adams_eps, framework_options, optimizer_over
from leanstep._optimizer.registry import OptimizerName, find_optimizer
from leanstep._torch.releases import require_grad_dtype

_SET_IN_ARGUMENTS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "weight_decay": "weight_decay",
}
"""The options that `TrainingArguments` sets, each with the name of its field there."""
_SAME_RULE = {
    "adamw": r"(paged_)?adamw(_\w+)?",
    "lion": r"(paged_)?lion(_\w+)?",
    "ademamix": r"(paged_)?ademamix(_\w+)?",
    "sgd": r"sgd",
    "adafactor": r"adafactor",
    "adamwschedulefree": r"schedule_free_adamw",
    "stableadamw": r"stable_adamw",
}
"""The names of leanstep's optimizers, each with a pattern for what Trainer calls that rule."""
_FROM_BITSANDBYTES = r"paged_\w+|adamw_(bnb_)?8bit|(lion|ademamix|rmsprop_bnb)(_\w+)?"

TrainersChoice = Callable[[Any, Any], tuple[Any, dict[str, Any]]]
"""Trainer's own function from its arguments and its model to a class and that class's keywords."""


def for_trainer(
    args: TrainingArguments, name: OptimizerName | None = None, **options: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The value for ``Trainer(optimizer_cls_and_kwargs=...)``.

    The learning rate, betas, eps and weight decay come from `args`. Trainer sorts the parameters
    into groups, as it does for its own optimizers.

    Args:
        args: The ``TrainingArguments`` that the Trainer gets.
        name: As in `create_optimizer`. Without it, the rule is that of ``args.optim``.
        **options: The optimizer's other options, such as ``moments``. Formats that are not given
            are the most accurate that take no more memory than ``args.optim`` would. A rule with
            three betas takes the last as ``beta3``.
    """
    transformers_releases.refuse_unsupported()
    return _for_trainer(args, Choice(name, options))


def configure_trainer(
    trainer: Any, name: OptimizerName | None = None, *, weights: str | None = None, **options: Any
) -> None:
    """`for_trainer` for a Trainer that exists already, or whose class lacks the argument.

    Args:
        trainer: A ``Trainer`` or a subclass, such as TRL's ``DPOTrainer``, before ``train()``.
        name: As in `for_trainer`.
        weights: ``"bf16"`` does what `cast_weights` does.
        **options: As in `for_trainer`.
    """
    transformers_releases.refuse_unsupported()
    if not hasattr(trainer, "optimizer_cls_and_kwargs"):
        raise TypeError(f"expected a Hugging Face Trainer, not {type(trainer).__name__}")
    if trainer.optimizer is not None:
        raise ValueError(
            "the trainer has an optimizer already; leave out its `optimizers` argument, and "
            "configure it before train()"
        )
    if weights:
        require_grad_dtype("casting weights")
    choice = Choice(name, options, weights=weights)
    trainer.optimizer_cls_and_kwargs = _for_trainer(trainer.args, choice)


def _for_trainer(args: TrainingArguments, choice: Choice) -> tuple[type[Optimizer], dict[str, Any]]:
    if not hasattr(args, "adam_epsilon"):
        raise TypeError(f"expected the Trainer's TrainingArguments, not {type(args).__name__}")
    name = _rule_for(args, choice)
    options = dict(choice.options)
    fields = {**_SET_IN_ARGUMENTS, adams_eps(name): "adam_epsilon"}
    for key, field in fields.items():
        if key in options:
            raise ValueError(f"{key} comes from TrainingArguments; set {field} there")
    trainers.refuse_options(args, options)
    # Build an optimizer without parameters, so that bad options raise now and not in train().
    find_optimizer(name)([{"params": []}], **_arguments(args, name, options))
    return _class_for(args, Replacer(choice, is_for_script=False), None), options


def patch_for(module: ModuleType, replacer: Replacer) -> tuple[type, str, object]:
    """A replacement for the method by which every Trainer chooses its optimizer."""
    trainers_choice = module.Trainer.get_optimizer_cls_and_kwargs

    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        try:
            transformers_releases.refuse_unsupported()
        except ValueError as error:
            raise refusal(str(error)) from None
        if not (replacer.choice.name or _same_rule(args)):
            # It may be a class that the user has named, and otherwise it is refused at its step.
            return trainers_choice(args, model)  # type: ignore[no-any-return]
        # Subclasses of Trainer read "lr" from the result.
        return _class_for(args, replacer, trainers_choice), {"lr": args.learning_rate}

    get_optimizer_cls_and_kwargs.__wrapped__ = trainers_choice  # type: ignore[attr-defined]
    return (
        module.Trainer,
        "get_optimizer_cls_and_kwargs",
        staticmethod(get_optimizer_cls_and_kwargs),
    )


def _asked(args: TrainingArguments) -> str:
    optim = getattr(args, "optim", "adamw_torch")
    return str(getattr(optim, "value", optim))  # a member of an enum, or a string


def _same_rule(args: TrainingArguments) -> str | None:
    names = (name for name, pattern in _SAME_RULE.items() if re.fullmatch(pattern, _asked(args)))
    return next(names, None)


def _rule_for(args: TrainingArguments, choice: Choice) -> OptimizerName:
    name = choice.name or _same_rule(args)
    if not name:
        raise refusal(
            f"args.optim is {_asked(args)!r}, which leanstep does not have; to train with another "
            "rule, give its name"
        )
    return name


def _class_for(
    args: TrainingArguments, replacer: Replacer, trainers_choice: TrainersChoice | None
) -> type[Optimizer]:
    """A class for Trainer to call, which builds the optimizer through the replacer."""

    class FromArguments(Optimizer):
        """Reads `args` only when it is called, since a hyperparameter search edits them."""

        def __new__(cls, params: ParamsT, **keywords: Any) -> Any:
            trainers.refuse_options(args, replacer.choice.options)
            trainers.prepare_resume(args)
            asker = _asker(args)
            with replacer.asked_by(asker):
                call = _trainers_call(args, replacer.choice, trainers_choice, params, keywords)
                if call:
                    return replacer.replace(call)
                return _build_from_arguments(args, replacer, asker, params, keywords)

    return FromArguments


def _asker(args: TrainingArguments) -> Asker:
    trainer = trainers.calling_trainer()
    asked = _asked(args)
    if trainer is None:
        return Asker(asked, None, with_names=False)
    in_fp32: frozenset[int] = frozenset()
    # Trainer exempts embeddings from bitsandbytes' 8 bits. DeepSpeed joins them with all else.
    is_8_bit = re.fullmatch(_FROM_BITSANDBYTES, asked) and "8bit" in asked
    if is_8_bit and not trainer.is_deepspeed_enabled:
        tables = (module for module in trainer.model.modules() if isinstance(module, nn.Embedding))
        in_fp32 = frozenset(id(table.weight) for table in tables)
    return Asker(asked, trainer.model, trainers.wants_names(trainer), in_fp32)


def _trainers_call(
    args: TrainingArguments,
    choice: Choice,
    trainers_choice: TrainersChoice | None,
    params: ParamsT,
    keywords: Mapping[str, Any],
) -> Call | None:
    """The call that Trainer would have made, if its class can be had and is to be tried."""
    if choice.name:
        return None
    if trainers_choice is None:
        from transformers import Trainer

        trainers_choice = inspect.unwrap(Trainer.get_optimizer_cls_and_kwargs)
    try:
        kind, its_keywords = trainers_choice(args, None)
    except Exception:  # its package is missing or cannot be imported here, and we need none
        return None
    if not choice.replaces(kind):
        return None
    # A subclass of Trainer may have changed the keywords, as for another rate.
    changes = {key: value for key, value in keywords.items() if key not in choice.options}
    return Call.of(kind, [params], its_keywords | changes)


def _build_from_arguments(
    args: TrainingArguments,
    replacer: Replacer,
    asker: Asker,
    params: ParamsT,
    keywords: Mapping[str, Any],
) -> Optimizer:
    """Build the optimizer without Trainer's class, from the values that Trainer would give it."""
    name = _rule_for(args, replacer.choice)
    options, unused = _with_optim_args(args, name, replacer.choice)
    arguments = _arguments(args, name, options | dict(keywords))
    optimizer = optimizer_over(params, name, arguments, asker.model, asker.with_names)
    is_bitsandbytes = bool(re.fullmatch(_FROM_BITSANDBYTES, asker.label))
    replacer.adopt(optimizer, Stock.named(asker.label, {}, is_bitsandbytes), unused)
    return optimizer


def _with_optim_args(
    args: TrainingArguments, name: OptimizerName, choice: Choice
) -> tuple[dict[str, Any], list[str]]:
    """The user's options merged with the script's ``optim_args``, and the keys that are unused."""
    settings = (getattr(args, "optim_args", None) or "").split(",")
    remaining = dict(read_setting(text) for text in settings if text.strip())
    choice.refuse_conflicts(remaining, "the script's optim_args")
    accepted = inspect.signature(find_optimizer(name)).parameters
    options = dict(choice.options)
    for key in list(remaining):
        if key in accepted:
            options[key] = remaining.pop(key)
    if "t_beta3" in accepted and remaining.keys() & {"beta1", "beta2", "beta3"}:
        betas = [remaining.pop("beta1", args.adam_beta1), remaining.pop("beta2", args.adam_beta2)]
        if "beta3" in remaining:
            betas.append(remaining.pop("beta3"))
        options["betas"] = tuple(betas)
    return options, list(remaining)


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
