"""Makes the entries of `optimizer.state` fit their parameters, whatever was done to either."""

import warnings
import weakref
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from itertools import compress
from operator import eq
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._distributed.sharding import is_dtensor
from leanstep._formats.floats import HALVES
from leanstep._formats.layout import keys_of, scale_key
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.versions import as_live
from leanstep._formats.weights import MASTER_DTYPE, RESIDUAL_KEYS
from leanstep._ir.rule import declared, rule_name
from leanstep._state.allocate import copy_of, with_huge_pages
from leanstep._state.bits import as_floats
from leanstep._state.blank import LentState, is_blank, is_zero
from leanstep._state.codes import Codes, guard_codes
from leanstep._state.convert import conformed
from leanstep._state.params import STEP, ParamInfo, apply_accum_dtype, declared_keys
from leanstep._state.recode import Entry
from leanstep._torch.private import versions
from leanstep._torch.tensors import real_shape, real_view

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
        self.keys_by_class: dict[str, set[str]] = {}
        """What each class of rule or observer has declared here, so that none is left behind."""

    def conform(self, info: ParamInfo, state: AllState, seed: int, copies: bool = False) -> None:
        """Give a parameter state in its layout and on its device, keeping what it has.

        With `copies`, a wrapper fills the state from checkpoints, and lends no tensor to it.
        """
        old, held = self.current(info, state), state.get(info.param, {})
        if old and info.sharding is not None:
            _check_sharded_state(info, old)
        given = self._supplied(held, held.keys() & declared_keys(info.layout))
        new = conformed(info, old, seed, share=True)
        for key in held.keys() & info.layout.slots:
            # Ours follow the weight's order in memory. A user's stay, and take the slower route.
            is_ours = new[key] is held[key] and key not in given and not new[key].is_meta
            if is_ours and not real_view(new[key], info.order).is_contiguous():
                new[key] = copy_of(info, info.layout.slots[key], new[key])
        made = [key for key in info.layout.slots if new[key] is not old.get(key)]
        replaced = [key for key in held if key in made or key in old.keys() - new.keys()]
        recoded = {key for key in replaced if scale_key(key) in new.keys() - old.keys()}
        del old
        for key in () if copies else replaced:
            _check_replaced(info, held, key, new.get(key), key in given, key in recoded)
        self.adopt(info, new, made)
        replace_entry(state, info.param, new)
        apply_accum_dtype([info.param], info.config.accum_dtype)

    def current(self, info: ParamInfo, state: AllState) -> Entry:
        """A parameter's entry, less what has lost its meaning since its weight or rule changed."""
        if not (entry := state.get(info.param)):
            return {}
        own = declared_keys(info.layout)
        entry = as_floats(as_live(entry, is_live=True), own)
        active = self._note_classes(info)
        for keys in (keys for name, keys in self.keys_by_class.items() if name not in active):
            if (keys - own) & entry.keys():
                entry = {key: x for key, x in entry.items() if key not in keys}
        moments = {key: x for key, x in entry.items() if key in own or key == STEP}
        if not _fits(info, entry) and is_blank(moments):
            entry = {key: x for key, x in entry.items() if key not in own}
        for key in self._values_beside_scales(info, entry):
            del entry[scale_key(key)]
        residual = entry.get(RESIDUAL_KEYS[0])
        if isinstance(residual, Tensor):
            is_scaled = any(scale_key(key) in entry for key in own)
            if not is_scaled and (residual.is_meta or real_shape(residual) != info.state_shape):
                return {k: v for k, v in entry.items() if k not in (*RESIDUAL_KEYS, MASTER_DTYPE)}
            if info.layout.weight.dtype not in HALVES and self.half_dtypes:
                entry.setdefault(
                    MASTER_DTYPE, torch.zeros((), dtype=self._half_dtype(info), device="cpu")
                )
        return entry

    def _note_classes(self, info: ParamInfo) -> list[str]:
        observer = info.config.observer
        owners = {rule_name(info.rule): declared(info.rule)}
        owners |= {type(observer).__qualname__: observer.state} if observer else {}
        for name, states in owners.items():
            self.keys_by_class.setdefault(name, set()).update(*map(keys_of, states))
        return list(owners)

    def _values_beside_scales(self, info: ParamInfo, entry: Entry) -> list[str]:
        """The moments whose codes a user has replaced by floats, leaving our scales in place."""
        floats = [
            moment.key
            for moment, _ in info.layout.state.codecs
            if type(value := entry.get(moment.key)) is Tensor
            and value.is_floating_point()
            and isinstance(entry.get(scale_key(moment.key)), Tensor)
        ]
        cast = self._supplied(entry, [scale_key(key) for key in floats])
        found = [key for key in floats if scale_key(key) not in cast or is_zero(entry[key])]
        if not found:  # what follows reads a whole moment, through a copy of it
            return []
        # A first moment in integers means nothing without the second that it was stored beside.
        needed = {
            moment.scaled_by.key
            for moment in info.rule.moments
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

    def like(self, info: ParamInfo, model: Entry, values: Mapping[str, Any]) -> Entry:
        """New state like that of a parameter of the same kind, with `values` or else blank."""
        entry = {key: torch.empty_like(tensor) for key, tensor in model.items()}
        for key, tensor in entry.items():
            value = values.get(key, info.index if key == ROUNDING_ID else 0)
            if isinstance(value, Tensor):
                with_huge_pages(tensor).copy_(value.view(()) if not tensor.dim() else value)
            else:
                with_huge_pages(tensor).fill_(value)
        self._alias(entry, [key for key, tensor in entry.items() if key not in (STEP, ROUNDING_ID)])
        if any(isinstance(tensor, Codes) for tensor in model.values()):
            guard_codes(entry, info.layout.state)
        apply_accum_dtype([info.param], info.config.accum_dtype)
        return entry

    def adopt(self, info: ParamInfo, entry: Entry, keys: Collection[str]) -> None:
        """Replace new tensors by aliases that share the version counter, and guard their codes."""
        self.note_dtype(info.param)
        self._note_classes(info)
        self._alias(entry, keys)
        if info.layout.state.blocked:
            guard_codes(entry, info.layout.state)

    def _alias(self, entry: Entry, keys: Collection[str]) -> None:
        for key in keys:
            tensor = entry[key]
            if tensor.device not in self.counters:
                self.counters[tensor.device] = tensor.new_empty(0)
            alias = self.counters[tensor.device].detach()
            entry[key] = alias.as_subclass(Codes) if scale_key(key) in entry else alias
            entry[key].data = tensor  # takes the memory, and keeps the counter

    def adopt_copy(self, info: ParamInfo, entry: Entry) -> None:
        """For the state of an optimizer that was copied or unpickled."""
        replace_entry(
            {info.param: entry},
            info.param,
            as_floats(as_live(entry, is_live=True), declared_keys(info.layout)),
        )
        keys = entry.keys() & {*declared_keys(info.layout), *RESIDUAL_KEYS}
        held = [key for key in keys if type(entry[key]) in (Tensor, Codes)]
        self.adopt(info, entry, [key for key in held if not entry[key].is_inference()])

    def others(self, tensors: list[Tensor]) -> list[int]:
        """The places of those that were not made here, and so have counters of their own."""
        before = versions(tensors)
        torch.autograd.graph.increment_version(list(self.counters.values()))
        return list(compress(range(len(tensors)), map(eq, before, versions(tensors))))

    def _supplied(self, entry: Entry, keys: Collection[str]) -> set[str]:
        held = [key for key in keys if isinstance(entry.get(key), Tensor)]
        return (
            {held[place] for place in self.others([entry[key] for key in held])} if held else set()
        )


def replace_entry(state: AllState, param: Tensor, new: Entry) -> None:
    entry = state.setdefault(param, {})  # the same dict, since users may hold it
    entry.update(new)
    for key in entry.keys() - new.keys():
        del entry[key]


def _check_replaced(
    info: ParamInfo, entry: Entry, key: str, new: Tensor | None, is_supplied: bool, is_recoded: bool
) -> None:
    """Steps will not reach a tensor that is replaced, so nobody may be relying on it."""
    if not isinstance(entry[key], Tensor) or entry[key].is_meta or not entry[key].numel():
        return
    had, is_shared = entry[key].dtype, entry[key].is_cpu and entry[key].is_shared()
    if is_shared or (is_supplied and _is_held_elsewhere(entry, key)):
        raise ValueError(
            f"state {key!r} of {info.name} is {had} on {entry[key].device}, and "
            f"{'in shared memory' if is_shared else 'held outside the optimizer too'}. It would "
            "stand still, since the group's options need it in another format or place. Choose "
            "`moments` that fit it, or put in a clone"
        )
    if is_supplied and (is_recoded or new is None or new.dtype != had):
        message = f"{key!r} was put into optimizer.state as {had}, and is replaced by a copy"
        warnings.warn(f"{message} in the format that `moments` asks for", stacklevel=3)


def _is_held_elsewhere(entry: Entry, key: str) -> bool:
    """Lets go of a tensor, and takes it back if its memory lives on."""
    tensor, storage = weakref.ref(entry[key]), weakref.ref(entry[key].untyped_storage())
    place = entry[key].storage_offset(), entry[key].shape, entry[key].stride()
    entry[key] = entry[key].clone()
    if (alive := storage()) is not None:
        entry[key] = entry[key].set_(alive, *place) if tensor() is None else tensor()
    return alive is not None


def _fits(info: ParamInfo, entry: Entry) -> bool:
    """Whether the entry has the layout's tensors, on whichever real device."""
    return all(
        isinstance(x := entry.get(key), Tensor)
        and (real_shape(x), x.dtype.to_real()) == (slot.shape(info.state_shape), slot.dtype)
        and x.is_meta == info.param.is_meta
        for key, slot in info.layout.state.slots.items()
    ) and not (isinstance(count := entry.get(STEP), Tensor) and count.is_meta)


def _check_sharded_state(info: ParamInfo, entry: Entry) -> None:
    """Refuse what only loading can convert: that takes collectives, and a rank may be alone."""
    held = [state.key for state, _ in info.layout.state.codecs if state.key in entry]
    was_blocked = any(scale_key(key) in entry for key in held)
    if held and info.is_cut_vector and was_blocked != info.layout.state.blocked:
        raise ValueError(
            f"sharded {info.name} cannot change between scaled and unscaled moments in place; "
            "use decoded_state(), or load the state dict into an optimizer with the new format"
        )
    for state, codec in info.layout.state.estimates.items():
        if info.estimates_span_ranks and state.key in entry:
            raise ValueError(
                f"sharded {info.name} cannot be {codec.name} in place; load the state dict into "
                "an optimizer with the new format"
            )
    if any(is_dtensor(entry.get(key)) for key in info.managed_keys):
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


def drop_newest(state: AllState, count: int) -> None:
    """Keep `count` entries, so that a refused step leaves no state behind."""
    for param in list(state)[count:]:
        del state[param]
