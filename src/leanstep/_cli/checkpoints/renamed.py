"""Models that transformers saves under other names, or in other pieces, than they train with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanstep._cli.checkpoints.matching import WHAT_WORKS
from leanstep._formats.floats import HALVES
from leanstep._frameworks import transformers_releases
from leanstep._printing import Refusal, first_sentence


class TrainingForm:
    """A saved model's `weights` under the names, and in the pieces, that it trains with.

    Only transformers knows how the two forms correspond, so this has it load the model.
    """

    def __init__(self, folder: Path, saved: Mapping[str, Tensor]) -> None:
        try:
            import transformers

            transformers_releases.refuse_unsupported()
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            architectures = config.architectures or [""]
            model_class: Any = getattr(transformers, architectures[0])
            # Loading in fp32 rounds no weight.
            in_fp32 = {transformers_releases.dtype_keyword(): torch.float32}
            self._model, report = model_class.from_pretrained(
                folder, **in_fp32, output_loading_info=True
            )
        except Exception as error:  # a folder can raise nearly anything
            raise Refusal(
                f"the weights in {folder} have other names than their state, and transformers "
                f"cannot load them: {first_sentence(error).rstrip('.')}. {WHAT_WORKS}"
            ) from None
        misfits = [*report["missing_keys"], *report["unexpected_keys"]]
        if misfits:
            raise Refusal(f"{misfits[0]!r} in {folder} does not fit the model of its configuration")
        # Master bits belong to 16-bit weights, so each weight that fits gets that dtype back.
        halves = {weight.dtype for weight in saved.values()} & HALVES.keys()
        if len(halves) == 1:
            (half,) = halves
            for param in self._model.parameters():
                narrow = param.data.to(half)
                if torch.equal(narrow, param.data):
                    param.data = narrow
        self.weights: dict[str, Tensor] = dict(self._model.state_dict())

    def as_saved(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert weights of the training form back to the names and pieces that are saved."""
        saved = transformers_releases.as_saved(self._model, weights)
        # safetensors takes no two tensors on the same memory.
        return {name: x.clone(memory_format=torch.contiguous_format) for name, x in saved.items()}
