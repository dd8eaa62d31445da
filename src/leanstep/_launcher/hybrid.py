"""The class of an optimizer that is leanstep's, but that a script takes for its own.

The original class stays where it is, and the instance that the script is constructing changes its
class. So it does not matter how the script has imported the original, and its signature, its
subclasses and ``isinstance`` are what they were.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial, wraps
from typing import Any, NoReturn

import torch

from leanstep._checkpoint.identity import CLASS_KEY
from leanstep._formats.versions import VERSION_KEY
from leanstep._launcher.errors import refusal
from leanstep._launcher.script_keys import ScriptKeys
from leanstep._launcher.trial.habits import Habits
from leanstep._launcher.trial.scratch import path_of
from leanstep._optimizer.registry import replacement_for
from leanstep._options.plain import is_same
from leanstep._step.settings import Group
from leanstep._torch.modes import untraced

_ENTRIES = (
    *("_take_step", "_step", "_settings", "_conformed", "_info", "_follow_options"),
    *("_step_supports_amp_scaling", "__repr__"),
)
"""The private ways into an optimizer: from `step`, gradient hooks, context managers and torch."""


class _Beneath(torch.optim.Optimizer):
    """Comes between leanstep's class and the original among the bases of a hybrid class.

    So `super()` in leanstep's class finds torch's base methods, and never those of the original.
    """

    __init__ = torch.optim.Optimizer.__init__
    __getstate__ = torch.optim.Optimizer.__getstate__
    __setstate__ = torch.optim.Optimizer.__setstate__
    __repr__ = torch.optim.Optimizer.__repr__
    add_param_group = torch.optim.Optimizer.add_param_group
    state_dict = torch.optim.Optimizer.state_dict
    zero_grad = torch.optim.Optimizer.zero_grad


def in_our_form(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method, so that it finds the groups in leanstep's form."""

    @wraps(method)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        keys = getattr(self, "_script_keys", None)
        if keys is None:  # it is still being constructed
            return method(self, *args, **kwargs)
        keys.enter(self)
        try:
            return method(self, *args, **kwargs)
        finally:
            keys.leave(self)

    return wrapper


def _entered_in_our_form(method: Callable[..., Any]) -> Callable[..., Any]:
    """`in_our_form` for a context manager. Its block is the script's, and has the script's form."""

    @contextlib.contextmanager
    @wraps(method)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        manager = method(self, *args, **kwargs)
        value = in_our_form(lambda _: manager.__enter__())(self)
        with contextlib.ExitStack() as stack:
            leave = in_our_form(lambda _, *exception: manager.__exit__(*exception))
            stack.push(partial(leave, self))
            yield value

    return wrapper


