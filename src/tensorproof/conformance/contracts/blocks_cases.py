"""The cases of block_matmul and block_select."""

from dataclasses import replace
from itertools import cycle, product
from math import inf, nan, prod

import numpy as np
from numpy.random import Generator

from tensorproof.conformance.contracts.block_layouts import FLOAT8_GROUP, LAYOUTS
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    case,
    in_layouts,
)
from tensorproof.conformance.contracts.common.contract import checks
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    any_bits,
    constant,
    extremes,
    integers,
    noise,
    normal,
    planted,
    specials,
    sprinkled,
    stored,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FORMATS,
    SIGNED,
    WIDE_RANGE,
    Array,
    Shape,
    limits,
)
from tensorproof.conformance.contracts.quantized_cases import changed

# Widths that are no multiple of more than they must be.
WIDTHS = {name: 512 if layout.weights == 256 else 160 for name, layout in LAYOUTS.items()}
WIDTHS["e4m3"] = 147
_USUAL = ("q4_k", "e2m1")
# M, K, N, with ragged edges. All but the deep ones are split between threads.
_PATHS = {
    "one-row": (1, 1056, 211),
    "few-rows": (5, 544, 115),
    "deep": (11, 2208, 21),
    "wide-and-tall": (295, 96, 75),
}
# Whole numbers whose every group has a step of one, so that int8 holds them.
_ON_LEVELS = planted(integers(-3, 3), (..., slice(5, None, 16)), 127)


def scale_dtype(format: str) -> str:
    return "float16" if LAYOUTS[format].halves else "float32" if format == "e4m3" else "uint8"


def ordinary_scales(format: str) -> Fill:
    return integers(119, 124) if scale_dtype(format) == "uint8" else normal(0.001)


def blocks_of(format: str, scales: Fill | None = None, codes: Fill = any_bits) -> Fill:
    """Any bytes, but for the scales among them, and for float8's NaN where the codes are noise."""
    layout, own = LAYOUTS[format], scales or ordinary_scales(format)

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        data = codes(rng, shape, dtype).copy()
        if format == "e4m3" and codes is any_bits:
            data[data % 128 == 127] -= 1
        for at in (0,) if format == "mxfp4" else layout.halves:
            low, high = data[..., at :: layout.size], data[..., at + 1 :: layout.size]
            bits = own(rng, low.shape, scale_dtype(format))
            if layout.halves:
                bits = bits.view(np.uint16)
                high[...] = (bits >> 8)[..., : high.shape[-1]]
            low[...] = bits & 255
        return data

    return fill


