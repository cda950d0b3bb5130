"""The cores and threads that this process may use."""

import os
from pathlib import Path

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # holds "max 100000", or a container's "400000 100000"


def get_core_count() -> int:
    """Return the number of usable cores, within the CPU affinity and the cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    if cores and quota != "max":
        cores = min(cores, int(quota) // int(period))
    return cores or 1


def get_thread_limit() -> int | None:
    """Return `OMP_NUM_THREADS`, or None if it is unset or not a positive integer.

    In a list such as "4,2", the first value applies to the outermost level.
    """
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(value) if value.isdecimal() and int(value) > 0 else None


def get_thread_count(process_count: int = 1) -> int:
    """Return the compute threads for each of `process_count` processes that share the cores."""
    core_count = max(get_core_count() // process_count, 1)
    return min(core_count, get_thread_limit() or core_count)
