"""What a step in backward keeps track of during one ``backward()``."""

from collections import Counter
from typing import Any

import torch

from leanstep._backward import autograd
from leanstep._backward.late_reads import PostponedWrites
from leanstep._step.results import StepResult
from leanstep._step.settings import Settings


class Bucket:
    """Gradients of one device that wait for their update."""

    def __init__(self, device: torch.device) -> None:
        self.indices: set[int] = set()
        self.filled = 0.0
        """The fraction of the bucket that the gradients fill."""
        self.has_streams = device.type == "cuda"
        self.streams: set[Any] = set()
        """The streams on which the gradients arrived. FSDP uses two."""


class Pass:
    """The step that one ``backward()`` takes."""

    call: autograd.BackwardCall

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.indices = {id(param): index for index, param in enumerate(settings.params)}
        """Each parameter's index, by its id."""
        self.arrivals: Counter[int] = Counter()
        """How often each parameter's hook has run, by its id."""
        self.waiting: dict[torch.device, Bucket] = {}
        self.applied: set[int] = set()
        """The indices of the parameters that have been updated."""
        self.results: dict[tuple[int, ...], StepResult] = {}
        """The result of each bucket's update, by the indices in the bucket."""
        self.expected: dict[int, tuple[int, float]] = {}
        """The index and the share of a bucket, by id, of parameters whose gradients come whole."""
        self.zeroed: set[int] = set()
        """The ids of the parameters whose gradients count as zero unless one arrives."""
        self.is_ending = False
        """Whether autograd has finished, so that nothing reads the weights any more."""
        self.postponed = PostponedWrites()
        self.held_back_bytes = 0
        """The size of the gradients whose updates were put off to the end of the pass."""
