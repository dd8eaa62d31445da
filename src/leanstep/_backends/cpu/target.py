"""The processor that code is written for."""

from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def lanes(self) -> int:
        """How many elements a loop takes at once.

        They fill several registers, so that one register's square root overlaps another's other
        work.
        """
        return 32 if "+avx512bw" in self.features else 16

    @property
    def block_lanes(self) -> int:
        """How many blocks have their per-block values computed side by side."""
        return self.lanes // 2

    @property
    def stops_at_avx2(self) -> bool:
        return "+avx2" in self.features and "+avx512bw" not in self.features

    @property
    def permutes_bytes(self) -> bool:
        return "+avx512vbmi" in self.features.split(",") and "+avx512bw" in self.features

    @property
    def converts_fp16(self) -> bool:
        """Whether the processor has an instruction that converts from fp16.

        Without one, LLVM would call a library that may not be loaded.
        """
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))


@cache
def native_target() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
