"""Blank state: that of a parameter that has taken no step. It binds no shape, device or tensor."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._distributed.sharding import local_part
from leanstep._formats.noise import ROUNDING_ID
from leanstep._state.params import STEP, ParamInfo
from leanstep._torch.tensors import why_unreadable


def is_blank(entry: Mapping[str, Any]) -> bool:
    """Whether dropping the entry loses nothing. It waits for the device."""
    values = (value for key, value in entry.items() if key not in (STEP, ROUNDING_ID))
    return is_zero(entry.get(STEP)) and all(map(is_zero, values))


def is_zero(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_meta or not (
            value.is_sparse or why_unreadable(local := local_part(value)) or local.any()
        )
    return value is None or (isinstance(value, int | float) and value == 0)


class LentState:
    """Keeps a state dict from before the first step blank, although it shares the live memory.

    torch's would be empty. Ours has tensors, for distributed checkpoints to fill.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[dict[str, weakref.ref[Tensor]], frozenset[str]]] = []

    def lend(self, info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
        """`entry`, with aliases if it has taken no step."""
        if not is_zero(entry.get(STEP, 1)):
            return entry
        aliases = {key: x.detach() for key, x in entry.items() if isinstance(x, Tensor)}
        refs = {key: weakref.ref(alias) for key, alias in aliases.items()}
        self._entries.append((refs, info.managed_keys))
        return entry | aliases

    def recall(self) -> None:
        """Before live state is written. Aliases that nobody has filled get memory of their own."""
        while self._entries:
            refs, keys = self._entries.pop()
            aliases = {key: x for key, ref in refs.items() if (x := ref()) is not None}
            if is_blank({key: aliases[key] for key in keys & aliases.keys()}):
                for alias in aliases.values():
                    is_large = alias.numel() > 1 and not alias.is_meta and is_zero(alias)
                    alias.data = _untouched_zeros(alias) if is_large else alias.clone()


def _untouched_zeros(like: Tensor) -> Tensor:
    """On the host, where the system gives numpy's zeros no memory until they are written."""
    return torch.from_numpy(np.zeros(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)
