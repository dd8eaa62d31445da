"""The Muon optimizer: its options, its AdamW groups, and its checkpoints."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep import _legacy as legacy
from leanstep._algorithms.adam import AdamRule
from leanstep._algorithms.muon import rule
from leanstep._algorithms.muon.iteration import (
    LR_ADJUSTMENTS,
    POLAR_EXPRESS,
    Coefficients,
    Orthogonalize,
)
from leanstep._algorithms.muon.routing import Route, find_routes, rerouted
from leanstep._checkpoint.identity import Family
from leanstep._checkpoint.loading import saved_ids
from leanstep._checkpoint.naming import names_in
from leanstep._ir.rule import Rule
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.groups import divided
from leanstep._optimizer.registry import register
from leanstep._options import checks
from leanstep._options.checks import Betas, flag, is_on, is_sequence, number, one_of
from leanstep._options.plain import is_same
from leanstep._options.shared import TORCH_SWITCHES, Options
from leanstep._state.params import ParamInfo
from leanstep._step.settings import Group, Hyperparameters, Settings

_MUON_OPTIONS = ("momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn")
"""The options of torch's Muon that its AdamW lacks."""
_MAX_NS_STEPS = 99


@register(
    Family(signature=frozenset({"momentum", "nesterov", "ns_coefficients", "ns_steps"})),
    replaces=[r"torch\.optim(\.\w+)?\.Muon"],
    variants={"normuon": {"algorithm": "normuon"}},
)
class Muon(Optimizer):
    """Steps along each matrix's momentum, with its singular values brought near 1::

        b = momentum * b + (1 - momentum) * g
        x = (1 - momentum) * g + momentum * b if nesterov else b
        w = w * (1 - lr * weight_decay) - lr * s * newton_schulz(x / max(norm(x), eps))

    For ``r`` rows and ``c`` columns, ``s`` is ``sqrt(max(1, r / c))``, or ``0.2 * sqrt(max(r, c))``
    with ``adjust_lr_fn="match_rms_adamw"``. For a whole model, use `create_optimizer`.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        weight_decay: The share of a weight that a step at ``lr=1`` removes.
        momentum: How much of its buffer a step keeps.
        nesterov: Look one step ahead.
        ns_coefficients: The iteration's polynomial: one triple, one for each step, or
            ``"polar_express"`` for its five.
        eps: The least norm that is divided by.
        ns_steps: Steps of the iteration.
        adjust_lr_fn: ``None`` stands for ``"original"``.
        algorithm: ``"adamw"`` for a group of embeddings, heads and vectors. ``"normuon"`` divides
            each row of the update by the root of its average square, and keeps the update's norm.
        muon_beta2: How much of that average a step keeps.
        betas: Those of an AdamW group.
        adam_eps: Likewise.
        eps_hat: Likewise; see `AdamW`.
        stacked: Beyond 2 dimensions, whether the last two form each matrix, as for experts, or the
            whole is one matrix of (dim 0, rest), as for convolutions. ``None`` takes 4 or more for
            a convolution, and refuses 3.
        split: The row counts of the matrices that one weight holds, such as q, k and v.
        maximize: Climb the gradient.
        options: See `Options`.

    Examples:
        >>> import torch, leanstep
        >>> w = torch.zeros(2, 2, requires_grad=True)
        >>> opt = leanstep.Muon([w], lr=1.0)
        >>> w.grad = torch.diag(torch.tensor([3.0, 1.0]))
        >>> opt.step()
        >>> bool(((0.6 < -w.diag()) & (-w.diag() < 1.25)).all())
        True
    """

    _routes: Mapping[Any, Route] = {}
    """The route that `_routed` chose for each parameter. Empty if the user made the groups."""
    _continues = ("adam",)
    _neutral_options = {"eps_hat": False}  # noqa: RUF012
    _later_options = {"eps_hat": False}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients | Sequence[Coefficients] | Literal["polar_express"] = (
            3.4445,
            -4.7750,
            2.0315,
        ),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        *,
        algorithm: Literal["muon", "normuon", "adamw"] = "muon",
        muon_beta2: float = 0.95,
        betas: Betas = (0.9, 0.95),
        adam_eps: float = 1e-8,
        eps_hat: bool = False,
        stacked: bool | None = None,
        split: Sequence[int] | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "eps": eps,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "stacked": stacked,
            "split": split,
            "algorithm": algorithm,
            "betas": betas,
            "adam_eps": adam_eps,
            "maximize": maximize,
            "muon_beta2": muon_beta2,
            "eps_hat": eps_hat,
        }
        super().__init__(params, defaults, options)

    @staticmethod
    def _routed(
        model: nn.Module | None, groups: list[Group], options: Group
    ) -> tuple[list[Group], Mapping[Any, Route]]:
        """Divide the groups between Muon and AdamW, and return them with each parameter's route.

        `create_optimizer` and the trainers call this. It makes "match_rms_adamw" the default of
        `adjust_lr_fn` in `options`, so that one learning rate suits both algorithms.
        """
        if model is None:
            raise ValueError(
                "Muon finds the hidden matrices in the model, but was given only parameters; "
                "build it with leanstep.create_optimizer(model, 'muon')"
            )
        for name in ("stacked", "split"):
            if name in options:
                raise ValueError(f"{name} differs from weight to weight; set it in the groups")
        algorithm = one_of(options.get("algorithm", "muon"), "algorithm", ("muon", "normuon"))
        routes = {
            param: route._replace(algorithm=algorithm) if route.algorithm == "muon" else route
            for param, route in find_routes(model).items()
        }
        trained = [routes[param] for group in groups for param in group["params"]]
        if all(route.algorithm != algorithm for route in trained):
            raise ValueError(
                "no trainable parameter is sure to be a hidden matrix, so Muon would get none. Use "
                f"AdamW, or give leanstep.Muon groups of your own.\n{_table(trained[:20])}"
            )
        groups = divided(groups, {param: route.options for param, route in routes.items()})
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
        return groups, routes

    def routing(self) -> str:
        """A table of every parameter, its algorithm, and the reason for that."""
        rows = []
        for info in self._settings().infos:
            algorithm = self.param_groups[info.group]["algorithm"]
            route = self._routes.get(info.param, Route(info.label or info.name, "", ""))
            if route.algorithm != algorithm:
                route = Route(route.name, algorithm, "set in its group")
            rows.append(route)
        return _table(rows)

    def __repr__(self) -> str:
        if not self._routes:
            return super().__repr__()
        return f"{super().__repr__()}\n{self.routing()}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_routes": dict(self._routes)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as `Optimizer.load_state_dict` does.

        Each parameter goes on with the algorithm that it was saved with, Muon or AdamW, even if
        this release would choose the other for it.
        """
        params = {route.name: param for param, route in self._routes.items()}
        saved = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
        if not isinstance(saved, list):
            saved = []  # the base class says what is wrong with such a state dict
        with self._routed_as(saved, "param_names", params):
            super().load_state_dict(state_dict)

    def load_distributed(
        self, model: nn.Module, directory: str | os.PathLike[str], key: str = "optimizer"
    ) -> None:
        """Load as `Optimizer.load_distributed` does.

        Each parameter goes on with the algorithm that it was saved with, Muon or AdamW, even if
        this release would choose the other for it.
        """
        from leanstep._checkpoint.distributed import Reader  # torch's package is slow to import

        names = names_in(model)
        saved = Reader(os.fspath(directory)).optimizer(key)["param_groups"]
        params = {names[id(param)]: param for param in model.parameters()}
        with self._routed_as(saved, "params", params):
            super().load_distributed(model, directory, key)

    @contextmanager
    def _routed_as(
        self, saved: list[Any], key: str, params: Mapping[str, Tensor]
    ) -> Iterator[None]:
        """Regroup the parameters as in the `saved` groups, and undo that if the block raises.

        The release that saved them may have chosen other routes. Each saved group lists the names
        of its parameters under `key`, and `params` has the parameters by those names.
        """
        before = list(self.param_groups)
        if self._routes and all(isinstance(group, Mapping) for group in saved):
            saved_params = []
            for group in saved:
                saved_params.append([params.get(name) for name in group.get(key, ())])
            self.param_groups[:] = rerouted(before, saved, saved_params)
        try:
            yield
        except BaseException:
            self.param_groups[:] = before
            raise

    def _settings(self) -> Settings:
        for group in self.param_groups:
            # torch's cyclic schedulers add this key. They write the momentum to `betas` whenever
            # an optimizer has that option.
            if "base_momentum" in group:
                group["momentum"] = group["betas"][0]
        return super()._settings()

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        # The options of both algorithms are checked, whichever the group uses.
        adamw_numbers = checks.read_adam_numbers({**group, "eps": group["adam_eps"]})
        momentum = checks.scheduled(group["momentum"], "momentum", "momentum value")
        decays = is_on(adamw_numbers["weight_decay"])
        stacked = None if group["stacked"] is None else flag(group, "stacked")
        orthogonalize = _read_iteration(group)
        algorithm = one_of(group["algorithm"], "algorithm", ("muon", "normuon", "adamw"))
        nesterov = flag(group, "nesterov")
        eps_hat = flag(group, "eps_hat")
        if algorithm == "adamw":
            adamw = AdamRule(
                is_l2=False, amsgrad=False, bias_correction=True, eps_hat=eps_hat, decays=decays
            )
            return adamw, adamw_numbers
        rule_class = rule.NorMuon if algorithm == "normuon" else rule.Muon
        numbers = {**checks.read_decay(group), "momentum": momentum, "orthogonalize": orthogonalize}
        return rule_class(nesterov, stacked, orthogonalize.split, decays=decays), numbers

    def _checked_group(self, group: Group) -> list[ParamInfo]:
        is_adamw = group.get("algorithm", self.defaults["algorithm"]) == "adamw"
        if is_adamw and not is_same(group.get("eps", self.defaults["eps"]), self.defaults["eps"]):
            raise ValueError("eps is that of Muon's iteration; an AdamW group takes adam_eps")
        return super()._checked_group(group)

    def _read_saved(self, state_dict: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
        settings, state_dict = super()._read_saved(state_dict)
        for info, saved_id in zip(settings.infos, saved_ids(state_dict), strict=True):
            entry = state_dict["state"].get(saved_id)
            if isinstance(entry, dict) and "momentum_buffer" in entry and "exp_avg" in entry:
                legacy.drop_abandoned_moments(entry, info.managed_keys)
        return settings, state_dict

    def _adapted_group(self, saved: Group) -> Group:
        """Turn a group that torch's AdamW saved, or that was exported for it, into an AdamW one."""
        adamw_marks = {"amsgrad": False, "decoupled_weight_decay": True}
        is_adamws = all(saved.get(name) == value for name, value in adamw_marks.items())
        if "algorithm" in saved or not is_adamws:
            return saved
        kept = {name: value for name, value in saved.items() if name not in ("eps", *adamw_marks)}
        return kept | {"algorithm": "adamw", "adam_eps": saved["eps"]}

    def _for_torch(
        self, state: dict[Any, Any], saved: list[Group], ids: list[list[Any]]
    ) -> dict[str, Any]:
        """Export each group as torch's Muon would save it, or as its AdamW would."""
        exported = super()._for_torch(state, saved, ids)
        for group in exported["param_groups"]:
            if group.get("algorithm") == "adamw":
                group.update(eps=group["adam_eps"], amsgrad=False, decoupled_weight_decay=True)
                unknown_to_torch = [*_MUON_OPTIONS, "adam_eps"]
            else:
                _refuse_what_torch_lacks(group)
                unknown_to_torch = ["betas", "adam_eps", "maximize", *TORCH_SWITCHES]
                for param_id in group["params"]:
                    if state.get(param_id):
                        del state[param_id]["step"]  # torch's Muon counts no steps
            for name in ("algorithm", "stacked", "split", "muon_beta2", *unknown_to_torch):
                group.pop(name, None)
        return exported


