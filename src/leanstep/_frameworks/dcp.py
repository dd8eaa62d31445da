"""torch's distributed checkpoints: ``get_state_dict``, ``set_state_dict`` and their kin."""

import weakref
from collections import defaultdict
from typing import Any

import torch

from leanstep._formats.layout import scale_key
from leanstep._frameworks import stack
from leanstep._torch import releases

_MODULE = "torch.distributed.checkpoint.state_dict"


class OptimizerState(defaultdict[Any, Any]):
    """`optimizer.state`, which never looks empty to a distributed checkpoint.

    To give an optimizer its state, torch takes a hidden step on zero gradients at a rate of zero.
    That would count as a step. leanstep needs none, since `state_dict` makes the state.
    """

    owner: weakref.ref[torch.optim.Optimizer] | None = None

    def __bool__(self) -> bool:
        if not releases.UNFLATTENS_RENAMED_STATE:
            _refuse_flattened_codes()  # this is torch's last question before it unflattens
        return len(self) > 0 or stack.is_running("torch.distributed.checkpoint.")

    def __missing__(self, key: Any) -> Any:
        # From a flattened state dict, torch hands over only the keys that an entry has already.
        optimizer = self.owner() if self.owner else None
        if optimizer is not None and stack.is_running(_MODULE, "_unflatten_optim_state_dict"):
            self.setdefault(key, {})
            optimizer.state_dict()
            return self.setdefault(key, {})
        return super().__missing__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and files get the plain dict that torch's optimizers have."""
        return defaultdict, (dict,), None, None, iter(self.items())


def _refuse_flattened_codes() -> None:
    """Raise if `set_state_dict` is about to look for flattened codes under their live keys."""
    for state_dict in stack.arguments_of(_MODULE, "_load_optim_state_dict", "state_dict"):
        if any(key.startswith("state.") and key.endswith(scale_key("")) for key in state_dict):
            raise ValueError(
                "flatten_optimizer_state_dict needs torch 2.10 or newer to load moments with "
                f"scales, and this is torch {torch.__version__}. Load the checkpoint with "
                "optimizer.load_distributed(model, path)"
            )


def is_loading() -> bool:
    """Whether `set_state_dict` is running, which leaves out the state of frozen parameters."""
    return stack.is_running(_MODULE, "_load_optim_state_dict")


def is_broadcasting() -> bool:
    """Whether `set_state_dict` is loading a state dict that only rank 0 was given."""
    options = stack.arguments_of(_MODULE, "_load_optim_state_dict", "info")
    return any(getattr(info, "broadcast_from_rank0", False) for info in options)
