"""What differs between the releases of transformers that leanstep supports."""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_OLDEST = (4, 54)


def _version() -> tuple[int, ...]:
    """The major and minor version of the transformers that has been imported."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def refuse_unsupported() -> None:
    """Raise if the process has imported a release of transformers that is too old."""
    if "transformers" in sys.modules and _version() < _OLDEST:
        raise ValueError(
            f"leanstep needs transformers {'.'.join(map(str, _OLDEST))} or newer, and this is "
            f"transformers {sys.modules['transformers'].__version__}"
        )


def dtype_keyword() -> str:
    """The keyword by which a model is loaded or built in a dtype."""
    return "dtype" if _version() >= (4, 56) else "torch_dtype"


def as_saved(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A model's weights under the names, and in the pieces, that ``save_pretrained`` gives them."""
    if _version() >= (5, 0):
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, dict(weights)))
    # Imported here, since `leanstep run` may import leanstep in the middle of this module's import.
    from safetensors.torch import load

    # Earlier releases only rename, and only while saving. So they get each weight's number to save.
    numbers = {name: torch.tensor(number) for number, name in enumerate(weights)}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict=numbers)
        saved = load((Path(folder) / "model.safetensors").read_bytes())
    in_order = list(weights.values())
    return {name: in_order[int(number)] for name, number in saved.items()}
