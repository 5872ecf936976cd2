"""matmul: every pair of float dtypes with every out_dtype, and each integer dtype."""

from math import inf, nan, prod

import numpy as np

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Exact,
    Expected,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    ALIKE,
    MANY,
    PLAIN,
    Case,
    Cases,
    Cell,
    Input,
    Variant,
    case,
    in_fast_layouts,
    in_layouts,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    PAST_A_GRID,
    SIZES,
    Fill,
    among,
    cancelling,
    constant,
    extremes,
    full_range,
    integers,
    noise,
    normal,
    planted,
    sprinkled,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    INTEGERS,
    NUMERIC,
    NUMPY,
    WIDE_RANGE,
    Array,
    Shape,
    accumulator,
    is_float,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.intervals import Interval

# M, K, N. Each has ragged edges for any tile size; those past a million products are threaded.
_PATHS = {
    "one-row": (1, 1031, 1043),
    "one-short-row": (1, 131, 37),
    "few-rows": (3, 517, 771),
    "sixteen-rows": (16, 259, 263),
    "one-column": (1043, 1031, 1),
    "few-columns": (771, 517, 3),
    "deep": (37, 1543, 43),
    "wide-and-tall": (263, 67, 291),
}
# Kernels keep fast paths for sizes that their tiles divide, and visit many tiles in groups.
_GRIDS = {
    "round": (256, 128, 256),
    "round-row": (1, 512, 512),
    "many-tiles-down": (1091, 3, 263),
    "many-tiles-across": (131, 3, 1091),
    "many-rows": (PAST_A_GRID, 2, 2),
    "many-columns": (1, 2, PAST_A_GRID),
}


def _matmul(a: Array, b: Array, out_dtype: str | None = None) -> Expected:
    if not is_float(a):
        # uint64 arithmetic is exact modulo 2^64, which is all that a wrapping result keeps.
        product = np.asarray(a.astype(np.uint64) @ b.astype(np.uint64))
        return Exact(product.astype(NUMPY[accumulator(name_of(a))]))
    operands = {name_of(a), name_of(b)}
    widest = "float64" if "float64" in operands else "float32"
    dtype = out_dtype or (widest if len(operands) == 2 else name_of(a))
    summed_in, n = "float64" if dtype == "float64" else widest, a.shape[-1]
    left, right = wide(a), wide(b)
    size = np.abs(left) @ np.abs(right)
    is_finite = np.isfinite(left).all() and np.isfinite(right).all()
    value = np.asarray(left @ right if is_finite else _with_non_finite(left, right))
    return Bounded(value, dtype, lambda c: c(n) * (unit(summed_in) * size + c.underflow(summed_in)))


def _with_non_finite(a: Array, b: Array) -> Array:
    """A BLAS may skip a zero factor, and with it the NaN of 0 * inf. So such terms are counted."""

    def has_term(*pairs: tuple[Array, Array]) -> Array:
        return np.asarray(sum(wide(left) @ wide(right) for left, right in pairs) > 0)

    def has_infinite_term(b: Array) -> Array:
        return has_term(
            (a == inf, b > 0), (a == -inf, b < 0), (a > 0, b == inf), (a < 0, b == -inf)
        )

    has_nan = has_term(
        (np.isnan(a), np.ones_like(b)),
        (np.ones_like(a), np.isnan(b)),
        (np.isinf(a), b == 0),
        (a == 0, np.isinf(b)),
    )
    total = np.where(np.isfinite(a), a, 0) @ np.where(np.isfinite(b), b, 0)
    total = total + np.where(has_infinite_term(b), inf, 0) - np.where(has_infinite_term(-b), inf, 0)
    return np.where(has_nan, nan, total)


def _plain(a: Interval, b: Interval, out_dtype: str | None = None) -> Interval:
    rows = a.reshape((1, *a.shape)) if len(a.shape) == 1 else a
    return rows @ (b.reshape((*b.shape, 1)) if len(b.shape) == 1 else b)


