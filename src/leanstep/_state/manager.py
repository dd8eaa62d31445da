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
    """Whether a parameter should have an entry in the state.

    A trainable one should even without a gradient, since distributed checkpoints restore only the
    entries that exist.
    """
    is_used = param.requires_grad or param.grad is not None or bool(state.get(param))
    return is_used and not is_lazy(param)


class StateManager:
    """Makes and converts an optimizer's state. It holds none of the state's tensors."""

    def __init__(self) -> None:
        self.lent = LentState()
        self.counters: dict[torch.device, Tensor] = {}
        """An empty tensor for each device, whose version counter all state made here shares.

        Kernels write behind autograd's back, so a step must advance the counter of each tensor
        that it writes. With small tensors, a counter for each would take a sixth of the step.
        """
        self.half_dtypes: set[torch.dtype] = set()
        """The 16-bit dtypes that the optimizer's weights have had."""
        self.keys_by_class: dict[str, set[str]] = {}
        """The keys that each class of rule or observer has declared here.

        They tell which state to drop once a parameter no longer has that class.
        """

    def conform(self, info: ParamInfo, state: AllState, seed: int, copies: bool = False) -> None:
        """Give a parameter state in its layout and on its device, keeping what it has.

        `copies` says that a wrapper fills the state with copies from checkpoints. It does not rely
        on those tensors afterwards, so they are replaced without a check.
        """
        old = self.current(info, state)
        held = state.get(info.param, {})
        if old and info.sharding is not None:
            _check_sharded_state(info, old)
        supplied = self._supplied(held, held.keys() & declared_keys(info.layout))
        new = conformed(info, old, seed, share=True)
        for key in held.keys() & info.layout.slots:
            # Our own tensors follow the weight's order in memory. Those that a user has supplied
            # stay as they are, and take the slower route.
            is_ours = new[key] is held[key] and key not in supplied and not new[key].is_meta
            if is_ours and not real_view(new[key], info.order).is_contiguous():
                new[key] = copy_of(info, info.layout.slots[key], new[key])
        made = [key for key in info.layout.slots if new[key] is not old.get(key)]
        dropped = old.keys() - new.keys()
        added = new.keys() - old.keys()
        replaced = [key for key in held if key in made or key in dropped]
        recoded = {key for key in replaced if scale_key(key) in added}
        del old  # `_check_replaced` would take its references for the user's
        if not copies:
            for key in replaced:
                _check_replaced(info, held, key, new.get(key), key in supplied, key in recoded)
        self.adopt(info, new, made)
        replace_entry(state, info.param, new)
        apply_accum_dtype([info.param], info.config.accum_dtype)

    def current(self, info: ParamInfo, state: AllState) -> Entry:
        """A parameter's entry, without what a change of its weight or rule has made meaningless."""
        entry: Entry | None = state.get(info.param)
        if not entry:
            return {}
        keys = declared_keys(info.layout)
        entry = as_floats(as_live(entry, is_live=True), keys)

        # Drop the state of rules and observers that the parameter no longer has.
        active_classes = self._note_classes(info)
        for name, class_keys in self.keys_by_class.items():
            if name not in active_classes and (class_keys - keys) & entry.keys():
                entry = _without(entry, class_keys)

        # Blank state that does not fit holds nothing that is worth converting.
        moments = {key: value for key, value in entry.items() if key in keys or key == STEP}
        if not _fits(info, entry) and is_blank(moments):
            entry = _without(entry, keys)

        for key in self._values_beside_scales(info, entry):
            del entry[scale_key(key)]

        # Drop master bits that fit the weight no more. If it was widened, note what it was before.
        residual = entry.get(RESIDUAL_KEYS[0])
        if isinstance(residual, Tensor):
            is_scaled = any(scale_key(key) in entry for key in keys)
            if not is_scaled and (residual.is_meta or real_shape(residual) != info.state_shape):
                return _without(entry, (*RESIDUAL_KEYS, MASTER_DTYPE))
            if info.layout.weight.dtype not in HALVES and self.half_dtypes:
                marker = torch.zeros((), dtype=self._half_dtype(info), device="cpu")
                entry.setdefault(MASTER_DTYPE, marker)
        return entry

    def _note_classes(self, info: ParamInfo) -> list[str]:
        """Record the keys of the parameter's rule and observer, and return their classes' names."""
        states_by_class = {rule_name(info.rule): declared(info.rule)}
        observer = info.config.observer
        if observer:
            states_by_class[type(observer).__qualname__] = observer.state
        for name, states in states_by_class.items():
            self.keys_by_class.setdefault(name, set()).update(*map(keys_of, states))
        return list(states_by_class)

    def _values_beside_scales(self, info: ParamInfo, entry: Entry) -> list[str]:
        """The moments whose codes a user has replaced by floats, leaving our scales in place."""
        floats = []
        for moment, _ in info.layout.state.codecs:
            value = entry.get(moment.key)
            is_plain_float = type(value) is Tensor and value.is_floating_point()
            if is_plain_float and isinstance(entry.get(scale_key(moment.key)), Tensor):
                floats.append(moment.key)
        # If the scale is not ours either, the floats are codes that were cast together with it.
        cast_scales = self._supplied(entry, [scale_key(key) for key in floats])
        found = [key for key in floats if scale_key(key) not in cast_scales or is_zero(entry[key])]
        if not found:  # return early, since what follows reads a whole moment through a copy
            return []
        # A first moment in integers means nothing without the second that it was stored beside.
        needed = set()
        for moment in info.rule.moments:
            first = entry.get(moment.key)
            is_integer = isinstance(first, Tensor) and not first.is_floating_point()
            if moment.scaled_by and is_integer and not is_zero(first):
                needed.add(moment.scaled_by.key)
        return [key for key in found if key not in needed]

    def note_dtype(self, param: Tensor) -> None:
        """Remember a 16-bit dtype, so that master bits can be read after the weight is widened."""
        dtype = param.dtype.to_real()
        if dtype in HALVES:
            self.half_dtypes.add(dtype)

    def _half_dtype(self, info: ParamInfo) -> torch.dtype:
        """The dtype that a weight had before it was widened.

        If the model had both bfloat16 and float16, the weight's values tell.
        """
        if len(self.half_dtypes) == 1:
            return next(iter(self.half_dtypes))
        weight = real_view(info.local)
        return torch.bfloat16 if (weight.bfloat16() == weight).all() else torch.float16

    def like(self, info: ParamInfo, model: Entry, values: Mapping[str, Any]) -> Entry:
        """A new entry like `model`, which is the entry of a parameter of the same kind.

        Its tensors are filled from `values`, and are blank where that has nothing.
        """
        entry = {key: torch.empty_like(tensor) for key, tensor in model.items()}
        for key, tensor in entry.items():
            value = values.get(key, info.index if key == ROUNDING_ID else 0)
            if isinstance(value, Tensor):
                with_huge_pages(tensor).copy_(value.view(()) if not tensor.dim() else value)
            else:
                with_huge_pages(tensor).fill_(value)
        self._alias(entry, [key for key in entry if key not in (STEP, ROUNDING_ID)])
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
        """Adopt an entry, in place, of an optimizer that was copied or unpickled."""
        replace_entry(
            {info.param: entry},
            info.param,
            as_floats(as_live(entry, is_live=True), declared_keys(info.layout)),
        )
        keys = entry.keys() & {*declared_keys(info.layout), *RESIDUAL_KEYS}
        held = [key for key in keys if type(entry[key]) in (Tensor, Codes)]
        self.adopt(info, entry, [key for key in held if not entry[key].is_inference()])

    def others(self, tensors: list[Tensor]) -> list[int]:
        """The places of the tensors that were not made here, and so have their own counters.

        It advances the shared counters, and sees which versions stay the same.
        """
        before = versions(tensors)
        torch.autograd.graph.increment_version(list(self.counters.values()))
        return list(compress(range(len(tensors)), map(eq, before, versions(tensors))))

    def _supplied(self, entry: Entry, keys: Collection[str]) -> set[str]:
        """Those of `keys` under which the entry holds a tensor that was not made here."""
        held = [key for key in keys if isinstance(entry.get(key), Tensor)]
        if not held:
            return set()
        return {held[place] for place in self.others([entry[key] for key in held])}


