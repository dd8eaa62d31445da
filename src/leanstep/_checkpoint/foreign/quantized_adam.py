"""The Adam state of bitsandbytes and torchao, read as torch's. Neither library is needed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

_FIRST, _SECOND = "exp_avg", "exp_avg_sq"
_NESTED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048)  # of bitsandbytes, since its release 0.44 and before
_ADEMAMIX_OPTIONS = ("alpha", "t_alpha", "t_beta3")  # bitsandbytes saves them with Adam too
_CHUNK = 1 << 20


class SavedByTorchao(Tensor):
    """Takes the attributes of one of torchao's tensor classes when a file is opened."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("a tensor of torchao's is no moment of Adam's")

    __reduce_ex__ = __torch_dispatch__


TORCHAO_CLASSES: list[Any] = [
    (SavedByTorchao, f"torchao.optim.subclass_{kind.lower()}.OptimState{kind}")
    for kind in ("8bit", "4bit", "Fp8")
]
"""For ``torch.serialization.safe_globals``."""


class Quantized(NamedTuple):
    """value = table[code] * scales[index // block], over the flattened tensor."""

    name: str
    shape: torch.Size
    codes: Tensor
    table: Tensor
    scales: Tensor
    block: int

    @classmethod
    def checked(
        cls, library: str, shape: torch.Size, codes: Any, table: Any, scales: Any, block: Any = None
    ) -> Quantized:
        parts, count = (codes, table, scales), shape.numel()
        if not all(type(part) is Tensor for part in parts):
            raise ValueError(f"lacks the codes, table or block scales that {library} saves")
        bits = 4 if table.numel() == 16 else 8
        blocks = _BLOCKS if block is None else [block] * (type(block) is int and block > 0)
        fitting = [size for size in blocks if scales.shape == (-(-count // size),)]
        is_whole = codes.element_size() == 1 and codes.numel() * 8 == count * bits
        if not (fitting and is_whole and table.shape == (2**bits,)):
            raise ValueError(f"has codes, table and scales of {library}'s that do not fit together")
        name = f"{library} {'fp8' if codes.is_floating_point() else f'{bits}-bit'}"
        return cls(name, shape, codes.view(torch.uint8), table, scales, fitting[0])

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def decoded(self) -> Tensor:
        codes, table = self.codes.reshape(-1), self.table.to(self.codes.device, torch.float32)
        if len(table) == 16:  # a byte stands for two values, the high half first
            table = torch.cartesian_prod(table, table)
        table = table.view(256, -1)
        values = table.new_empty(len(self.scales), self.block)
        targets = values.view(-1)[: self.shape.numel()].view(len(codes), -1)
        for part, target in zip(codes.split(_CHUNK), targets.split(_CHUNK), strict=True):
            torch.index_select(table, 0, part.int(), out=target)
        values *= self.scales[:, None].to(values)
        return targets.view(self.shape)


def _is_bitsandbytes(entry: object) -> bool:
    return isinstance(entry, Mapping) and (_NESTED in entry or "state1" in entry)


def _is_torchao(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "codes") and hasattr(value, "scale")


def library_of(entry: Mapping[str, Any]) -> str | None:
    """None for state in torch's layout or leanstep's."""
    if _is_bitsandbytes(entry):
        return "bitsandbytes"
    return "torchao" if any(map(_is_torchao, entry.values())) else None


def with_torchs_groups(state_dict: dict[str, Any]) -> dict[str, Any]:
    """bitsandbytes has options of its own, and its Adam decays as AdamW does."""
    state, groups = state_dict.get("state"), state_dict.get("param_groups")
    if not (isinstance(state, Mapping) and any(map(_is_bitsandbytes, state.values()))):
        return state_dict
    if not (isinstance(groups, Sequence) and all(isinstance(g, Mapping) for g in groups)):
        return state_dict
    if any(group.get("alpha") for group in groups):
        raise ValueError("of bitsandbytes' optimizers only Adam and AdamW load, not AdEMAMix")
    kept = ({k: x for k, x in group.items() if k not in _ADEMAMIX_OPTIONS} for group in groups)
    adamw = {"amsgrad": False, "decoupled_weight_decay": True}
    return state_dict | {"param_groups": [group | adamw for group in kept]}


def from_bitsandbytes(
    state_dict: dict[str, Any], keys: Sequence[str], options: Collection[str]
) -> dict[str, Any]:
    """For its other rules, whose files do not name them. `keys` are those of the moments."""
    if not any(map(_is_bitsandbytes, state_dict.get("state", {}).values())):
        return state_dict
    state = {}
    for saved_id, saved in state_dict["state"].items():
        entry: dict[str, Any] = {**saved, **saved.get(_NESTED, {})}
        moments = list[Tensor]()
        for number in (n for n in (1, 2) if f"state{n}" in entry):
            x, table = entry[f"state{number}"], entry.get(f"qmap{number}")
            is_stack = number == 1 and len(keys) > 2  # AdEMAMix's two momenta
            for place, own in enumerate(x if is_stack else [x]):
                if own.dtype == torch.uint8:
                    blocks = entry[f"absmax{number}"][place if is_stack else slice(None)]
                    own = Quantized.checked("bitsandbytes", own.shape, own, table, blocks).decoded()
                moments.append(own)
        state[saved_id] = {"step": entry["step"], **dict(zip(keys, moments, strict=True))}
    foreign = {*_ADEMAMIX_OPTIONS, "betas", "eps"} - {*options}
    groups = [{k: x for k, x in g.items() if k not in foreign} for g in state_dict["param_groups"]]
    return {"state": state, "param_groups": groups}


def parsed(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Under torch's keys, with `Quantized` for each compact moment. Errors lack their subject."""
    if not _is_bitsandbytes(entry):
        return {key: _from_torchao(x) if _is_torchao(x) else x for key, x in entry.items()}
    result = dict(entry)
    result |= result.pop(_NESTED, {})
    if not {"state1", "state2"} <= result.keys():
        raise ValueError("has one moment; of bitsandbytes' optimizers only Adam and AdamW load")
    for number, key in enumerate((_FIRST, _SECOND), 1):
        result[key] = x = result.pop(f"state{number}")
        if isinstance(x, Tensor) and x.dtype == torch.uint8:
            table, scales = (result.pop(f"{part}{number}", None) for part in ("qmap", "absmax"))
            result[key] = Quantized.checked("bitsandbytes", x.shape, x, table, scales)
    return result


def _from_torchao(x: Any) -> Quantized:
    table = getattr(x, "qmap", None)
    if table is None and isinstance(x.codes, Tensor) and x.codes.dtype == torch.float8_e4m3fn:
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(x.codes.dtype).float()
    block = getattr(x, "block_size", 0)
    return Quantized.checked("torchao", x.shape, x.codes, table, x.scale, block)


def outline(entry: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """What `decoded` will give, but of zeros that take no memory: enough to check it by."""
    try:
        moments = parsed(entry)
    except ValueError as error:
        raise ValueError(f"the saved state of {owner} {error}") from None
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    return {k: zero.expand(x.shape) if isinstance(x, Quantized) else x for k, x in moments.items()}


def decoded(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """One parameter's state in torch's layout. That of torch or leanstep comes back as it is."""
    if not library_of(entry):
        return entry
    moments = parsed(entry)
    result = {key: x.decoded() if isinstance(x, Quantized) else x for key, x in moments.items()}
    if isinstance(moments[_SECOND], Quantized):
        # A second moment that was rounded to zero would make the step m / eps. This makes it lr.
        pieces = (result[key].reshape(-1).split(_CHUNK) for key in (_FIRST, _SECOND))
        for first, second in zip(*pieces, strict=True):
            second += first.square() * (second == 0)
    return result
