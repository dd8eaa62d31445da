"""Makes the entries of `optimizer.state` fit their parameters, whatever was done to either."""

import warnings
import weakref
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import eq
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._backends.tensors import real_shape, real_view
from leanstep._compat import CAN_GUARD_CODES, versions
from leanstep._distributed.sharding import is_dtensor
from leanstep._formats.floats import HALVES
from leanstep._formats.layout import scale_key
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.weights import MASTER_DTYPE, RESIDUAL_KEYS
from leanstep._ir.rule import Rule
from leanstep._state.allocate import copy_of, zeroed
from leanstep._state.blank import LentState, is_blank, is_zero
from leanstep._state.codes import Codes
from leanstep._state.convert import State, conformed, managed_keys, moment_keys
from leanstep._state.params import STEP, ParamInfo, apply_accum_dtype, possible_moments

AllState = MutableMapping[Tensor, Any]


def needs_state(param: Tensor, state: AllState) -> bool:
    """A gradient is not needed: distributed checkpoints restore only the entries that exist."""
    is_used = param.requires_grad or param.grad is not None or bool(state.get(param))
    return is_used and not is_lazy(param)


class StateManager:
    """What an optimizer knows of its state beyond the tensors, of which it holds none."""

    def __init__(self) -> None:
        self.lent = LentState()
        self.counters: dict[torch.device, Tensor] = {}
        """They share their version counter with all the state that was made here.

        Kernels write behind autograd's back, so a step must advance the counter of each tensor
        that it writes. With small tensors, one for each would take a sixth of the step.
        """
        self.half_dtypes: set[torch.dtype] = set()

    def conform(self, info: ParamInfo, state: AllState, seed: int) -> None:
        """Give a parameter state in its layout and on its device, keeping what it has."""
        old = self.current(info, state)
        if old and info.sharding is not None:
            _check_sharded_state(info, old)
        held = state.get(info.param, {})
        given = self._supplied(held, info.layout.slots)
        new = conformed(info, old, seed, share=True)
        for key in held.keys() & info.layout.slots:
            # Ours follow the weight's order in memory. A user's stay, and take the slower route.
            is_ours = new[key] is held[key] and key not in given and not new[key].is_meta
            if is_ours and not real_view(new[key], info.order).is_contiguous():
                new[key] = copy_of(info, info.layout.slots[key], new[key])
            elif key in given and _is_recoded(key, held, old, new):
                warnings.warn(
                    f"{key!r} was put into optimizer.state as {held[key].dtype}, and is replaced "
                    f"by a copy in {new[key].dtype}, which the group's `moments` asks for",
                    stacklevel=2,
                )
        self.adopt(info, new, [key for key in info.layout.slots if new[key] is not old.get(key)])
        replace_entry(state, info.param, new)
        apply_accum_dtype([info.param], info.config.accum_dtype)

    def current(self, info: ParamInfo, state: AllState) -> State:
        """A parameter's entry, less what has lost its meaning since the weight was changed."""
        entry, rule = dict(state.get(info.param, {})), info.config.rule
        if not entry:
            return entry
        moments = {key: entry[key] for key in (STEP, *moment_keys(rule)) if key in entry}
        if not _fits(info, entry) and is_blank(moments):
            entry = {key: x for key, x in entry.items() if key not in moments or key == STEP}
        for key in self._values_beside_scales(rule, entry):
            del entry[scale_key(key)]
        residual = entry.get(RESIDUAL_KEYS[0])
        if isinstance(residual, Tensor):
            is_scaled = any(scale_key(moment.key) in entry for moment in possible_moments(rule))
            if not is_scaled and (residual.is_meta or real_shape(residual) != info.state_shape):
                return {k: v for k, v in entry.items() if k not in (*RESIDUAL_KEYS, MASTER_DTYPE)}
            if info.layout.weight.dtype not in HALVES and self.half_dtypes:
                entry.setdefault(
                    MASTER_DTYPE, torch.zeros((), dtype=self._half_dtype(info), device="cpu")
                )
        return entry

    def _values_beside_scales(self, rule: Rule, entry: State) -> list[str]:
        """The moments whose codes a user has replaced by floats, leaving our scales in place."""
        floats = [
            moment.key
            for moment in possible_moments(rule)
            if type(value := entry.get(moment.key)) is Tensor
            and value.is_floating_point()
            and isinstance(entry.get(scale_key(moment.key)), Tensor)
            and (CAN_GUARD_CODES or value.dtype != torch.float16)
        ]
        cast = self._supplied(entry, [scale_key(key) for key in floats])
        found = [key for key in floats if scale_key(key) not in cast or is_zero(entry[key])]
        if not found:  # what follows reads a whole moment, through a copy of it
            return []
        # A first moment in integers means nothing without the second that it was stored beside.
        needed = {
            moment.scaled_by.key
            for moment in rule.moments
            if moment.scaled_by
            and isinstance(first := entry.get(moment.key), Tensor)
            and not (first.is_floating_point() or is_zero(first))
        }
        return [key for key in found if key not in needed]

    def note_dtype(self, param: Tensor) -> None:
        """So that master bits can still be read once the weight has been widened."""
        if (dtype := param.dtype.to_real()) in HALVES:
            self.half_dtypes.add(dtype)

    def _half_dtype(self, info: ParamInfo) -> torch.dtype:
        """What a weight was before it was widened. In a model with both, its values tell."""
        if len(self.half_dtypes) == 1:
            return next(iter(self.half_dtypes))
        weight = real_view(info.local)
        return torch.bfloat16 if (weight.bfloat16() == weight).all() else torch.float16

    def blank_like(self, info: ParamInfo, model: State) -> State:
        """What `conform` makes from nothing, for a parameter like the one that got `model`."""
        entry = {key: zeroed(torch.empty_like(tensor)) for key, tensor in model.items()}
        if ROUNDING_ID in entry:
            entry[ROUNDING_ID].fill_(info.number)
        self.adopt(info, entry, entry.keys() - {STEP, ROUNDING_ID})
        apply_accum_dtype([info.param], info.config.accum_dtype)
        return entry

    def adopt(self, info: ParamInfo, entry: State, keys: Collection[str]) -> None:
        """Replace new tensors by aliases that share the version counter, and guard their codes."""
        self.note_dtype(info.param)
        for key in keys:
            tensor = entry[key]
            if tensor.device not in self.counters:
                self.counters[tensor.device] = tensor.new_empty(0)
            alias = self.counters[tensor.device].detach()
            entry[key] = (
                alias.as_subclass(Codes) if scale_key(key) in entry and CAN_GUARD_CODES else alias
            )
            entry[key].data = tensor  # takes the memory, and keeps the counter
        for moment, codec in info.layout.moments.codecs:
            if CAN_GUARD_CODES and scale_key(moment.key) in entry and moment.key in entry:
                if not isinstance(codes := entry[moment.key], Codes):
                    codes = entry[moment.key] = codes.as_subclass(Codes)
                codes.is_packed = codec.storage.bits < 8
        for moment in info.config.rule.moments:
            second = moment.scaled_by and entry.get(moment.scaled_by.key)
            if (
                isinstance(second, Codes)
                and isinstance(first := entry.get(moment.key), Codes)
                and not first.is_floating_point()
            ):
                second.dependent = weakref.ref(first)

    def adopt_copy(self, info: ParamInfo, entry: State) -> None:
        """For the state of an optimizer that was copied or unpickled."""
        keys = entry.keys() & managed_keys(info.config.rule) - {STEP, ROUNDING_ID, MASTER_DTYPE}
        held = [
            key
            for key in keys
            if type(entry[key]) in (Tensor, Codes) and not entry[key].is_inference()
        ]
        if held:
            self.adopt(info, entry, held)

    def others(self, tensors: list[Tensor]) -> list[int]:
        """The places of those that were not made here, and so have counters of their own."""
        before = versions(tensors)
        torch.autograd.graph.increment_version(list(self.counters.values()))
        return list(compress(range(len(tensors)), map(eq, before, versions(tensors))))

    def _supplied(self, entry: State, keys: Collection[str]) -> set[str]:
        held = [key for key in keys if isinstance(entry.get(key), Tensor)]
        return (
            {held[place] for place in self.others([entry[key] for key in held])} if held else set()
        )


