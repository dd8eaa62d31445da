"""A plugin for axolotl, which imports this module if its ``plugins`` name it."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from leanstep._optimizer.for_trainer import configure_trainer


class LeanstepArgs(BaseModel):
    leanstep: dict[str, Any] | None = None
    """The arguments of `configure_trainer`."""


class Plugin(BasePlugin):  # type: ignore[misc]
    def get_input_args(self) -> str:
        return "leanstep.axolotl.LeanstepArgs"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        configure_trainer(trainer, **cfg.leanstep or {})
        # With that attribute set, axolotl would make other groups than it does for its own choice.
        (made, options), trainer.optimizer_cls_and_kwargs = trainer.optimizer_cls_and_kwargs, None
        trainer.get_optimizer_cls_and_kwargs = lambda args, model=None: (
            made,
            options | {"lr": args.learning_rate},
        )