def _table(routes: Sequence[Route]) -> str:
    """One line for each route. Unlike in `_printing.table`, the last column is not padded."""
    name_width = max((len(route.name) for route in routes), default=0)
    algorithm_width = max((len(route.algorithm) for route in routes), default=0)
    return "\n".join(
        f"{route.name:{name_width}}  {route.algorithm:{algorithm_width}}  {route.reason}"
        for route in routes
    )


def _refuse_what_torch_lacks(group: Group) -> None:
    """Raise if torch's Muon cannot take the steps that this group takes."""
    has_coefficients_by_step = not isinstance(group["ns_coefficients"][0], int | float)
    has_other_option = any(group.get(name) for name in ("stacked", "split", "maximize"))
    if has_coefficients_by_step or has_other_option or group.get("algorithm") == "normuon":
        raise ValueError(
            "torch's Muon has no NorMuon, stacked, split, maximize or coefficients for each step"
        )


def _read_iteration(group: Group) -> Orthogonalize:
    """Check a group's options for the Newton-Schulz iteration, and return the iteration."""
    count = group["ns_steps"]
    if type(count) is not int or not 0 <= count <= _MAX_NS_STEPS:
        raise ValueError(f"ns_steps must be an integer from 0 to {_MAX_NS_STEPS}, not {count!r}")
    triples = _coefficient_triples(group["ns_coefficients"], count)
    split = _read_split(group["split"])
    steps = []
    for triple in triples:
        k0, k1, k2 = (number(value, "ns_coefficients", -math.inf) for value in triple)
        steps.append((k0, k1, k2))
    adjust_lr = "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"]
    return Orthogonalize(
        steps=tuple(steps[:count]),
        eps=number(group["eps"], "epsilon value"),
        adjust_lr=one_of(adjust_lr, "adjust_lr_fn", LR_ADJUSTMENTS),
        split=split,
        beta2=number(group["muon_beta2"], "muon_beta2", 0, 1),
    )


def _coefficient_triples(given: Any, count: int) -> Sequence[Any]:
    """The option `ns_coefficients` as a triple for each of `count` steps.

    With no steps there is still one triple, so that its numbers are checked.
    """
    length = max(count, 1)
    triples: Sequence[Any]
    if isinstance(given, str) and given == "polar_express":
        triples = POLAR_EXPRESS
    elif is_sequence(given) and any(map(is_sequence, given)):
        triples = given
    else:
        triples = [given] * length
    if len(triples) != length or not all(is_sequence(x) and len(x) == 3 for x in triples):
        raise ValueError(
            f"ns_coefficients must be three numbers, three for each of ns_steps={count}, or "
            f"'polar_express' with 5 steps, not {given!r}"
        )
    return triples


def _read_split(split: Any) -> tuple[int, ...] | None:
    if split is None:
        return None
    if not (is_sequence(split) and split and all(type(rows) is int and rows > 0 for rows in split)):
        raise ValueError(f"split must list the matrices' row counts, not {split!r}")
    return tuple(split)
