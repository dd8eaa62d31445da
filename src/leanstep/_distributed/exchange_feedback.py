"""Error feedback: what rounding has kept back of this rank's gradients, to be sent later."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._backends import select_backend
from leanstep._backends.transfer import upload
from leanstep._distributed import compress_passes as passes
from leanstep._distributed.compress import Entry, Kernel, shaped_like
from leanstep._kernel.job import Job
from leanstep._kernel.member import STEP, Member
from leanstep._kernel.passes import SKIP
from leanstep._kernel.views import memory_order, real_view, why_unreadable, why_unwritable
from leanstep._state.recognize import StateError

_PREFIX, _STAMP_PREFIX = "error_feedback_", "feedback_step_"
RANKS = "exchange_ranks"


def feedback_key(rank: int) -> str:
    """Checkpoint tools take tensors under one key for replicas, and would keep only one rank's."""
    return f"{_PREFIX}{rank}"


def _keys(entry: Mapping[str, Any], *prefixes: str) -> list[str]:
    return [key for key in entry if isinstance(key, str) and key.startswith(prefixes)]


def _saved_shape(member: Member) -> torch.Size:
    """Never 0-d: torch fails to load such an entry on a rank that lacks its key."""
    return member.param.shape or torch.Size([1])


def check_saved_feedback(member: Member, entry: Mapping[str, Any]) -> None:
    for key in _keys(entry, _PREFIX):
        saved = entry[key]
        if not isinstance(saved, Tensor) or saved.shape != _saved_shape(member):
            raise StateError(member, key, "must be a tensor of the parameter's shape")
        if reason := why_unreadable(saved):
            raise StateError(member, key, reason)
        if not saved.isfinite().all():
            raise StateError(member, key, "holds inf or NaN")
    if _keys(entry, _PREFIX, RANKS):
        for key in (RANKS, *_keys(entry, _STAMP_PREFIX)):
            if not (isinstance(entry.get(key), Tensor) and entry[key].numel() == 1):
                raise StateError(member, key, "must be a tensor of one number")


def claim_feedback(member: Member, entry: MutableMapping[str, Any], rank: int, ranks: int) -> bool:
    """Leave in `entry` just this rank's feedback. Returns whether it had to start from zero."""
    kept = entry.get(feedback_key(rank))
    stamp = entry.get(f"{_STAMP_PREFIX}{rank}", -1)
    if kept is not None and (int(entry[RANKS]), int(stamp)) != (ranks, int(entry[STEP])):
        kept = None
    drop_feedback(entry)
    weight = real_view(member.param)
    feedback = kept
    if feedback is None or not _fits(member, feedback):
        zeros = weight.new_zeros(weight.numel(), dtype=passes.FEEDBACK_DTYPE)
        feedback = shaped_like(weight, zeros).view(_saved_shape(member))
        if kept is not None:
            feedback.copy_(kept)
    entry[feedback_key(rank)], entry[RANKS] = feedback, torch.tensor(ranks, device="cpu")
    stamp_feedback(entry, rank)
    return kept is None


def stamp_feedback(entry: MutableMapping[str, Any], rank: int) -> None:
    """Note the step that the feedback belongs to, before saving.

    A loader that fills in only rank 0's keys leaves this rank's as they were, stamp included.
    """
    if feedback_key(rank) in entry:
        entry[f"{_STAMP_PREFIX}{rank}"] = entry[STEP].clone()[None]  # see _saved_shape


def drop_feedback(entry: MutableMapping[str, Any]) -> None:
    for key in _keys(entry, _PREFIX, _STAMP_PREFIX, RANKS):
        del entry[key]


def _fits(member: Member, feedback: Tensor) -> bool:
    return (
        (feedback.dtype, feedback.device) == (passes.FEEDBACK_DTYPE, member.param.device)
        and why_unwritable(feedback) is None
        and _in_weight_order(member, feedback).is_contiguous()
    )


def flat_feedback(member: Member, feedback: Tensor) -> Tensor:
    return _in_weight_order(member, feedback).view(-1)


def _in_weight_order(member: Member, tensor: Tensor) -> Tensor:
    return real_view(tensor, memory_order(real_view(member.param)))


def settling_kernel(entries: Sequence[Entry]) -> Kernel:
    """Turns a bucket's pending feedback into state."""
    program, device = passes.trace_settling(), entries[0].grad.device
    jobs = [
        Job({passes.FEEDBACK: e.feedback, passes.PENDING: e.pending}, 1, len(e.grad), len(e.grad))
        for e in entries
    ]
    launch = select_backend(entries[0].member.structure.backend, device).prepare(
        program, jobs, device
    )
    return Kernel(program, launch, range(len(jobs)), device)


def settling_scalars(
    entries: Sequence[Entry], skipped: Tensor, clip_factors: Tensor, finds_unused: bool
) -> dict[str, Tensor]:
    """`clip_factors` has a value for every parameter of the optimizer."""
    device = clip_factors.device
    numbers = upload([entry.member.number for entry in entries], torch.int64, device)
    # DDP throws away the average of a parameter that no rank has used, and leaves None or zeros.
    grads = [entry.member.param.grad for entry in entries]
    unused = upload([grad is None for grad in grads], torch.bool, device)
    for place, grad in enumerate(grads if finds_unused else ()):
        if grad is not None:
            unused[place] = ~grad.any()
    return {SKIP: unused | skipped, passes.CLIP_FACTOR: clip_factors[numbers]}


class Unsettled:
    """Whether an exchange's result is still in ``.grad``, waiting for a step.

    If no step comes before the next exchange, the gradients were either thrown away, as by a
    GradScaler, or are being added to. Only a look at them as the next backward pass begins tells.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._hooks: list[RemovableHandle] = []

    def clear(self) -> None:
        self.is_set = False
        self._stop_watching()

    def watch(self, params: Sequence[Tensor]) -> None:
        def look(_grad: Tensor) -> None:
            self._stop_watching()
            self.is_set = any(param.grad is not None and bool(param.grad.any()) for param in params)

        if self.is_set and not self._hooks:
            self._hooks = [param.register_hook(look) for param in params if param.requires_grad]

    def _stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
