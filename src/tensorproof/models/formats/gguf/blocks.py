"""Moves a `Quantized`'s codes into another order, or into GGUF's blocks. No weight changes."""

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.kernels.regrouping import regrouped
from tensorproof.models.families.gguf import Order
from tensorproof.models.formats.gguf.types import BY_NAME, Bytes, TensorType

GROUP = 32


def in_order(weight: Quantized, columns: Order) -> Quantized:
    """With its columns in an order that keeps each `GROUP` of them together."""
    groups = tp.asarray(columns[::GROUP] // GROUP, device=weight.device)

    def moved(x: tp.Tensor) -> tp.Tensor:
        by_group = tp.reshape(x, (x.shape[0], len(groups), -1))
        return tp.reshape(tp.index_select(by_group, groups, 1), x.shape)

    return regrouped(weight).map(moved)


def type_for(weight: Quantized) -> TensorType | None:
    """The type whose blocks hold these codes and scales as they are, if there is one."""
    if weight.format:
        return BY_NAME.get("MXFP4" if weight.format == "e2m1" else weight.format.upper())
    assert weight.scales is not None
    factors = [weight.scales, *([] if weight.biases is None else [weight.biases])]
    if weight.scales.shape[1] * GROUP != weight.shape[1] or not all(map(_fits_halves, factors)):
        return None
    if weight.biases is None:
        return BY_NAME[f"Q{weight.bits}_0"]
    if weight.bits == 4:
        return BY_NAME["Q4_1"]
    return None if tp.any((weight.codes & 0xE0E0E0E0) != 0) else BY_NAME["Q5_1"]


def _fits_halves(x: tp.Tensor) -> bool:
    return x.dtype is tp.float16 or bool(tp.all(tp.cast(tp.cast(x, tp.float16), x.dtype) == x))


def _bytes(x: tp.Tensor, each: int) -> Bytes:
    return np.ascontiguousarray(x.numpy()).view(np.uint8).reshape(-1, each)


def _in_halves(codes: Bytes) -> Bytes:
    """GGUF has a block's first 16 codes in the low nibbles, and the rest in the high ones."""
    packed: Bytes = codes[:, :16] & 15 | codes[:, 16:] << 4
    return packed


def _nibbles(packed: Bytes) -> Bytes:
    return np.stack([packed & 15, packed >> 4], -1).reshape(-1, GROUP)


def blocks_of(weight: Quantized, kind: TensorType) -> Bytes:
    """The bytes of each row, in the `type_for` the matrix that they are part of."""
    if weight.scales is None:
        return _bytes(weight.codes, weight.codes.shape[1])
    codes = _bytes(weight.codes, GROUP * weight.bits // 8)
    if weight.format:
        fields = [_bytes(weight.scales, 1)]
    else:
        factors = (x for x in (weight.scales, weight.biases) if x is not None)
        fields = [_bytes(tp.cast(x, tp.float16), 2) for x in factors]
    if kind.name == "Q8_0":
        fields.append(codes ^ 128)
    elif kind.name == "Q5_1":
        fields += [np.packbits(codes >> 4, axis=1, bitorder="little"), _in_halves(codes)]
    else:
        fields.append(_in_halves(_nibbles(codes)))
    return np.concatenate(fields, 1).reshape(weight.shape[0], -1)
