"""How much each column of a matrix matters, judged from the weights alone."""

from tensorproof import kernels as tp
from tensorproof.models.checkpoint import Checkpoint
from tensorproof.models.quantizer import dequantize

_NORM_BEFORE = {"qkv": "attention_norm", "mlp_in": "mlp_norm"}


def importance_of(checkpoint: Checkpoint, parameter: str, device: str) -> tp.Tensor | None:
    """A guess at the mean square of each input: after a norm, the square of that norm's gain."""
    *block, layer, _ = parameter.split(".")
    if layer not in _NORM_BEFORE:
        return None
    name = ".".join([*block, _NORM_BEFORE[layer], "weight"])
    gain = dequantize(checkpoint.read(name, device, tp.float32))
    return gain * gain + 1e-12