def _call(
    cell: Cell,
    name: object,
    a: Shape,
    b: Shape,
    fills: tuple[Fill, Fill] = (full_range, full_range),
    layouts: tuple[str, str] = ("dense", "dense"),
) -> Case:
    left = Input(cell.dtype, a, fills[0], layouts[0])
    right = Input(cell.with_dtype or cell.dtype, b, fills[1], layouts[1])
    return case(name, left, right, **({"out_dtype": cell.to_dtype} if cell.to_dtype else {}))


def _both_orders(cell: Cell, name: str, m: int, k: int, n: int) -> Cases:
    """With b stored [K, N], and stored [N, K] as a linear layer's weight is."""
    yield _call(cell, f"{name}-kn", (m, k), (k, n))
    yield _call(cell, f"{name}-nk", (m, k), (k, n), layouts=("dense", "transposed"))


def _values(cell: Cell) -> Cases:
    for size in SIZES if cell.is_plain else (0, 1, 67, 1025):
        yield _call(cell, f"inner-{size}", (5, size), (size, 7))
    for rows in (*range(1, 18), 67) if cell.is_plain and cell.dtype in FLOATS else (1, 4, 35):
        yield from _both_orders(cell, f"rows-{rows}", rows, 67, 83)
    yield _call(cell, "batched", (3, 19, 33), (3, 33, 21))
    yield _call(cell, "broadcast-batches", (2, 1, 5, 33), (3, 33, 7))
    yield _call(cell, "shared-right", (3, 7, 33), (33, 21))
    yield _call(cell, "shared-left", (7, 33), (3, 33, 21))
    yield _call(cell, "vector-left", (67,), (2, 67, 19))
    yield _call(cell, "vector-right", (2, 19, 67), (67,))
    yield _call(cell, "dot", (259,), (259,))
    yield _call(cell, "square", (64, 64), (64, 64))
    small = integers(-3, 3)
    yield _call(cell, "small-integers", (3, 4099), (4099, 5), (small, small)).exact()
    if cell.is_plain:
        yield _call(cell, "ones", (2, 70_001), (70_001, 2), (constant(1), constant(1))).exact()
        spikes = planted(constant(0), (range(4), (0, 1024, 4080, 4098)), 1)
        yield _call(cell, "spikes", (4, 4099), (4099, 19), (spikes, small)).exact()
        if cell.dtype in FLOATS:
            fills = (constant(1), cancelling(0))
            yield _call(cell, "cancelling", (2, 10_000), (10_000, 3), fills).exact()
    if cell.dtype in FLOATS:
        yield from _large(cell)
    elif cell.dtype == "int32":
        yield from _both_orders(cell, "large", 131, 67, 139)


def _large(cell: Cell) -> Cases:
    if cell.is_plain:
        for name, sizes in _PATHS.items():
            yield from _both_orders(cell, name, *sizes)
        yield _call(cell, "a-transposed", (131, 259), (259, 67), layouts=("transposed", "dense"))
        yield _call(cell, "large-batches", (5, 2, 67, 65), (2, 65, 71))
        for name, (m, k, n) in _GRIDS.items():
            yield _call(cell, name, (m, k), (k, n))
        yield _call(cell, "round-nk", (128, 128), (128, 128), layouts=("dense", "transposed"))
        yield _call(cell, "many-batches", (PAST_A_GRID, 1, 2), (PAST_A_GRID, 2, 1))
    elif cell.dtype == "float32" and cell.to_dtype is None:
        # float32 activations on weights of another dtype: the mixed case that models run.
        for name in ("one-row", "few-rows", "deep"):
            yield from _both_orders(cell, name, *_PATHS[name])
    else:
        yield _call(cell, "deep", (21, 1543), (1543, 35))


def _contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_call(cell, "19x37x21", (19, 37), (37, 21)))
    if cell.is_plain:
        yield from in_layouts(_call(cell, "one-row", (1, 37), (37, 21)))
        yield from in_layouts(_call(cell, "batched", (3, 4, 37), (3, 37, 21)))
        yield from in_layouts(_call(cell, "vector", (21, 37), (37,)))
        scrambled = ("scrambled", "scrambled")
        yield _call(cell, "rank-5", (2, 3, 2, 5, 7), (2, 1, 2, 7, 3), layouts=scrambled)
        yield from in_fast_layouts(_call(cell, "square", (32, 32), (32, 32)))
        if cell.dtype in FLOATS:
            yield from in_fast_layouts(_call(cell, "heads", (2, 3, 16, 16), (2, 3, 16, 16)))


