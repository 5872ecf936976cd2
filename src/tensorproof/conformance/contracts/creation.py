"""zeros, ones, full and arange."""

from collections.abc import Callable
from math import ceil

import numpy as np

from tensorproof.conformance.contracts.common.bounds import (
    Exact,
)
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    case,
    label,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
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
    Shape,
    as_operand,
    limits,
    round_to,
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
    if cell.op != "full":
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
)
