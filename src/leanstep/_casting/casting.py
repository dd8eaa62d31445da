"""Decides when an optimizer's weights are cast, and keeps that right as the run goes on.

A weight is cast at the end of the backward pass that has shown that autocast rounds it. Under DDP
the ranks must agree first, so it is cast at the next step. A checkpoint names the weights that
were cast, and they are cast before the next forward pass, so that a resumed run repeats exactly.
"""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from leanstep._backward.applied_gradients import has_unapplied_gradient
from leanstep._backward.autograd import BackwardCall
from leanstep._casting import weight
from leanstep._casting.gradients import gradient_edge, is_gradient_held, set_gradient_dtype
from leanstep._casting.master import MasterBits, Owner
from leanstep._casting.models import weights_that_set_a_dtype
from leanstep._casting.refusals import HELD_GRADIENT, lasting_holds, refuse_unsupported, why_held
from leanstep._casting.sums import LONGEST_BF16_SUM, GradientSums
from leanstep._casting.survey import Survey, Verdict, can_be_cast
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._frameworks import ddp, ddp_buckets
from leanstep._torch.hooks import remove_hooks
from leanstep._torch.modes import Uninterrupted, outside_autograd, untraced
from leanstep._torch.private import autograd_engine, is_graph_kept

_NO_TASK = -1
_MOST_VOTES = 16
"""For how many steps DDP's ranks ask each other about a weight that none of them has judged."""
_NOTHING_CAST = (
    "no weight was cast to bf16, since none was rounded by torch.autocast(dtype=torch.bfloat16). "
    "Without autocast, and under fp16 autocast, the weights stay as they are. So do adapters"
)
_REDUCES_EVERY_PASS = (
    "the cast weights go back to fp32, since DDP reduces their gradients after too many "
    "micro-batches of one step, and in bf16 those errors add up. To keep them cast, run all but "
    "the last micro-batch inside `with model.no_sync():`"
)


