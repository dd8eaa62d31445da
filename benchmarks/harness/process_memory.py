"""The process's real memory as Linux counts it, whichever allocator asked for it."""

import ctypes
import gc
import re
from pathlib import Path


def _read_bytes(file: str, field: str) -> int:
    return 1024 * int(re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.M)[1])


def available_bytes() -> int:
    """Memory free for a measurement; zero on systems where none can be made."""
    return _read_bytes("/proc/meminfo", "MemAvailable") if Path("/proc/meminfo").exists() else 0


class Peak:
    """After `with Peak() as peak`, `peak.growth` is how far resident memory rose inside."""

    def __enter__(self) -> "Peak":
        # Freed memory that malloc still holds would be reused unseen.
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self.before = _read_bytes("/proc/self/status", "VmRSS")
        return self

    def __exit__(self, *exception: object) -> None:
        self.growth = _read_bytes("/proc/self/status", "VmHWM") - self.before
