"""Continues a PaddlePaddle run from its two files."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from leanstep._algorithms.adam import Adam
from leanstep._algorithms.lamb import Lamb
from leanstep._algorithms.sgd import SGD
from leanstep._checkpoint.naming import CHECKPOINTED_MODULE
from leanstep._optimizer.base import Optimizer
from leanstep._options.shared import kernel_seed
from leanstep._paddle.file import PaddleFile
from leanstep._paddle.state import PaddleState
from leanstep._state.masters import split_master
from leanstep._state.params import STEP
from leanstep._torch.modes import Uninterrupted, outside_autograd
from leanstep._torch.tensors import why_unwritable

_RENAMED_BUFFERS = {"running_mean": "_mean", "running_var": "_variance"}
_ONLY_IN_TORCH = "num_batches_tracked"


@dataclass(frozen=True)
class _Saved:
    """One tensor of the .pdparams file."""

    key: str
    value: Tensor
    static_name: str | None
    transposed: bool

    def oriented(self, tensor: Tensor) -> Tensor:
        """Turns a tensor from Paddle's layout of this weight to torch's, or back."""
        return tensor.T if self.transposed else tensor


def load_paddle(
    model: nn.Module,
    optimizer: Optimizer,
    pdparams: str | os.PathLike[str],
    pdopt: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    steps: int | None = None,
) -> dict[str, Any] | None:
    """Continue a run of Paddle's AdamW, Adam, Lamb or Momentum. Paddle need not be installed.

    Nothing changes unless both files fit the model and the optimizer. Paddle saves no
    hyperparameters, so the optimizer keeps its own: give it those of the run.

    Args:
        model: Receives the weights and buffers. Those of ``nn.Linear`` are transposed.
        optimizer: An `AdamW`, `Adam`, `Lamb` or `SGD` over the model, in any format.
        pdparams: The saved ``state_dict()`` of Paddle's model.
        pdopt: The saved ``state_dict()`` of Paddle's optimizer.
        names: Paddle's key for each key of ``model.state_dict()`` that differs from it.
        steps: How many steps the run has taken. By default the saved powers of the betas tell.

    Returns:
        The saved state of Paddle's learning-rate scheduler, if the run had one.
    """
    if not isinstance(optimizer, Adam | Lamb | SGD):
        kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise TypeError(f"load_paddle needs leanstep's AdamW, Adam, Lamb or SGD, not {kind}")
    if steps is not None and not (type(steps) is int and steps >= 0):
        raise ValueError(f"steps must be a whole number, not negative, but is {steps!r}")
    weights_file = PaddleFile(pdparams)
    sources = _match(model, weights_file, names or {})
    saved_state = PaddleState(PaddleFile(pdopt))

    with outside_autograd():
        for tensor, source in sources.items():
            master = saved_state.master(source.static_name or "", source.value.shape)
            if master is not None:
                sources[tensor] = replace(source, value=master)
        values = {tensor: source.oriented(source.value) for tensor, source in sources.items()}

        groups = optimizer.param_groups
        state = {}
        unstepped = []
        infos = optimizer._settings().infos
        for info in infos:
            if info.param not in sources:
                raise ValueError(f"{info.name} is in the optimizer, but not in the model")
            source = sources[info.param]
            betas = groups[info.group].get("betas", ())
            if source.static_name is None:
                raise weights_file.error(source.key, "has no inner name to find its state by")
            entry = saved_state.take(source.static_name, source.value.shape, info, betas, steps)
            if not entry and info.rule.moments:
                if info.param.requires_grad:
                    unstepped.append(source.key)
                continue
            values[info.param], residuals = split_master(
                info, values[info.param], kernel_seed(groups[0]["seed"])
            )
            state[info.index] = residuals | {
                key: value if key == STEP else source.oriented(value)
                for key, value in entry.items()
            }
        saved_state.refuse_leftovers()
        if unstepped:
            warnings.warn(
                f"{saved_state.file.path} has no state for {', '.join(unstepped)}; they start "
                "from zero moments",
                stacklevel=2,
            )

        saved_groups: list[dict[str, list[int]]] = [{"params": []} for _ in groups]
        for info in infos:
            saved_groups[info.group]["params"].append(info.index)
        with Uninterrupted():
            optimizer.load_state_dict({"state": state, "param_groups": saved_groups})
            for tensor, value in values.items():
                tensor.copy_(value)
    return saved_state.scheduler


def _match(model: nn.Module, file: PaddleFile, names: Mapping[str, str]) -> dict[Tensor, _Saved]:
    """Finds what the file holds for each of the model's tensors.

    A tied tensor has several keys, of which the file needs only one.
    """
    aliases: dict[Tensor, list[tuple[str, bool]]] = defaultdict(list)
    for tensor, key, transposed in _paddle_keys(model, names):
        aliases[tensor].append((key, transposed))

    sources: dict[Tensor, _Saved] = {}
    owners: dict[str, str] = {}  # for each inner name, the key that has claimed it
    for tensor, keys in aliases.items():
        found = [
            _read(file, tensor, key, transposed) for key, transposed in keys if key in file.entries
        ]
        if not found:
            first_key, _ = keys[0]
            raise file.error(first_key, "is missing; pass names= if Paddle calls it otherwise")
        first = sources[tensor] = found[0]
        for other in found[1:]:
            if (other.static_name, other.transposed) != (first.static_name, first.transposed):
                raise file.error(other.key, f"differs from {first.key!r}, but the model ties them")
        if first.static_name in owners:
            owner = owners[first.static_name]
            raise file.error(first.key, f"is tied to {owner!r}, but the model keeps them apart")
        if first.static_name is not None:
            owners[first.static_name] = first.key

    used = {key for keys in aliases.values() for key, _ in keys}
    for key in file.entries:
        if key not in used and file.static_names.get(key) not in owners:
            raise file.error(key, "is not in the model")
    return sources


def _paddle_keys(model: nn.Module, names: Mapping[str, str]) -> Iterator[tuple[Tensor, str, bool]]:
    """Each of the model's tensors, Paddle's key for it, and whether Paddle holds it transposed."""
    tensors = model.state_dict(keep_vars=True)
    unknown = names.keys() - tensors.keys()
    if unknown:
        name = next(iter(unknown))
        raise ValueError(f"names has {name!r}, which is not a key of the model's state dict")
    linear_weights = {
        f"{path}.weight".lstrip(".").replace(f"{CHECKPOINTED_MODULE}.", "")  # as state_dict does
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear)
    }
    for name, tensor in tensors.items():
        path, dot, leaf = name.rpartition(".")
        if not isinstance(tensor, Tensor) or leaf == _ONLY_IN_TORCH:
            continue
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError(f"{name!r} is a {type(tensor).__name__}: load into a plain model")
        if reason := why_unwritable(tensor):
            raise ValueError(f"{name!r} of the model {reason}")
        key = names.get(name, path + dot + _RENAMED_BUFFERS.get(leaf, leaf))
        yield tensor, key, name in linear_weights


def _read(file: PaddleFile, target: Tensor, key: str, transposed: bool) -> _Saved:
    """Takes the file's entry for `target`, after checking its shape and its kind of dtype."""
    value = file.entries[key]
    if not isinstance(value, Tensor):
        raise file.error(key, f"is a {type(value).__name__}, not an array")
    saved = _Saved(key, value, file.static_names.get(key), transposed)
    shape = tuple(saved.oriented(target).shape)
    if value.shape != shape:
        raise file.error(key, f"has shape {tuple(value.shape)}, where {shape} is needed")
    if value.is_floating_point() != target.is_floating_point():
        raise file.error(key, f"has dtype {value.dtype}, but the model has {target.dtype}")
    return saved
