"""The standard's functions that need an algorithm on the op set, for tensors of one dtype.

All the work stays on the device. Only the size of a result that depends on the values is read.
"""

from tensorproof.array_api.algorithms.positions import count_nonzero, nonzero, repeat
from tensorproof.array_api.algorithms.products import cumprod
from tensorproof.array_api.algorithms.search import isin, searchsorted
from tensorproof.array_api.algorithms.unique import (
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)

__all__ = [
    "count_nonzero",
    "cumprod",
    "isin",
    "nonzero",
    "repeat",
    "searchsorted",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]