def _without(entry: Entry, keys: Collection[str]) -> Entry:
    return {key: value for key, value in entry.items() if key not in keys}


def replace_entry(state: AllState, param: Tensor, new: Entry) -> None:
    entry = state.setdefault(param, {})  # the same dict, since users may hold it
    entry.update(new)
    for key in entry.keys() - new.keys():
        del entry[key]


def _check_replaced(
    info: ParamInfo, entry: Entry, key: str, new: Tensor | None, is_supplied: bool, is_recoded: bool
) -> None:
    """Refuse to replace a state tensor that other code relies on, since steps would not reach it.

    A tensor that the user has supplied and no longer holds gets a warning if its format changes.
    """
    # No variable may hold `entry[key]`, or `_is_held_elsewhere` would find that reference.
    if not isinstance(entry[key], Tensor) or entry[key].is_meta or not entry[key].numel():
        return
    old_dtype = entry[key].dtype
    is_shared = entry[key].is_cpu and entry[key].is_shared()
    if is_shared or (is_supplied and _is_held_elsewhere(entry, key)):
        raise ValueError(
            f"state {key!r} of {info.name} is {old_dtype} on {entry[key].device}, and "
            f"{'in shared memory' if is_shared else 'held outside the optimizer too'}. It would "
            "stand still, since the group's options need it in another format or place. Choose "
            "`moments` that fit it, or put in a clone"
        )
    if is_supplied and (is_recoded or new is None or new.dtype != old_dtype):
        warnings.warn(
            f"{key!r} was put into optimizer.state as {old_dtype}, and is replaced by a copy in "
            "the format that `moments` asks for",
            stacklevel=3,
        )