class Casting:
    """One optimizer's cast weights. It does nothing until it is started.

    The optimizer owns this object, which therefore holds the optimizer weakly.
    """

    def __init__(self, optimizer: Owner) -> None:
        self.is_started = False
        self.weights: dict[Tensor, None] = {}
        """The weights that are cast, as an ordered set."""
        self.earlier_edges: dict[Tensor, GradientEdge] = {}
        """Until the next update, the accumulator that each weight had before it was cast."""
        self._weak_optimizer = weakref.ref(optimizer)
        self._survey = Survey(self._on_gradient)
        self._sums = GradientSums()
        self._votes: Counter[Tensor] = Counter()
        self._saved_as_cast: dict[Tensor, torch.dtype] = {}
        """The weights that a loaded checkpoint had cast, each with the dtype of its gradient."""
        self._backward: BackwardCall | None = None
        """The backward pass at whose end weights will be cast."""
        self._last_task = _NO_TASK
        """The id of the backward pass in which the last update began."""
        self._has_stepped = False
        self._owes_verdict = True
        """Whether the user has yet to be told if nothing gets cast."""
        self._module_hooks: list[RemovableHandle] = []
        self._buckets = ddp_buckets.BucketKeeper(self._before_ddp_forward, LONGEST_BF16_SUM)

    @property
    def _optimizer(self) -> Owner:
        optimizer = self._weak_optimizer()
        assert optimizer is not None
        return optimizer

    def start(self, model: nn.Module | None) -> None:
        """Begin to watch the model's weights or, without a model, all of the optimizer's."""
        optimizer = self._optimizer
        refuse_unsupported(optimizer)
        params = optimizer._settings().params
        if model is not None:
            of_model = set(model.parameters())
            params = [param for param in params if param in of_model]
            if not params:
                raise ValueError("the optimizer has none of the model's parameters")
        if not self.is_started:
            optimizer.register_step_post_hook(_after_step)
        self.is_started = True
        self._survey.watch(params)
        if model is None:
            self._watch_forward_passes()
        else:
            self._survey.unwatch(weights_that_set_a_dtype(model))
        _watch_other_optimizers()
        optimizer._ddp.on_wrapper = self._on_wrapper
        for wrapper in ddp.wrappers_of(params):
            self._on_wrapper(wrapper, wrapper.module)
        self._cast_as_saved()

    def on_new_parameters(self, params: Sequence[Tensor]) -> None:
        """Take over parameters that have joined the optimizer, from any other that cast them."""
        for param in params:
            if isinstance(param, weight.CastWeight) and param not in self.weights:
                _release_for_good(param)
            elif isinstance(param, weight.LiveView) and isinstance(param, nn.Parameter):
                weight.make_ordinary(param)
        if self.is_started:
            self._survey.watch(params)

    def _watch_forward_passes(self) -> None:
        """Hook all modules, until the model has been found, or a gradient or a step comes."""
        weak_self = weakref.ref(self)
        hooks = self._module_hooks

        def before_forward(module: nn.Module, _inputs: object) -> None:
            if not torch.compiler.is_compiling():
                casting = weak_self()
                if casting is None or casting._before_forward(module):
                    remove_hooks(hooks)

        if not hooks:
            hooks.append(register_module_forward_pre_hook(before_forward))
            weakref.finalize(self, remove_hooks, hooks)

    @untraced
    def _before_forward(self, module: nn.Module) -> bool:
        """Do what has waited for the model, and return whether that is all done."""
        watched = self._survey.verdicts.keys()
        params = {*module.parameters()}
        if params.isdisjoint(watched):
            return not watched
        self._survey.unwatch(weights_that_set_a_dtype(module))
        if self._saved_as_cast and torch.is_grad_enabled():  # a single rank may be evaluating
            self._settle_with_all_ranks()
        return params.issuperset(watched) and not self._saved_as_cast

    # Casting

    def _on_gradient(self) -> None:
        if self._backward is None or self._backward.abandoned:
            remove_hooks(self._module_hooks)
            # Queued once more, it runs after all else that waits for the end of the pass.
            self._backward = BackwardCall(
                lambda: autograd_engine().queue_callback(self._after_backward), lambda: None
            )

    def _after_backward(self) -> None:
        self._backward = None
        if self._weak_optimizer() is None:
            return
        # A graph that is kept may run again, and a compiled one needs the weights as they were.
        if not (self._buckets.is_watching or is_graph_kept()):
            self._settle(self._checked_verdicts(self._survey.verdicts))

    def before_step(self) -> None:
        """Cast what has waited for the ranks to agree. Raises if a wrapper has come in between."""
        remove_hooks(self._module_hooks)
        if not self._has_stepped:
            refuse_unsupported(self._optimizer)
        self._settle_with_all_ranks()
        weight.take_writes_of_aliases(self.weights)
        if self._owes_verdict and (self._has_stepped or not self._survey.verdicts):
            self._owes_verdict = False
            if all(param.dtype != torch.bfloat16 for param in self._optimizer._settings().params):
                warnings.warn(_NOTHING_CAST, stacklevel=1)
        self._has_stepped = True

    def _settle_with_all_ranks(self) -> None:
        waiting = [param for param in self._survey.verdicts if param.requires_grad]
        verdicts = self._checked_verdicts(waiting)
        if waiting:
            for wrapper in ddp.wrappers_of(waiting):
                verdicts |= self._agreed(wrapper, verdicts)
        self._settle(verdicts)

    def _agreed(
        self, wrapper: DistributedDataParallel, verdicts: Mapping[Tensor, Verdict]
    ) -> dict[Tensor, Verdict]:
        """The verdicts of all ranks together, on those weights that the wrapper has."""
        params = [param for param in wrapper.parameters() if param in verdicts]
        largest = ddp_buckets.largest_over_ranks(wrapper, [verdicts[param] for param in params])
        self._votes.update(params)
        agreed: dict[Tensor, Verdict] = dict(zip(params, map(Verdict, largest), strict=True))
        for param, verdict in agreed.items():
            if verdict is Verdict.UNKNOWN and self._votes[param] >= _MOST_VOTES:
                agreed[param] = Verdict.STAYS_FP32
        return agreed

    def after_update(self) -> None:
        """Call it as each update begins. A step in backward has one for each of its parts."""
        self._sums.restart()
        self.earlier_edges.clear()
        task = autograd_engine().current_task()
        if task == _NO_TASK or task != self._last_task:
            self._last_task = task
            for param in self.weights:
                weight.master_of(param).outlast_reset(param)

    def _checked_verdicts(self, params: Iterable[Tensor]) -> dict[Tensor, Verdict]:
        """The survey's verdicts, less the weights that cannot be cast as things stand."""
        verdicts = {param: self._survey.verdicts[param] for param in params}
        rounded = [param for param, verdict in verdicts.items() if verdict is Verdict.ROUNDED]
        for param in {*rounded} - {*self._castable(rounded)}:
            verdicts[param] = Verdict.STAYS_FP32
        return verdicts

    def _castable(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Those of the parameters that nothing stands against. It warns of the others."""
        candidates = [
            param
            for param in params
            if can_be_cast(param) and self._optimizer._place_of(param) is not None
        ]
        holds = lasting_holds(candidates, self._buckets.lends_gradients)
        for reason, count in Counter(holds.values()).items():
            self._owes_verdict = False
            warnings.warn(f"{count} of the weights stay in fp32, since {reason}", stacklevel=1)
        return [param for param in candidates if param not in holds]

    def _settle(self, verdicts: Mapping[Tensor, Verdict]) -> None:
        self._cast([param for param, verdict in verdicts.items() if verdict is Verdict.ROUNDED])
        self._survey.unwatch(param for param, verdict in verdicts.items() if verdict)
        saved, self._saved_as_cast = self._saved_as_cast, {}
        if not self._buckets.is_watching:
            widened = [param for param, dtype in saved.items() if dtype == torch.float32]
            self._sums.widen(param for param in widened if param in self.weights)

    def _cast(self, params: Sequence[Tensor]) -> None:
        if not params:
            return
        optimizer = self._optimizer
        refuse_unsupported(optimizer)
        self._owes_verdict = False
        with Uninterrupted(), outside_autograd():
            self._survey.unwatch(params)
            torch.clear_autocast_cache()
            for param in params:
                accum_dtype = optimizer._info(param, "cast_weights").config.accum_dtype
                if param.requires_grad:
                    self.earlier_edges[param] = gradient_edge(param)
                weight.cast(param, MasterBits(optimizer, param))
                self.weights[param] = None
                self._convert_gradient(param, accum_dtype or torch.bfloat16)
                if accum_dtype is None:
                    self._sums.watch(param)
            for wrapper in ddp.wrappers_of(params):
                self._buckets.rebuild(wrapper)

    def _convert_gradient(self, param: Tensor, dtype: torch.dtype) -> None:
        if param.grad is not None and not has_unapplied_gradient(param):
            return  # a step in backward has left this stand-in, and expects to find it again
        set_gradient_dtype(param, dtype)
        offload = self._optimizer._gradient_offload
        if offload is not None:  # converting has fetched it
            offload.on_gradient(param)

    def on_release(self, param: Tensor) -> None:
        """Forget a weight that is ordinary again. If it is in fp32, it may be cast anew."""
        del self.weights[param]
        self.earlier_edges.pop(param, None)
        self._sums.unwatch(param)
        entry = self._optimizer.state.get(param, {})
        for key in RESIDUAL_KEYS:
            entry.pop(key, None)
        self._survey.watch([param])
        self._buckets.mark_stale()

    def on_gradient_dtype(self, param: Tensor) -> None:
        """Take note that the script has given a cast weight a gradient of another dtype."""
        if param.grad_dtype == torch.bfloat16:
            self._sums.widened.discard(param)
        else:
            self._sums.widened.add(param)

    def bequeath(self, state: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        """Leave the master bits in `state` to their weights, since the optimizer is dying."""
        for param in self.weights:
            weight.master_of(param).inherit(state.get(param, {}))

    # DDP

    def _on_wrapper(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        if any(p in self.weights or p in self._survey.verdicts for p in model.parameters()):
            self._narrow_gradients(model)
            self._buckets.watch(wrapper)

    def _before_ddp_forward(self, wrapper: DistributedDataParallel) -> None:
        if self._sums.is_losing_terms:
            self._sums.is_losing_terms = False
            for param in list(self.weights):
                _release_for_good(param)
            warnings.warn(_REDUCES_EVERY_PASS, stacklevel=1)
        will_reduce = wrapper.require_backward_grad_sync
        self._sums.reducing_ranks = wrapper.process_group.size() if will_reduce else 0
        if self._sums.widened and will_reduce:
            self._narrow_gradients(wrapper)

    def _narrow_gradients(self, model: nn.Module) -> None:
        """Round the long sums, since DDP reduces a gradient in its weight's dtype."""
        for param in self._sums.widened.intersection(model.parameters()):
            self._sums.widened.remove(param)
            if is_gradient_held(param):
                _release_for_good(param)
                warnings.warn(
                    f"a cast weight goes back to fp32, since {HELD_GRADIENT}", stacklevel=1
                )
            else:
                self._convert_gradient(param, torch.bfloat16)

    # Checkpoints

    @contextmanager
    def loading(self, saved_as_cast: dict[Tensor, torch.dtype]) -> Iterator[None]:
        """Keep the weights' values while the state is replaced, and then cast as the saver had.

        The values belong to the model, whose own checkpoint has all their bits.
        """
        kept = {param: weight.master_of(param).residuals(param) for param in self.weights}
        for param in self.weights:
            weight.master_of(param).forget_entry()
        try:
            yield
        finally:
            for param in self.weights:
                weight.master_of(param).store_residuals(param, kept.pop(param))
        self._saved_as_cast = saved_as_cast
        if self.is_started:
            self._cast_as_saved()

    def _cast_as_saved(self) -> None:
        """Cast what the checkpoint names, now if possible and else at the next forward pass."""
        verdicts = self._survey.verdicts
        waiting = [param for param in self._saved_as_cast if param in verdicts]
        verdicts.update(dict.fromkeys(waiting, Verdict.ROUNDED))
        # A distributed checkpoint is read through a state dict, which still shares the weights.
        has_other_ranks = dist.is_available() and dist.is_initialized()
        if waiting and (has_other_ranks or any(why_held(param) for param in waiting)):
            self._watch_forward_passes()
        else:
            self._settle(self._checked_verdicts(waiting))


@untraced
def _after_step(optimizer: Any, *_: object) -> None:
    weight.refresh_aliases(optimizer._casting.weights)


def _release_for_good(param: Tensor) -> None:
    optimizer = weight.master_of(param).optimizer
    weight.release(param)
    if optimizer is not None:
        optimizer._casting._survey.unwatch([param])


@cache
def _watch_other_optimizers() -> None:
    """From now on, a cast weight goes back to fp32 before another library's optimizer steps it."""

    @untraced
    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if hasattr(optimizer, "_casting"):
            return
        for group in optimizer.param_groups:
            for param in group["params"]:
                if isinstance(param, weight.CastWeight) and not _is_owners(group, param):
                    _release_for_good(param)

    register_optimizer_step_pre_hook(before_step)


def _is_owners(group: Mapping[str, object], param: Tensor) -> bool:
    """Whether the group is that of the optimizer which cast the weight, as a wrapper's are."""
    owner = weight.master_of(param).optimizer
    return owner is not None and any(group is own for own in owner.param_groups)
