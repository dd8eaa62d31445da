"""Notices edits between ``backward()`` and ``step()``, which a step in backward cannot follow."""

from typing import NoReturn

from torch import Tensor

from leanstep._backward.applied_gradients import AppliedGradient
from leanstep._offload.stand_ins import source_of
from leanstep._options.shared import OPTIONS
from leanstep._step.settings import Settings
from leanstep._torch.private import versions

_EDIT_EARLIER = "Edit it in a hook on the parameter that is set before the optimizer is made"


class TakenStep:
    """What a ``backward()`` has based its updates on. It holds no parameter.

    Args:
        settings: The settings of the updates.
        indices: Each parameter's index, by its id.
        applied: The indices of the parameters that were updated.
    """

    def __init__(self, settings: Settings, indices: dict[int, int], applied: set[int]) -> None:
        self._options = settings.options
        self._rates = _rates(settings)
        self._group_of = settings.group_of
        self._indices = indices
        self._applied = applied
        self.weight_versions: dict[int, object] | None = None
        """Each parameter's version when ``backward()`` returned, by its id."""
        self.was_overwritten = False
        """Whether a checkpoint has been loaded since."""

    def refuse_edited_options(self, settings: Settings) -> None:
        """Raise if a group that was updated now has another learning rate or option."""
        if self.was_overwritten:
            _refuse("a checkpoint was loaded", "Load it before backward()")
        rates = _rates(settings)
        if rates == self._rates and settings.options == self._options:
            return
        for group in sorted(set(map(self._group_of, self._applied))):
            if group >= len(rates):  # the group was removed
                continue
            used = {"lr": self._rates[group], **self._options[group]}
            for name, value in {"lr": rates[group], **settings.options[group]}.items():
                matters = name not in OPTIONS or OPTIONS[name].affects_results
                if matters and value != used[name]:
                    _refuse(f"{name!r} of group {group} was changed", "Set it before backward()")

    def refuse_edited_weights(self, settings: Settings) -> None:
        """Raise if an updated weight was written since. torch would update what was written."""
        earlier, present = self.weight_versions, versions_by_id(settings.params)
        if earlier is None or earlier == present:
            return
        for info in settings.infos:
            key = id(info.param)
            if self._indices.get(key) in self._applied and present[key] != earlier.get(key):
                _refuse(f"{info.name} was edited", "Edit it before the forward pass")

    def refuse_edited_gradients(self, settings: Settings, changed: list[Tensor]) -> None:
        """Raise if a parameter that was updated is among those whose ``.grad`` has `changed`."""
        for param in changed:
            if self._indices.get(id(param)) in self._applied:
                _refuse(_edit_of(settings, param), _EDIT_EARLIER)

    def refuse_edited_memory(self, settings: Settings, edited: set[int]) -> None:
        """Raise if any parameter has one of the ids whose applied gradients were `edited`."""
        for info in settings.infos if edited else ():
            if id(info.param) in edited:
                edit = f"the gradient of {info.name} was edited through another tensor"
                _refuse(edit, _EDIT_EARLIER)


def versions_by_id(params: list[Tensor]) -> dict[int, object]:
    return dict(zip(map(id, params), versions(params), strict=True))


def refuse_edits_by_hooks(settings: Settings, changed: list[Tensor]) -> None:
    """Raise if the ``.grad`` of any parameter has `changed` since its update in this pass."""
    if changed:
        raise RuntimeError(
            f"{_edit_of(settings, changed[0])} by a hook after step_in_backward had applied it, so "
            f"this step is wrong. {_EDIT_EARLIER}"
        )


def _edit_of(settings: Settings, param: Tensor) -> str:
    source = source_of(param.grad)
    if param.grad is None:
        edit = "set to None"
    elif not isinstance(source, AppliedGradient):
        edit = "assigned"
    elif source.resident is not None:
        edit = "added to"
    else:
        edit = "zeroed"
    name = next(info.name for info in settings.infos if info.param is param)
    return f"the .grad of {name} was {edit}"


def _rates(settings: Settings) -> list[object]:
    """Each group's learning rate. Reading one on a device would wait, so its version stands in."""
    rates = []
    for numbers in settings.hyperparameters:
        rate = numbers["lr"]
        rates.append((rate.data_ptr(), versions([rate])) if isinstance(rate, Tensor) else rate)
    return rates


def _refuse(edit: str, advice: str) -> NoReturn:
    raise RuntimeError(
        f"{edit} between backward() and step(), but under step_in_backward, backward() has taken "
        f"the step already. {advice}, or use offload_gradients=True instead"
    )
