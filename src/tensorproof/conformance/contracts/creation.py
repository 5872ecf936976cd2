"""Tensors that are made from numbers, or from another tensor's shape."""

from collections.abc import Callable
from fractions import Fraction
from math import ceil, inf

import numpy as np

from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Exact,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    case,
    given,
    label,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    Gradient,
)
from tensorproof.conformance.contracts.common.data import (
    FEW_SIZES,
    LARGE,
    RANK_5,
    extremes,
    specials,
)
from tensorproof.conformance.contracts.common.draft import (
    STEPS,
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    FLOATS,
    FORMATS,
    NUMERIC,
    NUMPY,
    UNSIGNED,
    Array,
    Shape,
    as_operand,
    limits,
    name_of,
    round_to,
    wide,
)


def _full(shape: Shape, fill_value: float, dtype: str) -> Exact:
    return Exact(np.full(shape, as_operand(fill_value, dtype)), dense=True)


def _arange(start: float, stop: float | None = None, step: float = 1, *, dtype: str) -> Exact:
    if stop is None:
        start, stop = 0, start
    if dtype in FLOATS:
        count = max(ceil((stop - start) / step), 0)
        return Exact(round_to(start + np.arange(count, dtype=np.float64) * step, dtype))
    return Exact(np.array(range(int(start), int(stop), int(step)), NUMPY[dtype]))


def _scalar(value: float, dtype: str) -> float:
    return bool(value) if dtype == "bool" else value


def _fill_argument(cell: Cell) -> tuple[float, ...]:
    if cell.op not in ("full", "full_like"):
        return ()
    return (0.1 if cell.dtype in FLOATS else _scalar(7, cell.dtype),)


def _shaped(*shapes: Shape) -> Callable[[Cell], Cases]:
    return lambda cell: (
        case(label(shape), shape, *_fill_argument(cell), dtype=cell.dtype) for shape in shapes
    )


def _filled_with(values: Callable[[str], tuple[float, ...]]) -> Callable[[Cell], Cases]:
    return lambda cell: (
        case(f"value-{n}", (3, 23), _scalar(value, cell.dtype), dtype=cell.dtype)
        for n, value in enumerate(values(cell.dtype))
    )


def _fill_errors(cell: Cell) -> Cases:
    fill, dtype = _fill_argument(cell), cell.dtype
    yield case("negative-size", (2, -1), *fill, dtype=dtype).raises(ValueError)
    yield case("unknown-dtype", (2,), *fill, dtype="float24").raises(TypeError)
    if fill and dtype not in FLOATS:
        least, greatest = limits(dtype)
        yield case("fraction", (2,), 0.5, dtype=dtype).raises(TypeError)
        yield case("too-large", (2,), greatest + 1, dtype=dtype).raises(TypeError)
        yield case("too-small", (2,), least - 1, dtype=dtype).raises(TypeError)


def _arange_values(cell: Cell) -> Cases:
    dtype = cell.dtype
    for size in FEW_SIZES:
        if dtype in FLOATS or size <= limits(dtype)[1]:
            yield case(size, size, dtype=dtype)
    yield case("stepped", 3, 120, 7, dtype=dtype)
    yield case("descending", 120, 3, -7, dtype=dtype)
    if dtype not in UNSIGNED:
        yield case("through-zero", -100, 100, 3, dtype=dtype)
    if dtype in FLOATS:
        yield case("tenths", -3.0, 100.05, 0.1, dtype=dtype)
    if dtype in ("int32", "float32"):
        yield case("large", 300_007, dtype=dtype)


