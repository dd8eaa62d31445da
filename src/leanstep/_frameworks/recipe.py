"""What a trainer does to gradients, as far as it matters to a step in backward."""

import math
from typing import NamedTuple

USE_OFFLOAD = "Use offload_gradients=True instead, which saves the same memory"


class Recipe(NamedTuple):
    clip_limit: float | None
    accumulates: bool
    scales_loss: bool = False

    def refuse_step_in_backward(self) -> None:
        """Raise if the trainer needs gradients after ``backward()`` has applied them."""
        if self.accumulates:
            work = "accumulates gradients"
        elif 0 < (self.clip_limit or 0) < math.inf:
            work = f"clips at {self.clip_limit}"
        elif self.scales_loss:
            work = "unscales fp16 gradients with a GradScaler"
        else:
            return
        raise ValueError(
            f"the trainer {work}, but step_in_backward applies each gradient as it arrives. "
            f"{USE_OFFLOAD}"
        )
