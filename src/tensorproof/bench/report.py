"""What the reports of every kind of benchmark share."""

from typing import Any

FORMAT = 1
# Other processes that keep more cores than this busy can slow one side far more than the other.
NOTICEABLE_CORES = 0.2

Report = dict[str, Any]


def busy_warning(cores: float) -> str | None:
    if cores <= NOTICEABLE_CORES:
        return None
    return (
        f"Other processes kept {cores:.1f} cores busy. That can slow one side far more than the "
        "other, so a ratio may mislead: run again on an idle machine."
    )
