"""From each gradient's sums of squares to the norms that clip, and the flag that skips."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._backends.transfer import upload
from leanstep._distributed.peers import Peers
from leanstep._kernel.member import Member, Structure
from leanstep._kernel.passes import RANGE_SHIFT

CLIP_SCOPES = ("global", "group", "tensor")

SQUARES_SHAPE = (2, 3)
"""For each gradient: (unclamped, clamped) by (as it is, shifted up, shifted down)."""


class Norms(NamedTuple):
    finite: Tensor
    reported: Tensor
    """Over the groups that clip, or over all if none does; before any clamping."""
    clipping: Tensor
    """The norm that each parameter is clipped by."""


class NormFinder:
    def __init__(
        self,
        members: Sequence[Member],
        structures: Sequence[Structure],
        scope: str,
        device: torch.device,
        peers: Peers,
    ) -> None:
        self._scope, self._peers = scope, peers
        groups = [member.group for member in members]
        self._groups = upload(groups, torch.int64, device)
        self._sizes = upload([groups.count(g) for g in range(len(structures))], torch.int64, device)
        clipping = [g for g, structure in enumerate(structures) if structure.treatment.clips]
        self._counted = upload(clipping or range(len(structures)), torch.int64, device)
        # A narrower gradient's squares fit fp64, so its shifted sums need only carry an infinity.
        self._widen = upload([1.0, 1.0, 2.0**-1022], torch.float64, device)

    def squares(self, sums: Tensor, clamps: bool) -> Tensor:
        """A statistics pass's sums in a shape that broadcasts to `SQUARES_SHAPE`."""
        sums = sums.to(self._widen.device).view(len(sums), 1 + clamps, -1)
        return sums * self._widen if sums.shape[-1] == 1 else sums

    def find(self, squares: Tensor) -> Norms:
        """`squares` has an entry for each member, in the order of their groups."""
        # Unlike index_add, this adds in a fixed order on every device.
        by_group = torch.segment_reduce(squares, "sum", lengths=self._sizes, unsafe=True, initial=0)
        if self._scope == "group":
            by_group = self._peers.add_up_groups(by_group)
        everything, counted = by_group[:, 0, 2].sum(), by_group[self._counted].sum(0)
        if self._scope != "group" and self._peers.group is not None:
            both = self._peers.add_up(torch.stack([everything.expand_as(counted), counted]))
            everything, counted = both[0, 0, 0], both[1]
        counted = _norm(counted)
        if self._scope == "global":
            clipping = counted[1].expand(len(squares))
        elif self._scope == "group":
            clipping = _norm(by_group[:, 1])[self._groups]
        else:
            clipping = _norm(squares[:, 1])
        return Norms(everything.isfinite(), counted[0], clipping)


def _norm(squares: Tensor) -> Tensor:
    plain, shifted_up, shifted_down = squares.sqrt().unbind(-1)
    norm = torch.where(plain < 2.0**-450, shifted_up / RANGE_SHIFT, plain)
    return torch.where(plain.isinf(), shifted_down * RANGE_SHIFT, norm)
