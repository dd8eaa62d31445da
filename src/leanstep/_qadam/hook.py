"""DDP's communication hook: decides how each bucket travels, and keeps what that needs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from leanstep._backends.base import Operands
from leanstep._compat import ddp_parameters, ddp_tolerates_uneven_inputs, ddp_uses_python_reducer
from leanstep._distributed.agreement import Agreement, Collective, Facts
from leanstep._formats.layout import scale_key
from leanstep._formats.weights import WEIGHT
from leanstep._qadam import programs
from leanstep._qadam.bucket import CompressedBucket
from leanstep._qadam.feedback import Unsettled, bind_settling, feedback_key, usable_feedback
from leanstep._qadam.pipeline import Legs, Pipeline, exact_legs
from leanstep._qadam.wire import WIRE_FORMATS
from leanstep._rules.adam import EXP_AVG_SQ
from leanstep._runtime.batch import Batch
from leanstep._runtime.launch import Run
from leanstep._runtime.modes import outside_autograd, untraced
from leanstep._runtime.operands import Snapshot
from leanstep._runtime.plan import PreparedStep
from leanstep._runtime.settings import Settings
from leanstep._state.manager import AllState, StateManager
from leanstep._state.params import STEP, ParamInfo

GradBucket: TypeAlias = Any  # torch.distributed's, which it does not export to type checkers


class Round(NamedTuple):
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

    The optimizer owns it. It holds the optimizer weakly, and the model holds it weakly.
    """

    def __init__(self, model: DistributedDataParallel, begin: Callable[[], Round]) -> None:
        self._model = weakref.ref(model)  # a cycle through DDP's reducer could not be collected
        self._group: dist.ProcessGroup = model.process_group
        self.rank, self.ranks = self._group.rank(), self._group.size()
        self.params = ddp_parameters(model)
        self._finds_unused = model.find_unused_parameters or model.static_graph
        self._begin = weakref.WeakMethod(begin)
        self._pending: dict[Tensor, Tensor] = {}
        self._unsettled = Unsettled()
        self._ranks_agree, self._agreement = False, Agreement()
        self._settling: tuple[Batch | None, bytes, list[Run]] = None, b"", []
        self._numbers: dict[int, int] = {}
        self.forget()
        exchange, group = weakref.ref(self), self._group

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
        self._unsettled.clear()
        self._pipeline = Pipeline()
        self._round: Round | None = None

    def watch_gradients(self) -> None:
        self._unsettled.watch(self.params)

    def compare_ranks(self, facts: Facts, device: torch.device) -> None:
        """Before each step. Replicas that differ in an option or a gradient would drift apart."""
        meeting = [Collective(self._group, device)]
        self._agreement.begin(meeting, facts, [])
        self._agreement.all_reduce(torch.zeros(0, dtype=torch.float64, device=device), self._group)

    def settling(
        self, step: PreparedStep, settings: Settings, state: AllState
    ) -> list[Callable[[], object]]:
        """What to call after the batch's stages, to keep the remainder of the gradients."""
        if not self._unsettled.is_set:
            return [self._unsettled.clear]
        batch, params = step.batch, [settings.params[number] for number in step.numbers]
        given = {programs.PENDING: [self._pending[param] for param in params]}
        # DDP throws away the average of a parameter that no rank has used, and leaves zeros.
        if self._finds_unused:
            given[programs.IS_USED.name] = [
                p.grad.any().to(batch.device, torch.float64) for p in params if p.grad is not None
            ]
        snapshot = self._snapshot(given, params, state, ())
        if self._settling[:2] != (batch, snapshot.fingerprints.tobytes()):
            for number in step.numbers:
                self._make_usable(settings.info(number), state)
            snapshot = self._snapshot(given, params, state, ())
            self._settling = (
                batch,
                snapshot.fingerprints.tobytes(),
                bind_settling(batch, self._finds_unused),
            )
        operands = Operands(
            snapshot.tensors, dict(zip(snapshot.tensors, snapshot.addresses, strict=True))
        )
        return [*(partial(run, operands) for run in self._settling[2]), self._unsettled.clear]

    def _snapshot(
        self,
        given: dict[str, list[Tensor]],
        params: list[Tensor],
        state: AllState,
        keys: tuple[str, ...],
    ) -> Snapshot:
        """With this rank's feedback, under the name that programs know it by."""
        key = feedback_key(self.rank)
        snapshot = Snapshot.of(given, params, state, (key, *keys))
        tensors = {
            programs.FEEDBACK if name == key else name: x for name, x in snapshot.tensors.items()
        }
        return snapshot._replace(tensors=tensors)

    def _make_usable(self, info: ParamInfo, state: AllState) -> None:
        entry, key = state[info.param], feedback_key(self.rank)
        entry[key] = usable_feedback(info, entry.get(key))

    def _exchange(self, bucket: GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:
            self._start()
        future = self._pipeline.add(self._legs(bucket), bucket.buffer())
        if bucket.is_last():
            self._pipeline.finish()
            self._buckets = {i: own for i, own in self._buckets.items() if i <= bucket.index()}
            self._unsettled.is_set, self._round = self._round is not None, None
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
        self._numbers = {id(param): number for number, param in enumerate(round.settings.params)}

    def _check_agreement(self, round: Round) -> None:
        """Ranks in different phases would send messages of unequal size, which gloo aborts on."""
        numbers = [round.steps(), round.warmup_steps, round.bits]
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
        round, params = self._round, bucket.parameters()
        numbers = [self._numbers[id(param)] for param in params]
        keys = (STEP, EXP_AVG_SQ.key, scale_key(EXP_AVG_SQ.key))
        take = partial(self._snapshot, {WEIGHT: params}, params, round.state, keys)
        situation = (
            round.bits,
            round.settings.configs[0].backend,
            bucket.buffer().data_ptr(),
            numbers,
        )
        built_for, compressed = self._buckets.get(bucket.index(), (None, None))
        if compressed is None or built_for != (
            situation,
            (snapshot := take()).fingerprints.tobytes(),
        ):
            compressed = self._compress(bucket, list(map(round.settings.info, numbers)), round)
            self._buckets[bucket.index()] = (
                (situation, (snapshot := take()).fingerprints.tobytes()),
                compressed,
            )
        return compressed.legs(
            snapshot, 1.0 if round.loss_scale is None else round.loss_scale, self._unsettled.is_set
        )

    def _compress(
        self, bucket: GradBucket, infos: list[ParamInfo], round: Round
    ) -> CompressedBucket:
        for info in infos:
            round.manager.conform(info, round.state, round.settings.seed)
            round.state[info.param][STEP] = round.state[info.param][STEP].to(torch.int64)
            self._make_usable(info, round.state)
            if info.param not in self._pending:
                self._pending[info.param] = usable_feedback(info, None)
        pending = [self._pending[info.param] for info in infos]
        return CompressedBucket(
            infos, bucket.gradients(), pending, WIRE_FORMATS[round.bits], self._group
        )


class _ForwardHook:
    """A copy of the model does not take the optimizer along."""

    def __init__(self, exchange: weakref.ref[Exchange] | None = None) -> None:
        self._exchange = exchange

    @untraced
    def __call__(self, _model: object, _inputs: object) -> None:
        if self._exchange and (exchange := self._exchange()):
            exchange.watch_gradients()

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
