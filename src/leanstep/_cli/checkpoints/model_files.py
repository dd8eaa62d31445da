"""A model's weights, in a file of its own, in a checkpoint, or in a Hugging Face folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from leanstep._cli.checkpoints import files
from leanstep._cli.checkpoints.writing import is_one_of
from leanstep._printing import Refusal

_IN_A_FOLDER = (
    *("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin"),
    *("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"),
)
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state")


def paths(path: Path) -> list[Path]:
    """A file, the shards that an index lists, or either from a folder, which may have none."""
    if path.is_dir() and not files.is_distributed(path):
        found = (path / (name + end) for name in _IN_A_FOLDER for end in ("", ".index.json"))
        return next((paths(file) for file in found if file.exists()), [])
    if path.suffix != ".json":
        return [path]
    with _opening(path, "an index of shards"):
        shards = json.loads(path.read_bytes())["weight_map"].values()
        return [path.with_name(name) for name in dict.fromkeys(shards)]


def refuse_overwriting(weights: Path, target: Path) -> None:
    if is_one_of(target, [weights, *paths(weights)]):
        raise Refusal(f"{target} holds the weights, and writing it would destroy the model")


@contextmanager
def _opening(path: Path, kind: str) -> Iterator[None]:
    try:
        path.open("rb").close()  # safetensors calls every file that it cannot open missing
        yield
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Refusal(f"{path} is cut short, damaged, or not {kind}") from None


def _read(path: Path) -> Any:
    """The tensors are mapped, and so cost nothing until they are read."""
    if path.suffix != ".safetensors":
        return files.read(path)
    with _opening(path, "a safetensors file"), safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def with_strides(path: Path) -> list[Any]:
    """What the files hold that keep their tensors' order in memory, which only torch's own do."""
    return [_read(x) for x in paths(path) if x.suffix != ".safetensors" and not x.is_dir()]


def shapes(path: Path) -> list[tuple[str, files.Shape]]:
    return [shape for file in paths(path) for shape in files.tensor_shapes(_read(file))]


def weights(path: Path) -> dict[str, Tensor]:
    if not (found := paths(path)):
        raise Refusal(f"{path} has no model.safetensors; name the weights with --weights FILE")
    return {name: x for file in found for name, x in model_in(_read(file), file).items()}


def model_in(checkpoint: Any, path: Path) -> dict[str, Tensor]:
    """The dict itself if it has only tensors, the one under a usual key, or else the only one."""
    candidates = {}
    if isinstance(checkpoint, Mapping):
        candidates = {key: x for key, x in checkpoint.items() if _tensors_in(x)}
        if not candidates and _tensors_in(checkpoint) == len(checkpoint) > 0:
            candidates = {"model": checkpoint}
    usual = [key for key in candidates if key in _MODEL_KEYS]
    if len(keys := usual or list(candidates)) != 1:
        problem = f"several models, under {', '.join(map(repr, keys))}" if keys else "no model"
        raise Refusal(f"{path} holds {problem}; name the weights with --weights FILE")
    for name, value in candidates[keys[0]].items():
        if not (isinstance(name, str) and isinstance(value, Tensor)) or value.is_sparse:
            raise Refusal(f"{name!r} in {path} is no dense tensor, so safetensors cannot hold it")
    return dict(candidates[keys[0]])


def _tensors_in(value: object) -> int:
    return sum(isinstance(x, Tensor) for x in value.values()) if isinstance(value, Mapping) else 0
