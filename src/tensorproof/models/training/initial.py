"""A new model's weights."""

import math

from tensorproof import kernels as tp
from tensorproof.models.config import Config, parameter_shapes
from tensorproof.models.gpt import GPT


def new_gpt(
    config: Config,
    device: str,
    seed: int = 0,
    *,
    spread: float = 0.02,
    by_depth: bool = True,
    compute: tp.DType = tp.float32,
) -> GPT:
    """Gains are 1, biases 0, and matrices normal with the standard deviation `spread`.

    With `by_depth`, the layers that add to the residual stream share that variance among them.
    """
    dtype = tp.float64 if compute is tp.float64 else tp.float32
    shapes = parameter_shapes(config)
    keys = tp.random.split(tp.random.key(seed, device), len(shapes))
    parameters = {}
    for number, (name, shape) in enumerate(shapes.items()):
        if len(shape) == 1:
            parameters[name] = tp.full(shape, int(name.endswith(".weight")), dtype, device)
        else:
            sharers = 2 * config.layers if by_depth and name.endswith("_out.weight") else 1
            drawn = tp.cast(tp.random.normal(keys[number], shape), dtype)
            parameters[name] = drawn * (spread / math.sqrt(sharers))
    return GPT(config, parameters, dtype=dtype, compute=compute)
