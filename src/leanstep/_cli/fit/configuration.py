"""Reads the configuration files of a model's folder, or of its repository on the Hub."""

import json
import re
from pathlib import Path
from typing import Any

_LARGEST_FILE = 10**7
_DEEPEST_NESTING = 32
_MOST_LAYERS = 1000
_MOST_LABELS = 10**6
_COUNTS_LAYERS = re.compile(r"(layers?|depths?|blocks?)$")
_NAMES_KERNELS = re.compile(r"(attn|experts)_implementation")


def read_json(source: str, name: str) -> dict[str, Any] | None:
    """The checked contents of one of the model's files, or None if it has no such file."""
    path = _find(source, name)
    if path is None:
        return None
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"its {name} is larger than {_LARGEST_FILE // 10**6} MB")
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {name} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"its {name} is not a JSON object")
    return _checked(contents, name, depth=0)  # type: ignore[no-any-return]


def _find(source: str, name: str) -> Path | None:
    place = Path(source).expanduser()
    if place.is_dir():
        return place / name if (place / name).is_file() else None
    if place.exists():
        raise ValueError("it is a file; name the folder that has the model's config.json")

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except errors.EntryNotFoundError:  # which includes a file that is not cached, when offline
        return None
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        if isinstance(error, errors.GatedRepoError):
            raise
        raise ValueError("it is neither a folder nor a model on the Hub") from None


def _checked(value: Any, key: str, depth: int) -> Any:
    """The value, without the keys that choose kernels, since those may name code on the Hub.

    It raises for a count that would keep a configuration's own constructor busy.
    """
    if depth > _DEEPEST_NESTING:
        raise ValueError(f"its configuration is nested more than {_DEEPEST_NESTING} deep")
    if isinstance(value, dict):
        return {
            name: _checked(item, name, depth + 1)
            for name, item in value.items()
            if not _NAMES_KERNELS.search(name)
        }
    if isinstance(value, list):
        return [_checked(item, key, depth + 1) for item in value]
    if isinstance(value, int | float):
        if _COUNTS_LAYERS.search(key) and value > _MOST_LAYERS:
            raise ValueError(f"its {key} asks for more than {_MOST_LAYERS:,} layers")
        if key == "num_labels" and value > _MOST_LABELS:
            raise ValueError(f"it has more than {_MOST_LABELS:,} labels")
    return value
