"""One step over many parameters. A plan is built once and runs until something it saw changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._backends.base import Feed, control_device
from leanstep._formats.weights import WEIGHT
from leanstep._kernel.bucket import Bucket, BucketKey, Work
from leanstep._kernel.member import Hyperparameters, Member, Structure
from leanstep._kernel.norms import SQUARES_SHAPE, NormFinder, Norms
from leanstep._kernel.passes import GRAD_NORM, SKIP, UNSCALE
from leanstep._kernel.site import Site, upload
from leanstep._kernel.watch import StateWatch, WeightWatch

Feeds = dict[Bucket, Feed]


class Scaling(NamedTuple):
    """What a loss scaler knows before the step."""

    unscale: Tensor | None = None
    found_inf: Tensor | None = None


class Verdict(NamedTuple):
    """What happened in a step, still on the device. None stands for not checked or not computed."""

    skipped: Tensor | None = None
    grad_norm: Tensor | None = None
    clipping_norms: Tensor | None = None
    """The norm that each stepped parameter was clipped by, if its group clips."""


class Plan:
    """Steps `members`, which have the gradients `grads` and whose state fits their layouts."""

    def __init__(
        self,
        members: Sequence[Member],
        grads: Sequence[Tensor],
        state: Mapping[Tensor, Any],
        structures: Sequence[Structure],
        hyperparameter_names: Sequence[str],
        clip_scope: str,
    ) -> None:
        self._params = [member.param for member in members]
        works = [Work.of(m, state[m.param], grad) for m, grad in zip(members, grads, strict=True)]
        _refuse_shared_memory(works)

        alike: dict[BucketKey, list[int]] = defaultdict(list)
        for number, work in enumerate(works):
            alike[work.key].append(number)
        self._numbers = {
            Bucket([works[n] for n in numbers], [grads[n] for n in numbers]): numbers
            for numbers in alike.values()
        }
        by_device: dict[torch.device, list[Bucket]] = defaultdict(list)
        for bucket in self._numbers:
            by_device[control_device(bucket.key.device)].append(bucket)
        self._sites = [Site(*item, state, hyperparameter_names) for item in by_device.items()]

        self.device = next(iter(by_device), torch.device("cpu"))
        """Where decisions about the whole step are taken."""
        self._places = {b: upload(n, torch.int64, self.device) for b, n in self._numbers.items()}
        self._checks = any(structure.checks for structure in structures)
        measures = self._checks or any(structure.treatment.clips for structure in structures)
        self._norms = NormFinder(members, structures, clip_scope, self.device) if measures else None

        written_state = [state[m.param][key] for m in members for key in m.layout.slots]
        self._written = [*self._params, *written_state]
        self._weight_watch = WeightWatch(self._params)
        self._state_watch = StateWatch(state, self._params, written_state)

    def feed(self, grads: Sequence[Tensor], state: Mapping[Tensor, Any]) -> Feeds | None:
        """Take a step's gradients, changing nothing. None means that the plan is out of date."""
        if not (self._weight_watch.matches(self._params) and self._state_watch.matches(state)):
            return None
        feeds = {}
        for bucket, numbers in self._numbers.items():
            feed = bucket.feed(list(map(grads.__getitem__, numbers)))
            if feed is None:
                return None
            feeds[bucket] = feed
        return feeds

    def run(self, feeds: Feeds, groups: Sequence[Hyperparameters], scaling: Scaling) -> Verdict:
        for site in self._sites:
            site.begin(groups)
        self._put(UNSCALE, scaling.unscale)
        skip = None if scaling.found_inf is None else scaling.found_inf.to(self.device)
        norms = self._measure_gradients(feeds)
        if norms is not None and self._checks:
            skip = ~norms.finite if skip is None else skip | ~norms.finite
        self._put(SKIP, skip)

        self._take_totals(feeds)
        for site in self._sites:
            for bucket in site.buckets:
                site.run(bucket, bucket.passes.update, feeds[bucket])
            site.count_step(skip)
        torch.autograd.graph.increment_version(self._written)
        return Verdict(skip) if norms is None else Verdict(skip, norms.reported, norms.clipping)

    def _put(self, name: str, value: Tensor | None) -> None:
        if value is not None:
            for site in self._sites:
                site.put(name, value)

    def _measure_gradients(self, feeds: Feeds) -> Norms | None:
        if self._norms is None:
            return None
        shape = (len(self._params), *SQUARES_SHAPE)
        squares = torch.zeros(shape, dtype=torch.float64, device=self.device)
        measured = [(s, bucket) for s in self._sites for bucket in s.buckets if bucket.key.measured]
        for site, bucket in measured:
            sums = site.run(bucket, bucket.passes.statistics, feeds[bucket])
            assert sums is not None
            clamps = bucket.key.recipe.treatment.clamps
            squares[self._places[bucket]] = self._norms.squares(sums, clamps)
        norms = self._norms.find(squares)
        for site, bucket in measured:
            if bucket.key.recipe.treatment.clips:
                site.put_for(bucket, GRAD_NORM, norms.clipping[self._places[bucket]])
        return norms

    def _take_totals(self, feeds: Feeds) -> None:
        """Run the passes that give rules their whole-tensor sums."""
        for site in self._sites:
            for bucket in site.buckets:
                if bucket.passes.totals is not None:
                    sums = site.run(bucket, bucket.passes.totals, feeds[bucket])
                    assert sums is not None
                    for name, total in zip(bucket.passes.total_names, sums.T, strict=True):
                        site.put_for(bucket, name, total)


def _refuse_shared_memory(works: Sequence[Work]) -> None:
    """Two parameters on the same memory would be updated by two threads at once."""
    spans = []
    for number, work in enumerate(works):
        weight = work.job.tensors[WEIGHT]
        if weight.numel():
            # Views with gaps may interleave without meeting, so only their first element counts.
            length = weight.nbytes if weight.is_contiguous() else 1
            spans.append((str(weight.device), weight.data_ptr(), length, number))
    for (device, start, length, first), (other, following, _, second) in pairwise(sorted(spans)):
        if device == other and following < start + length:
            raise ValueError(
                f"{works[first].member.name} and {works[second].member.name} share memory; "
                "tie weights by using one Parameter in both places"
            )
