"""Muon."""

from __future__ import annotations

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

_OF_MUON = ("momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn")
_MOST_STEPS = 99


@register(
    Family(signature=frozenset({"momentum", "nesterov", "ns_coefficients", "ns_steps"})),
    replaces=[r"torch\.optim\.\w+\.Muon"],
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
    _continues = ("adam",)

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
        stacked: bool | None = None,
        split: Sequence[int] | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
        own |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps}
        own |= {"adjust_lr_fn": adjust_lr_fn, "stacked": stacked, "split": split}
        own |= {"algorithm": algorithm, "betas": betas, "adam_eps": adam_eps, "maximize": maximize}
        super().__init__(params, own | {"muon_beta2": muon_beta2}, options)

    @classmethod
    def _routed(cls, model: nn.Module | None, groups: list[Group], options: Group) -> Muon:
        """For `create_optimizer` and the trainers, with the rate that suits both algorithms."""
        if model is None:
            raise ValueError(
                "Muon finds the hidden matrices in the model, but was given only parameters; "
                "build it with leanstep.create_optimizer(model, 'muon')"
            )
        for name in options.keys() & {"stacked", "split"}:
            raise ValueError(f"{name} differs from weight to weight; set it in the groups")
        hidden = one_of(options.get("algorithm", "muon"), "algorithm", ("muon", "normuon"))
        routes = {
            param: route._replace(algorithm=hidden) if route.algorithm == "muon" else route
            for param, route in find_routes(model).items()
        }
        own = [routes[param] for group in groups for param in group["params"]]
        if all(route.algorithm != hidden for route in own):
            raise ValueError(
                "no trainable parameter is sure to be a hidden matrix, so Muon would get none. Use "
                f"AdamW, or give leanstep.Muon groups of your own.\n{_table(own[:20])}"
            )
        groups = divided(groups, {param: route.options for param, route in routes.items()})
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
        optimizer = cls(groups, **options)
        optimizer._routes = routes
        return optimizer

    def routing(self) -> str:
        """A table of every parameter, its algorithm, and the reason for that."""
        rows = []
        for info in self._settings().infos:
            algorithm = self.param_groups[info.group]["algorithm"]
            route = self._routes.get(info.param, Route(info.label or info.name, "", ""))
            is_own = route.algorithm == algorithm
            rows.append(route if is_own else Route(route.name, algorithm, "set in its group"))
        return _table(rows)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.routing()}" if self._routes else super().__repr__()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_routes": dict(self._routes)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `Optimizer.load_state_dict`. A run keeps the routes that it began with."""
        params = {route.name: param for param, route in self._routes.items()}
        saved = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
        with self._routed_as(saved if isinstance(saved, list) else [], "param_names", params):
            super().load_state_dict(state_dict)

    def load_distributed(
        self, model: nn.Module, directory: str | os.PathLike[str], key: str = "optimizer"
    ) -> None:
        """As `Optimizer.load_distributed`. A run keeps the routes that it began with."""
        from leanstep._checkpoint.distributed import Reader  # torch's package is slow to import

        names, saved = names_in(model), Reader(os.fspath(directory)).optimizer(key)["param_groups"]
        with self._routed_as(saved, "params", {names[id(p)]: p for p in model.parameters()}):
            super().load_distributed(model, directory, key)

    @contextmanager
    def _routed_as(
        self, saved: list[Any], key: str, params: Mapping[str, Tensor]
    ) -> Iterator[None]:
        """Another release may have chosen otherwise. If the load fails, the groups are restored."""
        before = list(self.param_groups)
        if self._routes and all(isinstance(group, Mapping) for group in saved):
            lists = [[params.get(name) for name in group.get(key, ())] for group in saved]
            self.param_groups[:] = rerouted(before, saved, lists)
        try:
            yield
        except BaseException:
            self.param_groups[:] = before
            raise

    def _settings(self) -> Settings:
        for group in self.param_groups:
            if "base_momentum" in group:  # torch's cyclic schedules write to `betas` if they can
                group["momentum"] = group["betas"][0]
        return super()._settings()

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        of_adamw = checks.read_adam_numbers({**group, "eps": group["adam_eps"]})
        momentum = checks.scheduled(group["momentum"], "momentum", "momentum value")
        decays = is_on(of_adamw["weight_decay"])
        stacked = None if group["stacked"] is None else flag(group, "stacked")
        function = _read_iteration(group)
        algorithm = one_of(group["algorithm"], "algorithm", ("muon", "normuon", "adamw"))
        kind = rule.NorMuon if algorithm == "normuon" else rule.Muon
        muon = kind(flag(group, "nesterov"), stacked, function.split, decays=decays)
        if algorithm == "adamw":
            adamw = AdamRule(is_l2=False, amsgrad=False, bias_correction=True, decays=decays)
            return adamw, of_adamw
        return muon, checks.read_decay(group) | {"momentum": momentum, "orthogonalize": function}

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

    def _own_group(self, saved: Group) -> Group:
        return _as_muon_group(saved)

    def _for_torch(
        self, state: dict[Any, Any], saved: list[Group], ids: list[list[Any]]
    ) -> dict[str, Any]:
        """Each group as torch's Muon would save it, or as its AdamW would."""
        exported = super()._for_torch(state, saved, ids)
        for group in exported["param_groups"]:
            own = {name: group.pop(name, None) for name in ("algorithm", "stacked", "split")}
            group.pop("muon_beta2", None)
            if own["algorithm"] == "adamw":
                group.update(eps=group["adam_eps"], amsgrad=False, decoupled_weight_decay=True)
                unknown = [*_OF_MUON, "adam_eps"]
            else:
                by_step = not isinstance(group["ns_coefficients"][0], int | float)
                is_plain = own["algorithm"] != "normuon" and not (own["stacked"] or own["split"])
                if by_step or group.get("maximize") or not is_plain:
                    raise ValueError(
                        "torch's Muon has no NorMuon, stacked, split, maximize or coefficients for "
                        "each step"
                    )
                unknown = ["betas", "adam_eps", "maximize", *TORCH_SWITCHES]
                for entry in filter(None, map(state.get, group["params"])):
                    del entry["step"]
            for name in unknown:
                group.pop(name, None)
        return exported


