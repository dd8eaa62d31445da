"""Chooses how a kernel's loops meet memory: the vectors that they take, and what they prefetch."""

from typing import NamedTuple

from leanstep._backends.base import Addressing
from leanstep._backends.cpu.access import Access, Avx2Access, VbmiAccess
from leanstep._backends.cpu.assembler import Assembler
from leanstep._backends.cpu.target import Target
from leanstep._backends.cpu.tile import CACHE_LINE, PREFETCHED_AHEAD
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer

# A loop that streams this many bits for each element, as fp32 AdamW does, is limited by memory.
_MEMORY_BOUND_BITS = 128


class Style(NamedTuple):
    target: Target
    access: type[Access]
    lanes: int
    """The lanes of a slot in a tile's lists."""
    widest: int
    """The lanes of a vector where a tile has no gaps."""
    prefetches: bool
    has_listed_rows: bool

    @classmethod
    def choose(cls, program: Program, addressing: Addressing, target: Target) -> "Style":
        widths = [buffer.storage.bits for buffer in program.buffers if not buffer.per_block]
        fewest_bits = min(widths, default=32)
        most_bits = max(widths, default=32)
        uses_avx2_order = target.stops_at_avx2 and 4 <= fewest_bits <= 16 and most_bits <= 32
        access: type[Access]
        if uses_avx2_order:
            access = Avx2Access
            lanes = 256 // max(8, fewest_bits)
        else:
            access = VbmiAccess if target.permutes_bytes else Access
            lanes = target.lanes

        # Long chains of arithmetic overlap better with more registers' worth at once.
        is_compute_bound = any(program.phases.values()) and sum(widths) < _MEMORY_BOUND_BITS
        has_registers = target.lanes == 32 and not addressing.compact
        widest = lanes
        if has_registers and is_compute_bound and not program.sums:
            widest = 2 * lanes

        # A loop that waits for memory runs better with the hardware's prefetching alone.
        outruns_hardware_prefetch = is_compute_bound or (uses_avx2_order and most_bits <= 16)
        prefetches = outruns_hardware_prefetch and not addressing.compact
        return cls(target, access, lanes, widest, prefetches, bool(addressing.compact))


def prefetch(
    code: Assembler, buffer: Buffer, pointer: str, lanes: int, distance: str | None = None
) -> None:
    """Prefetches the vector that lies `distance` bytes after `pointer`, by default two tiles on."""
    usual_distance = buffer.width(PREFETCHED_AHEAD) * buffer.item_bytes
    pointer = code.offset("i8", pointer, distance or usual_distance)
    for line in range(0, lanes * buffer.storage.bits // 8, CACHE_LINE):
        code.prefetch(code.offset("i8", pointer, line))
