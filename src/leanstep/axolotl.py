"""A plugin for axolotl, which imports this module if its ``plugins`` name it."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from leanstep._launcher.trainer import configure_trainer


class LeanstepArgs(BaseModel):
    leanstep: dict[str, Any] | None = None
    """The arguments of `configure_trainer`."""


class Plugin(BasePlugin):  # type: ignore[misc]
    def get_input_args(self) -> str:
        return "leanstep.axolotl.LeanstepArgs"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        configure_trainer(trainer, **(cfg.leanstep or {}))
        # While `optimizer_cls_and_kwargs` is set, axolotl makes other parameter groups than it does
        # for its own optimizers. So clear it, and give the same answer through the method.
        optimizer_class, options = trainer.optimizer_cls_and_kwargs
        trainer.optimizer_cls_and_kwargs = None

        def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
            return optimizer_class, options | {"lr": args.learning_rate}

        trainer.get_optimizer_cls_and_kwargs = get_optimizer_cls_and_kwargs
