"""``leanstep run``."""

import argparse
import contextlib
import importlib.util
import inspect
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from leanstep._cli.output import Refusal, size
from leanstep._interop.groups import adams_eps
from leanstep._interop.patches import PATCHES, Choice
from leanstep._interop.values import read_setting
from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.options import DEFAULTS
from leanstep._optimizers.registry import OPTIMIZERS, find_optimizer
from leanstep._runtime.plain import is_same

_SCRIPTS_OWN = ("lr", "betas", "weight_decay", "loss_scale")
_ROUTES = "Trainer's `optim` or timm's create_optimizer_v2"
_LAUNCHERS = "A launcher goes first, as in `torchrun ... -m leanstep run SCRIPT`"


def setting(text: str) -> tuple[str, Any]:
    try:
        return read_setting(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(
    script: str, args: Sequence[str], is_module: bool, name: str | None, options: Mapping[str, Any]
) -> None:
    """Frameworks are patched as the script imports them, since it may have set-up to do first."""
    from wrapt import register_post_import_hook

    was_asked = False

    def on_built(optimizer: Optimizer, asked: str) -> None:
        nonlocal was_asked
        was_asked = True
        _announce(optimizer, asked)

    def refuse_another(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not was_asked:
            kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            raise Refusal(
                f"{script} was about to train with a {kind} of its own; `leanstep run` can "
                f"replace only what comes from {_ROUTES}"
            )

    def patch(module_name: str, module: ModuleType) -> None:
        owner, attribute, value = PATCHES[module_name](module, Choice(name, options, on_built))
        undo.callback(setattr, owner, attribute, vars(owner)[attribute])
        setattr(owner, attribute, value)

    with contextlib.ExitStack() as undo:
        undo.enter_context(register_optimizer_step_pre_hook(refuse_another))
        undo.callback(vars(sys).update, argv=sys.argv, path=sys.path)
        first = Path.cwd() if is_module else Path(script).resolve().parent
        sys.argv, sys.path = [script, *args], [str(first), *sys.path]
        _check_options(name, options)  # a class of the user's may lie beside the script
        for module_name in PATCHES:
            register_post_import_hook(partial(patch, module_name), module_name)
        try:
            _execute(script, is_module)
        except SystemExit as stop:
            if stop.code:
                raise
    if not was_asked:
        raise Refusal(
            f"{script} never asked for an optimizer through {_ROUTES}, so leanstep was not used. "
            f"Processes that it starts are not reached. {_LAUNCHERS}"
        )


def _check_options(name: str | None, options: Mapping[str, Any]) -> None:
    """Before the script loads a model. Until it asks, any of the optimizers may be meant."""
    try:
        candidates = [find_optimizer(name)] if name else list(OPTIMIZERS.values())
    except ValueError as error:
        raise Refusal(f"--optimizer: {error}") from None
    for key in options.keys() & {*_SCRIPTS_OWN, "adam_eps", adams_eps(name or "adamw")}:
        raise Refusal(f"{key} comes from the script; set it there")
    errors = {}
    for candidate in candidates:
        try:
            candidate([{"params": []}], **options)
        except (TypeError, ValueError) as error:
            errors[candidate] = error
        else:
            return
    raise Refusal(f"--set: {errors[find_optimizer(name or 'adamw')]}")


def _execute(script: str, is_module: bool) -> None:
    """As ``python SCRIPT`` or ``python -m SCRIPT`` would."""
    if not is_module:
        if not Path(script).exists():
            raise Refusal(f"there is no script {script}; a module needs -m. {_LAUNCHERS}")
        runpy.run_path(os.path.abspath(script), run_name="__main__")
        return
    try:
        found = importlib.util.find_spec(script)
    except ImportError as error:
        raise Refusal(f"cannot import {script}: {error}") from None
    if found is None:
        raise Refusal(f"there is no module {script}")
    runpy.run_module(script, run_name="__main__", alter_sys=True)


def _announce(optimizer: Optimizer, asked: str) -> None:
    """Now what was chosen, and after the first step what it takes: sharding may come between."""
    always = (
        "lr",
        "betas",
        "eps",
        "adam_eps",
        "momentum",
        "weight_decay",
        "moments",
        "master_bits",
    )
    own = inspect.signature(type(optimizer)).parameters
    defaults = {key: parameter.default for key, parameter in own.items()} | dict(DEFAULTS)
    shown = {
        key: value
        for key, value in optimizer.defaults.items()
        if key in always or not is_same(value, defaults.get(key, value))
    }
    shown["weight_decay"] = max(group.get("weight_decay", 0) for group in optimizer.param_groups)
    listed = ", ".join(f"{key}={value!r}" for key, value in shown.items())
    _say(f"{type(optimizer).__name__}({listed}) in place of {asked}")
    has_stepped = False

    def after_step(optimizer: Any, *_: object) -> None:
        nonlocal has_stepped
        if not has_stepped:
            has_stepped = True
            _say(_savings(optimizer), start="\n")  # a progress bar may hold the line

    optimizer.register_step_post_hook(after_step)


def _savings(optimizer: Optimizer) -> str:
    memory = optimizer.memory()
    weights = (t.elements * t.master_bits // 8 - t.by_kind["masters"] for t in memory.tensors)
    torchs = sum(len(t.moments) * n for t, n in zip(memory.tensors, weights, strict=True))
    saved, masters = torchs - memory.total, memory.by_kind["masters"]
    return (
        f"state takes {size(memory.total)} in this process, {memory.bytes_per_parameter:.2f} bytes "
        f"a parameter{f', with {size(masters)} of master bits' if masters else ''}; "
        f"{size(abs(saved))} {'less' if saved >= 0 else 'more'} than the {size(torchs)} of "
        "torch's moments in the weights' dtype"
    )


def _say(line: str, start: str = "") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"{start}leanstep: {line}", file=sys.stderr)
