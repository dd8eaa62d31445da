"""How much more host memory the process can take.

Linux maps more memory than it has, and kills the process that then touches it. So whoever is about
to pin memory has to ask first.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class _Files(NamedTuple):
    """The names of the files in which one version of cgroups reports on memory."""

    folder: str
    limit: str
    usage: str
    cache: tuple[str, str]
    """The entries of `memory.stat` that count cached files, which the kernel can drop."""


_VERSION_2 = _Files("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = _Files(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_bytes() -> int:
    """The least of what the machine has free, and of what each enclosing cgroup still allows."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    if not _MEMBERSHIPS.exists():
        return
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        group = Path(name.lstrip("/"))
        # A container sees its own group as the root, so the folders of its name may be missing.
        for level in (group, *group.parents):
            room = _room_in(_CGROUPS / files.folder / level, files)
            if room is not None:
                yield room


def _room_in(folder: Path, files: _Files) -> int | None:
    """The bytes that a cgroup still allows, or None if it does not exist or has no limit."""
    try:
        limit = int((folder / files.limit).read_text())
        usage = int((folder / files.usage).read_text())
        counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # a group without a limit says "max"
        return None
    return limit - usage + sum(int(counts.get(name, 0)) for name in files.cache)
