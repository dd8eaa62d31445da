"""Blank state is the state of a parameter that has taken no step.

It holds no information, so it may be replaced by other tensors, of any shape and on any device.
"""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._formats.noise import ROUNDING_ID
from leanstep._state.params import STEP, ParamInfo
from leanstep._torch.private import replace_local
from leanstep._torch.tensors import why_unreadable
from leanstep._torch.zeros import untouched_zeros


def is_blank(entry: Mapping[str, Any]) -> bool:
    """Whether dropping the entry would lose nothing. This waits for the device."""
    values = (value for key, value in entry.items() if key not in (STEP, ROUNDING_ID))
    return is_zero(entry.get(STEP)) and all(map(is_zero, values))


def is_zero(value: object) -> bool:
    """Whether a value is known to be zero throughout. None and meta tensors count as zero."""
    if not isinstance(value, Tensor):
        return value is None or (isinstance(value, int | float) and value == 0)
    if value.is_meta:
        return True
    if value.is_sparse:
        return False
    local = local_part(value)
    return not why_unreadable(local) and not (local.any() if local.dim() else local)


class LentState:
    """Keeps a state dict from before the first step blank, although it shares the live memory.

    torch's optimizers would give an empty state dict at that point. Ours has tensors, for
    distributed checkpoints to fill.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[dict[str, weakref.ref[Tensor]], frozenset[str]]] = []
        """For each lent entry: its aliases by key, and the keys that the optimizer manages."""

    def lend(self, info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
        """`entry` for a state dict. If it has taken no step, aliases replace its tensors."""
        if not is_zero(entry.get(STEP, 1)):
            return entry
        lent, refs = dict(entry), {}
        for key, value in entry.items():
            if isinstance(value, Tensor):
                alias = local_part(value).detach()
                refs[key] = weakref.ref(alias)
                lent[key] = replace_local(value, alias) if is_dtensor(value) else alias
        self._entries.append((refs, info.managed_keys))
        return lent

    def recall(self) -> None:
        """Give separate memory to the aliases of each lent entry that nobody has filled.

        Call this before live state is written.
        """
        while self._entries:
            refs, managed_keys = self._entries.pop()
            aliases = {}
            for key, ref in refs.items():
                alias = ref()
                if alias is not None:
                    aliases[key] = alias
            if is_blank({key: aliases[key] for key in managed_keys & aliases.keys()}):
                for alias in aliases.values():
                    if alias.numel() > 1 and not alias.is_meta and is_zero(alias):
                        alias.data = untouched_zeros(alias.shape, alias.dtype)
                    else:
                        alias.data = alias.clone()
