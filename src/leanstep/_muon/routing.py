"""Which of a model's parameters are hidden matrices, and so are Muon's."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from leanstep._optimizers.groups import find_blocks, is_matrix

_HEADS = {"lm_head", "head", "classifier", "score", "qa_outputs", "unembed", "seq_relationship"}
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # of transformers, and of timm


def muon_options(model: nn.Module) -> dict[int, dict[str, Any]]:
    """The options of each parameter's group, by the parameter's id."""
    others = [x for name, x in model.named_modules() if _is_input_or_output(name, x)]
    others += _routers(model) + (_heads(model) or _last_map(model))
    for_adamw = {id(param) for module in others for param in module.parameters()}
    options: dict[int, dict[str, Any]] = {}
    for prefix, module in model.named_modules():
        owner = model.get_submodule(f".{prefix}".partition(".parametrizations.")[0][1:])
        for name, param in module.named_parameters(prefix, recurse=False):
            is_table = "embed" in name or name.endswith(("token", "A_log"))
            if id(param) in for_adamw or is_table or not is_matrix(name, param, owner):
                options[id(param)] = {"algorithm": "adamw"}
            else:
                options.setdefault(id(param), {"algorithm": "muon", **_stacking(param, owner)})
    return options


def _stacking(param: Tensor, owner: nn.Module) -> dict[str, bool]:
    return {"stacked": not hasattr(owner, "in_channels")} if param.dim() > 2 else {}


def _is_input_or_output(name: str, module: nn.Module) -> bool:
    return hasattr(module, "num_embeddings") or name.rpartition(".")[2] in _HEADS


def _routers(model: nn.Module) -> list[nn.Module]:
    """A gate is one only beside experts: in a plain feed-forward layer it is a hidden matrix."""
    found = []
    for parent in model.modules():
        children = dict(parent.named_children())
        has_experts = any("expert" in name for name in children)
        found += [
            child
            for name, child in children.items()
            if name == "router" or (has_experts and name.endswith(("gate", "gating", "router")))
        ]
    return found


def _heads(model: nn.Module) -> list[nn.Module]:
    """Those that the model declares."""
    getters = (getattr(x, name, None) for x in model.modules() for name in _HEAD_GETTERS)
    heads = (getter() for getter in getters if callable(getter))
    return [head for head in heads if isinstance(head, nn.Module)]


def _last_map(model: nn.Module) -> list[nn.Module]:
    """The last module with a matrix, unless the model ends with its repeated blocks."""
    hidden = {id(module) for block in find_blocks(model) for module in block.modules()}
    maps = [x for x in model.modules() if any(p.dim() > 1 for p in x.parameters(recurse=False))]
    return [last for last in maps[-1:] if id(last) not in hidden and last is not model]
