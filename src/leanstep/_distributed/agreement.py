"""Finds ranks that disagree about a step, within the collectives that the step makes anyway.

Each rank appends a digest of its facts to its first collective on each process group. A rank whose
collectives have changed their sizes cannot know whether the others' have, so it first repeats the
old ones. Only the first step has collectives that serve the comparison alone.
"""

from __future__ import annotations

import re
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._distributed.collectives import all_reduce
from leanstep._torch.devices import HostCopy, is_capturing, upload
from leanstep._torch.private import default_store

_BITS = 16
_FACTS = 48  # a fixed size, so that ranks can compare even different optimizers
_SIZES = "the number or the sizes of their tensors"


class Collective(NamedTuple):
    """A sum, or for bytes a maximum."""

    group: dist.ProcessGroup
    device: torch.device
    elements: int = 0
    dtype: torch.dtype = torch.float64
    same_parameters: bool = True
    """If the ranks hold other parameters, only facts about the whole step must agree."""


class Facts(NamedTuple):
    """By name, values that all ranks must have. They are compared by their `repr`."""

    of_step: Mapping[str, object]
    of_parameters: Mapping[str, object]


class Agreement:
    def __init__(self) -> None:
        self._agreed: tuple[list[Collective], list[Collective], Mapping[str, object]] | None = None
        self._waiting: list[Collective] = []
        self._known: dict[str, tuple[object, int]] = {}
        self._names: list[str] = []
        self._marks, self._step_facts = torch.empty(0, device="cpu"), 0
        self._in_flight: HostCopy | None = None

    def begin(
        self, collectives: Sequence[Collective], facts: Facts, groups: Sequence[Collective]
    ) -> None:
        """Before a step that will make `collectives`. `groups` reach all ranks that take it."""
        if self._in_flight and (arrived := self._in_flight.arrived()) is not None:
            self._in_flight = None
            self._refuse(arrived)
        now = *_by_kind(collectives), facts.of_step
        if now != self._agreed and (collectives or groups):
            before, (meshes, partition) = self._agreed or ([], [], {}), _by_kind(groups)
            self._mark(facts, [*collectives, *groups][0].device, bool(collectives), repeats=True)
            self._repeat(before[0] or meshes)
            # A pipeline stage's own gradients are no business of the other stages.
            if before[1:] != now[1:] or self._marks[1:].all(-1).any():
                self._repeat(before[1] or partition)
            self._refuse(self._marks)
        self._agreed, self._waiting = now, _first_on_each_group(collectives)
        if collectives:
            self._mark(facts, collectives[0].device, communicates=True, repeats=False)

    def all_reduce(self, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        """The step's next collective, in place. On a GPU, a disagreement raises a step later."""
        if not self._waiting:
            return all_reduce(tensor, group)
        self._compare(tensor, self._waiting.pop(0))
        if not (self._waiting or tensor.is_cuda):
            self._refuse(self._marks)
        elif not (self._waiting or self._in_flight or is_capturing(tensor.device)):
            self._in_flight = HostCopy(self._marks)
        return tensor

    def wait(self) -> None:
        """Raise now if the ranks differ, before a collective that would then hang."""
        if not is_capturing(self._marks.device):
            self._in_flight = None
            self._refuse(self._marks)

    def _repeat(self, collectives: Sequence[Collective]) -> None:
        for old in _first_on_each_group(collectives):
            self._compare(torch.zeros(old.elements, dtype=old.dtype, device=old.device), old)

    def _compare(self, tensor: Tensor, collective: Collective) -> None:
        own = self._marks.to(tensor.device)
        marks = own.to(tensor.dtype)
        if not collective.same_parameters:  # of the other facts, only known disagreements travel
            marks[self._step_facts :] *= marks[self._step_facts :].amin(-1, keepdim=True)
        both = all_reduce(torch.cat([tensor.reshape(-1), marks.view(-1)]), collective.group)
        tensor.copy_(both[: tensor.numel()].view(tensor.shape))
        self._marks = own | (both[tensor.numel() :].view(marks.shape) > 0)

    def _mark(self, facts: Facts, device: torch.device, communicates: bool, repeats: bool) -> None:
        named = {_SIZES: repeats, **facts.of_step, **facts.of_parameters}
        if len(named) >= _FACTS:  # a user's class may have any number
            named["further options"] = [named.pop(name) for name in list(named)[_FACTS - 2 :]]
        digests = np.zeros(_FACTS, dtype=np.uint16)
        digests[: len(named) + 1] = [communicates, *(self._digest(*x) for x in named.items())]
        # Each bit and its opposite: where ranks differ, both survive a sum and a maximum.
        bits = np.unpackbits(digests.view(np.uint8)).reshape(_FACTS, _BITS, 1)
        self._marks = upload(bits != [0, 1], torch.bool, device)
        self._names, self._step_facts = list(named), 2 + len(facts.of_step)

    def _digest(self, name: str, value: object) -> int:
        if name not in self._known or self._known[name][0] != value:
            text = re.sub(r"\.0\b", "", repr(value))  # 0 and 0.0 mean the same
            self._known[name] = value, zlib.crc32(text.encode()) % 2**_BITS
        return self._known[name][1]

    def _refuse(self, marks: Tensor) -> None:
        found = marks.cpu().numpy()
        names = list(compress(self._names, np.ravel(found[1:].all(-1).any(-1))))
        if names:
            names = [name for name in names if name != _SIZES] or names
            message = (
                f"the ranks that take this step together differ in {', '.join(names)}. Give all of "
                "them the same options, and gradients for the same parameters"
            )
            if found[0, :, 0].any():  # some rank would communicate
                raise RuntimeError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _by_kind(collectives: Sequence[Collective]) -> tuple[list[Collective], list[Collective]]:
    """Those among ranks with the same parameters, and the others."""
    return [x for x in collectives if x.same_parameters], [
        x for x in collectives if not x.same_parameters
    ]


def _first_on_each_group(collectives: Sequence[Collective]) -> list[Collective]:
    """The shortest beginning that has met every group."""
    groups = [collective.group for collective in collectives]
    return list(collectives[: max(map(groups.index, groups), default=-1) + 1])


_OPTIMIZERS_SEEN: Counter[tuple[int, int]] = Counter()


def first_seed(seed: int, shapes: object) -> int:
    """That of the first rank to get here. DDP's replicas never meet in a step, so none waits."""
    if not (dist.is_available() and dist.is_initialized() and (store := default_store())):
        return seed
    model = id(dist.group.WORLD), zlib.crc32(repr(shapes).encode())
    _OPTIMIZERS_SEEN[model] += 1
    key = f"leanstep/seed/{model[1]}/{_OPTIMIZERS_SEEN[model]}"
    return int(store.compare_set(key, "", str(seed)))
