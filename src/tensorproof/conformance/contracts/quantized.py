"""quantized_matmul and quantized_select: the references and their bounds."""

from dataclasses import dataclass

import numpy as np

from tensorproof.conformance.contracts import quantized_cases as cases
from tensorproof.conformance.contracts.common.bounds import Bounded, Exact, Growth, K, Measure, unit
from tensorproof.conformance.contracts.common.cases import Contract, Variant
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    INTEGERS,
    Array,
    name_of,
    round_to,
    wide,
)

_TOP_LEVEL = 127


@dataclass(frozen=True, slots=True)
class _Factored(Bounded):
    """A kernel may take a group's scale and bias out of its sum, which can turn inf into NaN.

    So where the reference is NaN, any result that is not finite is right.
    """

    def measure(self, got: Array, growth: Growth, flushes: bool) -> Measure:
        got = np.where(np.isnan(self.value) & np.isinf(wide(got)), np.nan, wide(got))
        return Bounded.measure(self, got, growth, flushes)


def _unpacked(codes: Array, bits: int) -> Array:
    octets = np.ascontiguousarray(codes, "<u4").view(np.uint8)
    if bits == 4:
        octets = np.stack([octets % 16, octets // 16], -1).reshape(len(codes), 2 * octets.shape[1])
    return wide(octets)


def _for_each_weight(per_group: Array, width: int) -> Array:
    return np.repeat(wide(per_group), width // max(per_group.shape[-1], 1), -1)


def _computed_in(*dtypes: str) -> str:
    return "float64" if "float64" in dtypes else "float32"


def _on_levels(x: Array, groups: int, dtype: str) -> tuple[Array, Array, Array]:
    """x rounded to its levels, how far a kernel's rounding may be from that, and where it is lost.

    Only an element within a few roundings of a tie may go either way. A subnormal step is too
    coarse to say where the levels are.
    """
    grouped = np.abs(x).reshape(*x.shape[:-1], groups, x.shape[-1] // max(groups, 1))
    step = _for_each_weight(grouped.max(-1, initial=0), x.shape[-1]) / _TOP_LEVEL
    ratio = x / np.where(step == 0, 1, step)
    doubt = K["quantized_matmul"] * unit(dtype) * np.abs(ratio)
    low, high = np.rint(ratio - doubt), np.rint(ratio + doubt)
    is_coarse = step < FORMATS[dtype].smallest_normal
    slack = np.where(is_coarse, 2 * step, (high - low) / 2 * step)
    return (low + high) / 2 * step, slack, is_coarse


def _quantized_matmul(
    x: Array,
    codes: Array,
    scales: Array,
    biases: Array | None = None,
    *,
    bits: int,
    out_dtype: str | None = None,
    activation_bits: int | None = None,
) -> Bounded:
    dtype, n = out_dtype or name_of(x), x.shape[-1]
    summed_in = _computed_in(name_of(x), name_of(scales), dtype)
    levels, steps = _unpacked(codes, bits), _for_each_weight(scales, n)
    if biases is None:
        offsets, weights = -(2 ** (bits - 1)) * steps, steps * (levels - 2 ** (bits - 1))
    else:
        offsets = _for_each_weight(biases, n)
        weights = steps * levels + offsets
    left, slack, is_coarse = wide(x), np.zeros(x.shape), np.zeros(x.shape)
    if activation_bits is not None:
        left, slack, is_coarse = _on_levels(left, scales.shape[1], summed_in)
    # Each weight counts as its two terms, since a kernel may sum them apart.
    terms = np.abs(steps) * levels + np.abs(offsets)
    size, leeway = (np.abs(left) + slack) @ terms.T, slack @ np.abs(weights).T
    underflows = np.abs(left).sum(-1, keepdims=True) + (_TOP_LEVEL + 1) * (is_coarse @ terms.T)
    is_finite = np.isfinite(wide(x)).all(-1, keepdims=True) & np.isfinite(weights).all(-1)

    def error(c: Growth) -> Array:
        underflow = c.underflow(summed_in)
        rounding = c(n + K["quantized_matmul"]) * (unit(summed_in) * size + underflow)
        return np.asarray(rounding + leeway + underflows * underflow)

    return _Factored(np.where(is_finite, left @ weights.T, np.nan), dtype, error)


def _quantized_select(
    index: Array,
    codes: Array,
    scales: Array,
    biases: Array | None = None,
    *,
    bits: int,
    out_dtype: str | None = None,
) -> Exact:
    dtype, rows = out_dtype or "float32", index.astype(np.int64).ravel()
    computed_in = _computed_in(name_of(scales), dtype)
    levels = _unpacked(codes[rows], bits) - (2 ** (bits - 1) if biases is None else 0)
    width = levels.shape[1]
    weights = round_to(_for_each_weight(scales[rows], width) * levels, computed_in)
    if biases is not None:
        weights = round_to(wide(weights) + _for_each_weight(biases[rows], width), computed_in)
    return Exact(round_to(weights, dtype).reshape(*index.shape, width), "number")


def _matmul_variants(dtype: str) -> list[Variant]:
    """Scales of every dtype, and a result of every dtype."""
    others = [other for other in FLOATS if other != dtype]
    with_scales = [Variant(with_dtype=other) for other in (None, *others)]
    return with_scales + [Variant(to_dtype=other) for other in others]


def _select_variants(dtype: str) -> list[Variant]:
    targets = [Variant("int32", to_dtype=other) for other in FLOATS if other != "float32"]
    return [Variant(index) for index in INTEGERS] + targets


CONTRACTS = (
    Contract("quantized_matmul", FLOATS, _quantized_matmul, cases.MATMUL, _matmul_variants),
    Contract("quantized_select", FLOATS, _quantized_select, cases.SELECT, _select_variants),
)
