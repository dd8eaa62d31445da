"""Notices edits between ``backward()`` and ``step()``, which a step in backward cannot follow."""

from collections import defaultdict
from typing import NoReturn

import torch
from torch import Tensor

from leanstep._backward.applied_gradients import AppliedGradient
from leanstep._offload.stand_ins import source_of
from leanstep._options.shared import OPTIONS
from leanstep._step.measuring import measured
from leanstep._step.settings import Settings
from leanstep._torch.modes import outside_autograd
from leanstep._torch.private import local_tensors, versions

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
        self._backend = settings.configs[0].backend
        self._rates = _rates(settings)
        self._group_of = settings.group_of
        self._indices = indices
        self._applied = applied
        self.weight_versions: dict[int, object] | None = None
        """Each parameter's version when ``backward()`` returned, by its id."""
        self.weight_sums: dict[int, Tensor] = {}
        """Each parameter's sum of squares at that time, by its id. Only some steps have them."""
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
        edited = _with_other_sums(self.weight_sums, settings) if self.weight_sums else set()
        if earlier is not None and earlier != present:
            edited.update(key for key in present if present[key] != earlier.get(key))
        if not edited:
            return
        for info in settings.infos:
            key = id(info.param)
            if key in edited and self._indices.get(key) in self._applied:
                _refuse(f"{info.name} was edited", "Edit it before the forward pass")

    def note_weights(self, params: list[Tensor], steps_taken: int) -> None:
        """Note the weights as ``backward()`` leaves them, after so many earlier steps.

        A write through ``.data`` advances no version, so only the values can show it. Reading them
        takes time and waits for the device. But a loop does the same in every iteration, so they
        are read only at the steps 1, 2, 4, 8 and so on.
        """
        self.weight_versions = versions_by_id(params)
        if (steps_taken + 1).bit_count() == 1:
            updated = [param for param in params if self._indices.get(id(param)) in self._applied]
            self.weight_sums = _sums_of_squares(updated, self._backend)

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


def _sums_of_squares(params: list[Tensor], backend: str) -> dict[int, Tensor]:
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for param in params:
        by_device[param.device].append(param)
    sums: dict[int, Tensor] = {}
    with outside_autograd():
        for alike in by_device.values():
            weights = [weight.detach() for weight in local_tensors(alike)]
            sums.update(zip(map(id, alike), measured(weights, backend)[:, 0], strict=True))
    return sums


def _with_other_sums(earlier: dict[int, Tensor], settings: Settings) -> set[int]:
    """The ids of the parameters whose sums of squares are no longer the `earlier` ones."""
    params = [param for param in settings.params if id(param) in earlier]
    present = _sums_of_squares(params, settings.configs[0].backend)
    # As text, a NaN equals a NaN.
    return {key for key, x in present.items() if repr(x.item()) != repr(earlier[key].item())}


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
