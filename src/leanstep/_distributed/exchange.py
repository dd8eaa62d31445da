"""DDP's communication hook: decides how each bucket travels, and keeps what that needs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from leanstep._distributed import compress_passes as passes
from leanstep._distributed.compress import CompressedBucket, Entry, Kernel
from leanstep._distributed.exchange_feedback import (
    Unsettled,
    feedback_key,
    flat_feedback,
    settling_kernel,
    settling_scalars,
)
from leanstep._distributed.exchange_legs import Legs, Pipeline, compressed_legs, exact_legs
from leanstep._formats.wire import WIRE_FORMATS
from leanstep._kernel.member import STEP, Member
from leanstep._kernel.views import memory_order

if TYPE_CHECKING:
    from torch._C._distributed_c10d import GradBucket


class Round(NamedTuple):
    """What the optimizer knows as a backward pass reaches its first bucket."""

    members: Sequence[Member]
    state: Mapping[Tensor, Any]
    steps: Tensor
    """How many the run has taken."""
    warmup_steps: int
    bits: int
    loss_scale: Tensor | None


class _Prepared(NamedTuple):
    built_for: list[object]
    entries: list[Entry]
    bucket: CompressedBucket
    settling: Kernel


class Exchange:
    """Hooks itself into `model`, and calls `begin` once in each backward pass that communicates."""

    def __init__(self, model: DistributedDataParallel, begin: Callable[[], Round]) -> None:
        self._model = weakref.ref(model)  # a cycle through DDP's reducer could not be collected
        self._group: dist.ProcessGroup = model.process_group
        self.rank, self.ranks = self._group.rank(), self._group.size()
        self.params = averaged_parameters(model)
        self._finds_unused = model.find_unused_parameters or model.static_graph
        self._begin = begin
        self._pending: dict[Tensor, Tensor] = {}
        self._unsettled = Unsettled()
        self._ranks_agree = False
        self._members: dict[int, Member] = {}
        self._scalars: dict[str, Tensor] = {}
        self.forget()

        def qadam_hook(_state, bucket):  # type: ignore[no-untyped-def]  # DDP refuses strings
            with torch.no_grad():
                return self._exchange(bucket)

        model.register_comm_hook(None, qadam_hook)
        model.register_forward_pre_hook(_ForwardHook(lambda: self._unsettled.watch(self.params)))

    def forget(self) -> None:
        """Drop all that was derived from the optimizer's state."""
        self._steps_seen = 0
        self._prepared: dict[int, _Prepared] = {}
        self._unsettled.clear()
        self._pipeline = Pipeline()
        self._round: Round | None = None

    def settle(self, skipped: Tensor, clip_factors: Callable[[], Tensor]) -> None:
        """After a step: keep the remainder of the gradients that it applied."""
        if self._unsettled.is_set:
            factors = clip_factors()
            for prepared in self._prepared.values():
                scalars = settling_scalars(prepared.entries, skipped, factors, self._finds_unused)
                prepared.settling.run(scalars)
        self._unsettled.clear()

    def _exchange(self, bucket: GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:
            self._start()
        future = self._pipeline.add(self._legs(bucket), bucket.buffer())
        if bucket.is_last():
            self._pipeline.finish()
            self._prepared = {i: p for i, p in self._prepared.items() if i <= bucket.index()}
            self._unsettled.is_set = self._round is not None
        return future

    def _start(self) -> None:
        model = self._model()
        if model is not None and _tolerates_uneven_inputs(model):
            raise RuntimeError(
                "QAdam cannot run under DDP's join(): a rank that no longer steps would decode "
                "with an old variance. Give all ranks equally many batches"
            )
        self._pipeline, round = Pipeline(), self._begin()
        if not self._ranks_agree:
            self._check_agreement(round)
        # Reading the count waits for the device, so it is read only until warm-up is over.
        if self._steps_seen < round.warmup_steps:
            self._steps_seen = int(round.steps)
        self._round = round if self._steps_seen >= round.warmup_steps else None
        self._members = {id(member.param): member for member in round.members}
        one = torch.ones((), device=round.steps.device)
        self._scalars = {
            passes.LOSS_SCALE: one if round.loss_scale is None else round.loss_scale,
            passes.CHAINED: one * self._unsettled.is_set,
        }

    def _check_agreement(self, round: Round) -> None:
        """Ranks in different phases would send messages of unequal size, which gloo aborts on."""
        numbers = [int(round.steps), round.warmup_steps, round.bits]
        ours = torch.tensor(numbers, device=self.params[0].device)
        everyone = [torch.empty_like(ours) for _ in range(self.ranks)]
        dist.all_gather(everyone, ours, group=self._group)
        if any(theirs.tolist() != numbers for theirs in everyone):
            raise RuntimeError(
                "QAdam's (steps taken, warmup_steps, bits) differ between ranks: "
                f"{[tuple(theirs.tolist()) for theirs in everyone]}. Give every rank the same "
                "options, and load the checkpoint on all of them"
            )
        self._ranks_agree = True

    def _legs(self, bucket: GradBucket) -> Legs:
        if bucket.buffer().is_sparse:
            raise ValueError("QAdam cannot exchange sparse gradients; use sparse=False")
        if self._round is None:
            return exact_legs(bucket.buffer(), self._group)
        # By each parameter's own count: one used in every other step must see both signs too.
        steps = torch.stack([self._round.state[param][STEP] for param in bucket.parameters()])
        scalars = self._scalars | {passes.TURN: 1 - 2 * (steps % 2)}
        return compressed_legs(self._prepare(bucket, self._round), scalars, self._group)

    def _prepare(self, bucket: GradBucket, round: Round) -> CompressedBucket:
        members = [self._members[id(param)] for param in bucket.parameters()]
        states = [round.state[member.param] for member in members]
        situation: list[object] = [
            round.bits,
            members[0].structure.backend,
            bucket.buffer().data_ptr(),
            [(id(m.param), m.number, m.param.stride()) for m in members],
            [_address(value) for state in states for key, value in state.items() if key != STEP],
        ]
        prepared = self._prepared.get(bucket.index())
        if prepared is None or prepared.built_for != situation:
            entries = list(map(self._entry, members, states, bucket.gradients()))
            compressed = CompressedBucket(entries, WIRE_FORMATS[round.bits], self.rank, self.ranks)
            prepared = _Prepared(situation, entries, compressed, settling_kernel(entries))
            self._prepared[bucket.index()] = prepared
        return prepared.bucket

    def _entry(self, member: Member, state: Mapping[str, Any], grad: Tensor) -> Entry:
        feedback = flat_feedback(member, state[feedback_key(self.rank)])
        if member.param not in self._pending:
            self._pending[member.param] = torch.zeros_like(feedback)
        flat = grad.permute(memory_order(grad) or tuple(range(grad.dim()))).view(-1)
        return Entry(member, dict(state), flat, feedback, self._pending[member.param])


class _ForwardHook:
    """A copy or a pickle of the model does not take the optimizer along."""

    def __init__(self, action: Callable[[], None] | None = None) -> None:
        self._action = action

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, _model: object, _inputs: object) -> None:
        if self._action is not None:
            self._action()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ForwardHook, ()