def _is_held_elsewhere(entry: Entry, key: str) -> bool:
    """Whether code outside the optimizer still refers to this tensor's storage.

    To find out, the entry lets go of the tensor and takes a clone. If the storage outlives that,
    the entry gets it back.
    """
    weak_tensor = weakref.ref(entry[key])
    weak_storage = weakref.ref(entry[key].untyped_storage())
    geometry = entry[key].storage_offset(), entry[key].shape, entry[key].stride()
    entry[key] = entry[key].clone()
    storage = weak_storage()
    if storage is None:
        return False
    original = weak_tensor()
    entry[key] = entry[key].set_(storage, *geometry) if original is None else original
    return True


def _fits(info: ParamInfo, entry: Entry) -> bool:
    """Whether the entry has the layout's tensors, on whichever real device."""
    for key, slot in info.layout.state.slots.items():
        tensor = entry.get(key)
        if not isinstance(tensor, Tensor) or real_shape(tensor) != slot.shape(info.state_shape):
            return False
        if tensor.dtype.to_real() != slot.dtype or tensor.is_meta != info.param.is_meta:
            return False
    count = entry.get(STEP)
    return not (isinstance(count, Tensor) and count.is_meta)


def _check_sharded_state(info: ParamInfo, entry: Entry) -> None:
    """Refuse sharded state that only loading can convert.

    Such a conversion takes collectives, and this rank may be the only one that gets here.
    """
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
    """Remove the blank entries of tensors that are not among `params`.

    Wrappers swap the parameters in the groups, and the old ones must not live on as keys.
    """
    known = {*map(id, params)}
    for key in [key for key in state if isinstance(key, Tensor) and id(key) not in known]:
        if isinstance(state[key], dict) and is_blank(state[key]):
            del state[key]


def drop_newest(state: AllState, count: int) -> None:
    """Keep only the first `count` entries, so that a refused step leaves no state behind."""
    for param in list(state)[count:]:
        del state[param]
