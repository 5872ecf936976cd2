"""Checks a row's result against float64, so that a wrong answer is never timed.

The tolerance is a coarse one. The conformance matrix holds the ops to their derived bounds.
"""

import ml_dtypes
import numpy as np

from tensorproof.bench.ops.inputs import Inputs
from tensorproof.bench.ops.libraries import Library
from tensorproof.bench.ops.workloads import Array, Workload

# Allows for float32 accumulation over the longest sums of the benchmark.
ACCUMULATION_ERROR = 2.0**-14
# A peer rounds some 16-bit intermediates. It need only be computing the same thing.
PEER_SLACK = 16
CHECKED_LANES = 64


def _sample(array: Array, axis: int | None) -> Array:
    """Evenly spread positions along `axis`, the first and the last among them."""
    if axis is None:
        return array
    length = array.shape[axis]
    count = min(CHECKED_LANES, max(2, length // 8))
    return array.take(np.linspace(0, length - 1, count, dtype=int), axis)


def reference(inputs: Inputs) -> tuple[Array, ...]:
    workload = inputs.row.workload
    # Selecting and moving values is exact in any dtype, and a table is large in float64.
    wide = np.float32 if workload.exact else np.float64
    arrays = inputs.arrays
    if lanes := workload.checked_along:
        arrays = [_sample(*pair) for pair in zip(arrays, lanes.operands, strict=True)]
    result = workload.reference(
        *(a if a.dtype.kind == "i" else a.astype(wide, copy=False) for a in arrays)
    )
    return result if isinstance(result, tuple) else (np.asarray(result),)


def results(inputs: Inputs, library: Library) -> list[Array]:
    result = library.function(inputs.row.workload)(*map(library.tensor, inputs.arrays))
    return [library.array(part) for part in (result if isinstance(result, tuple) else (result,))]


def checked_part(result: Array, workload: Workload) -> Array:
    """What `reference` gives of a whole result."""
    return _sample(result, workload.checked_along.result) if workload.checked_along else result


def mismatch(got: Array, want: Array, *, exact: bool, slack: float = 1) -> str | None:
    """How `got` differs from `want`, or None if it is close enough."""
    if got.shape != want.shape:
        return f"shape {got.shape}, expected {want.shape}"
    if exact:
        close = got.astype(want.dtype) == want
    else:
        info = ml_dtypes.finfo(got.dtype)  # type: ignore[no-untyped-call]
        scale = np.abs(want) + np.sqrt(np.mean(want * want))
        relative = slack * max(float(info.eps), ACCUMULATION_ERROR)
        bound = relative * scale + float(info.smallest_subnormal)
        close = np.abs(got.astype(np.float64) - want) <= bound
    if close.all():
        return None
    where = tuple(int(i) for i in np.unravel_index(np.argmin(close), close.shape))
    return f"{float(got[where]):.7g} at {list(where)}, expected {float(want[where]):.7g}"
