"""Finds ranks that disagree about a step, within the collectives that the step makes anyway.

Each rank appends digests of its *facts*, such as its options, to its first collective on each
process group. If the sizes of a rank's collectives have changed, it cannot know whether those of
the other ranks have too, so it first repeats the old collectives. Only the first step makes
collectives that serve nothing but the comparison.

The digests travel as *marks*, a boolean tensor of shape (facts, bits, 2). For each bit, a rank sets
one of the two marks, according to the bit's value. So after a sum or a maximum over the ranks, both
are set wherever ranks differ. Row 0 says whether the rank's step makes any collective, and row 1
whether the rank is repeating old ones. The facts of the step follow, then those of the parameters.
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
    """Describes an all-reduce. It takes a sum, or a maximum if the dtype is uint8."""

    group: dist.ProcessGroup
    device: torch.device
    elements: int = 0
    dtype: torch.dtype = torch.float64
    same_parameters: bool = True
    """Whether its ranks hold the same parameters. If not, only the step's facts must agree."""


class Facts(NamedTuple):
    """Named values that must be equal on all ranks. They are compared by their `repr`."""

    of_step: Mapping[str, object]
    of_parameters: Mapping[str, object]


class _Pattern(NamedTuple):
    """The collectives that a step makes, and the facts that decide them."""

    same_parameters: list[Collective]
    other_parameters: list[Collective]
    step_facts: Mapping[str, object]


