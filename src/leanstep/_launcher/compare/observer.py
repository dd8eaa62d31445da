"""Watches a script's first steps from inside its process, writes down what it saw, and stops it."""

from __future__ import annotations

import atexit
import itertools
import os
import pickle
import random
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from leanstep._launcher import models
from leanstep._launcher.compare import controls, measuring
from leanstep._launcher.compare.results import RankResult, WeightSample
from leanstep._launcher.compare.saving import SavingGuard
from leanstep._launcher.patches import Patches
from leanstep._optimizer.base import Optimizer


class Observer:
    """It lasts as long as the process.

    Args:
        folder: Where it leaves its progress and its result.
        steps: After how many steps the script is stopped.
        nudge_bits: For the control of chance, the bits of the optimizer's coarsest numbers.
        drops_master_bits: True for the control of formats.
        began: When the run began, in seconds since the epoch.
        command_pid: The process of ``leanstep compare``.
    """

    def __init__(
        self,
        folder: str,
        steps: int,
        nudge_bits: int | None,
        drops_master_bits: bool,
        began: float,
        command_pid: int,
    ) -> None:
        self._folder = Path(folder)
        self._steps = steps
        self._nudge_bits = nudge_bits
        self._drops_master_bits = drops_master_bits
        self._pid = os.getpid()
        self._command_pid = command_pid
        self._ours: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._counts: Counter[Any] = Counter()
        """The steps that each optimizer has taken. One that another wraps is absent."""
        self._running: list[Any] = []
        self._stepped: dict[int, Any] = {}
        """Every optimizer that has stepped, wrapped or not, by its id."""
        self._first_weights: dict[Tensor, Tensor] = {}
        self._losses: dict[int, list[Tensor]] = {}
        self._unscaled: tuple[Any, Tensor] | None = None
        self._is_in_backward = False
        self._step_began = 0.0
        self._step_seconds: defaultdict[int, float] = defaultdict(float)
        self._step_ends: dict[int, float] = {}
        self._has_written = False
        self._ending = threading.Lock()

        patches = Patches()
        SavingGuard(patches, began, self._has_stepped, self._end, self._remove_later)
        models.note_modules(patches)
        _seed(patches)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.wrap(Optimizer, "_reset_runtime", self._note_ours)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self._write_result)  # for a script that ends sooner

    @property
    def _done(self) -> int:
        return max(self._counts.values(), default=0)

    def _has_stepped(self) -> bool:
        """Whether any process of the run has. Another may be the one that saves."""
        return bool(self._counts) or (self._folder / "progress").exists()

    def _remove_later(self, path: Path) -> None:
        with (self._folder / f"to-remove-{os.getpid()}").open("ab") as file:
            file.write(os.fsencode(path) + b"\0")

    def _note_ours(self, reset_runtime: Callable[..., None], optimizer: Optimizer) -> None:
        reset_runtime(optimizer)
        self._ours.add(optimizer)

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if isinstance(outputs, Tensor):
            self._unscaled = weakref.ref(scaled), outputs.detach()
        return scaled

    def _backward(
        self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_in_backward:  # reentrant checkpointing calls it too
            backward(tensors, *args, **kwargs)
            return
        for optimizer in list(self._ours):
            if optimizer._in_backward is not None:  # its weights change before any step()
                self._note_weights(optimizer)
        loss = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        if isinstance(loss, Tensor) and loss.numel() == 1:
            is_scaled = self._unscaled is not None and self._unscaled[0]() is loss
            value = self._unscaled[1] if self._unscaled and is_scaled else loss.detach()
            self._losses.setdefault(self._done, []).append(value.clone())
        self._is_in_backward = True
        try:
            backward(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False

    def _note_weights(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.requires_grad and param not in self._first_weights:
                    self._first_weights[param] = measuring.sample(param)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A hook, whose `args` begin with the optimizer. It may return other arguments."""
        self._running.append(optimizer)
        self._stepped[id(optimizer)] = optimizer
        if len(self._running) > 1:
            return None
        if self._counts[optimizer] >= self._steps:  # another one steps less often
            self._end()
        self._note_weights(optimizer)
        if callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": partial(self._run_closure, optimizer, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], partial(self._run_closure, optimizer, args[1]), *args[2:])
        else:
            self._nudge(optimizer)
        self._step_began = measuring.now()
        return args, kwargs

    def _run_closure(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        """Lightning computes the gradients inside the step. That is no part of the step's time."""
        began = measuring.now()
        loss = closure()
        self._nudge(optimizer)
        self._step_began += measuring.now() - began
        return loss

    def _nudge(self, optimizer: Any) -> None:
        if self._nudge_bits:
            controls.nudge_gradients(optimizer, self._nudge_bits, self._counts[optimizer])

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._drops_master_bits and isinstance(optimizer, Optimizer):
            controls.drop_master_bits(optimizer)
        # A step that raised has left its optimizers in the list.
        del self._running[self._running.index(optimizer) :]
        if self._running:
            return
        self._counts[optimizer] += 1
        self._step_ends[self._done] = measuring.now()
        self._step_seconds[self._done] += self._step_ends[self._done] - self._step_began
        if measuring.rank() == 0:
            (self._folder / "progress").write_text(str(self._done))
        if min(self._counts.values()) >= self._steps:
            self._end()

    def _end(self) -> None:
        """Write the result, and wait for the command to end all processes of the run at once."""
        if not self._counts or os.getpid() != self._pid:
            return
        with self._ending:  # a thread that comes later waits here
            self._write_result()
            (self._folder / f"waiting-{self._pid}").touch()
            while self._folder.exists() and psutil.pid_exists(self._command_pid):
                time.sleep(0.1)
            os._exit(1)

    def _write_result(self) -> None:
        if self._has_written or not self._counts or os.getpid() != self._pid:
            return
        self._has_written = True
        done = self._done
        names = measuring.names_of(list(self._first_weights))
        weights = {
            name: WeightSample(
                first.numpy(), measuring.sample(param).numpy(), measuring.share(param)
            )
            for name, (param, first) in zip(names, self._first_weights.items(), strict=True)
        }
        ends = [self._step_ends[step] for step in sorted(self._step_ends)]
        optimizers = list(self._stepped.values())
        result = RankResult(
            ranks=measuring.ranks_here(),
            steps=done,
            optimizers=list(dict.fromkeys(map(measuring.label, self._counts))),
            losses=[measuring.total(self._losses.get(step, [])) for step in range(done)],
            step_seconds=[self._step_seconds[step + 1] for step in range(done)],
            iteration_seconds=[after - before for before, after in itertools.pairwise(ends)],
            state_bytes=measuring.state_bytes(optimizers),
            peak_bytes=measuring.peak_bytes(),
            coarsest_bits=measuring.coarsest_bits(optimizers),
            is_exact=all(map(measuring.is_exact, optimizers)),
            weights=weights,
        )
        unfinished = self._folder / f"unfinished-{self._pid}"
        unfinished.write_bytes(pickle.dumps(result))
        unfinished.replace(self._folder / f"rank-{measuring.rank()}")


def _seed(patches: Patches) -> None:
    """Give a script that sets no seeds the same ones in every run. Its own come later, and win."""
    seed = measuring.rank()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    numbers = itertools.count()

    def default_rng(make: Callable[..., Any], seed: Any = None) -> Any:
        return make([measuring.rank(), next(numbers)] if seed is None else seed)

    patches.wrap(np.random, "default_rng", default_rng)
