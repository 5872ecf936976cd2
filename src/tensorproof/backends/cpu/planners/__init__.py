"""For each op, the choice of native kernels and their parameters. It is made once for a plan."""

from tensorproof.backends.cpu.planners import (  # noqa: F401
    backward,
    blocks,
    elementwise,
    experts,
    indexing,
    layout,
    matmul,
    network,
    order,
    quantized,
    recurrence,
    reductions,
)
from tensorproof.backends.cpu.program import TABLE

__all__ = ["TABLE"]
