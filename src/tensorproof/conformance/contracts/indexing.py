"""index_select, take_along_axis and index_add, for every pair of dtype and index dtype."""

from collections.abc import Callable

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Bounded, Exact, Expected, unit
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    Variant,
    case,
    checks,
    given,
    in_layouts,
    neighbour,
)
from tensorproof.conformance.contracts.common.data import (
    FEW_SIZES,
    LARGE,
    RANK_5,
    Fill,
    among,
    any_bits,
    constant,
    extremes,
    full_range,
    integers,
    noise,
    planted,
    specials,
    sprinkled,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    FLOATS,
    INTEGERS,
    NUMERIC,
    SIGNED,
    Array,
    Shape,
    bit_width,
    is_float,
    limits,
    name_of,
    wide,
)


def _index_select(x: Array, index: Array, axis: int = 0) -> Exact:
    picked = x[(slice(None),) * (axis % x.ndim) + (index.astype(np.int64), ...)]
    return Exact(picked, "bits")


def _take_along_axis(x: Array, indices: Array, axis: int = -1) -> Exact:
    where: list[Array] = list(np.indices(x.shape, sparse=True))
    where[axis] = indices.astype(np.int64)
    return Exact(x[tuple(where)], "bits")


def _index_add(x: Array, index: Array, values: Array, axis: int = 0) -> Expected:
    where = (slice(None),) * (axis % x.ndim) + (index.astype(np.int64),)

    def scattered(start: Array, terms: Array | float) -> Array:
        total = start.copy()
        np.add.at(total, where, terms)  # type: ignore[arg-type]
        return total

    if not is_float(x):
        # Sums modulo 2^64 are exact, and stay so when cut to fewer bits.
        return Exact(scattered(x.astype(np.uint64), values.astype(np.uint64)).astype(x.dtype))
    dtype, start, terms = name_of(x), wide(x), wide(values)
    magnitude = scattered(np.abs(start), np.abs(terms))
    additions = np.bincount(index.ravel().astype(np.int64), minlength=x.shape[axis])
    additions = additions.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return Bounded(scattered(start, terms), dtype, lambda c: c(additions) * unit(dtype) * magnitude)


def _index_dtype(cell: Cell) -> str:
    assert cell.index_dtype is not None
    return cell.index_dtype


def _call(
    cell: Cell,
    name: object,
    shape: Shape,
    picks: Shape,
    axis: int,
    fill: Fill | None = None,
    index_fill: Fill | None = None,
    layout: str = "dense",
) -> Case:
    """The cell's op on a source of `shape`, taking `picks` positions along `axis`."""
    fill = fill or (full_range if cell.op == "index_add" else any_bits)
    index_fill = index_fill or integers(0, max(shape[axis] - 1, 0))
    before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
    if cell.op == "take_along_axis":
        picks = (*before, int(np.prod(picks)), *after)
    operands = [Input(cell.dtype, shape, fill), Input(_index_dtype(cell), picks, index_fill)]
    if cell.op == "index_add":
        operands.append(Input(cell.dtype, (*before, *picks, *after), fill))
    return case(name, *(operand.laid(layout) for operand in operands), axis=axis)


def _values(cell: Cell) -> Cases:
    for size in FEW_SIZES:
        yield _call(cell, size, (max(size, 1),), (size,), 0)
    yield _call(cell, "rows", (40, 67), (19,), 0)
    yield _call(cell, "columns", (7, 129), (33,), -1)
    yield _call(cell, "middle", (3, 11, 5), (2, 7), 1)
    if cell.op == "take_along_axis":
        rows = Input(_index_dtype(cell), (4, 1, 6), integers(0, 8))
        yield case("broadcast", Input(cell.dtype, (1, 3, 9), any_bits), rows, axis=2)
    else:
        yield _call(cell, "scalar-index", (9, 5), (), 0)
    if cell.op == "index_add":
        # 16-bit running totals stop growing at 256 or 2,048.
        yield _call(cell, "ones", (2,), (5000,), 0, constant(1)).exact()
    if cell.index_dtype == "int32" and cell.dtype in ("int8", "bfloat16", "float32", "int64"):
        yield _call(cell, "large-rows", LARGE, (607,), 0)
        yield _call(cell, "large-columns", LARGE, (509,), 1)


