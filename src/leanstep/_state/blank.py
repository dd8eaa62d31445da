"""Blank state: that of a parameter that has taken no step. It binds no shape, device or tensor."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from leanstep._backends.tensors import why_unreadable
from leanstep._distributed.sharding import local_part
from leanstep._formats.noise import ROUNDING_ID
from leanstep._state.params import STEP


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
        self._entries: list[dict[str, weakref.ref[Tensor]]] = []

    def lend(self, entry: dict[str, Any], keys: frozenset[str]) -> dict[str, Any]:
        """`entry`, with aliases under `keys` if it has taken no step."""
        if not is_zero(entry.get(STEP, 1)):
            return entry
        aliases = {key: entry[key].detach() for key in keys & entry.keys()}
        self._entries.append({key: weakref.ref(alias) for key, alias in aliases.items()})
        return entry | aliases

    def recall(self) -> None:
        """Before live state is written. Aliases that nobody has filled get zeros of their own."""
        while self._entries:
            aliases = {
                key: x for key, ref in self._entries.pop().items() if (x := ref()) is not None
            }
            if is_blank(aliases):
                for key, alias in aliases.items():
                    alias.data = (
                        alias.clone()
                        if key == ROUNDING_ID
                        else alias.new_zeros(()).expand(alias.shape)
                    )
