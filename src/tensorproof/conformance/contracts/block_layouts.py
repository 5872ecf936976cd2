"""What the bytes of each stored format stand for, as the place of every field of every weight."""

from typing import NamedTuple

import numpy as np

from tensorproof.conformance.contracts.common.dtypes import Array, wide


class Layout(NamedTuple):
    weights: int  # in a block
    size: int  # of a block, in bytes
    largest_code: int
    halves: tuple[int, ...] = ()  # the bytes at which its float16 scales begin
    group: int = 32  # of rounded activations


LAYOUTS = {
    "q4_k": Layout(256, 144, 15, (0, 2)),
    "q5_k": Layout(256, 176, 31, (0, 2)),
    "q6_k": Layout(256, 210, 32, (208,), 16),
    "q4_0": Layout(32, 18, 8, (0,)),
    "q5_0": Layout(32, 22, 16, (0,)),
    "q8_0": Layout(32, 34, 128, (0,)),
    "mxfp4": Layout(32, 17, 6),
    "e2m1": Layout(32, 16, 6),
    "e4m3": Layout(1, 1, 448),
}
FLOAT8_GROUP = 128


class Terms(NamedTuple):
    """For each weight, which is `step * level + offset`."""

    steps: Array
    levels: Array
    offsets: Array


def width_of(blocks: Array, format: str) -> int:
    return int(blocks.shape[-1]) // LAYOUTS[format].size * LAYOUTS[format].weights


def _field(blocks: Array, byte: Array, bit: Array | int, bits: int) -> Array:
    return np.asarray(blocks[..., byte].astype(np.int64) // 2**bit % 2**bits)


def _half(blocks: Array, byte: int) -> Array:
    return wide(np.ascontiguousarray(blocks[..., byte : byte + 2]).view("<f2"))


def _small_float(codes: Array, exponent_bits: int, fraction_bits: int) -> Array:
    top, fraction = np.divmod(codes.astype(np.int64), 2**fraction_bits)
    sign, exponent = np.divmod(top, 2**exponent_bits)
    significand = (exponent > 0) + fraction / 2**fraction_bits
    power = np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1)
    return np.asarray((1 - 2 * sign) * significand * 2.0**power)


def _power_of_two(codes: Array) -> Array:
    return np.where(codes == 255, np.nan, 2.0 ** (wide(codes) - 127))


def _with_minimums(blocks: Array, has_fifth_bits: bool) -> Terms:
    group, place = np.divmod(np.arange(256), 32)
    nibbles_at = 48 if has_fifth_bits else 16
    levels = _field(blocks, nibbles_at + group // 2 * 32 + place, group % 2 * 4, 4)
    if has_fifth_bits:
        levels = levels + 16 * _field(blocks, 16 + place, group, 1)

    def six_bits(start: int, nibble: int) -> Array:
        own = start + group % 4
        late = _field(blocks, 12 + group % 4, nibble, 4) + 16 * _field(blocks, own, 6, 2)
        return np.where(group < 4, _field(blocks, own, 0, 6), late)

    return Terms(_half(blocks, 0) * six_bits(4, 0), levels, -_half(blocks, 2) * six_bits(8, 4))


def _of_blocks(blocks: Array, scales: Array | None, format: str) -> Terms:
    """`blocks` is [rows, blocks, bytes], and each result broadcasts to [rows, blocks, weights]."""
    n, none = np.arange(LAYOUTS[format].weights), np.zeros(())
    if format in ("q4_k", "q5_k"):
        return _with_minimums(blocks, format == "q5_k")
    if format == "q6_k":
        half, quarter = n // 128, n % 128 // 32
        low = _field(blocks, 64 * half + n % 64, quarter // 2 * 4, 4)
        high = _field(blocks, 128 + 32 * half + n % 32, 2 * quarter, 2)
        factors = blocks[..., 192 + n // 16].astype(np.int8)
        return Terms(_half(blocks, 208) * factors, low + 16 * high - 32, none)
    if format == "q4_0":
        return Terms(_half(blocks, 0), _field(blocks, 2 + n % 16, n // 16 * 4, 4) - 8, none)
    if format == "q8_0":
        return Terms(_half(blocks, 0), blocks[..., 2:].astype(np.int8), none)
    if format == "q5_0":
        low, high = _field(blocks, 6 + n % 16, n // 16 * 4, 4), _field(blocks, 2 + n // 8, n % 8, 1)
        return Terms(_half(blocks, 0), low + 16 * high - 16, none)
    if format == "mxfp4":
        levels = _small_float(_field(blocks, 1 + n % 16, n // 16 * 4, 4), 2, 1)
        return Terms(_power_of_two(blocks[..., :1]), levels, none)
    assert scales is not None
    if format == "e2m1":
        levels = _small_float(_field(blocks, n // 2, n % 2 * 4, 4), 2, 1)
        return Terms(_power_of_two(scales)[..., None], levels, none)
    columns = np.arange(blocks.shape[1]) // FLOAT8_GROUP * (scales.shape[1] > 1)
    levels = np.where(blocks % 128 == 127, np.nan, _small_float(blocks, 4, 3))
    return Terms(wide(scales)[:, columns, None], levels, none)


def terms_of(blocks: Array, scales: Array | None, format: str) -> Terms:
    """Each is float64 [rows, width]."""
    layout, (rows, size) = LAYOUTS[format], blocks.shape
    shape = rows, size // layout.size, layout.weights
    terms = _of_blocks(blocks.reshape(*shape[:2], layout.size), scales, format)
    by_row = rows, width_of(blocks, format)
    return Terms(*(np.broadcast_to(wide(x), shape).reshape(by_row) for x in terms))


def largest_factor(blocks: Array, scales: Array | None, format: str) -> float:
    """No finite weight is larger, or for e4m3 larger than this times its scale."""
    layout = LAYOUTS[format]
    if layout.halves:
        return 65504.0 * 128 * layout.largest_code
    if format == "e4m3":
        return layout.largest_code
    powers = _power_of_two(blocks[..., :: layout.size] if scales is None else scales)
    return layout.largest_code * float(powers.max(initial=1, where=np.isfinite(powers)))