def _contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_call(cell, "rows", (9, 19), (7,), 0))
    yield _call(cell, "columns-transposed", (17, 40), (3, 4), 1, layout="transposed")
    yield _call(cell, "rank-5", RANK_5, (4,), 3, layout="scrambled")


def _overflow(cell: Cell) -> Cases:
    index = _index_dtype(cell)
    edges = extremes(cell.dtype)
    if cell.op == "index_add" and cell.dtype in FLOATS:
        # float16 passes 65,504 on the way; wider types must stay inside their accumulator.
        edges = (60000.0, -60000.0, 300.0)
    yield _call(cell, "extremes", (9, 7), (23,), 0, among(edges))
    # The top bit of a narrow index; and an index that fits while index times stride does not.
    top = min(limits(index)[1], 2**16 - 1 if bit_width(index) == 16 else 300)
    high = among((top, top - 1, top // 2 + 1, top // 2, 0))
    yield _call(cell, "top-bit", (top + 1,), (19,), 0, index_fill=high)
    yield _call(cell, "wide-rows", (128, 523), (3,), 0, index_fill=integers(126, 127))
    if bit_width(index) == 8:
        yield _call(cell, "axis-past-the-index-range", (300,), (19,), 0, index_fill=high)


def _special(cell: Cell) -> Cases:
    yield _call(cell, "specials", (23, 5), (31,), 0, sprinkled(noise, specials(cell.dtype), 0.5))
    yield _call(cell, "one-index-repeated", (4, 3), (67,), 0, index_fill=constant(3))
    yield _call(cell, "no-picks", (4, 3), (0,), 0)
    yield _call(cell, "empty-rows", (4, 0), (3,), 0)
    yield _call(cell, "empty-source", (0, 3), (0,), 0)


def _errors(cell: Cell) -> Cases:
    index = _index_dtype(cell)
    least, greatest = limits(index)
    # One past the end, the extremes, and values that look valid once cut to fewer bits.
    bad = {5, greatest, *(2**bits + 1 for bits in (8, 16, 32) if 2**bits < greatest)}
    for value in sorted(bad | ({-1, least} if index in SIGNED else {greatest // 2 + 1})):
        fill = planted(integers(0, 4), (-1, ...), value)
        yield _call(cell, f"index_{value}", (5, 3), (19,), 0, None, fill).raises(IndexError, value)
    yield _call(cell, "empty-axis", (0, 3), (2,), 0).raises(IndexError, 0)
    sound = _call(cell, "sound", (5, 3), (2,), 0)
    x, picks, *rest = sound.inputs.args
    if cell.op == "take_along_axis":
        empty = Input(cell.dtype, (5, 0))
        yield case("empty-result", empty, given(index, [[7]]), axis=0).raises(IndexError, 7)
        yield case("other-rank", x, given(index, [0, 1]), axis=0).raises(ValueError)
        yield case("mismatch", x, given(index, [[0, 1]]), axis=0).raises(ValueError)
    else:
        yield _call(cell, "empty-result", (5, 0), (2,), 0, None, constant(7)).raises(IndexError, 7)
    yield case("bad-axis", x, picks, *rest, axis=2).raises(ValueError)
    for wrong in ("bool", "float32"):
        mask = Input(wrong, picks.shape, constant(1))
        yield case(f"{wrong}-index", x, mask, *rest, axis=0).raises(TypeError)
    if cell.op == "index_add":
        yield case("mismatch", x, picks, Input(cell.dtype, (3, 3))).raises(ValueError)
        yield case("mixed", x, picks, Input(neighbour(cell.dtype), (2, 3))).raises(TypeError)
        yield case("bool", Input("bool", (5, 3)), picks, Input("bool", (2, 3))).raises(TypeError)


def _contract(op: str, dtypes: tuple[str, ...], reference: Callable[..., Expected]) -> Contract:
    return Contract(
        op,
        dtypes,
        reference,
        checks(_values, _contiguity, _overflow, _special, _errors),
        lambda dtype: [Variant(index_dtype=index) for index in INTEGERS],
    )


CONTRACTS = (
    _contract("index_select", ALL, _index_select),
    _contract("take_along_axis", ALL, _take_along_axis),
    _contract("index_add", NUMERIC, _index_add),
)