class Replacement:
    """What a hybrid class adds to leanstep's.

    The replacer sets the attributes, once the optimizer is constructed. They have no defaults here,
    since Lightning's wrapper derives from this class and must find them on the real optimizer.
    """

    _ours: type[Any]
    _original: type[Any]
    _script_keys: ScriptKeys
    _add_scripts_group: Callable[[Any, Group], None]
    _tried_attributes: dict[str, Any]
    _on_zero_grad: Callable[[], None]
    _on_new_step: Callable[[Any, object], None]
    param_groups: list[Group]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step" and hasattr(self, "_on_new_step"):
            self._on_new_step(self, value)
        tried = vars(self).get("_tried_attributes", ())
        if name in tried and not is_same(value, tried[name]):
            raise refusal(
                f"the script has changed the attribute {name!r} of its optimizer from "
                f"{tried[name]!r} to {value!r}. Its own optimizer reads that attribute, and "
                "leanstep's cannot follow it"
            )
        object.__setattr__(self, name, value)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if hasattr(self, "_on_zero_grad"):
            self._on_zero_grad()
        super().zero_grad(set_to_none)  # type: ignore[misc]

    def add_param_group(self, param_group: Group) -> None:
        if hasattr(self, "_add_scripts_group") and isinstance(param_group, dict):
            in_our_form(self._add_scripts_group)(self, param_group)
        else:
            in_our_form(self._ours.add_param_group)(self, param_group)

    @in_our_form
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # type: ignore[misc]
        for keys in self._script_keys.groups:
            keys.note_loaded_keys()

    def _read_saved(self, state_dict: dict[str, Any]) -> Any:
        saved_groups = state_dict.get("param_groups")
        known = self._script_keys.groups
        if isinstance(saved_groups, list) and len(saved_groups) == len(known):
            groups = [
                keys.set_aside_in(saved) if _is_from_original(saved) else saved
                for keys, saved in zip(known, saved_groups, strict=True)
            ]
            state_dict = state_dict | {"param_groups": groups}
        return super()._read_saved(state_dict)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = in_our_form(_with_copied_groups)(self)
        if not any(group.links or group.taken for group in self._script_keys.groups):
            # Nothing of the script's is lost in leanstep's plain class, which opens anywhere.
            return object.__new__, (self._ours,), state
        return unpickled, _arguments_to_rebuild(self, state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy stays in the script's hands, so it is always a hybrid."""
        state = in_our_form(_with_copied_groups)(self)
        return unpickled(*copy.deepcopy(_arguments_to_rebuild(self, state), memo))


def take_over_attributes(optimizer: Any, attributes: Mapping[str, Any], habits: Habits) -> None:
    """Give a hybrid the original's attributes. Those that its step uses are guarded."""
    ours = set(vars(optimizer))
    for name in habits.written_attributes - ours:
        if not hasattr(optimizer._ours, name):
            refuse = partial(_refuse_stale_attribute, name)
            setattr(type(optimizer), name, property(refuse, refuse))
    for name, value in attributes.items():
        # A value of the script's may hide a public method of ours, such as `scale`.
        may_hide_ours = not (name.startswith("_") or callable(value))
        is_free = name not in ours and (may_hide_ours or not hasattr(optimizer._ours, name))
        if is_free and name not in habits.written_attributes:
            vars(optimizer)[name] = value
    optimizer._tried_attributes = {
        name: attributes.get(name, getattr(optimizer._original, name, None))
        for name in habits.read_attributes - ours
    }


def _refuse_stale_attribute(name: str, *_: object) -> NoReturn:
    raise refusal(
        f"the script uses the attribute {name!r} of its optimizer. Its own optimizer updates that "
        "in every step, and leanstep's does not"
    )


def _assignable(name: str, read: Callable[[Any], Any]) -> property:
    """One of our properties, whose name a script may also use for a value of its own."""

    def get(optimizer: Any) -> Any:
        return vars(optimizer)[name] if name in vars(optimizer) else read(optimizer)

    def assign(optimizer: Any, value: Any) -> None:
        vars(optimizer)[name] = value

    return property(get, assign, doc=read.__doc__)


def _is_from_original(saved: object) -> bool:
    return isinstance(saved, dict) and not saved.keys() & {VERSION_KEY, CLASS_KEY}


def _with_copied_groups(optimizer: Any) -> dict[str, Any]:
    state: dict[str, Any] = optimizer.__getstate__()
    return state | {"param_groups": list(map(dict, state["param_groups"]))}


def _arguments_to_rebuild(optimizer: Any, state: dict[str, Any]) -> tuple[Any, ...]:
    keys = optimizer._script_keys
    copies = zip(keys.groups, state["param_groups"], strict=True)
    groups = [group_keys.for_other(group) for group_keys, group in copies]
    defaults = dict(keys.scripts_defaults)
    add_group = optimizer._add_scripts_group
    return optimizer._ours, optimizer._original, state, groups, defaults, add_group


def unpickled(
    ours: type, original: type, state: Any, groups: Any, defaults: Any, add_group: Any
) -> Any:
    """Rebuild a hybrid. Pickles name this function, so it must stay where it is."""
    optimizer = object.__new__(hybrid_class(ours, original))
    optimizer.__setstate__(state)
    optimizer._add_scripts_group = add_group
    optimizer._script_keys = ScriptKeys(optimizer, groups, defaults)
    return optimizer


@cache
def hybrid_class(ours: Any, original: Any) -> Any:
    """A subclass of both `ours` and `original`, with the name of ours."""

    class Like(type(original)):  # type: ignore[misc]
        """Scripts compare ``type(optimizer)`` with the original, or call it to make another."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs)

    members = {"_ours": ours, "_original": original, "__module__": ours.__module__}
    for name in dir(ours):
        is_public = not name.startswith(("_", "register_")) and name != "step"
        if (is_public or name in _ENTRIES) and name not in vars(Replacement):
            member = inspect.getattr_static(ours, name)
            if isinstance(member, property) and member.fget:
                read = in_our_form(member.fget)
                members[name] = member.getter(read) if member.fset else _assignable(name, read)
            elif inspect.isfunction(member):
                is_context = inspect.isgeneratorfunction(inspect.unwrap(member))
                members[name] = (_entered_in_our_form if is_context else in_our_form)(member)
    is_known = replacement_for(path_of(original))
    if not is_known and original.zero_grad is not torch.optim.Optimizer.zero_grad:
        # It may keep the tensors, or take other arguments.
        members["zero_grad"] = original.zero_grad
    members["_take_step"] = untraced(members["_take_step"])
    return Like(ours.__name__, (Replacement, ours, _Beneath, original), members)
