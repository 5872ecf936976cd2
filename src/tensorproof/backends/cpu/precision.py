"""Which narrower activations the `cpu` kernels multiply faster than float32."""

from tensorproof.backends.cpu import _native
from tensorproof.backends.cpu.program import instruction_set_of
from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.quantized_matrix import Quantized, Weight


def fastest_compute(device: str, weight: Weight) -> DType | None:
    instruction_set = instruction_set_of(device)
    if isinstance(weight, Quantized):
        # float8 has no integer codes, and the other sets have no kernels made for integers.
        has_levels = weight.format != "e4m3"
        return dtypes.int8 if has_levels and instruction_set in ("avx512", "avx2") else None
    has_pairs = instruction_set == "avx512" and _native.has_fast_bfloat16_pairs()
    return dtypes.bfloat16 if has_pairs and weight.dtype is dtypes.bfloat16 else None
