"""Models that are saved in several files, or without the modules that were around them in training.

sentence-transformers trains "0.model.embeddings.weight" and "2.linear.weight", and saves
"embeddings.weight" in its folder and "linear.weight" in a subfolder. A reward model's head may lie
in a file beside the model's. So each file may lack one prefix of the optimizer's names.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from leanstep._cli.checkpoints import model_files
from leanstep._cli.checkpoints.files import Shape
from leanstep._cli.checkpoints.matching import WHAT_WORKS, bare
from leanstep._cli.checkpoints.saved import SavedParameter
from leanstep._printing import Refusal
from leanstep._torch.tensors import real_shape

_PEFT_PREFIX = ".base_model.model"
"""What PEFT puts before the names in an adapter's file, even if the trained model had none."""


@dataclass(frozen=True)
class Spread:
    """The weights of several files as one state dict, in which the optimizer's names are found."""

    weights: dict[str, Tensor]
    origins: dict[str, tuple[Path, str]]
    """Where each weight came from: the path of its model or file, and its name in that file."""

    def split(self, weights: Mapping[str, Tensor]) -> dict[Path, dict[str, Tensor]]:
        """Put new values of `self.weights` back under their paths and saved names."""
        by_path: dict[Path, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in weights.items():
            path, saved_name = self.origins[name]
            by_path[path][saved_name] = weight
        return dict(by_path)


def find(
    parameters: Sequence[SavedParameter], path: Path, model: Mapping[str, Tensor]
) -> Spread | None:
    """Find named parameters in the `model` that was read from `path`, and in the files beside it.

    Returns None if one is in no file, and refuses if one may be in several places.
    """
    shapes = {str(p.info.label): real_shape(p.info.param) for p in parameters}
    modules = _module_names(path)
    saved = {path: model}
    labels = {path: _labels(shapes, model, path, modules.get(path))}
    in_model = set(labels[path].values())
    remaining = {label: shape for label, shape in shapes.items() if label not in in_model}

    found_in = dict.fromkeys(in_model, path)
    for file, weights in model_files.beside(path).items():
        if weights.keys() == model.keys() and file.parent == path:
            continue  # another version of the model, such as its average
        module = modules.get(file.parent) if file.parent != path else None
        claimed = _labels(remaining, weights, file, module)
        if not claimed and in_model:
            # The model may only seem to have these weights, while this file does have them.
            rival = _labels({label: shapes[label] for label in in_model}, weights, file, module)
            if len(rival) == len(in_model):
                claimed = rival
        for label in claimed.values():
            if label in found_in:
                raise Refusal(
                    f"the state of {label!r} fits both {found_in[label]} and {file}. {WHAT_WORKS}"
                )
            found_in[label] = file
        if claimed:
            saved[file] = weights
            labels[file] = claimed
    if found_in.keys() != shapes.keys():
        return None

    spread = Spread({}, {})
    for file, file_weights in saved.items():
        for name, weight in file_weights.items():
            joined_name = labels[file].get(name, f"{name} in {file}")
            spread.weights[joined_name] = weight
            spread.origins[joined_name] = file, name
    return spread


def _labels(
    shapes: Mapping[str, Shape], weights: Mapping[str, Tensor], path: Path, module: str | None
) -> dict[str, str]:
    """The optimizer's name for each of one file's trained weights, under the prefix that fits most.

    `shapes` has the optimizer's names. `module` is a part that the prefix is known to have.
    """
    names = defaultdict(list)
    for name in weights:
        names[bare(name).removeprefix(_PEFT_PREFIX)].append(name)
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for label, shape in shapes.items():
        parts = bare(label).split(".")
        for start in range(1, len(parts)):
            if module is not None and module not in parts[:start]:
                continue
            fitting = names.get("." + ".".join(parts[start:]), [])
            if len(fitting) == 1 and real_shape(weights[fitting[0]]) == shape:
                by_prefix[".".join(parts[:start])][fitting[0]] = label
    ranked = sorted(by_prefix.values(), key=len, reverse=True)
    if len(ranked) > 1 and len(ranked[0]) == len(ranked[1]):
        first, second = (next(iter(labels.values())) for labels in ranked[:2])
        raise Refusal(f"{path} fits the state of both {first!r} and {second!r}. {WHAT_WORKS}")
    return ranked[0] if ranked else {}


def _module_names(folder: Path) -> dict[Path, str]:
    """The name of the module that each folder holds, if sentence-transformers has listed them."""
    listing = folder / "modules.json"
    if not listing.is_file():
        return {}
    with model_files.opening(listing, "a list of modules"):
        modules = json.loads(listing.read_bytes())
        return {folder / module["path"]: str(module["name"]) for module in modules}