def replace_entry(state: AllState, param: Tensor, new: State) -> None:
    entry = state.setdefault(param, {})  # the same dict, since users may hold it
    entry.update(new)
    for key in entry.keys() - new.keys():
        del entry[key]


def _is_recoded(key: str, held: State, kept: State, new: State) -> bool:
    gained_scale = scale_key(key) in new and scale_key(key) not in kept
    return bool(new[key].dtype != held[key].dtype or gained_scale)


def _fits(info: ParamInfo, entry: State) -> bool:
    """Whether the entry has the layout's tensors, on whichever real device."""
    return all(
        isinstance(x := entry.get(key), Tensor)
        and (real_shape(x), x.dtype.to_real()) == (slot.shape(info.state_shape), slot.dtype)
        and x.is_meta == info.param.is_meta
        for key, slot in info.layout.moments.slots.items()
    ) and not (isinstance(count := entry.get(STEP), Tensor) and count.is_meta)


def _check_sharded_state(info: ParamInfo, entry: State) -> None:
    """Refuse what only loading can convert: that takes collectives, and a rank may be alone."""
    held = [moment.key for moment in possible_moments(info.config.rule) if moment.key in entry]
    was_blocked = any(scale_key(key) in entry for key in held)
    if held and info.is_cut_vector and was_blocked != info.layout.blocked:
        raise ValueError(
            f"sharded {info.name} cannot change between scaled and unscaled moments in place; "
            "use decoded_state(), or load the state dict into an optimizer with the new format"
        )
    if info.factors_span_ranks and any(
        m.second and m.key in entry for m in info.config.rule.moments
    ):
        raise ValueError(
            f"sharded {info.name} cannot be factored in place; load the state dict into an "
            "optimizer with the new format"
        )
    if any(is_dtensor(entry.get(key)) for key in managed_keys(info.config.rule)):
        raise ValueError(
            f"the state of {info.name} holds DTensors, but must hold local tensors; put saved "
            "state back with load_state_dict()"
        )


def drop_blank_orphans(state: AllState, params: Sequence[Tensor]) -> None:
    """Wrappers swap the parameters in the groups, and the old ones must not live on as keys."""
    known = {*map(id, params)}
    for key in [key for key in state if isinstance(key, Tensor) and id(key) not in known]:
        if isinstance(state[key], dict) and is_blank(state[key]):
            del state[key]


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
