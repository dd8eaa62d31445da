"""A plugin for axolotl, which imports this module if its ``plugins`` name it."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from leanstep._interop.trainer import configure_trainer


class LeanstepArgs(BaseModel):
    leanstep: dict[str, Any] | None = None
    """The arguments of `configure_trainer`."""


class Plugin(BasePlugin):  # type: ignore[misc]
    def get_input_args(self) -> str:
        return "leanstep.axolotl.LeanstepArgs"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        configure_trainer(trainer, **cfg.leanstep or {})
        # axolotl makes its groups from this.
        trainer.optimizer_cls_and_kwargs[1]["lr"] = trainer.args.learning_rate
