"""What an optimizer's state costs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._ir.rule import rule_name
from leanstep._state.params import ParamInfo
from leanstep._torch.tensors import real_view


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
        has_rules = len({tensor.rule for tensor in self.tensors}) > 1
        places = ("device", "host") if self.device else ()
        alike: dict[tuple[str, str, str], list[TensorMemory]] = {}
        for t in self.tensors:
            key = (
                f"{t.group} {t.rule}" if has_rules else str(t.group),
                "/".join(t.moments) or "none",
                str(t.master_bits),
            )
            alike.setdefault(key, []).append(t)
        alike["all", "", ""] = list(self.tensors)
        counted = ("tensors", "parameters", *_KINDS, "total", *places)
        rows = [["group", "format", "weight bits", *counted, "per parameter"]]
        for key, tensors in alike.items():
            part = Memory(tuple(tensors))
            counts = [len(tensors), part.parameters, *part.by_kind.values(), part.total]
            counts += [getattr(part, place) for place in places]
            rows.append([*key, *(f"{n:,}" for n in counts), f"{part.bytes_per_parameter:.2f}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


_KINDS = ("moments", "scales", "masters", "other")


def measure(infos: Iterable[ParamInfo], state: Mapping[Tensor, Any]) -> Memory:
    return Memory(tuple(_measure(m, state[m.param]) for m in infos if state.get(m.param)))


def _measure(info: ParamInfo, entry: Mapping[str, Any]) -> TensorMemory:
    layout = info.layout
    own = layout.state.only(info.rule.moments)
    kinds = {key: "scales" if x.buffer.per_block else "moments" for key, x in own.slots.items()}
    kinds |= dict.fromkeys(RESIDUAL_KEYS, "masters")
    by_kind, host = dict.fromkeys(_KINDS, 0), 0
    for key, value in entry.items():
        if isinstance(value, Tensor):
            by_kind[kinds.get(key, "other")] += (size := real_view(value).nbytes)
            is_offloaded = info.config.offload and key in layout.offloadable
            host += size * (is_offloaded if info.param.is_meta else value.is_cpu)
    return TensorMemory(
        name=info.label or str(info.index),
        group=info.group,
        shape=tuple(info.param.shape),
        elements=real_view(info.local).numel(),
        moments=tuple(codec.name for _, codec in own.codecs),
        master_bits=layout.weight.bits,
        by_kind=by_kind,
        host=host,
        rule=rule_name(info.config.rule),
    )