def matrix(
    format: str, n: int, k: int, scales: Fill | None = None, codes: Fill = any_bits
) -> list[Input]:
    """The operands for `n` rows of `k` weights, which fill whole blocks."""
    layout = LAYOUTS[format]
    blocks = Input(
        "uint8", (n, k // layout.weights * layout.size), blocks_of(format, scales, codes)
    )
    if format not in ("e2m1", "e4m3"):
        return [blocks]
    count = k // 32 if format == "e2m1" else -(-k // FLOAT8_GROUP)
    return [blocks, Input(scale_dtype(format), (n, count), scales or ordinary_scales(format))]


def whole_blocks(format: str, k: int) -> int:
    return -(-k // LAYOUTS[format].weights) * LAYOUTS[format].weights


def _every_byte(rng: Generator, shape: Shape, dtype: str) -> Array:
    """Each column has them all, in 256 rows."""
    return np.asarray(np.indices(shape).sum(0) % 256, dtype)


def _of_many_sizes(span: int) -> Fill:
    """Noise times powers of two that are up to `span` apart."""
    return lambda rng, shape, dtype: stored(
        rng.normal(size=shape) * 2.0 ** -rng.integers(0, span, shape), dtype
    )


def _call(cell: Cell, name: object, format: str, *operands: Input, **options: object) -> Case:
    if cell.to_dtype:
        options["out_dtype"] = cell.to_dtype
    return case(f"{name}-{format}", *operands, format=format, **options)


def _products(
    cell: Cell,
    name: object,
    rows: Shape,
    n: int,
    format: str,
    fill: Fill = noise,
    k: int | None = None,
    **fills: Fill,
) -> list[Case]:
    """With x as it is, and rounded to int8."""
    k = WIDTHS[format] if k is None else whole_blocks(format, k)
    operands = Input(cell.dtype, (*rows, k), fill), *matrix(format, n, k, **fills)
    return [
        _call(cell, name, format, *operands),
        _call(cell, f"{name}-int8", format, *operands, activation_bits=8),
    ]


def _is_thorough(cell: Cell) -> bool:
    """Whether this is the cell that models run, which tries what is the same in every dtype."""
    return (cell.dtype, cell.index_dtype or "int32", cell.to_dtype) == ("float32", "int32", None)


def _unit_scales(format: str) -> Fill:
    return constant(127) if scale_dtype(format) == "uint8" else constant(1)


def _matmul_values(cell: Cell) -> Cases:
    for rows, format in zip((1, 19), _USUAL, strict=True):
        yield from _products(cell, f"rows-{rows}", (rows,), 21, format)
    if cell.is_plain:
        yield from _products(cell, "vector", (), 7, "q6_k")
        yield from _products(cell, "batched", (2, 3), 7, "e4m3")
    if not _is_thorough(cell):
        return
    for rows, format in product((1, 3, 7, 19), LAYOUTS):
        yield from _products(cell, f"format-{rows}", (rows,), 35, format)
    for rows, format in zip(range(2, 18), cycle(LAYOUTS)):
        yield from _products(cell, f"height-{rows}", (rows,), 16, format, k=1)
    for (name, (m, k, n)), format in product(_PATHS.items(), (*_USUAL, "e4m3")):
        yield from _products(cell, name, (m,), n, format, k=k)
    for rows in (1, 19):
        for call in _products(cell, f"scale-by-row-{rows}", (rows,), 21, "e4m3", k=300):
            yield changed(call, call.name, 2, replace(call.inputs.args[2], shape=(21, 1)))
    for rows, format in ((19, "q5_0"), (2, "mxfp4")):
        scales = _unit_scales(format)
        calls = _products(
            cell, f"whole-{rows}", (rows,), 5, format, _ON_LEVELS, 4128, scales=scales
        )
        yield from (call.exact() for call in calls)
    # A kernel that puts a group of x on one grid loses its small elements, which show where the
    # large ones meet weights of zero.
    sparse = sprinkled(constant(0), (0x01, 0xD0, 0x70), 0.1)
    for span in (8, 24, 60, 110):
        fill = _of_many_sizes(span)
        yield _products(cell, f"span-{span}", (1,), 67, "e2m1", fill, 32, codes=sparse)[0]
        yield _products(cell, f"span-{span}", (2,), 19, "q6_k", fill)[0]


def _matmul_contiguity(cell: Cell) -> Cases:
    for rows, format in ((19, "q5_0"), (2, "e4m3")):
        exact, rounded = _products(cell, f"rows-{rows}", (rows,), 21, format)
        call = exact if rows == 2 else rounded
        layouts = list(in_layouts(call))
        yield from layouts if _is_thorough(cell) else layouts[-3:-2]


def _matmul_overflow(cell: Cell) -> Cases:
    yield from _products(cell, "past-65504", (2,), 7, "q5_0", normal(300), scales=normal(9))
    if _is_thorough(cell):
        # Integer instructions that sum pairs of products in 16 bits saturate here.
        tops = dict.fromkeys(("q4_k", "q5_k", "q6_k", "q4_0", "q5_0"), 255)
        tops |= {"q8_0": 128, "mxfp4": 0x77}
        for rows, (format, top) in product((1, 19), tops.items()):
            fills = {"scales": _unit_scales(format), "codes": constant(top)}
            yield from _products(
                cell, f"top-{rows}", (rows,), 7, format, constant(-128), 1, **fills
            )
        # The last digit of each carries into all the others.
        edges = among((1 - 2**-24, 127 / 128, 255 / 256, 32639 / 32768, 32640 / 32768, -1, 2**-23))
        for format in ("q5_0", "q8_0"):
            yield _products(cell, "carries", (3,), 7, format, edges)[0]
    if cell.is_plain and cell.dtype != "float16":
        for rows in (1, 19):
            tiny, huge = integers(20, 30), integers(220, 230)
            shape = (rows,), 7, "mxfp4"
            yield from _products(cell, f"huge-by-tiny-{rows}", *shape, normal(1e30), scales=tiny)
            yield from _products(cell, f"tiny-by-huge-{rows}", *shape, normal(1e-30), scales=huge)
    if cell.is_plain and cell.dtype in WIDE_RANGE:
        for rows, format in zip((19, 1), _USUAL, strict=True):
            calls = _products(cell, "sums-overflow", (rows,), 7, format, normal(6e37))
            yield from (call.past_the_range() for call in calls)
        largest = among((252, 253, 254))
        calls = _products(cell, "weights-overflow", (2,), 7, "e2m1", normal(1e-9), scales=largest)
        yield from (call.past_the_range() for call in calls)


def _matmul_special(cell: Cell) -> Cases:
    # Each lies at the start of a row, where a kernel that reads past the row before meets it.
    odd = planted(noise, ((1, 2, 3), 0), (nan, inf, -inf))
    yield from _products(cell, "odd-x", (4,), 7, "q4_k", odd)
    if not _is_thorough(cell):
        return
    tiny = among([n * FORMATS[cell.dtype].smallest for n in (1, -3, 100, 190)])
    empty_group = planted(noise, (..., slice(32, 64)), 0)
    for rows, format in product((1, 11), LAYOUTS):
        is_power, shape = scale_dtype(format) == "uint8", ((rows,), 7, format)
        smallest = 1 if is_power else FORMATS[scale_dtype(format)].smallest
        faint = among((0, 1, 2) if is_power else (smallest, -5 * smallest, 0))
        lost = planted(ordinary_scales(format), ((1, 2), 0), 255) if is_power else odd
        yield from _products(cell, f"odd-scales-{rows}", *shape, scales=lost)
        yield from _products(cell, f"subnormal-scales-{rows}", *shape, normal(1e6), scales=faint)
    for rows, format in ((1, "q4_k"), (2, "q5_0"), (11, "mxfp4"), (2, "e4m3"), (11, "e4m3")):
        shape, ones = ((rows,), 7, format), _unit_scales(format)
        for value in (nan, inf):
            yield from _products(cell, f"{value}-{rows}", *shape, planted(noise, (-1, 0), value))
        yield from _products(cell, f"group-of-zeros-{rows}", *shape, empty_group)
        yield from _products(cell, f"subnormal-x-{rows}", *shape, tiny, scales=ones)
    for rows in (1, 11):
        lost = planted(integers(0, 126), ((1, 3), (0, -1)), (127, 255))
        yield from _products(cell, f"nan-codes-{rows}", (rows,), 7, "e4m3", codes=lost)
        for format, k in (("e4m3", 1), ("e2m1", 32)):
            yield _products(
                cell, f"every-code-{rows}", (rows,), 256, format, k=k, codes=_every_byte
            )[0]
    for format, (name, rows, n, k) in product(
        ("q4_k", "e4m3"), (("no-rows", 0, 3, 32), ("no-columns", 3, 0, 32), ("no-terms", 3, 2, 0))
    ):
        yield from _products(cell, name, (rows,), n, format, k=k)


def _matrix_errors(sound: Case) -> Cases:
    """`sound` has 5 rows of 160 weights, in e2m1."""
    _, blocks, scales = sound.inputs.args
    for name, position, value, error, cause in (
        ("unknown-format", "format", "q3_k", ValueError, "q4_k"),
        ("scales-twice", "format", "mxfp4", ValueError, "mxfp4"),
        ("byte-scales", "format", "e4m3", TypeError, "float32"),
        ("signed-blocks", 1, replace(blocks, dtype="int8"), TypeError, "uint8"),
        ("batched-blocks", 1, replace(blocks, shape=(1, 5, 80)), ValueError, "matrix"),
        ("part-of-a-block", 1, replace(blocks, shape=(5, 81)), ValueError, "16 bytes"),
        ("no-scales", 2, None, ValueError, "scales"),
        ("fewer-rows", 2, replace(scales, shape=(4, 5)), ValueError, "[5, 5]"),
        ("one-scale", 2, replace(scales, shape=(5, 1)), ValueError, "[5, 5]"),
        ("integer-result", "out_dtype", "int32", TypeError, ""),
    ):
        yield changed(sound, name, position, value).raises(error, cause)


def _matmul_errors(cell: Cell) -> Cases:
    sound, _ = _products(cell, "sound", (3,), 5, "e2m1")
    yield changed(sound, "inner-mismatch", 0, Input(cell.dtype, (3, 32))).raises(ValueError, 160)
    if cell.is_plain:
        yield from _matrix_errors(sound)
        yield changed(sound, "0d", 0, Input(cell.dtype, ())).raises(ValueError)
        yield changed(sound, "integer-x", 0, Input("int8", (3, 160))).raises(TypeError)
        yield changed(sound, "4-bit-x", "activation_bits", 4).raises(ValueError, "activation_bits")


def _selection(
    cell: Cell,
    name: object,
    picks: Shape,
    n: int,
    format: str,
    index: Fill | None = None,
    k: int | None = None,
    **fills: Fill,
) -> Case:
    assert cell.index_dtype is not None
    rows = Input(cell.index_dtype, picks, index or integers(0, max(n - 1, 0)))
    operands = matrix(format, n, WIDTHS[format] if k is None else whole_blocks(format, k), **fills)
    return _call(cell, name, format, rows, *operands, out_dtype=cell.dtype)


def _in_order(rng: Generator, shape: Shape, dtype: str) -> Array:
    return np.arange(prod(shape)).reshape(shape).astype(dtype)


def _select_values(cell: Cell) -> Cases:
    for format in LAYOUTS if cell.index_dtype == "int32" else _USUAL[:1]:
        yield _selection(cell, "rows", (2, 5), 11, format)
    if _is_thorough(cell):
        yield _selection(cell, "scalar-index", (), 9, "q5_0")
        yield _selection(cell, "large", (131,), 67, "e2m1", k=1056)
        call = _selection(cell, "scale-by-row", (7,), 9, "e4m3", k=300)
        yield changed(call, call.name, 2, replace(call.inputs.args[2], shape=(9, 1)))
        for format in LAYOUTS:
            yield _selection(
                cell, "every-byte", (256,), 256, format, _in_order, 1, codes=_every_byte
            )


def _select_contiguity(cell: Cell) -> Cases:
    for format in ("q5_0", "e4m3") if _is_thorough(cell) else ("e2m1",):
        layouts = list(in_layouts(_selection(cell, "rows", (7,), 9, format)))
        yield from layouts if _is_thorough(cell) else (layouts[0], layouts[-1])


def _select_overflow(cell: Cell) -> Cases:
    assert cell.index_dtype is not None
    # The top bit of a narrow index, and an index that fits while index times stride does not.
    top = min(limits(cell.index_dtype)[1], 300)
    yield _selection(cell, "top-bit", (7,), 301, "q5_0", among((top, top // 2 + 1, 0)), 64)
    for format in LAYOUTS if cell.index_dtype == "int32" else ():
        edges = among(extremes(scale_dtype(format)))
        yield _selection(cell, "extremes", (19,), 19, format, scales=edges)


def _select_special(cell: Cell) -> Cases:
    for format in LAYOUTS if cell.index_dtype == "int32" else ("mxfp4",):
        dtype = scale_dtype(format)
        odd = among((0, 1, 2, 127, 255) if dtype == "uint8" else specials(dtype))
        yield _selection(cell, "specials", (19,), 19, format, scales=odd)
    if _is_thorough(cell):
        yield _selection(
            cell, "every-scale", (256,), 256, "e2m1", _in_order, 32, scales=_every_byte
        )
        yield _selection(cell, "no-picks", (0,), 4, "q6_k")
        yield _selection(cell, "empty-rows", (3,), 4, "e2m1", k=0)


def _select_errors(cell: Cell) -> Cases:
    assert cell.index_dtype is not None
    for value in (5, limits(cell.index_dtype)[1], *[-1] * (cell.index_dtype in SIGNED)):
        fill = planted(integers(0, 4), -1, value)
        yield _selection(cell, f"index_{value}", (7,), 5, "q5_0", fill).raises(IndexError, value)
    if _is_thorough(cell):
        sound = _selection(cell, "sound", (3,), 5, "e2m1")
        yield from _matrix_errors(sound)
        yield _selection(cell, "no-rows", (2,), 0, "q5_0").raises(IndexError, 0)
        for wrong in ("bool", "float32"):
            mask = Input(wrong, (5,), constant(1))
            yield changed(sound, f"{wrong}-index", 0, mask).raises(TypeError)


MATMUL = checks(
    _matmul_values, _matmul_contiguity, _matmul_overflow, _matmul_special, _matmul_errors
)
SELECT = checks(
    _select_values, _select_contiguity, _select_overflow, _select_special, _select_errors
)
