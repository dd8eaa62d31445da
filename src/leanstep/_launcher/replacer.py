"""Builds leanstep's optimizer in place of a script's, and looks after it from then on."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from leanstep._algorithms.prodigy import Prodigy
from leanstep._launcher import bitsandbytes, resuming
from leanstep._launcher.announcing import Announcer
from leanstep._launcher.assembling import assemble
from leanstep._launcher.choosing import Choice, choose
from leanstep._launcher.errors import refusal
from leanstep._launcher.hybrid import Replacement, in_our_form
from leanstep._launcher.models import find_model
from leanstep._launcher.stock import Stock, fit_into
from leanstep._launcher.trial.isolation import keeping_random_states
from leanstep._launcher.trial.matching import Trials
from leanstep._launcher.trial.scratch import Call, Original, Untriable, path_of
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.building import has_all
from leanstep._optimizer.cast_weights import CastEstimate, cast_weights_of
from leanstep._state.params import STEP
from leanstep._torch.releases import HAS_GRAD_DTYPE

_LEAST_PRODIGY_RATE = 0.1
"""A script with a lower rate has set it for another rule. Prodigy would learn nothing with it."""


class Asker(NamedTuple):
    """A framework that builds the optimizer for the script, and what it knows."""

    label: str
    """Its name for the optimizer, such as "adamw_8bit"."""
    model: nn.Module | None
    with_names: bool
    """Whether the groups should list the names of their parameters."""
    in_fp32: frozenset[int] = frozenset()
    """The ids of the parameters that it exempts from 8-bit state."""


class Replacer:
    """The one way by which every route builds leanstep's optimizer.

    Args:
        choice: What the user has asked for.
        is_for_script: Whether the calling code does not know leanstep. It then gets a hybrid, keeps
            its group keys for itself, and resumes with the user's options.
        on_built: Called with each new optimizer, and the name of the one that it replaces.
    """

    def __init__(
        self,
        choice: Choice,
        is_for_script: bool,
        on_built: Callable[[Optimizer, str], object] = lambda *_: None,
    ) -> None:
        self.choice = choice
        self.is_for_script = is_for_script
        self.trials = Trials()
        self.announcer = Announcer()
        self._on_built = on_built
        self._asker: Asker | None = None
        self._unstepped: weakref.WeakKeyDictionary[Any, Stock] = weakref.WeakKeyDictionary()
        """Our optimizers that have not stepped yet, each with the one that it replaces."""
        self._estimates: weakref.WeakKeyDictionary[Any, CastEstimate] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def asked_by(self, asker: Asker) -> Iterator[None]:
        """A context for the optimizers that a framework builds."""
        outer, self._asker = self._asker, asker
        try:
            yield
        finally:
            self._asker = outer

    def has_built(self, optimizer: Optimizer) -> bool:
        """Whether this has built the optimizer. Ask before its first step."""
        return optimizer in self._unstepped

    def replace(self, call: Call, instance: Any = None) -> Optimizer:
        """Build the optimizer that stands in for `call`. A script's `instance` becomes that."""
        try:
            original = Original.of(call)
        except Untriable as reason:
            path = path_of(call.kind)
            raise refusal(f"{path} is not replaced, since {reason}") from None
        with keeping_random_states():
            match, unused = choose(original, self.choice, self.trials)
        asker = self._asker or Asker(path_of(call.kind), None, with_names=match.needs_routes)
        model = asker.model
        if model is not None and not has_all(model, original.groups):
            model = None
        if model is None and match.needs_routes:
            model = find_model(param for group in original.groups for param in group["params"])
        if instance is None and self.is_for_script:
            instance = object.__new__(call.kind)
        options = self.choice.options
        optimizer = assemble(original, match, options, instance, model, asker.with_names)
        is_bitsandbytes = call.kind.__module__.startswith("bitsandbytes.")
        stock = Stock.named(asker.label, call.arguments, is_bitsandbytes)
        is_prodigy = "d_coef" in original.defaults
        self.adopt(optimizer, stock, unused, match.was_tried, has_own_rate=not is_prodigy)
        return optimizer

    def adopt(
        self,
        optimizer: Optimizer,
        stock: Stock,
        unused: list[str],
        was_tried: bool = False,
        has_own_rate: bool = True,
    ) -> None:
        """Choose the formats of a new optimizer, and announce it.

        Args:
            optimizer: leanstep's optimizer.
            stock: The optimizer that it replaces.
            unused: The script's arguments that it lacks.
            was_tried: Whether it has passed a trial against that optimizer.
            has_own_rate: Whether the script's rate is a real one, and no multiple of Prodigy's.
        """
        given = self.choice.options
        if self._asker:
            stock = stock._replace(bits_by_param=dict.fromkeys(self._asker.in_fp32, 32))
        self._unstepped[optimizer] = stock
        inside = partial(_call_inside, optimizer)
        if self.choice.weights:
            try:
                cast_weights_of(optimizer)
            except ValueError as error:
                raise refusal(str(error)) from None
        elif self.is_for_script and HAS_GRAD_DTYPE:  # without which no weight can be cast
            self._estimates[optimizer] = CastEstimate(optimizer)
        inside(fit_into, stock.with_overrides(), given)
        inside(
            self.announcer.tell_choice, stock, given, unused, not (was_tried or self.choice.name)
        )
        if isinstance(optimizer, Prodigy) and has_own_rate and "lr_ratio" not in given:
            inside(self._give_prodigy_its_rate)

        say = self.announcer.say
        optimizer.register_load_state_dict_pre_hook(partial(resuming.keep_formats, given, say))
        if stock.is_bitsandbytes:
            optimizer.register_load_state_dict_pre_hook(bitsandbytes.read_checkpoint)
        if self.is_for_script and given:
            optimizer.register_load_state_dict_pre_hook(partial(resuming.keep_flags, given))
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        self._on_built(optimizer, stock.name)

    def _give_prodigy_its_rate(self, optimizer: Optimizer) -> None:
        """Scale the script's rates so that the largest is 1. Its schedule keeps its shape."""
        rate = max(float(group["lr"]) for group in optimizer.param_groups)
        if rate >= _LEAST_PRODIGY_RATE:
            return
        if not rate:
            raise refusal(
                "Prodigy needs a rate near 1, but the script builds its optimizer with lr=0. Give "
                "the inverse of its highest rate as the option lr_ratio"
            )
        for group in (optimizer.defaults, *optimizer.param_groups):
            group["lr_ratio"] = 1 / rate
        self.announcer.say(
            f"Prodigy finds the rate itself, so the script's lr={rate:g} counts as 1 "
            f"(lr_ratio={1 / rate:g}). Its schedule still applies"
        )

    def _before_step(self, optimizer: Any, *_: object) -> None:
        stock = self._unstepped.get(optimizer)
        if stock:
            self.announcer.count_skips_from_here(optimizer)
            # By now the model may have been cast, and more overrides may have been registered.
            stock = self._unstepped[optimizer] = stock.with_overrides()
            if not any(STEP in entry for entry in optimizer.state.values()):
                _call_inside(optimizer, fit_into, stock, self.choice.options)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        stock = self._unstepped.pop(optimizer, None)
        if stock and self.is_for_script:
            estimate = self._estimates.pop(optimizer, None)
            castable = estimate.finish(optimizer) if estimate else set()
            _call_inside(optimizer, self.announcer.tell_memory, stock, castable)
        self.announcer.tell_skips(optimizer)


def _call_inside(optimizer: Optimizer, function: Callable[..., None], *args: Any) -> None:
    """Call a function of the optimizer while its groups have leanstep's form."""
    if isinstance(optimizer, Replacement):
        function = in_our_form(function)
    function(optimizer, *args)
