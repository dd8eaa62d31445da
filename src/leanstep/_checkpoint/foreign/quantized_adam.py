"""The Adam state of bitsandbytes and torchao, read as torch's. Neither library is needed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

_FIRST = "exp_avg"
_SECOND = "exp_avg_sq"
_NESTED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048)  # bitsandbytes' block sizes: since its release 0.44, and before
_ADEMAMIX_OPTIONS = ("alpha", "t_alpha", "t_beta3")  # bitsandbytes saves them with Adam too
_CHUNK = 1 << 20  # the elements that are decoded at a time, which bounds the scratch memory


class SavedByTorchao(Tensor):
    """Stands in for torchao's tensor classes when a file is opened, and holds their attributes."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("a tensor of torchao's is no moment of Adam's")

    __reduce_ex__ = __torch_dispatch__


TORCHAO_CLASSES: list[Any] = [
    (SavedByTorchao, f"torchao.optim.subclass_{kind.lower()}.OptimState{kind}")
    for kind in ("8bit", "4bit", "Fp8")
]
"""Makes ``torch.serialization.safe_globals`` open torchao's tensors as `SavedByTorchao`."""


class Quantized(NamedTuple):
    """A quantized moment. Flattened, its value i is ``table[codes[i]] * scales[i // block]``."""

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
        """Build one from what a file holds, and raise if the parts do not fit together.

        Without `block`, the block size is whichever of bitsandbytes' fits the number of scales.
        """
        if not all(type(part) is Tensor for part in (codes, table, scales)):
            raise ValueError(f"lacks the codes, table or block scales that {library} saves")
        count = shape.numel()
        bits = 4 if table.numel() == 16 else 8
        block_sizes: Sequence[int] = ()
        if block is None:
            block_sizes = _BLOCKS
        elif type(block) is int and block > 0:
            block_sizes = (block,)
        fitting = [size for size in block_sizes if scales.shape == ((count + size - 1) // size,)]
        has_all_codes = codes.element_size() == 1 and codes.numel() * 8 == count * bits
        if not (fitting and has_all_codes and table.shape == (2**bits,)):
            raise ValueError(f"has codes, table and scales of {library}'s that do not fit together")
        kind = "fp8" if codes.is_floating_point() else f"{bits}-bit"
        return cls(f"{library} {kind}", shape, codes.view(torch.uint8), table, scales, fitting[0])

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def decoded(self) -> Tensor:
        codes = self.codes.reshape(-1)
        table = self.table.to(self.codes.device, torch.float32)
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
    """The library whose layout a parameter's state has, or None for torch's or leanstep's."""
    if _is_bitsandbytes(entry):
        return "bitsandbytes"
    return "torchao" if any(map(_is_torchao, entry.values())) else None


def with_torchs_groups(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The state dict with the groups of torch's AdamW, if bitsandbytes saved it.

    bitsandbytes has options of its own, and its Adam decays weights as AdamW does.
    """
    state = state_dict.get("state")
    groups = state_dict.get("param_groups")
    if not (isinstance(state, Mapping) and any(map(_is_bitsandbytes, state.values()))):
        return state_dict
    if not (isinstance(groups, Sequence) and all(isinstance(g, Mapping) for g in groups)):
        return state_dict
    if any(group.get("alpha") for group in groups):
        raise ValueError("of bitsandbytes' optimizers only Adam and AdamW load, not AdEMAMix")
    adamw = {"amsgrad": False, "decoupled_weight_decay": True}
    groups = [_without(group, _ADEMAMIX_OPTIONS) | adamw for group in groups]
    return state_dict | {"param_groups": groups}


def _without(group: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in keys}


def from_bitsandbytes(
    state_dict: dict[str, Any], keys: Sequence[str], options: Collection[str]
) -> dict[str, Any]:
    """Decode what bitsandbytes saved for a rule other than Adam. Other state is returned as it is.

    Its files do not name their rule, so the caller gives the `keys` of the rule's moments, and the
    `options` of its class.
    """
    if not any(map(_is_bitsandbytes, state_dict.get("state", {}).values())):
        return state_dict
    state = {}
    for saved_id, saved in state_dict["state"].items():
        if not saved:  # a parameter that has taken no step
            continue
        entry = _unnested(saved)
        moments = _decoded_moments(entry, has_two_momenta=len(keys) > 2)
        if "state2" in entry and entry["state2"].dtype == torch.uint8:
            _repair_zeros(moments[-1], moments[:-1])
        state[saved_id] = {"step": entry["step"], **dict(zip(keys, moments, strict=True))}
    foreign = {*_ADEMAMIX_OPTIONS, "betas", "eps"} - set(options)
    groups = [_without(group, foreign) for group in state_dict["param_groups"]]
    return {"state": state, "param_groups": groups}


def _decoded_moments(entry: Mapping[str, Any], has_two_momenta: bool) -> list[Tensor]:
    """The moments in one of bitsandbytes' entries. AdEMAMix stacks two momenta in `state1`."""
    moments = []
    for number in (1, 2):
        if f"state{number}" not in entry:
            continue
        saved = entry[f"state{number}"]
        table = entry.get(f"qmap{number}")
        is_stack = number == 1 and has_two_momenta
        for index, moment in enumerate(saved if is_stack else [saved]):
            if moment.dtype == torch.uint8:
                scales = entry[f"absmax{number}"]
                scales = scales[index] if is_stack else scales[:]
                moment = _bitsandbytes_moment(moment, table, scales).decoded()
            moments.append(moment)
    return moments


def _unnested(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A flat copy of one of bitsandbytes' entries, which may keep its tensors in an inner dict."""
    flat = {**entry}
    flat |= flat.pop(_NESTED, {})
    return flat


def _bitsandbytes_moment(codes: Tensor, table: Any, scales: Any) -> Quantized:
    return Quantized.checked("bitsandbytes", codes.shape, codes, table, scales)


def parsed(entry: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter's Adam state under torch's keys, with a `Quantized` for each compact moment.

    The message of a ValueError lacks its subject, which the caller puts in front.
    """
    if not _is_bitsandbytes(entry):
        return {key: _torchao_moment(x) if _is_torchao(x) else x for key, x in entry.items()}
    result = _unnested(entry)
    if not {"state1", "state2"} <= result.keys():
        raise ValueError("has one moment; of bitsandbytes' optimizers only Adam and AdamW load")
    for number, key in enumerate((_FIRST, _SECOND), 1):
        moment = result.pop(f"state{number}")
        if isinstance(moment, Tensor) and moment.dtype == torch.uint8:
            table = result.pop(f"qmap{number}", None)
            scales = result.pop(f"absmax{number}", None)
            moment = _bitsandbytes_moment(moment, table, scales)
        result[key] = moment
    return result


def _torchao_moment(moment: Any) -> Quantized:
    codes = moment.codes
    table = getattr(moment, "qmap", None)
    if table is None and isinstance(codes, Tensor) and codes.dtype == torch.float8_e4m3fn:
        # fp8 needs no table, so this one has the value of each bit pattern.
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
    block = getattr(moment, "block_size", 0)
    return Quantized.checked("torchao", moment.shape, codes, table, moment.scale, block)


def outline(entry: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """An entry with the keys and shapes that `decoded` gives, which is enough to check it.

    Each compact moment comes as zeros that take no memory. Errors name the parameter as `owner`.
    """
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
        _repair_zeros(result[_SECOND], [result[_FIRST]])
    return result


def _repair_zeros(second: Tensor, momenta: Sequence[Tensor]) -> None:
    """Raise, in place, each element of a second moment that was rounded to zero.

    It would make the step m / eps. With the squares of the momenta in its place, the step has the
    size lr.
    """
    pieces = (moment.reshape(-1).split(_CHUNK) for moment in (second, *momenta))
    for piece, *of_momenta in zip(*pieces, strict=True):
        piece += sum(m.square() for m in of_momenta) * (piece == 0)
