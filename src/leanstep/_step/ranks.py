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
        """An empty collective for each process group. It is None until the first step."""
        self._replicas_seed: int | None = None
        """The seed of another of DDP's replicas, if it was found to differ from this rank's."""

    def before(self, batch: Batch, settings: Settings, present: list[bool], scale: float) -> None:
        """Begin the comparison for a step that is about to run.

        `present` says which parameters have a gradient. `scale` is the last loss scale that was
        loaded.
        """
        if self._groups is None:
            self._groups = _groups(settings, batch.device)
            self._compare_seeds(batch, settings)
        if self._replicas_seed not in (None, settings.seed):
            raise ValueError(
                f"this rank rounds with seed={settings.seed}, and another with "
                f"seed={self._replicas_seed}, so DDP's replicas would drift apart: give all ranks "
                "the same seed"
            )
        if self._groups or batch.binder.collectives:
            facts = self._facts(settings, present, scale)
            self.agreement.begin(batch.binder.collectives, facts, self._groups)

    def _compare_seeds(self, batch: Batch, settings: Settings) -> None:
        """Find out whether possible replicas would round stochastically with different seeds.

        A step with DTensors or collectives is left to the `Agreement`.
        """
        is_stochastic = any(kind.spec.layout.stochastic for kind in batch.binder.distinct)
        if not is_stochastic or has_dtensors(settings.params) or batch.binder.collectives:
            return
        shapes = [None if is_lazy(param) else param.shape for param in settings.params]
        first = first_seed(settings.seed, shapes)
        if first == settings.seed:
            return
        if ddp.averages_any(settings.params):
            self._replicas_seed = first
        else:  # the training loop may average gradients by itself
            warnings.warn(
                f"this rank rounds with seed={settings.seed}, and another with "
                f"seed={first}. If they hold replicas, those will drift apart",
                RuntimeWarning,
                stacklevel=3,
            )

    def _facts(self, settings: Settings, present: list[bool], scale: float) -> Facts:
        """What must be equal on all ranks, under the names by which an error refers to it."""
        config = settings.step
        options = settings.options
        of_step = {
            "max_grad_norm or clip_scope": config.clip_scope,
            "skip_nonfinite or max_grad_norm": config.checks,
            "loss_scale": (config.loss_scale, options[0]["loss_scale"]),
        }
        names = [name for name in options[0] if name not in (*_LOCAL_OPTIONS, *of_step)]
        of_parameters: dict[str, object] = {
            "which parameters have a gradient": present,
            "their calls of load_state_dict() and reset_state()": self.restarts,
            "dynamic_scale": scale if config.loss_scale == "dynamic" else False,
            "lr": [
                None if isinstance(group["lr"], Tensor) else group["lr"]
                for group in settings.hyperparameters
            ],
            **{name: [group[name] for group in options] for name in names},
        }
        return Facts(of_step, of_parameters)


def _groups(settings: Settings, device: torch.device) -> list[Collective]:
    """An empty collective for each process group of the meshes, and for that of the partition.

    A mesh counts whether or not its parameters have gradients now.
    """
    shardings = [
        Sharding(param.device_mesh, tuple(param.placements), real_shape(param))
        for param in settings.params
        if is_dtensor(param) and param.device_mesh.get_coordinate() is not None
    ]
    groups = [Collective(group, device) for group in ShardSums(shardings, device).groups]
    if settings.partition.group is not None:
        groups.append(Collective(settings.partition.group, device, same_parameters=False))
    return groups
