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
from leanstep._torch.releases import gradient_dtype

GradBucket: TypeAlias = Any  # torch.distributed's, which it does not export to type checkers


class ExchangeStep(NamedTuple):
    """What the optimizer knows as a backward pass reaches its first bucket."""

    settings: Settings
    state: AllState
    manager: StateManager
    steps: Callable[[], int]
    """Returns how many steps the run has taken. Calling it waits for the device."""
    warmup_steps: int
    bits: int
    loss_scale: Tensor | float | None


class Exchange:
    """Takes over the communication of a DDP model's gradients.

    It hooks itself into `model`, and calls `begin` once in each backward pass that communicates.
    It is also the `Extension` by which a step compares the replicas and keeps the error feedback.
    The optimizer owns the exchange. The exchange refers to the optimizer weakly, and the model
    refers to the exchange weakly.
    """

    def __init__(self, model: DistributedDataParallel, begin: Callable[[], ExchangeStep]) -> None:
        self._model = weakref.ref(model)  # a cycle through DDP's reducer could not be collected
        self.replicas: dist.ProcessGroup = model.process_group
        self.rank = self.replicas.rank()
        self.ranks = self.replicas.size()
        self.params = ddp_parameters(model)
        self._finds_unused = model.find_unused_parameters or model.static_graph
        self._begin = weakref.WeakMethod(begin)
        self._pending: dict[Tensor, Tensor] = {}
        self.unsettled = Unsettled()
        self._ranks_agree = False
        self._indices: dict[int, int] = {}
        self.forget()
        weak_self = weakref.ref(self)
        group = self.replicas

        # The hook has no annotations, since DDP refuses those that are strings.
        def qadam_hook(_state, bucket):  # type: ignore[no-untyped-def]
            exchange = weak_self()
            if exchange is None:  # the optimizer is gone, so the model is plain DDP again
                return allreduce_hook(group, bucket)
            with outside_autograd():
                return exchange._exchange(bucket)

        model.register_comm_hook(None, qadam_hook)
        model.register_forward_pre_hook(_ForwardHook(weak_self))

    def forget(self) -> None:
        """Drop all that was derived from the optimizer's state."""
        self._steps_seen = 0
        self._buckets: dict[int, tuple[object, CompressedBucket]] = {}
        self.unsettled.clear()
        self._pipeline = Pipeline()
        self._compressing: ExchangeStep | None = None
        """The step of the current backward pass, if that pass compresses its gradients."""

    @property
    def closing(self) -> Closing | None:
        """The program that ends a step by keeping the gradients' rounding errors as feedback.

        It is None unless the gradients were compressed.
        """
        if not self.unsettled.is_set:
            return None
        return programs.settle_used if self._finds_unused else programs.settle

    def operands(self, indices: list[int], settings: Settings, state: AllState, check: bool) -> Any:
        if not self.unsettled.is_set:
            return {}
        params = [settings.params[index] for index in indices]
        if check:
            for index, param in zip(indices, params, strict=True):
                if param.grad is not None:
                    self._make_usable(settings.info(index), state)
        operands = self._feedback(params, state)
        # This runs at every step, and `map` avoids a Python loop over the parameters.
        operands[programs.PENDING] = list(map(self._pending.get, params))
        # DDP throws away the average of a parameter that no rank has used, and leaves zeros.
        if self._finds_unused:
            operands[programs.IS_USED.name] = [
                None if param.grad is None else param.grad.any().double() for param in params
            ]
        return operands

    def _feedback(self, params: list[Tensor], state: AllState) -> dict[str, list[Any]]:
        """This rank's feedback for each parameter, under the name that programs know it by."""
        key = feedback_key(self.rank)
        return {programs.FEEDBACK: [state.get(param, {}).get(key) for param in params]}

    def _make_usable(self, info: ParamInfo, state: AllState) -> None:
        """Makes sure that the parameter has feedback and a pending buffer that kernels can take."""
        entry = state[info.param]
        key = feedback_key(self.rank)
        entry[key] = usable_feedback(info, entry.get(key))
        if info.param not in self._pending:
            self._pending[info.param] = usable_feedback(info, None)

    def _exchange(self, bucket: GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:
            self._start()
        future = self._pipeline.add(self._legs(bucket), bucket.buffer())
        if bucket.is_last():
            self._pipeline.finish()
            # DDP may have regrouped the parameters into fewer buckets.
            self._buckets = {
                index: built for index, built in self._buckets.items() if index <= bucket.index()
            }
            self.unsettled.is_set = self._compressing is not None
            self._compressing = None
        return future

    def _start(self) -> None:
        if ddp_tolerates_uneven_inputs(self._model()):
            raise RuntimeError(
                "QAdam cannot run under DDP's join(): a rank that no longer steps would decode "
                "with an old variance. Give all ranks equally many batches"
            )
        begin = self._begin()
        assert begin is not None
        step = begin()
        self._pipeline = Pipeline()
        if not self._ranks_agree:
            self._check_agreement(step)
        if (
            self._steps_seen < step.warmup_steps
        ):  # asking waits for the device, so stop after warm-up
            self._steps_seen = step.steps()
        self._compressing = step if self._steps_seen >= step.warmup_steps else None
        self._indices = {id(param): index for index, param in enumerate(step.settings.params)}

    def _check_agreement(self, step: ExchangeStep) -> None:
        """Raises unless all ranks agree on the steps taken, the warm-up's length and the bits.

        Ranks in different phases would send messages of unequal size, which gloo aborts on.
        """
        numbers = [step.steps(), step.warmup_steps, step.bits]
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
        if self._compressing is None:
            return exact_legs(bucket.buffer(), self.replicas)
        step = self._compressing
        params = bucket.parameters()
        indices = [self._indices[id(param)] for param in params]
        situation = (
            step.bits,
            step.settings.configs[0].backend,
            bucket.buffer().data_ptr(),
            indices,
        )

        def take_snapshot() -> Snapshot:
            given = {WEIGHT: params, **self._feedback(params, step.state)}
            return Snapshot.of(given, params, step.state, (STEP, *keys_of(EXP_AVG_SQ)))

        def signature() -> object:
            """All that a compressed bucket is built for. If it changes, the bucket is rebuilt."""
            return situation, take_snapshot().fingerprints.tobytes()

        built_for, compressed = self._buckets.get(bucket.index(), (None, None))
        if compressed is None or built_for != signature():
            compressed = self._compress(bucket, list(map(step.settings.info, indices)), step)
            self._buckets[bucket.index()] = signature(), compressed
        scale = 1.0 if step.loss_scale is None else step.loss_scale
        return compressed.legs(take_snapshot(), scale, self.unsettled.is_set)

    def _compress(
        self, bucket: GradBucket, infos: list[ParamInfo], step: ExchangeStep
    ) -> CompressedBucket:
        for info in infos:
            step.manager.conform(info, step.state, step.settings.seed)
            step.state[info.param][STEP] = step.state[info.param][STEP].to(torch.int64)
            self._make_usable(info, step.state)
        pending = [self._pending[info.param] for info in infos]
        return CompressedBucket(
            infos, bucket.gradients(), pending, WIRE_FORMATS[step.bits], self.replicas
        )


class _ForwardHook:
    """Before each forward pass, has the exchange watch for gradients that no step has used.

    A copy of the model gets an inert hook, and so does not take the optimizer along.
    """

    def __init__(self, exchange: weakref.ref[Exchange] | None = None) -> None:
        self._exchange = exchange

    @untraced
    def __call__(self, _model: object, _inputs: object) -> None:
        exchange = None if self._exchange is None else self._exchange()
        if exchange is not None:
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
            param.requires_grad and gradient_dtype(param) not in (None, param.dtype)
            for param in model.parameters()
        ),
        "complex parameters": any(param.is_complex() for param in model.parameters()),
    }
    for what, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"QAdam cannot exchange the gradients of a DDP model with {what}")
    if not all(param.requires_grad for param in ddp_parameters(model)):
        raise ValueError("a parameter was frozen after DDP wrapped the model; freeze it before")