def _overflow(cell: Cell) -> Cases:
    if cell.dtype in INTEGERS:
        edges = among(extremes(cell.dtype))
        greatest = constant(max(extremes(cell.dtype)))
        yield _call(cell, "extremes", (5, 67), (67, 7), (edges, edges))
        yield _call(cell, "all-greatest", (2, 259), (259, 3), (greatest, greatest))
        yield _call(cell, "total-past-32-bits", (1, 140_003), (140_003, 2), (greatest, greatest))
        return
    # Products, and then partial sums, pass 65,504 while the answer is zero.
    there_and_back = planted(constant(256), slice(67, None), -256)
    for rows in (1, 19):
        fills = (constant(512), there_and_back)
        yield _call(cell, f"there-and-back-{rows}", (rows, 134), (134, 19), fills).exact()
        yield _call(cell, f"past-65504-{rows}", (rows, 67), (67, 19), (normal(100), normal(100)))
    if "float16" not in (cell.dtype, cell.with_dtype):
        yield _call(cell, "huge-by-tiny", (5, 67), (67, 7), (normal(1e30), normal(1e-30)))
    if cell.is_plain and cell.dtype in WIDE_RANGE:
        for rows in (1, 19):
            fills = (normal(1e19), normal(1e19))
            yield _call(cell, f"terms-overflow-{rows}", (rows, 7), (7, 19), fills).past_the_range()


def _special(cell: Cell) -> Cases:
    yield _call(cell, "no-rows", (0, 5), (5, 3))
    yield _call(cell, "no-columns", (3, 5), (5, 0))
    yield _call(cell, "no-batches", (0, 3, 5), (5, 2))
    yield _call(cell, "no-terms", (2, 19, 0), (0, 21))
    yield _call(cell, "zeros", (3, 5), (5, 2), (constant(0), noise))
    if cell.dtype in FLOATS:
        odd = sprinkled(sprinkled(noise, (0.0,), 0.3), (nan, inf, -inf), 0.015)
        tiny = FORMATS[cell.dtype].smallest
        subnormal = among((tiny, 5 * tiny, -3 * tiny))
        for rows in (1, 5, 35):
            yield _call(cell, f"not-finite-{rows}", (rows, 19), (19, 37), (odd, odd))
        yield _call(cell, "subnormals", (5, 19), (19, 7), (subnormal, integers(500, 1000)))
        if cell.is_plain:
            yield from _underflow_in_tiles(cell)
            # Padding one operand with zeros, and not the other, turns an inf at the edge to NaN.
            plain = integers(1, 3)
            edged = planted(plain, ((0, -1), (0, -1)), inf)
            for rows in (1, 35):
                for side, fills in {"left": (edged, plain), "right": (plain, edged)}.items():
                    yield _call(cell, f"inf-at-the-edge-{side}-{rows}", (rows, 19), (19, 37), fills)


def _underflow_in_tiles(cell: Cell) -> Cases:
    """Matrix instructions for 16-bit floats may flush subnormal operands and products."""
    form = FORMATS[cell.dtype]
    large, root = integers(500, 1000), constant(form.smallest_normal**0.5 / 2)
    last_row = planted(constant(0), -1, 5 * form.smallest)
    for order, layout in (("kn", "dense"), ("nk", "transposed")):
        pairs = {"left": (last_row, large), "right": (large, last_row), "products": (root, root)}
        for name, fills in pairs.items():
            yield _call(
                cell, f"subnormal-{name}-{order}", (67, 35), (35, 37), fills, ("dense", layout)
            )


