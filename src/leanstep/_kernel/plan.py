"""One step over many parameters. A plan is built once and runs until something it saw changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._backends.base import Feed, control_device
from leanstep._backends.transfer import upload
from leanstep._distributed.peers import Peers
from leanstep._distributed.seams import Portion, Seams
from leanstep._distributed.sums import ShardSums
from leanstep._formats.weights import WEIGHT
from leanstep._kernel.bucket import Bucket, BucketKey, Work
from leanstep._kernel.member import Hyperparameters, Member, Structure
from leanstep._kernel.norms import SQUARES_SHAPE, NormFinder, Norms
from leanstep._kernel.passes import GRAD_NORM, SKIP, UNSCALE
from leanstep._kernel.site import Site
from leanstep._kernel.versions import Versions
from leanstep._kernel.watch import StateWatch, watch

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
    """Steps `members`, which have the gradients `grads` and whose state fits their layouts.

    Gradients are plain tensors: for a DTensor, the local part. Building a plan and feeding it take
    no collective, so each rank does that whenever it needs to.
    """

    def __init__(
        self,
        members: Sequence[Member],
        grads: Sequence[Tensor],
        state: Mapping[Tensor, Any],
        structures: Sequence[Structure],
        hyperparameter_names: Sequence[str],
        clip_scope: str,
        peers: Peers,
    ) -> None:
        self._weights = [member.local for member in members]
        self._seams = Seams(members, grads) if any(m.has_seams for m in members) else None
        portions = [Portion(number, None) for number in range(len(members))]
        if self._seams is not None:
            portions, grads = self._seams.portions, self._seams.feed(grads) or ()
        works = [
            Work.of(members[number], state[members[number].param], grad, part)
            for (number, part, _), grad in zip(portions, grads, strict=True)
        ]
        refuse_shared_memory(works)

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
        self._places, self._summed_at = {}, {}
        for bucket, numbers in self._numbers.items():
            own = [portions[number] for number in numbers]
            # What another rank counts is added to a spare row.
            places = [
                [p.number for p in own],
                [p.number if p.counts else len(members) for p in own],
            ]
            self._places[bucket], self._summed_at[bucket] = upload(places, torch.int64, self.device)
        self._shard_sums = None
        if any(member.sharding for member in members):
            self._shard_sums = ShardSums([member.sharding for member in members], self.device)
            peers.refuse_overlap(self._shard_sums.ranks)
        self._checks = any(structure.checks for structure in structures)
        measures = self._checks or any(structure.treatment.clips for structure in structures)
        self._norms = None
        if measures:
            self._norms = NormFinder(members, structures, clip_scope, self.device, peers)
        by_tensor = clip_scope == "tensor" and any(s.treatment.clips for s in structures)
        if (
            by_tensor
            or (measures and peers.group is None)
            or any(b.passes.totals for b in self._numbers)
        ):
            _refuse_flat_shards(members)

        self._versions = Versions(members, state)
        written_state = [state[m.param][key] for m in members for key in m.layout.slots]
        params = [member.param for member in members]
        self._present: list[bool] | None = None
        self._weight_watch = watch(self._weights)
        self._state_watch = StateWatch(state, params, written_state)

    def feed(
        self,
        grads: Sequence[Tensor],
        state: Mapping[Tensor, Any],
        present: list[bool] | None = None,
    ) -> Feeds | None:
        """Take a step's gradients, changing nothing. None means that the plan is out of date.

        Members that are not `present` sit the step out. That needs unsharded members that may skip.
        """
        self._present = present
        if not (
            self._weight_watch.matches_in_place(self._weights) and self._state_watch.matches(state)
        ):
            return None
        if self._seams is not None:
            if (portions := self._seams.feed(grads)) is None:
                return None
            grads = portions
        feeds = {}
        for bucket, numbers in self._numbers.items():
            feed = bucket.feed(list(map(grads.__getitem__, numbers)))
            if feed is None:
                return None
            feeds[bucket] = feed
        return feeds

    def run(self, feeds: Feeds, groups: Sequence[Hyperparameters], scaling: Scaling) -> Verdict:
        self._versions.advance(self._present)  # first, while the checks have the weights in cache
        absent = None if self._present is None else ~upload(self._present, torch.bool, self.device)
        if self._seams is not None:
            self._seams.exchange()
        for site in self._sites:
            site.begin(groups)
            if scaling.unscale is not None:
                site.put(UNSCALE, scaling.unscale)
        skip = None if scaling.found_inf is None else scaling.found_inf.to(self.device)
        norms = self._measure_gradients(feeds, absent)
        if norms is not None and self._checks:
            skip = ~norms.finite if skip is None else skip | ~norms.finite
        skips = {site: self._skips_at(site, skip, absent) for site in self._sites}
        for site, flags in skips.items():
            if flags is not None:
                site.put(SKIP, flags)

        self._take_totals(feeds)
        for site in self._sites:
            for bucket in site.buckets:
                site.run(bucket, bucket.passes.update, feeds[bucket])
            site.count_step(skips[site])
        if self._seams is not None:
            self._seams.write_back()
        if norms is None:
            return Verdict(skip)
        clipping = norms.clipping
        if self._present is not None:
            places = [place for place, here in enumerate(self._present) if here]
            clipping = clipping[upload(places, torch.int64, self.device)]
        return Verdict(skip, norms.reported, clipping)

    def _skips_at(self, site: Site, skip: Tensor | None, absent: Tensor | None) -> Tensor | None:
        if absent is None:
            return skip
        own = absent[torch.cat([self._places[bucket] for bucket in site.buckets])]
        return own if skip is None else own | skip

    def _measure_gradients(self, feeds: Feeds, absent: Tensor | None) -> Norms | None:
        if self._norms is None:
            return None
        squares = {}
        measured = [(s, bucket) for s in self._sites for bucket in s.buckets if bucket.key.measured]
        for site, bucket in measured:
            sums = site.run(bucket, bucket.passes.statistics, feeds[bucket])
            assert sums is not None
            clamps = bucket.key.recipe.treatment.clamps
            squares[bucket] = self._norms.squares(sums, clamps)
        whole = self._over_whole_tensors(squares, SQUARES_SHAPE)
        norms = self._norms.find(
            whole if absent is None else whole.masked_fill(absent[:, None, None], 0)
        )
        for site, bucket in measured:
            if bucket.key.recipe.treatment.clips:
                site.put_for(bucket, GRAD_NORM, norms.clipping[self._places[bucket]])
        return norms

    def _take_totals(self, feeds: Feeds) -> None:
        """Run the passes that give rules their whole-tensor sums."""
        totals, sites = {}, {}
        for site in self._sites:
            for bucket in site.buckets:
                if bucket.passes.totals is not None:
                    sums = site.run(bucket, bucket.passes.totals, feeds[bucket])
                    assert sums is not None
                    totals[bucket], sites[bucket] = sums, site
        if totals and self._shard_sums is not None:
            (count,) = {len(bucket.passes.total_names) for bucket in totals}
            whole = self._over_whole_tensors(totals, (count,))
            totals = {bucket: whole[self._places[bucket]] for bucket in totals}
        for bucket, sums in totals.items():
            for name, total in zip(bucket.passes.total_names, sums.T, strict=True):
                sites[bucket].put_for(bucket, name, total)

    def _over_whole_tensors(self, sums: dict[Bucket, Tensor], shape: tuple[int, ...]) -> Tensor:
        """The buckets' sums as an entry of `shape` for each member, over all its shards."""
        table = torch.zeros(len(self._weights) + 1, *shape, dtype=torch.float64, device=self.device)
        for bucket, own in sums.items():
            # A member has two terms at most, its inside and one seam, so their order cannot matter.
            table.index_add_(0, self._summed_at[bucket], own.to(self.device).expand(-1, *shape))
        return table[:-1] if self._shard_sums is None else self._shard_sums.complete(table[:-1])


def _refuse_flat_shards(members: Sequence[Member]) -> None:
    """The first FSDP hands out pieces of tensors as plain ones, so their norms would be partial."""
    for member in members:
        if hasattr(member.param, "_fsdp_flattened") and torch.distributed.get_world_size() > 1:
            raise ValueError(
                f"{member.name} is a piece that FullyShardedDataParallel cut, so its norm is not "
                "the tensor's. Use fully_shard; or, for a global norm and skipping, process_group="
            )


def refuse_shared_memory(works: Sequence[Work]) -> None:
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
