"""The gradient of each op, by family. Importing this registers them."""

from tensorproof.kernels.gradients import (  # noqa: F401
    elementwise,
    indexing,
    layout,
    linalg,
    network,
    quantized,
    reductions,
)
