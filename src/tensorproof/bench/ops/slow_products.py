"""Whether the peer's products run far below the ceiling, as PyTorch's do on AMD processors."""

from collections.abc import Iterable

from tensorproof.bench.ceilings import Ceilings
from tensorproof.bench.ops.inputs import Inputs
from tensorproof.bench.ops.libraries import Library, Ours
from tensorproof.bench.ops.rows import Row
from tensorproof.bench.ops.workloads import linear
from tensorproof.bench.timing import Side, wait_until_idle

# A tuned library makes 70% and more of the ceiling on this product.
SLOW_SHARE = 0.55
_PRODUCT = linear(1024, 1024, 1024)
_CALLS = 8


def slow_products(
    ours: Ours, peer: Library | None, ceilings: Ceilings, dtypes: Iterable[str]
) -> dict[str, float]:
    """The peer's best share of the compute ceiling, in each of `dtypes` where that is low."""
    shares = {}
    for dtype in sorted({"float32", "float64"}.intersection(dtypes)):
        if peer is None or ours.is_gpu or "float32_flops" not in ceilings.rates:
            break
        inputs = Inputs(Row(_PRODUCT, dtype, "standard"))
        side = Side(inputs.rotating_calls(peer), peer.synchronize)
        wait_until_idle()
        seconds = min(side.run() for _ in range(_CALLS))
        limit = ceilings.binding(inputs.work(0), seconds, dtype)
        if limit and limit[1] / seconds < SLOW_SHARE:
            shares[dtype] = limit[1] / seconds
    return shares