def _errors(cell: Cell) -> Cases:
    yield _call(cell, "inner-mismatch", (3, 4), (5, 3)).raises(ValueError)
    yield _call(cell, "inner-one-does-not-broadcast", (3, 1), (5, 3)).raises(ValueError)
    yield _call(cell, "batch-mismatch", (2, 3, 4), (3, 4, 3)).raises(ValueError)
    yield _call(cell, "0d", (), (3, 3)).raises(ValueError)
    if cell.is_plain:
        x, truths = Input(cell.dtype, (3, 3)), Input("bool", (3, 3))
        other = "int32" if cell.dtype in FLOATS else neighbour(cell.dtype, INTEGERS)
        out_dtype = "int32" if cell.dtype in FLOATS else "float32"
        yield case("mixed", x, Input(other, (3, 3))).raises(TypeError)
        yield case("bool", truths, truths).raises(TypeError)
        yield case("bad-out-dtype", x, x, out_dtype=out_dtype).raises(TypeError)


def _variants(dtype: str) -> list[Variant]:
    if dtype not in FLOATS:
        return [PLAIN]
    others = [None if other == dtype else other for other in FLOATS]
    return [Variant(with_dtype=other, to_dtype=to) for other in others for to in (None, *FLOATS)]


def _gradient_cases(cell: Cell) -> Cases:
    shapes: dict[str, tuple[Shape, Shape]] = {"square": ((3, 3), (3, 3))}
    if cell.is_plain:
        shapes |= {
            "broadcast-batches": ((2, 1, 2, 3), (3, 3, 2)),
            "shared-right": ((2, 3, 2), (2, 4)),
            "vector-left": ((3,), (2, 3, 2)),
            "vector-right": ((2, 2, 3), (3,)),
            "dot": ((5,), (5,)),
            "no-rows": ((0, 3), (3, 2)),
        }
    options = {"out_dtype": cell.to_dtype} if cell.to_dtype else {}
    for name, (a, b) in shapes.items():
        yield case(name, Input(cell.dtype, a), Input(cell.with_dtype or cell.dtype, b), **options)
    if cell.to_dtype is None:
        weight = Input(cell.with_dtype or cell.dtype, (3, 2), layout="transposed")
        yield case("transposed", Input(cell.dtype, (2, 4, 3), layout="transposed"), weight)
        yield case("many-rows", Input(cell.dtype, (5, MANY // 5, 3)), weight).holding(0)
    if cell.to_dtype is None and (cell.is_plain or cell.dtype == "float32"):
        yield _call(cell, "tiled", (131, 135), (135, 133), (noise, noise)).large()
    if cell.is_plain:
        linear = (noise, noise), ("dense", "transposed")
        yield _call(cell, "tiled-batches", (131, 1, 35), (35, 67), *linear).large()
        yield _call(cell, "alike-batches", (MANY, 1, 2), (1, 2, 2), (ALIKE, ALIKE)).leaning()


def _fuzz(draft: Draft) -> Case:
    cell = draft.cell
    batch, (m, k, n) = draft.shape("m", "k", "n", ranks=range(4), scale=24, chance=0.35)
    draft.choose.afford(prod(batch) * m * n)
    vectors = draft.choose.pick("vector", ("none", "a", "b", "both"), 0.15)
    a = (k,) if vectors in ("a", "both") else (*draft.narrowed("a", batch), m, k)
    b = (k,) if vectors in ("b", "both") else (*draft.narrowed("b", batch), k, n)
    # With NaN or inf among the values, the reference holds every product at once.
    finite = cell.dtype in FLOATS and (vectors != "none" or prod(batch) * m * k * n > 10**6)
    kinds = values.FINITE if finite else values.summable(cell.dtype)
    operands = draft.tensor("a", a, kinds), draft.tensor("b", b, kinds, cell.with_dtype)
    options = {"out_dtype": cell.to_dtype} if cell.to_dtype else {}
    return draft.bounded(case("", *operands, **options), k)


CONTRACTS = (
    Contract(
        "matmul",
        NUMERIC,
        _matmul,
        checks(_values, _contiguity, _overflow, _special, _errors),
        _variants,
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, 1, is_linear=True),
        formulas=[_plain],
    ),
)
