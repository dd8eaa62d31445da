"""What an optimizer's state costs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._ir.rule import rule_name
from leanstep._printing import table
from leanstep._state.params import ParamInfo
from leanstep._torch.tensors import real_view

_KINDS = ("moments", "scales", "masters", "other")


@dataclass(frozen=True)
class TensorMemory:
    """The state of one parameter."""

    name: str
    group: int
    shape: tuple[int, ...]
    elements: int
    moments: tuple[str, ...]
    """The format that each moment got."""
    master_bits: int
    by_kind: dict[str, int]
    host: int = field(default=0, compare=False)  # older pickles lack this and `rule`
    """The part of `total` in the host's memory. For a meta parameter, as if it were on a GPU."""
    rule: str = field(default="", compare=False)

    @property
    def total(self) -> int:
        return sum(self.by_kind.values())


@dataclass(frozen=True)
class Memory:
    """Bytes of optimizer state in this process, not counting weights and gradients."""

    tensors: tuple[TensorMemory, ...]

    @property
    def total(self) -> int:
        return sum(tensor.total for tensor in self.tensors)

    @property
    def host(self) -> int:
        """The part of `total` in the host's memory."""
        return sum(tensor.host for tensor in self.tensors)

    @property
    def device(self) -> int:
        """The part of `total` in an accelerator's memory."""
        return self.total - self.host

    @property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors)

    @property
    def bytes_per_parameter(self) -> float:
        return self.total / max(1, self.parameters)

    @property
    def by_kind(self) -> dict[str, int]:
        """Bytes of ``moments``, ``scales``, ``masters`` and all ``other`` state."""
        return {kind: sum(tensor.by_kind[kind] for tensor in self.tensors) for kind in _KINDS}

    @property
    def by_group(self) -> dict[int, int]:
        totals: Counter[int] = Counter()
        for tensor in self.tensors:
            totals[tensor.group] += tensor.total
        return dict(totals)

    def __str__(self) -> str:
        places = ("device", "host") if self.device else ()
        counted = ("tensors", "parameters", *_KINDS, "total", *places)
        rows = [["group", "format", "weight bits", *counted, "per parameter"]]
        for labels, tensors in _tensors_by_row(self.tensors).items():
            part = Memory(tuple(tensors))
            counts = [len(tensors), part.parameters, *part.by_kind.values(), part.total]
            if places:
                counts += [part.device, part.host]
            cells = [f"{count:,}" for count in counts]
            rows.append([*labels, *cells, f"{part.bytes_per_parameter:.2f}"])
        return table(rows, text_columns=0)


def _tensors_by_row(
    tensors: tuple[TensorMemory, ...],
) -> dict[tuple[str, str, str], list[TensorMemory]]:
    """The tensors that each row of the table sums, by its group, format and weight bits."""
    has_several_rules = len({tensor.rule for tensor in tensors}) > 1
    rows: dict[tuple[str, str, str], list[TensorMemory]] = {}
    for tensor in tensors:
        group = f"{tensor.group} {tensor.rule}" if has_several_rules else str(tensor.group)
        formats = "/".join(tensor.moments) or "none"
        rows.setdefault((group, formats, str(tensor.master_bits)), []).append(tensor)
    rows["all", "", ""] = list(tensors)
    return rows


def total_bytes(tensors: Iterable[Tensor]) -> int:
    """The bytes of all elements of these tensors. A DTensor counts in full, with every shard."""
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def measure(infos: Iterable[ParamInfo], state: Mapping[Tensor, Any]) -> Memory:
    """Count the bytes in `state`. Parameters that have no state are left out."""
    tensors = [_measure(info, state[info.param]) for info in infos if state.get(info.param)]
    return Memory(tuple(tensors))


def _measure(info: ParamInfo, entry: Mapping[str, Any]) -> TensorMemory:
    layout = info.layout
    moments = layout.state.only(info.rule.moments)
    kind_of_key = {}
    for key, slot in moments.slots.items():
        kind_of_key[key] = "scales" if slot.buffer.per_block else "moments"
    for key in RESIDUAL_KEYS:
        kind_of_key[key] = "masters"

    by_kind = dict.fromkeys(_KINDS, 0)
    host = 0
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            continue
        size = real_view(value).nbytes
        by_kind[kind_of_key.get(key, "other")] += size
        if info.param.is_meta:  # count it as if the parameter were on a GPU
            is_on_host = info.config.offload and key in layout.offloadable
        else:
            is_on_host = value.is_cpu
        if is_on_host:
            host += size
    return TensorMemory(
        name=info.label or str(info.index),
        group=info.group,
        shape=tuple(info.param.shape),
        elements=real_view(info.local).numel(),
        moments=tuple(codec.name for _, codec in moments.codecs),
        master_bits=layout.weight.bits,
        by_kind=by_kind,
        host=host,
        rule=rule_name(info.config.rule),
    )
