"""Facts about this computer: its processor and its free memory."""

import os
import platform
import sys
from functools import cache
from pathlib import Path


def _field(path: str, name: str) -> str | None:
    """The text after `name` on its line of a kernel status file, if there are both."""
    try:
        lines = Path(path).read_text().splitlines()
    except OSError:
        return None
    return next((line[len(name) :].strip(" \t:") for line in lines if line.startswith(name)), None)


@cache
def processor_name() -> str:
    if sys.platform == "darwin":
        import subprocess

        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return _field("/proc/cpuinfo", "model name") or platform.machine()


def usable_cores() -> int:
    """The cores that this process may run on, within its container's share of them."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    quota, period = (_field("/sys/fs/cgroup/cpu.max", "") or "max 1").split()
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


def others_busy_seconds() -> float:
    """The processor time that all other processes have used, where the system tells."""
    ticks = _field("/proc/stat", "cpu ")
    if ticks is None:
        return 0.0
    own = os.times()  # with the children that have ended
    return sum(map(int, ticks.split()[:3])) / os.sysconf("SC_CLK_TCK") - sum(own[:4])


def available_memory() -> int:
    free = [_field("/proc/meminfo", name) for name in ("MemAvailable", "SwapFree")]
    if None in free:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = sum(int(str(amount).split()[0]) * 1024 for amount in free)
    limit = _field("/sys/fs/cgroup/memory.max", "") or "max"
    used = _field("/sys/fs/cgroup/memory.stat", "anon ") or "0"
    return available if limit == "max" else min(available, int(limit) - int(used))


def require_memory(nbytes: int) -> None:
    """Refuse early: Linux grants more than it has, and kills the process that then touches it."""
    available = available_memory()
    if nbytes > available:
        needed, free = (f"{amount / 2**30:,.1f} GiB" for amount in (nbytes, available))
        raise MemoryError(f"it needs {needed} of memory, and {free} is free")
