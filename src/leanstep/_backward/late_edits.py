"""Notices edits between ``backward()`` and ``step()``, which a step in backward cannot follow."""

from typing import NoReturn

from torch import Tensor

from leanstep._backward.applied_gradients import AppliedGradient
from leanstep._offload.stand_ins import source_of
from leanstep._step.settings import Settings
from leanstep._torch.private import versions

_NO_EFFECT_ON_RESULTS = ("backend", "offload", "offload_gradients", "step_in_backward")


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

    def refuse_edited_options(self, settings: Settings) -> None:
        """Raise if a group that was updated now has another learning rate or option."""
        rates = _rates(settings)
        if rates == self._rates and settings.options == self._options:
            return
        for group in sorted(set(map(self._group_of, self._applied))):
            if group >= len(rates):  # the group was removed
                continue
            used = {"lr": self._rates[group], **self._options[group]}
            for name, value in {"lr": rates[group], **settings.options[group]}.items():
                if value != used[name] and name not in _NO_EFFECT_ON_RESULTS:
                    _refuse(f"{name!r} of group {group} was changed", "Set it before backward()")

    def refuse_edited_gradients(self, settings: Settings, changed: list[Tensor]) -> None:
        """Raise if a parameter that was updated is among those whose ``.grad`` has `changed`."""
        for param in changed:
            if self._indices.get(id(param)) not in self._applied:
                continue
            source = source_of(param.grad)
            if param.grad is None:
                edit = "set to None"
            elif isinstance(source, AppliedGradient) and not source.is_spent:
                edit = "zeroed"
            else:
                edit = "assigned"
            name = next(info.name for info in settings.infos if info.param is param)
            _refuse(f"the .grad of {name} was {edit}", "Edit it in a hook on the parameter")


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
