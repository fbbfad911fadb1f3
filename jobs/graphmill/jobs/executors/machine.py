"""The CPUs and memory that this process may use, within its container's limits if it has any."""

import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cpus() -> int:
    """Whole CPUs, and at least one: a container with half a CPU still has to do its work."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(count or 1, quota[0] // quota[1])) if quota else count or 1


def memory_bytes() -> int:
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limit])


def _numbers(*files: str) -> list[int]:
    """The numbers in these cgroup files. Empty if they are missing or set no limit."""
    try:
        words = [word for file in files for word in (_CGROUP / file).read_text().split()]
    except OSError:
        return []
    return [*map(int, words)] if all(map(str.isdigit, words)) else []
