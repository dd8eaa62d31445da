"""What the ranks that take a step together must have in common."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._distributed.agreement import Agreement, Collective, Facts, first_seed
from leanstep._distributed.sharding import Sharding, has_dtensors, is_dtensor
from leanstep._distributed.sums import ShardSums
from leanstep._frameworks import ddp
from leanstep._options.shared import OPTIONS
from leanstep._step.batch import Batch
from leanstep._step.settings import Settings
from leanstep._torch.tensors import real_shape

_LOCAL_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.may_differ_by_rank)


class RankCheck:
    """Compares this rank's step with the others', wherever there are any."""

    def __init__(self) -> None:
        self.agreement = Agreement()
        self.restarts = 0
        """How often state was loaded or reset. Comparing the state itself would wait for it."""
        self._groups: list[Collective] | None = None
        self._replicas_seed: int | None = None

    def before(self, batch: Batch, settings: Settings, present: list[bool], scale: float) -> None:
        """`present` says which parameters have a gradient. `scale` is the last one loaded."""
        if self._groups is None:
            self._groups = _groups(settings, batch.device)
            rounds = any(kind.spec.layout.stochastic for kind in batch.binder.distinct)
            if rounds and not (has_dtensors(settings.params) or batch.binder.collectives):
                shapes = [None if is_lazy(p) else p.shape for p in settings.params]
                first = first_seed(settings.seed, shapes)
                if first != settings.seed and ddp.averages_any(settings.params):
                    self._replicas_seed = first
                elif first != settings.seed:  # the loop may average gradients by itself
                    warnings.warn(
                        f"this rank rounds with seed={settings.seed}, and another with "
                        f"seed={first}. If they hold replicas, those will drift apart",
                        RuntimeWarning,
                        stacklevel=2,
                    )
        if self._replicas_seed not in (None, settings.seed):
            raise ValueError(
                f"this rank rounds with seed={settings.seed}, and another with "
                f"seed={self._replicas_seed}, so DDP's replicas would drift apart: give all ranks "
                "the same seed"
            )
        if self._groups or batch.binder.collectives:
            facts = self._facts(settings, present, scale)
            self.agreement.begin(batch.binder.collectives, facts, self._groups)

    def _facts(self, settings: Settings, present: list[bool], scale: float) -> Facts:
        config, options = settings.step, settings.options
        of_step = {
            "max_grad_norm or clip_scope": config.clip_scope,
            "skip_nonfinite or max_grad_norm": config.checks,
            "loss_scale": (config.loss_scale, options[0]["loss_scale"]),
        }
        names = [name for name in options[0] if name not in (*_LOCAL_OPTIONS, *of_step)]
        of_parameters: dict[str, object] = {
            "which parameters have a gradient": present,
            "their calls of load_state_dict() and reset_state()": self.restarts,
            "dynamic_scale": config.loss_scale == "dynamic" and scale,
            "lr": [
                None if isinstance(x["lr"], Tensor) else x["lr"] for x in settings.hyperparameters
            ],
            **{name: [own[name] for own in options] for name in names},
        }
        return Facts(of_step, of_parameters)


def _groups(settings: Settings, device: torch.device) -> list[Collective]:
    """Those of all meshes, whether or not their parameters have gradients now."""
    partition = settings.partition.group
    sharded = [
        p for p in settings.params if is_dtensor(p) and p.device_mesh.get_coordinate() is not None
    ]
    shardings = [Sharding(p.device_mesh, tuple(p.placements), real_shape(p)) for p in sharded]
    groups = [Collective(group, device) for group in ShardSums(shardings, device).groups]
    return groups + ([Collective(partition, device, same_parameters=False)] if partition else [])
