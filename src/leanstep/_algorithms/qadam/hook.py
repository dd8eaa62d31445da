"""DDP's communication hook: decides how each bucket travels, and keeps what that needs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from leanstep._algorithms.qadam import programs
from leanstep._algorithms.qadam.bucket import CompressedBucket
from leanstep._algorithms.qadam.feedback import Unsettled, feedback_key, usable_feedback
from leanstep._algorithms.qadam.pipeline import Legs, Pipeline, exact_legs
from leanstep._algorithms.qadam.rule import EXP_AVG_SQ
from leanstep._algorithms.qadam.wire import WIRE_FORMATS
from leanstep._formats.layout import keys_of
from leanstep._formats.weights import WEIGHT
from leanstep._schedule.step import Closing
from leanstep._state.manager import AllState, StateManager
from leanstep._state.params import STEP, ParamInfo
from leanstep._step.operands import Snapshot
from leanstep._step.settings import Settings
from leanstep._torch.modes import outside_autograd, untraced
from leanstep._torch.private import (
    ddp_parameters,
    ddp_tolerates_uneven_inputs,
    ddp_uses_python_reducer,
)

GradBucket: TypeAlias = Any  # torch.distributed's, which it does not export to type checkers


class ExchangeStep(NamedTuple):
    """What the optimizer knows as a backward pass reaches its first bucket."""

    settings: Settings
    state: AllState
    manager: StateManager
    steps: Callable[[], int]
    """How many the run has taken. It waits for the device."""
    warmup_steps: int
    bits: int
    loss_scale: Tensor | float | None


class Exchange:
    """Hooks itself into `model`, and calls `begin` once in each backward pass that communicates.

    It is also the `Extension` by which a step compares the replicas and keeps the error feedback.
    The optimizer owns it. It holds the optimizer weakly, and the model holds it weakly.
    """

    def __init__(self, model: DistributedDataParallel, begin: Callable[[], ExchangeStep]) -> None:
        self._model = weakref.ref(model)  # a cycle through DDP's reducer could not be collected
        self.replicas: dist.ProcessGroup = model.process_group
        self.rank, self.ranks = self.replicas.rank(), self.replicas.size()
        self.params = ddp_parameters(model)
        self._finds_unused = model.find_unused_parameters or model.static_graph
        self._begin = weakref.WeakMethod(begin)
        self._pending: dict[Tensor, Tensor] = {}
        self.unsettled = Unsettled()
        self._ranks_agree = False
        self._indices: dict[int, int] = {}
        self.forget()
        exchange, group = weakref.ref(self), self.replicas

        def qadam_hook(_state, bucket):  # type: ignore[no-untyped-def]  # DDP refuses strings
            if (alive := exchange()) is None:  # the model is plain DDP again
                return allreduce_hook(group, bucket)
            with outside_autograd():
                return alive._exchange(bucket)

        model.register_comm_hook(None, qadam_hook)
        model.register_forward_pre_hook(_ForwardHook(exchange))

    def forget(self) -> None:
        """Drop all that was derived from the optimizer's state."""
        self._steps_seen = 0
        self._buckets: dict[int, tuple[object, CompressedBucket]] = {}
        self.unsettled.clear()
        self._pipeline = Pipeline()
        self._round: ExchangeStep | None = None

    @property
    def closing(self) -> Closing | None:
        """Keeps what rounding has left of the gradients, if they were compressed."""
        if not self.unsettled.is_set:
            return None
        return programs.settle_used if self._finds_unused else programs.settle

    def operands(self, indices: list[int], settings: Settings, state: AllState, check: bool) -> Any:
        if not self.unsettled.is_set:
            return {}
        params = [settings.params[index] for index in indices]
        for index, param in zip(indices, params, strict=True) if check else ():
            if param.grad is not None:
                self._make_usable(settings.info(index), state)
        operands = self._feedback(params, state) | {
            programs.PENDING: [*map(self._pending.get, params)]
        }
        # DDP throws away the average of a parameter that no rank has used, and leaves zeros.
        if self._finds_unused:
            used = (p.grad if p.grad is None else p.grad.any().double() for p in params)
            operands[programs.IS_USED.name] = list(used)
        return operands

    def _feedback(self, params: list[Tensor], state: AllState) -> dict[str, list[Any]]:
        """This rank's, under the name that programs know it by."""
        key = feedback_key(self.rank)
        return {programs.FEEDBACK: [state.get(param, {}).get(key) for param in params]}

    def _make_usable(self, info: ParamInfo, state: AllState) -> None:
        entry, key = state[info.param], feedback_key(self.rank)
        entry[key] = usable_feedback(info, entry.get(key))
        if info.param not in self._pending:
            self._pending[info.param] = usable_feedback(info, None)

    def _exchange(self, bucket: GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:
            self._start()
        future = self._pipeline.add(self._legs(bucket), bucket.buffer())
        if bucket.is_last():
            self._pipeline.finish()
            self._buckets = {i: own for i, own in self._buckets.items() if i <= bucket.index()}
            self.unsettled.is_set, self._round = self._round is not None, None
        return future

    def _start(self) -> None:
        if ddp_tolerates_uneven_inputs(self._model()):
            raise RuntimeError(
                "QAdam cannot run under DDP's join(): a rank that no longer steps would decode "
                "with an old variance. Give all ranks equally many batches"
            )
        begin = self._begin()
        assert begin is not None
        self._pipeline, round = Pipeline(), begin()
        if not self._ranks_agree:
            self._check_agreement(round)
        if self._steps_seen < round.warmup_steps:  # so that later steps need not wait
            self._steps_seen = round.steps()
        self._round = round if self._steps_seen >= round.warmup_steps else None
        self._indices = {id(param): index for index, param in enumerate(round.settings.params)}

    def _check_agreement(self, round: ExchangeStep) -> None:
        """Ranks in different phases would send messages of unequal size, which gloo aborts on."""
        numbers = [round.steps(), round.warmup_steps, round.bits]
        ours = torch.tensor(numbers, device=self.params[0].device)
        everyone = [torch.empty_like(ours) for _ in range(self.ranks)]
        dist.all_gather(everyone, ours, group=self.replicas)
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
            return exact_legs(bucket.buffer(), self.replicas)
        round, params = self._round, bucket.parameters()
        indices = [self._indices[id(param)] for param in params]
        situation = (
            round.bits,
            round.settings.configs[0].backend,
            bucket.buffer().data_ptr(),
            indices,
        )

        def take() -> tuple[Snapshot, object]:
            given = {WEIGHT: params, **self._feedback(params, round.state)}
            snapshot = Snapshot.of(given, params, round.state, (STEP, *keys_of(EXP_AVG_SQ)))
            return snapshot, (situation, snapshot.fingerprints.tobytes())

        built_for, compressed = self._buckets.get(bucket.index(), (None, None))
        if compressed is None or built_for != take()[1]:
            compressed = self._compress(bucket, list(map(round.settings.info, indices)), round)
            self._buckets[bucket.index()] = take()[1], compressed
        scale = 1.0 if round.loss_scale is None else round.loss_scale
        return compressed.legs(take()[0], scale, self.unsettled.is_set)

    def _compress(
        self, bucket: GradBucket, infos: list[ParamInfo], round: ExchangeStep
    ) -> CompressedBucket:
        for info in infos:
            round.manager.conform(info, round.state, round.settings.seed)
            round.state[info.param][STEP] = round.state[info.param][STEP].to(torch.int64)
            self._make_usable(info, round.state)
        pending = [self._pending[info.param] for info in infos]
        return CompressedBucket(
            infos, bucket.gradients(), pending, WIRE_FORMATS[round.bits], self.replicas
        )


class _ForwardHook:
    """A copy of the model does not take the optimizer along."""

    def __init__(self, exchange: weakref.ref[Exchange] | None = None) -> None:
        self._exchange = exchange

    @untraced
    def __call__(self, _model: object, _inputs: object) -> None:
        if self._exchange and (exchange := self._exchange()):
            exchange.unsettled.watch(exchange.params)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ForwardHook, ()


def check_model(model: DistributedDataParallel) -> None:
    """Refuse the ways of running DDP in which the hook would not see every gradient in a bucket."""
    unsupported = {
        "skip_all_reduce_unused_params=True": model.skip_all_reduce_unused_params,
        "mixed_precision": model.mixed_precision is not None,
        "the Python reducer of compiled autograd": ddp_uses_python_reducer(model),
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
    if not all(param.requires_grad for param in ddp_parameters(model)):
        raise ValueError("a parameter was frozen after DDP wrapped the model; freeze it before")