def _arange_overflow(cell: Cell) -> Cases:
    dtype = cell.dtype
    if dtype in FLOATS:
        # Repeated addition stalls where the spacing reaches 2.
        stall = 2 ** min(FORMATS[dtype].precision, 40)
        yield case("past-exact-integers", stall - 20, stall + 47, dtype=dtype)
        return
    least, greatest = limits(dtype)
    yield case("top", greatest - 66, greatest + 1, dtype=dtype)
    yield case("bottom", least + 66, least - 1, -1, dtype=dtype)
    yield case("whole-range", least, greatest + 1, (greatest - least) // 5, dtype=dtype)


def _arange_special(cell: Cell) -> Cases:
    yield case("backwards", 5, 2, dtype=cell.dtype)
    yield case("no-span", 5, 5, dtype=cell.dtype)
    yield case("step-past-stop", 5, 6, 100, dtype=cell.dtype)


def _arange_errors(cell: Cell) -> Cases:
    dtype = cell.dtype
    yield case("zero-step", 0, 5, 0, dtype=dtype).raises(ValueError)
    yield case("bool", 2, dtype="bool").raises(TypeError)
    if dtype not in FLOATS:
        least, greatest = limits(dtype)
        yield case("too-large", greatest - 1, greatest + 2, dtype=dtype).raises(TypeError)
        yield case("too-small", least - 1, least + 2, dtype=dtype).raises(TypeError)
        yield case("fraction", 0, 5, 0.5, dtype=dtype).raises(TypeError)


def _full_like(x: Array, fill_value: float, dtype: str | None = None) -> Exact:
    """The layout is free, since other libraries follow that of `x`."""
    return Exact(_full(x.shape, fill_value, dtype or name_of(x)).value)


def _like_contract(op: str, reference: Callable[..., Exact]) -> Contract:
    def call(cell: Cell, name: str, x: object, **options: str) -> Case:
        chosen = cell._replace(dtype=options.get("dtype", cell.dtype))
        return case(name, x, *_fill_argument(chosen), **options)

    def values(cell: Cell) -> Cases:
        yield call(cell, "5x67", Input(cell.dtype, (5, 67)))
        yield call(cell, "other-dtype", Input(neighbour(cell.dtype), (19,)), dtype=cell.dtype)

    def contiguity(cell: Cell) -> Cases:
        for layout in ("scrambled", "broadcast"):
            yield call(cell, layout, Input(cell.dtype, RANK_5, layout=layout))

    def special(cell: Cell) -> Cases:
        yield call(cell, "specials", given(cell.dtype, specials(cell.dtype)))
        yield from (call(cell, label(s), Input(cell.dtype, s)) for s in ((), (3, 0)))

    def errors(cell: Cell) -> Cases:
        x = Input(cell.dtype, (3,))
        yield call(cell, "not-a-tensor", "text").raises(TypeError)
        yield case("unknown-dtype", x, *_fill_argument(cell), dtype="float24").raises(TypeError)
        if op == "full_like" and cell.dtype not in FLOATS:
            yield case("fraction", x, 0.5).raises(TypeError)

    def fuzz(draft: Draft) -> Case:
        x = draft.tensor("x", draft.shape()[0])
        return case("", x, *([draft.scalar("value")] if op == "full_like" else []))

    named = {"values": values, "contiguity": contiguity, "special": special, "errors": errors}
    gradient = Gradient(lambda cell: [call(cell, "3", Input(cell.dtype, (3,)))], is_linear=True)
    return Contract(op, ALL, reference, named, fuzz=fuzz, gradient=gradient)


def _eye(n_rows: int, n_cols: int | None = None, k: int = 0, *, dtype: str) -> Exact:
    rows, columns = np.indices((n_rows, n_rows if n_cols is None else n_cols))
    return Exact((columns - rows == k).astype(NUMPY[dtype]), dense=True)


def _eye_values(cell: Cell) -> Cases:
    yield case("square", 67, dtype=cell.dtype)
    yield case("wide-above", 5, 19, k=2, dtype=cell.dtype)
    yield case("tall-below", 19, 5, k=-3, dtype=cell.dtype)


def _eye_overflow(cell: Cell) -> Cases:
    # In the dtype itself, 8 or 16 bits could not tell these rows apart.
    yield case("long-rows", 3, 4099, k=4095, dtype=cell.dtype)
    yield case("far-outside", 3, k=2**63 - 1, dtype=cell.dtype)


def _eye_special(cell: Cell) -> Cases:
    yield from (case(label(s), *s, dtype=cell.dtype) for s in ((1, 1), (0, 3), (3, 0)))


def _eye_errors(cell: Cell) -> Cases:
    yield case("negative-size", 2, -1, dtype=cell.dtype).raises(ValueError)
    yield case("fraction", 2, k=0.5, dtype=cell.dtype).raises(TypeError)


def _fuzz_eye(draft: Draft) -> Case:
    sizes = draft.choose.sizes("rows", "columns")
    return case("", *sizes, k=draft.choose.signed("k", max(sizes) + 1), dtype=draft.cell.dtype)


def _linspace(start: float, stop: float, num: int, *, dtype: str, endpoint: bool = True) -> Bounded:
    steps, first = max(num - endpoint, 1), Fraction(start)
    step = (Fraction(stop) - first) / steps
    value = np.array([float(first + n * step) for n in range(num)])
    inner = (np.arange(num) > 0) & (np.arange(num) < steps)
    size = 4 * unit(dtype) * max(abs(start), abs(stop))
    # Each end is its argument, rounded once.
    value = np.where(inner, value, wide(round_to(value, dtype)))
    return Bounded(value, dtype, lambda c: inner * (size + c.underflow(dtype)))


def _linspace_values(cell: Cell) -> Cases:
    yield from (case(num, -3.0, 7.1, num, dtype=cell.dtype) for num in (2, 67, 1025))
    yield case("descending", 10, -0.1, 129, dtype=cell.dtype)
    yield case("no-endpoint", 0, 1, 50, dtype=cell.dtype, endpoint=False)
    yield case("tiny-end", 1000.1, 0.001, 4, dtype=cell.dtype)


def _linspace_overflow(cell: Cell) -> Cases:
    form = FORMATS[cell.dtype]
    for num in (2, 3, 67):
        yield case(f"whole-range-{num}", -form.largest, form.largest, num, dtype=cell.dtype)
    yield case("subnormal-step", 0.0, 40 * form.smallest, 67, dtype=cell.dtype)


def _linspace_special(cell: Cell) -> Cases:
    yield from (case(num, 2.5, 4.0, num, dtype=cell.dtype) for num in (0, 1))
    yield case("no-span", 0.1, 0.1, 19, dtype=cell.dtype)


def _linspace_errors(cell: Cell) -> Cases:
    yield case("negative-count", 0, 1, -1, dtype=cell.dtype).raises(ValueError)
    yield case("fraction", 0, 1, 2.5, dtype=cell.dtype).raises(TypeError)
    yield case("infinite", 0, inf, 3, dtype=cell.dtype).raises(ValueError)
    yield case("integers", 0, 4, 5, dtype="int32").raises(TypeError)


def _fuzz_linspace(draft: Draft) -> Case:
    choose = draft.choose
    ends = (
        choose.signed(key, 10**6) / 10.0 ** choose.number(f"{key}-digits", 2, 9)
        for key in ("start", "stop")
    )
    return case(
        "",
        *ends,
        *choose.sizes("num", scale=0.01),
        dtype=draft.cell.dtype,
        endpoint=not choose.flag("open", 0.3),
    )


_FILL_CHECKS = {
    "values": _shaped(*((size,) for size in FEW_SIZES), RANK_5, LARGE),
    "special": _shaped((), (1, 1, 1), (3, 0, 2)),
    "errors": _fill_errors,
}


def _fuzz_filled(draft: Draft) -> Case:
    value = (draft.scalar("value"),) if draft.cell.op == "full" else ()
    return case("", draft.shape()[0], *value, dtype=draft.cell.dtype)


def _fuzz_arange(draft: Draft) -> Case:
    dtype, (count,) = draft.cell.dtype, draft.choose.sizes("count")
    step: float = STEPS[draft.choose.pick("step", list(STEPS))]
    if dtype in FLOATS:
        step *= 0.1 if draft.choose.flag("tenths", 0.5) else 1
        start = draft.choose.number("start", 0, 10**6) / -8
        return case("", start, start + count * step, step, dtype=dtype)
    least, greatest = limits(dtype)
    count = min(count, (greatest - least) // abs(int(step)))
    span = count * abs(step)
    low = least + draft.choose.number("start", 0, int(greatest - least - span))
    ends = (low, low + span) if step > 0 else (low + span, low)
    return case("", *ends, step, dtype=dtype)


CONTRACTS = (
    Contract(
        "zeros", ALL, lambda shape, dtype: _full(shape, 0, dtype), _FILL_CHECKS, fuzz=_fuzz_filled
    ),
    Contract(
        "ones", ALL, lambda shape, dtype: _full(shape, 1, dtype), _FILL_CHECKS, fuzz=_fuzz_filled
    ),
    Contract(
        "full",
        ALL,
        _full,
        {
            "values": _FILL_CHECKS["values"],
            "overflow": _filled_with(extremes),
            "special": _filled_with(specials),
            "errors": _fill_errors,
        },
        fuzz=_fuzz_filled,
    ),
    Contract(
        "arange",
        NUMERIC,
        _arange,
        {
            "values": _arange_values,
            "overflow": _arange_overflow,
            "special": _arange_special,
            "errors": _arange_errors,
        },
        fuzz=_fuzz_arange,
    ),
    _like_contract("zeros_like", lambda x, dtype=None: _full_like(x, 0, dtype)),
    _like_contract("ones_like", lambda x, dtype=None: _full_like(x, 1, dtype)),
    _like_contract("full_like", _full_like),
    Contract(
        "eye",
        ALL,
        _eye,
        {
            "values": _eye_values,
            "overflow": _eye_overflow,
            "special": _eye_special,
            "errors": _eye_errors,
        },
        fuzz=_fuzz_eye,
    ),
    Contract(
        "linspace",
        FLOATS,
        _linspace,
        {
            "values": _linspace_values,
            "overflow": _linspace_overflow,
            "special": _linspace_special,
            "errors": _linspace_errors,
        },
        fuzz=_fuzz_linspace,
    ),
)
