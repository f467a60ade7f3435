"""Find how much memory this process may still take, under the machine's, its container's and its own limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from npu_kit.errors import NoRoom

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {  # of a cgroup, in versions 2 and 1: the limit, the use, and the part of that which is only a cache of files
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory() -> tuple[int, str]:
    """Return the bytes that are free, and the name of what sets that limit."""
    return min([(psutil.virtual_memory().available, "this machine"), *_in_containers(), *_under_rlimits()])


def ensure_room(needed: float, free: tuple[int, str] | None = None) -> None:
    """Raise `NoRoom` unless so many bytes are free."""
    left, owner = free or free_memory()
    if needed > left:
        raise NoRoom(
            f"The case does not fit in memory: it needs about {needed / 2**30:,.1f} GiB, and {owner} has "
            f"{max(left, 0) / 2**30:.1f} GiB free. Try fewer rows, or a machine with more memory."
        )


def _in_containers() -> Iterator[tuple[int, str]]:
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.is_file() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for folder in (GROUPS / controller / each for each in (own, *own.parents) if controller in _FILES):
            limit, used, cached = _FILES[controller]
            with suppress(OSError, ValueError):  # this group has no limit
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + int(counts.get(cached, 0)), "this container"


def _under_rlimits() -> Iterator[tuple[int, str]]:
    process = psutil.Process()
    for name, used in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if hasattr(psutil, name) and (limit := process.rlimit(getattr(psutil, name))[0]) != psutil.RLIM_INFINITY:
            yield limit - getattr(process.memory_info(), used), f"this process, under its {name},"