class Agreement:
    """Makes a step's collectives, and compares the ranks' facts along the way."""

    def __init__(self) -> None:
        self._agreed: _Pattern | None = None
        self._waiting: list[Collective] = []
        """The collectives of this step that have yet to carry the marks."""
        self._digests: dict[str, tuple[object, int]] = {}
        """The last value of each fact, and its digest."""
        self._names: list[str] = []
        self._marks = torch.empty(0, device="cpu")
        self._first_parameter_fact = 0
        self._in_flight: HostCopy | None = None

    def begin(
        self, collectives: Sequence[Collective], facts: Facts, groups: Sequence[Collective]
    ) -> None:
        """Prepare for a step that will make `collectives`.

        `groups` has an empty collective for each process group. Together they reach all ranks that
        take the step.
        """
        if self._in_flight:
            arrived = self._in_flight.arrived()
            if arrived is not None:
                self._in_flight = None
                self._refuse(arrived)
        pattern = _Pattern(*_by_parameters(collectives), facts.of_step)
        if pattern != self._agreed and (collectives or groups):
            device = (collectives or groups)[0].device
            self._mark(facts, device, communicates=bool(collectives), repeats=True)
            self._agree_on_change(pattern, groups)
        self._agreed = pattern
        self._waiting = _first_on_each_group(collectives)
        if collectives:
            self._mark(facts, collectives[0].device, communicates=True, repeats=False)

    def _agree_on_change(self, new: _Pattern, groups: Sequence[Collective]) -> None:
        """Compare the marks through the last step's collectives, which other ranks may still make.

        Where the last step had none, the empty collectives of `groups` serve instead.
        """
        old = self._agreed or _Pattern([], [], {})
        meshes, partition = _by_parameters(groups)
        self._repeat(old.same_parameters or meshes)
        # Ranks with other parameters, such as other pipeline stages, take part only if the change
        # concerns them or a disagreement has been found. This rank's gradients do not concern them.
        if (
            old.other_parameters != new.other_parameters
            or old.step_facts != new.step_facts
            or self._marks[1:].all(-1).any()
        ):
            self._repeat(old.other_parameters or partition)
        self._refuse(self._marks)

    def all_reduce(self, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        """Make the step's next collective, in place.

        On a GPU, a disagreement is raised one step later, so that nothing waits for the device.
        """
        if not self._waiting:
            return all_reduce(tensor, group)
        self._compare(tensor, self._waiting.pop(0))
        if self._waiting:
            return tensor
        if not tensor.is_cuda:
            self._refuse(self._marks)
        elif not (self._in_flight or is_capturing(tensor.device)):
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
        """All-reduce `tensor` in place with the marks appended, and merge the marks that return."""
        local_marks = self._marks.to(tensor.device)
        marks = local_marks.to(tensor.dtype)
        if not collective.same_parameters:
            # Facts about parameters may differ here, so only known disagreements are passed on.
            first = self._first_parameter_fact
            marks[first:] *= marks[first:].amin(-1, keepdim=True)
        both = all_reduce(torch.cat([tensor.reshape(-1), marks.view(-1)]), collective.group)
        tensor.copy_(both[: tensor.numel()].view(tensor.shape))
        self._marks = local_marks | (both[tensor.numel() :].view(marks.shape) > 0)

    def _mark(self, facts: Facts, device: torch.device, communicates: bool, repeats: bool) -> None:
        """Set the marks from this rank's facts."""
        named = {_SIZES: repeats, **facts.of_step, **facts.of_parameters}
        if len(named) >= _FACTS:  # a user's class may have any number of options
            surplus = list(named)[_FACTS - 2 :]
            named["further options"] = [named.pop(name) for name in surplus]
        fact_digests = [self._digest(name, value) for name, value in named.items()]
        digests = np.zeros(_FACTS, dtype=np.uint16)
        digests[: len(named) + 1] = [communicates, *fact_digests]
        bits = np.unpackbits(digests.view(np.uint8)).reshape(_FACTS, _BITS, 1)
        self._marks = upload(bits != [0, 1], torch.bool, device)  # each bit and its opposite
        self._names = list(named)
        self._first_parameter_fact = 2 + len(facts.of_step)

    def _digest(self, name: str, value: object) -> int:
        if name not in self._digests or self._digests[name][0] != value:
            text = re.sub(r"\.0\b", "", repr(value))  # 0 and 0.0 mean the same
            self._digests[name] = value, zlib.crc32(text.encode()) % 2**_BITS
        return self._digests[name][1]

    def _refuse(self, marks: Tensor) -> None:
        """Raise if the marks show a disagreement, or only warn if no rank would communicate."""
        found = marks.cpu().numpy()
        differs = np.ravel(found[1:].all(-1).any(-1))
        names = list(compress(self._names, differs))
        if names:
            # Differing sizes usually follow from another difference, so they are named only alone.
            names = [name for name in names if name != _SIZES] or names
            message = (
                f"the ranks that take this step together differ in {', '.join(names)}. Give all of "
                "them the same options, and gradients for the same parameters"
            )
            if found[0, :, 0].any():  # some rank would communicate
                raise RuntimeError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _by_parameters(collectives: Sequence[Collective]) -> tuple[list[Collective], list[Collective]]:
    """Split collectives into those among ranks that hold the same parameters, and the others."""
    same = [collective for collective in collectives if collective.same_parameters]
    others = [collective for collective in collectives if not collective.same_parameters]
    return same, others


def _first_on_each_group(collectives: Sequence[Collective]) -> list[Collective]:
    """The shortest prefix of `collectives` that uses every process group."""
    groups = [collective.group for collective in collectives]
    last_needed = max(map(groups.index, groups), default=-1)
    return list(collectives[: last_needed + 1])


_OPTIMIZERS_SEEN: Counter[tuple[int, int]] = Counter()


def first_seed(seed: int, shapes: object) -> int:
    """Return the seed of the first rank that called this for the same optimizer.

    The seed goes through torch's store, and no rank waits for another, since DDP's replicas make no
    collective in a step. An optimizer is identified by its `shapes`, and by how many with those
    shapes came before it.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return seed
    store = default_store()
    if not store:
        return seed
    shapes_digest = zlib.crc32(repr(shapes).encode())
    model = id(dist.group.WORLD), shapes_digest
    _OPTIMIZERS_SEEN[model] += 1
    key = f"leanstep/seed/{shapes_digest}/{_OPTIMIZERS_SEEN[model]}"
    return int(store.compare_set(key, "", str(seed)))
