"""What the reports of every kind of benchmark share."""

from typing import Any

FORMAT = 1
# Other processes that keep more cores than this busy can slow one side far more than the other.
NOTICEABLE_CORES = 0.2

Report = dict[str, Any]
