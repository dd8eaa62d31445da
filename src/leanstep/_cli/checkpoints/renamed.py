"""Models that transformers saves under other names, or in other pieces, than they train with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanstep._formats.floats import HALVES
from leanstep._printing import Refusal, first_sentence


class TrainingForm:
    """Only transformers knows how the two forms correspond, so it loads the model."""

    def __init__(self, folder: Path, saved: Mapping[str, Tensor]) -> None:
        try:
            import transformers

            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            kind: Any = getattr(transformers, (config.architectures or [""])[0])
            # In fp32, which rounds no weight.
            self._model, report = kind.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
        except Exception as error:  # a folder can raise nearly anything
            raise Refusal(
                f"the weights in {folder} have other names than their state, and transformers "
                f"cannot load them: {first_sentence(error)}"
            ) from None
        for name in (*report["missing_keys"], *report["unexpected_keys"]):
            raise Refusal(f"{name!r} in {folder} does not fit the model of its configuration")
        halves = {x.dtype for x in saved.values()} & HALVES.keys()
        for param in self._model.parameters() if len(halves) == 1 else ():
            if torch.equal(narrow := param.data.to(*halves), param.data):
                param.data = narrow
        self.weights: dict[str, Tensor] = dict(self._model.state_dict())

    def as_saved(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        saved = revert_weight_conversion(self._model, dict(weights))
        # safetensors takes no two tensors on the same memory.
        return {name: x.clone(memory_format=torch.contiguous_format) for name, x in saved.items()}
