"""The forms that a weight matrix [out, in] takes, and what a model does with any of them."""

from dataclasses import dataclass
from typing import TypeAlias

from tensorproof import kernels as tp
from tensorproof.kernels.quantized_matrix import Quantized as Quantized
from tensorproof.kernels.quantized_matrix import dequantized

# Half of float16's range, so that no rounding reaches its end.
_FLOAT16_ROOM = 32768.0


@dataclass(frozen=True)
class Stacked:
    """Runs of rows that are stored in different forms, as GGUF's q, k and v can be."""

    parts: tuple[tp.Tensor | Quantized, ...]


Weight: TypeAlias = tp.Tensor | Quantized | Stacked


def parts_of(weight: Weight) -> tuple[tp.Tensor | Quantized, ...]:
    return weight.parts if isinstance(weight, Stacked) else (weight,)


def tensors_of(weight: Weight) -> list[tp.Tensor]:
    tensors = []
    for part in parts_of(weight):
        held = (part.codes, part.scales, part.biases) if isinstance(part, Quantized) else (part,)
        tensors += [tensor for tensor in held if tensor is not None]
    return tensors


def bytes_of(weight: Weight) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors_of(weight))


def as_dtype(x: tp.Tensor, dtype: tp.DType) -> tp.Tensor:
    return x if x.dtype is dtype else tp.cast(x, dtype)


def rows(weight: Weight, ids: tp.Tensor, dtype: tp.DType) -> tp.Tensor:
    """The rows `ids` of an embedding."""
    assert not isinstance(weight, Stacked), "an embedding is one tensor in every format"
    if isinstance(weight, Quantized):
        return tp.quantized_select(
            ids, weight.codes, weight.scales, weight.biases, bits=weight.bits, out_dtype=dtype
        )
    return as_dtype(tp.index_select(weight, ids), dtype)


def project(x: tp.Tensor, weight: Weight, compute: tp.DType) -> tp.Tensor:
    """`x @ weight.T` in the dtype of `x`, which enters the product as `compute`."""
    if compute is not tp.float16:
        return _product(x if compute is tp.int8 else as_dtype(x, compute), weight, compute, x.dtype)
    # A row that float16 cannot hold is scaled down first. The factor is a whole number, so it is 1
    # for an ordinary row and has no gradient.
    peak = tp.max(tp.abs(x), axis=-1, keepdims=True)
    factor = tp.cast(tp.cast(peak / _FLOAT16_ROOM, tp.int64), x.dtype) + 1
    return _product(tp.cast(x / factor, compute), weight, compute, x.dtype) * factor


def _product(x: tp.Tensor, weight: Weight, compute: tp.DType, dtype: tp.DType) -> tp.Tensor:
    if isinstance(weight, Stacked):
        return tp.concat([_product(x, part, compute, dtype) for part in weight.parts], -1)
    if isinstance(weight, tp.Tensor):
        return tp.matmul(x, weight.T, out_dtype=dtype)
    return tp.quantized_matmul(
        x,
        weight.codes,
        weight.scales,
        weight.biases,
        bits=weight.bits,
        out_dtype=dtype,
        activation_bits=8 if compute is tp.int8 else None,
    )


def dequantize(weight: Weight) -> tp.Tensor:
    if not isinstance(weight, Stacked):
        return dequantized(weight)
    return tp.concat([tp.cast(dequantized(part), tp.float32) for part in weight.parts])
