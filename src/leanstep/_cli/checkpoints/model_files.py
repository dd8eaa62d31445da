"""A model's weights, in a file of its own, in a checkpoint, or in a Hugging Face folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from leanstep._cli.checkpoints import files, folders, objects
from leanstep._cli.checkpoints.writing import is_one_of
from leanstep._printing import Refusal

_IN_A_FOLDER = (
    *("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin"),
    *("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"),
)
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state")


def paths(path: Path) -> list[Path]:
    """The files that hold the weights at `path`: itself, or the shards that it lists as an index.

    In a folder, the usual names of both are looked for, and there may be none.
    """
    if path.is_dir() and not files.is_distributed(path):
        for name in _IN_A_FOLDER:
            for file in (path / name, path / f"{name}.index.json"):
                if file.exists():
                    return paths(file)
        return []
    if path.suffix != ".json":
        return [path]
    with opening(path, "an index of shards"):
        shards = json.loads(path.read_bytes())["weight_map"].values()
        return [path.with_name(name) for name in dict.fromkeys(shards)]


def with_index(path: Path) -> list[Path]:
    """The `paths` of the weights, and the index beside them that lists just those."""
    found = paths(path)
    if not found:
        return []
    for name in _IN_A_FOLDER:
        index = found[0].with_name(f"{name}.index.json")
        with suppress(Refusal):
            if index.exists() and paths(index) == found:
                return [*found, index]
    return found


def beside(path: Path) -> dict[Path, dict[str, Tensor]]:
    """The contents of the other files of only tensors, in a model's folder and its subfolders."""
    if not path.is_dir() or files.is_distributed(path):
        return {}
    of_model = paths(path)

    def is_left_out(entry: Path) -> bool:
        return entry in of_model or folders.is_for_training(entry)

    found = {}
    try:
        candidates = list(folders.entries(path, is_left_out))
    except OSError as error:
        raise Refusal(f"cannot read {error.filename}: {error.strerror}") from None
    for file in candidates:
        if file.is_file() and file.suffix in (".safetensors", *files.TORCH_SUFFIXES):
            with suppress(Refusal):  # any file may have such a suffix
                content = _read(file)
                if _tensor_count(content) and _tensor_count(content) == len(content):
                    found[file] = model_in(content, file)
    return found


def refuse_overwriting(weights: Path, target: Path) -> None:
    if is_one_of(target, [weights, *paths(weights)]):
        raise Refusal(f"{target} holds the weights, and writing it would destroy the model")


@contextmanager
def opening(path: Path, kind: str) -> Iterator[None]:
    """Turn the errors of reading `path` into a `Refusal`. `kind` says what the file should be."""
    try:
        path.open("rb").close()  # safetensors calls every file that it cannot open missing
        yield
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Refusal(f"{path} is cut short, damaged, or not {kind}") from None


def _read(path: Path) -> Any:
    """The contents of a file. Its tensors are mapped, and so cost nothing until they are read."""
    if path.suffix != ".safetensors":
        return files.read(path)
    with opening(path, "a safetensors file"), safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def with_strides(path: Path) -> list[Any]:
    """The contents of those files that keep their tensors' order in memory, as only torch's do."""
    return [
        _read(file) for file in paths(path) if file.suffix != ".safetensors" and not file.is_dir()
    ]


def shapes(path: Path) -> list[tuple[str, files.Shape]]:
    return [shape for file in paths(path) for shape in files.tensor_shapes(_read(file))]


def weights(path: Path) -> dict[str, Tensor]:
    """The model's state dict, joined from all of its files."""
    found = paths(path)
    if not found:
        raise Refusal(f"{path} has no model.safetensors; name the weights with --weights FILE")
    joined: dict[str, Tensor] = {}
    for file in found:
        joined |= model_in(_read(file), file)
    return joined


def model_in(checkpoint: Any, path: Path) -> dict[str, Tensor]:
    """The model's state dict in a checkpoint.

    That is the checkpoint itself if it has only tensors, the dict under a usual key such as
    "model", or else the only dict that has tensors.
    """
    candidates = {}
    if isinstance(checkpoint, Mapping):
        candidates = {key: value for key, value in checkpoint.items() if _tensor_count(value)}
        if not candidates and _tensor_count(checkpoint) == len(checkpoint) > 0:
            candidates = {"model": checkpoint}
        for key in _MODEL_KEYS:
            if (
                isinstance(checkpoint.get(key), objects.Sealed)
                and not candidates.keys() & _MODEL_KEYS
            ):
                raise Refusal(
                    f"{key!r} in {path} is a pickled {checkpoint[key].saved_name}, and no state "
                    "dict; name a file with its state_dict() with --weights FILE"
                )
    usual = [key for key in candidates if key in _MODEL_KEYS]
    keys = usual or list(candidates)
    if len(keys) != 1:
        problem = f"several models, under {', '.join(map(repr, keys))}" if keys else "no model"
        raise Refusal(f"{path} holds {problem}; name the weights with --weights FILE")
    model = candidates[keys[0]]
    for name, value in model.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)) or value.is_sparse:
            raise Refusal(f"{name!r} in {path} is no dense tensor, so safetensors cannot hold it")
    return dict(model)


def _tensor_count(value: object) -> int:
    """How many of a dict's values are tensors. It is 0 for anything but a dict."""
    if not isinstance(value, Mapping):
        return 0
    return sum(isinstance(item, Tensor) for item in value.values())