def _table(routes: Sequence[Route]) -> str:
    width = max((len(route.name) for route in routes), default=0)
    kinds = max((len(route.algorithm) for route in routes), default=0)
    return "\n".join(f"{x.name:{width}}  {x.algorithm:{kinds}}  {x.reason}" for x in routes)


def _as_muon_group(saved: Group) -> Group:
    """One that torch's AdamW saved, or that was exported for it, becomes an AdamW group."""
    of_adamw = {"amsgrad": False, "decoupled_weight_decay": True}
    if "algorithm" in saved or any(saved.get(name) != x for name, x in of_adamw.items()):
        return saved
    kept = {name: x for name, x in saved.items() if name not in ("eps", *of_adamw)}
    return kept | {"algorithm": "adamw", "adam_eps": saved["eps"]}


def _read_iteration(group: Group) -> Orthogonalize:
    count, given, split = group["ns_steps"], group["ns_coefficients"], group["split"]
    if type(count) is not int or not 0 <= count <= _MOST_STEPS:
        raise ValueError(f"ns_steps must be an integer from 0 to {_MOST_STEPS}, not {count!r}")
    given = POLAR_EXPRESS if isinstance(given, str) and given == "polar_express" else given
    by_step = is_sequence(given) and any(map(is_sequence, given))
    steps = given if by_step else [given] * max(count, 1)
    if len(steps) != max(count, 1) or not all(is_sequence(x) and len(x) == 3 for x in steps):
        raise ValueError(
            f"ns_coefficients must be three numbers, three for each of ns_steps={count}, or "
            f"'polar_express' with 5 steps, not {group['ns_coefficients']!r}"
        )
    if split is not None and not (
        is_sequence(split) and split and all(type(rows) is int and rows > 0 for rows in split)
    ):
        raise ValueError(f"split must list the matrices' row counts, not {split!r}")
    numbers = [[number(k, "ns_coefficients", -float("inf")) for k in step] for step in steps]
    adjust_lr = "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"]
    return Orthogonalize(
        steps=tuple((k0, k1, k2) for k0, k1, k2 in numbers[:count]),
        eps=number(group["eps"], "epsilon value"),
        adjust_lr=one_of(adjust_lr, "adjust_lr_fn", LR_ADJUSTMENTS),
        split=split and tuple(split),
        beta2=number(group["muon_beta2"], "muon_beta2", 0, 1),
    )
