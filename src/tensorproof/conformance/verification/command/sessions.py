"""Ending a worker together with all that it started."""

import os
import signal
import subprocess
from contextlib import suppress


def kill_session(leader: int) -> None:
    """A compiler that ninja starts has a process group of its own, but stays in the session."""
    killed = {os.getpid()}
    while members := {process for process in _processes() if _session(process) == leader} - killed:
        for process in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process, signal.SIGKILL)
        killed |= members


def _session(process: int) -> int | None:
    try:
        return os.getsid(process)
    except (ProcessLookupError, PermissionError):
        return None


def _processes() -> list[int]:
    if os.path.isdir("/proc/self"):
        return [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    listing = subprocess.check_output(["ps", "-A", "-o", "pid="], start_new_session=True)
    return [int(word) for word in listing.split()]