def _address(value: object) -> int | None:
    return value.data_ptr() if isinstance(value, Tensor) else None


def _tolerates_uneven_inputs(model: DistributedDataParallel) -> bool:
    return bool(model._join_config.enable and not model._join_config.throw_on_early_termination)


def averaged_parameters(model: DistributedDataParallel) -> list[Tensor]:
    """Those that were trainable when the model was wrapped, which only its buckets know."""
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return [param for bucket in buckets for param in bucket.parameters()]


def check_model(model: DistributedDataParallel) -> None:
    """Refuse the ways of running DDP in which the hook would not see every gradient in a bucket."""
    unsupported = {
        "skip_all_reduce_unused_params=True": model.skip_all_reduce_unused_params,
        "mixed_precision": model.mixed_precision is not None,
        "the Python reducer of compiled autograd": model._use_python_reducer,
        "sparse gradients": any(
            isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
            and module.sparse
            and module.weight.requires_grad
            for module in model.modules()
        ),
        "an accum_dtype other than the weights' dtype, which DDP's buckets cannot hold": any(
            param.requires_grad and param.grad_dtype not in (None, param.dtype)
            for param in model.parameters()
        ),
        "complex parameters": any(param.is_complex() for param in model.parameters()),
    }
    for what, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"QAdam cannot exchange the gradients of a DDP model with {what}")
    if not all(param.requires_grad for param in averaged_parameters(model)):
        raise ValueError("a parameter was frozen after DDP wrapped the model; freeze it before")
