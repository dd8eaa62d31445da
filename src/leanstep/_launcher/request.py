"""What the user asked of ``leanstep run`` or ``compare``, as the command's processes get it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from leanstep._launcher.choosing import Choice
from leanstep._launcher.errors import NotReplaced
from leanstep._optimizer import registry
from leanstep._optimizer.building import adams_eps, framework_options
from leanstep._optimizer.registry import OptimizerName
from leanstep._torch.releases import require_grad_dtype

_SET_BY_THE_SCRIPT = ("lr", "betas", "weight_decay", "loss_scale", "adam_eps")


class Request(NamedTuple):
    """The value of the environment variable, before it is turned into JSON."""

    choice: Choice | None
    """None leaves the script its own optimizer, for a comparison."""
    folder: str
    """Where the processes leave word for the command."""
    comparison: Mapping[str, Any] | None = None
    """The arguments of `compare.observer.Observer`."""

    def to_json(self) -> str:
        return json.dumps([self.choice and vars(self.choice), self.folder, self.comparison])

    @classmethod
    def from_json(cls, text: str) -> Request:
        fields, folder, comparison = json.loads(text)
        if fields is None:
            return cls(None, folder, comparison)
        # JSON has made lists of the pairs.
        options = {k: tuple(x) if isinstance(x, list) else x for k, x in fields["options"].items()}
        return cls(Choice(**fields | {"options": options}), folder, comparison)

    @property
    def marker(self) -> Path:
        """A file that any process creates once it has one of leanstep's optimizers."""
        return Path(self.folder, "replaced")

    @property
    def refusal(self) -> Path:
        """A file with the reason, if a process was stopped."""
        return Path(self.folder, "refused")


def checked_choice(
    name: OptimizerName | None,
    options: Mapping[str, Any],
    replaced: Sequence[str],
    weights: str | None,
) -> Choice:
    """Refuse a bad choice now, before the script spends time loading a model."""
    _check_options(name, options)
    if weights:
        try:
            require_grad_dtype("casting weights")
        except ValueError as error:
            raise NotReplaced(str(error)) from None
    named = dict(map(_read_replacement, replaced))
    return Choice(name, options, named, weights)


def _read_replacement(text: str) -> tuple[str, str | None]:
    """Parse ``MODULE.CLASS[=NAME]`` into the class's path and the name of leanstep's optimizer."""
    path, _, name = (part.strip() for part in text.partition("="))
    if not ("." in path and all(map(str.isidentifier, path.split(".")))):
        raise NotReplaced(f"--replace takes MODULE.CLASS or MODULE.CLASS=NAME, not {text!r}")
    if name:
        try:
            registry.find_optimizer(name)
        except ValueError as error:
            raise NotReplaced(f"--replace {path}=NAME: {error}") from None
    return path, name or None


def _check_options(name: OptimizerName | None, options: Mapping[str, Any]) -> None:
    """Without a `name`, the script may ask for any optimizer, so one must accept the options."""
    likely_name = name or "adamw"
    try:
        registry.find_optimizer(likely_name)
    except ValueError as error:
        raise NotReplaced(f"--optimizer: {error}") from None
    conflicts = options.keys() & {*_SET_BY_THE_SCRIPT, adams_eps(likely_name)}
    if conflicts:
        raise NotReplaced(f"{min(conflicts)} comes from the script; set it there")
    candidates = [name] if name else registry.names()
    errors = {}
    for candidate in candidates:
        try:
            arguments = framework_options(candidate, {}, options)
            registry.find_optimizer(candidate)([{"params": []}], **arguments)
        except (TypeError, ValueError) as error:
            errors[candidate] = error
        else:
            return
    raise NotReplaced(f"--set: {errors[likely_name]}")
