"""The size of the processor's largest cache."""

from functools import cache
from pathlib import Path

_USUAL_BYTES = 32 << 20


@cache
def last_level_bytes() -> int:
    """That of the one which the first core shares, where Linux tells it."""
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) << 10
    except (OSError, ValueError):
        return _USUAL_BYTES
