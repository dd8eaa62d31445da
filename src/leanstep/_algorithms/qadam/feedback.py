"""Error feedback: what rounding has kept back of this rank's gradients, to be sent later."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._algorithms.qadam import programs
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.recognize import StateError
from leanstep._torch.tensors import memory_order, real_view, why_unreadable, why_unwritable

_PREFIX = "error_feedback_"
_STAMP_PREFIX = "feedback_step_"
RANKS = "exchange_ranks"


def feedback_key(rank: int) -> str:
    """The key of a rank's feedback in a parameter's state.

    Each rank has its own, since checkpoint tools take tensors under one key for replicas and would
    keep only one rank's.
    """
    return f"{_PREFIX}{rank}"


def _keys(entry: Mapping[str, Any], *prefixes: str) -> list[str]:
    return [key for key in entry if isinstance(key, str) and key.startswith(prefixes)]


def feedback_keys(entry: Mapping[str, Any]) -> list[str]:
    return _keys(entry, _PREFIX)


def _saved_shape(info: ParamInfo) -> torch.Size:
    """The shape of the parameter's feedback.

    It is never 0-d, since torch fails to load such an entry on a rank that lacks its key.
    """
    return info.param.shape or torch.Size([1])


def check_saved_feedback(info: ParamInfo, entry: Mapping[str, Any]) -> None:
    for key in feedback_keys(entry):
        saved = entry[key]
        if not isinstance(saved, Tensor) or saved.shape != _saved_shape(info):
            raise StateError(info, key, "must be a tensor of the parameter's shape")
        if reason := why_unreadable(saved):
            raise StateError(info, key, reason)
        if not saved.isfinite().all():
            raise StateError(info, key, "holds inf or NaN")
    if _keys(entry, _PREFIX, RANKS):
        for key in (RANKS, *_keys(entry, _STAMP_PREFIX)):
            if not (isinstance(entry.get(key), Tensor) and entry[key].numel() == 1):
                raise StateError(info, key, "must be a tensor of one number")


def claim_feedback(info: ParamInfo, entry: MutableMapping[str, Any], rank: int, ranks: int) -> bool:
    """Removes all feedback from `entry` but this rank's. Returns whether that starts from zero.

    It does if it is missing, or was saved at another step or with another number of ranks.
    """
    kept = entry.get(feedback_key(rank))
    stamp = entry.get(f"{_STAMP_PREFIX}{rank}", -1)
    if kept is not None and (int(entry[RANKS]), int(stamp)) != (ranks, int(entry[STEP])):
        kept = None
    drop_feedback(entry)
    entry[feedback_key(rank)] = usable_feedback(info, kept)
    entry[RANKS] = torch.tensor(ranks, device="cpu")
    stamp_feedback(entry, rank)
    return kept is None


def usable_feedback(info: ParamInfo, feedback: Tensor | None) -> Tensor:
    """`feedback` itself if kernels can take it, or else a copy that they can. None gives zeros."""
    weight = real_view(info.param)
    if (
        feedback is not None
        and (feedback.dtype, feedback.device) == (programs.FEEDBACK_DTYPE, weight.device)
        and feedback.shape == _saved_shape(info)
        and why_unwritable(feedback) is None
        and real_view(feedback, memory_order(weight)).is_contiguous()
    ):
        return feedback
    zeros = weight.new_zeros(weight.numel(), dtype=programs.FEEDBACK_DTYPE)
    usable = shaped_like(weight, zeros).view(_saved_shape(info))
    return usable if feedback is None else usable.copy_(feedback)


def shaped_like(weight: Tensor, flat: Tensor) -> Tensor:
    """Views a flat tensor as DDP views a weight's part of a bucket.

    The view has the weight's strides, unless the weight has gaps.
    """
    if memory_order(weight) is None:
        return flat.view(weight.shape)
    return flat.as_strided(weight.shape, weight.stride())


def stamp_feedback(entry: MutableMapping[str, Any], rank: int) -> None:
    """Note the step that the feedback belongs to, before saving.

    A loader that fills in only rank 0's keys leaves this rank's as they were, stamp included.
    """
    if feedback_key(rank) in entry:
        entry[f"{_STAMP_PREFIX}{rank}"] = entry[STEP].clone()[None]  # see _saved_shape


def drop_feedback(entry: MutableMapping[str, Any]) -> None:
    for key in _keys(entry, _PREFIX, _STAMP_PREFIX, RANKS):
        del entry[key]


class Unsettled:
    """Tracks whether an exchange's result is still in ``.grad``, waiting for a step.

    If no step comes before the next exchange, the gradients were either thrown away, as by a
    GradScaler, or are being added to. The only way to tell which is to look at them when the next
    backward pass begins.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._hooks: list[RemovableHandle] = []

    def clear(self) -> None:
        self.is_set = False
        self._stop_watching()

    def watch(self, params: Sequence[Tensor]) -> None:
        """Makes the next backward pass begin by checking whether any gradient is left."""

        def look(_grad: Tensor) -> None:
            self._stop_watching()
            self.is_set = any(param.grad is not None and bool(param.grad.any()) for param in params)

        if self.is_set and not self._hooks:
            self._hooks = [param.register_hook(look) for param in params if param.requires_grad]

    def _stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
