"""Lightning's Trainer."""

from typing import Any

from torch import Tensor

from leanstep._frameworks import stack
from leanstep._frameworks.dcp import OptimizerState
from leanstep._frameworks.recipe import Recipe
from leanstep._torch.pinned import is_pinned


def running_recipes() -> list[Recipe]:
    """What each Trainer that is fitting does between ``backward()`` and ``step()``."""
    trainers = stack.arguments_of(("lightning.", "pytorch_lightning."), "fit", in_all_threads=True)
    return [
        Recipe(trainer.gradient_clip_val, accumulates=trainer.accumulate_grad_batches > 1)
        for trainer in trainers
    ]


class OffloadedState(OptimizerState):
    """An `optimizer.state` that does not show Lightning the entries that must stay on the host.

    After it has loaded a checkpoint, Lightning moves all the state that it sees to the device.
    """

    def items(self) -> Any:
        if not stack.is_running("lightning", "_optimizer_to_device"):
            return super().items()
        return [(key, entry) for key, entry in super().items() if not _is_offloaded(entry)]


def _is_offloaded(entry: object) -> bool:
    if not isinstance(entry, dict):
        return False
    return any(isinstance(value, Tensor) and is_pinned(value) for value in entry.values())
