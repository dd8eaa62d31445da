"""Makes the entries of `optimizer.state` fit their parameters, whatever was done to either."""

from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._distributed.sharding import is_dtensor
from leanstep._formats.layout import scale_key
from leanstep._formats.noise import ROUNDING_ID
from leanstep._state.allocate import zeroed
from leanstep._state.convert import State, conformed
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.versions import SharedVersion

AllState = MutableMapping[Tensor, Any]


def needs_state(param: Tensor, state: AllState) -> bool:
    """A gradient is not needed: distributed checkpoints restore only the entries that exist."""
    is_used = param.requires_grad or param.grad is not None or bool(state.get(param))
    return is_used and not is_lazy(param)


def conform_entry(
    info: ParamInfo, state: AllState, seed: int, version: SharedVersion | None = None
) -> None:
    """Give a parameter state in its layout and on its device, keeping what it has."""
    old = _unless_meta(info, state.get(info.param, {}))
    if old and info.sharding is not None:
        _check_sharded_state(info, old)
    new = conformed(info, old, seed, share=True)
    if version:
        version.adopt(new, [key for key in info.layout.slots if new[key] is not old.get(key)])
    entry = state.setdefault(info.param, {})  # the same dict, since users may hold it
    entry.clear()
    entry.update(new)
    apply_accum_dtype([info.param], info.config.accum_dtype)


def blank_like(model: State, number: int, version: SharedVersion) -> State:
    """What `conform_entry` makes from nothing, for a parameter like the one that got `model`."""
    entry = {key: zeroed(torch.empty_like(tensor)) for key, tensor in model.items()}
    if ROUNDING_ID in entry:
        entry[ROUNDING_ID].fill_(number)
    version.adopt(entry, entry.keys() - {STEP, ROUNDING_ID})
    return entry


def _check_sharded_state(info: ParamInfo, entry: dict[str, Any]) -> None:
    """Refuse what only loading can convert: that takes collectives, and a rank may be alone."""
    if any(map(is_dtensor, entry.values())):
        raise ValueError(
            f"the state of {info.name} holds DTensors, but must hold local tensors; put saved "
            "state back with load_state_dict()"
        )
    held = [moment.key for moment in info.config.rule.moments if moment.key in entry]
    was_blocked = any(scale_key(key) in entry for key in held)
    if held and info.is_cut_vector and was_blocked != info.layout.blocked:
        raise ValueError(
            f"sharded {info.name} cannot change between scaled and unscaled moments in place; "
            "load the state dict into an optimizer with the new format"
        )


def _unless_meta(info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
    """State made for a model that was still on the meta device holds nothing to keep."""
    held = [entry[key] for key in info.layout.slots if isinstance(entry.get(key), Tensor)]
    made_on_meta = held and all(tensor.is_meta for tensor in held)
    return {} if made_on_meta and not info.param.is_meta else entry


def apply_accum_dtype(params: Iterable[Tensor], dtype: torch.dtype | None) -> None:
    if dtype is None:
        return
    for param in params:
        if is_lazy(param) or not (
            param.is_leaf and (param.is_floating_point() or param.is_complex())
        ):
            continue
        wanted = torch.promote_types(dtype, torch.complex32) if param.is_complex() else dtype
        if param.grad_dtype != wanted:
            grad, param.grad = param.grad, None
            param.grad_dtype = wanted
            param.grad = None if grad is None else grad.to(wanted)


@contextmanager
def undoing_new_entries(state: AllState) -> Iterator[None]:
    """If the block fails, so that a refused step leaves no state behind."""
    count = len(state)
    try:
        yield
    except BaseException:
        for param in list(state)[count:]:
            del state[param]
        raise
