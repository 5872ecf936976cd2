"""The layout ops. They move bits and compute nothing, so NaN payloads must survive."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Exact
from tensorproof.conformance.contracts.common.cases import (
    PLAIN,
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
    label,
    neighbour,
)
from tensorproof.conformance.contracts.common.data import (
    FEW_SIZES,
    LARGE,
    RANK_5,
    Fill,
    among,
    any_bits,
    extremes,
    integers,
    specials,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    INTEGERS,
    NUMERIC,
    NUMPY,
    UNSIGNED,
    Array,
    bit_width,
    limits,
)

# Makes the calls that suit one source tensor. Each is named; the first is tried in every layout.
Calls = Callable[[Cell, Input], Iterable[Case]]


def _moved(array: Array) -> Exact:
    return Exact(np.asarray(array), "bits")


def _slice(
    x: Array,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
    axis: int = 0,
) -> Exact:
    return _moved(x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)])


def _slice_update(x: Array, values: Array, at: Any, axis: int = 0) -> Exact:
    result = x.copy()
    np.moveaxis(result, axis, 0)[int(at) : int(at) + values.shape[axis]] = np.moveaxis(
        values, axis, 0
    )
    return _moved(result)


def _bitcasts(cell: Cell, x: Input) -> Cases:
    yield case("bits", x, cell.to_dtype)


def _reshapes(cell: Cell, x: Input) -> Cases:
    size = int(np.prod(x.shape))
    yield case("flat", x, (size,))
    if size and len(x.shape) > 1:
        yield case("regrouped", x, (x.shape[-1], 1, -1))
        yield case("merged", x, (-1, x.shape[-1]))


def _permutes(cell: Cell, x: Input) -> Cases:
    rank = len(x.shape)
    yield case("rotated", x, (*range(1, rank), 0))
    if rank > 2:
        yield case("negative-axes", x, (-1, *range(rank - 1)))


def _slices(cell: Cell, x: Input) -> Cases:
    yield case("stepped", x, 1, None, 2, axis=-1)
    yield case("backwards", x, -2, None, -3, axis=0)
    if len(x.shape) > 1:
        yield case("clamped", x, -(2**40), 2**40, axis=1)
        yield case("nothing", x, 3, 1, axis=0)
        yield case("huge-step", x, None, None, 2**62, axis=0)


def _broadcasts(cell: Cell, x: Input) -> Cases:
    yield case("wider", x, (2, *(3 if size == 1 else size for size in x.shape)))


def _squeezes(cell: Cell, x: Input) -> Cases:
    yield case("all", x)
    if 1 in x.shape:
        yield case("one", x, axis=x.shape.index(1) - len(x.shape))


def _expansions(cell: Cell, x: Input) -> Cases:
    yield case("second", x, axis=1)
    yield case("last", x, axis=-1)


def _copies(cell: Cell, x: Input) -> Cases:
    yield case("copy", x)


def _concats(cell: Cell, x: Input) -> Cases:
    yield case("last", [x, Input(x.dtype, (*x.shape[:-1], 3), x.fill)], axis=-1)
    yield case("first", [Input(x.dtype, (2, *x.shape[1:]), x.fill), x, _no_rows(x), x], axis=0)
    if len(x.shape) > 2:
        yield case("middle", [x, x], axis=1)
        yield case("alone", [x])


def _no_rows(x: Input) -> Input:
    return Input(x.dtype, (0, *x.shape[1:]), x.fill)


def _position(cell: Cell, at: int) -> Input | int:
    if cell.index_dtype is None:
        return at
    at = min(at, limits(cell.index_dtype)[1])
    return Input(cell.index_dtype, (), integers(at, at))


def _updates(cell: Cell, x: Input) -> Cases:
    rows, columns = x.shape[0], x.shape[-1]
    part = Input(x.dtype, (*x.shape[:-1], columns // 2), x.fill)
    yield case("inside", x, part, _position(cell, columns // 3), axis=-1)
    part = Input(x.dtype, (min(rows, 2), *x.shape[1:]), x.fill)
    yield case("end", x, part, _position(cell, rows - part.shape[0]))


def _bitcast_errors(cell: Cell, x: Input) -> Cases:
    yield case("other-size", x, "int8" if bit_width(x.dtype) > 8 else "int16").raises(TypeError)
    if x.dtype in ("int8", "uint8"):
        yield case("to-bool", x, "bool").raises(TypeError)


def _reshape_errors(cell: Cell, x: Input) -> Cases:
    yield case("other-size", x, (5, 5)).raises(ValueError)
    yield case("two-unknowns", x, (-1, -1)).raises(ValueError)
    yield case("indivisible", x, (5, -1)).raises(ValueError)
    yield case("negative-sizes", x, (-3, -4)).raises(ValueError)


def _permute_errors(cell: Cell, x: Input) -> Cases:
    yield case("repeated", x, (0, 0)).raises(ValueError)
    yield case("too-few", x, (0,)).raises(ValueError)
    yield case("bad-axis", x, (0, 2)).raises(ValueError)


def _slice_errors(cell: Cell, x: Input) -> Cases:
    yield case("zero-step", x, 0, 2, 0).raises(ValueError)
    yield case("bad-axis", x, 0, 2, axis=2).raises(ValueError)


def _broadcast_errors(cell: Cell, x: Input) -> Cases:
    yield case("mismatch", x, (3, 8)).raises(ValueError)
    yield case("lower-rank", x, (4,)).raises(ValueError)
    yield case("negative-size", x, (-2, 3, 4)).raises(ValueError)


def _squeeze_errors(cell: Cell, x: Input) -> Cases:
    yield case("not-one", x, axis=0).raises(ValueError)
    yield case("bad-axis", x, axis=2).raises(ValueError)


def _expand_errors(cell: Cell, x: Input) -> Cases:
    yield case("past-the-end", x, axis=3).raises(ValueError)
    yield case("before-the-start", x, axis=-4).raises(ValueError)


def _copy_errors(cell: Cell, x: Input) -> Cases:
    yield case("not-a-tensor", "text").raises(TypeError)


def _concat_errors(cell: Cell, x: Input) -> Cases:
    yield case("mismatch", [x, Input(x.dtype, (3, 5))]).raises(ValueError)
    yield case("other-rank", [x, Input(x.dtype, (4,))]).raises(ValueError)
    yield case("mixed", [x, Input(neighbour(x.dtype), (3, 4))]).raises(TypeError)
    yield case("bad-axis", [x, x], axis=2).raises(ValueError)
    yield case("nothing", []).raises(ValueError)


def _update_errors(cell: Cell, x: Input) -> Cases:
    part, index = Input(x.dtype, (2, 4)), cell.index_dtype
    least, greatest = limits(index or "int64")
    for at in sorted({2, 100, greatest} | (set() if index in UNSIGNED else {-1, least})):
        yield case(f"at_{at}", x, part, given(index, at) if index else at).raises(IndexError, at)
    yield case("mismatch", x, Input(x.dtype, (2, 5)), _position(cell, 0)).raises(ValueError)
    yield case("mixed", x, Input(neighbour(x.dtype), (2, 4)), _position(cell, 0)).raises(TypeError)
    yield case("float-position", x, part, given("float32", 0)).raises(TypeError)


def _contract(
    op: str,
    reference: Callable[..., Exact],
    calls: Calls,
    refusals: Calls,
    variants: Callable[[str], list[Variant]] = lambda dtype: [PLAIN],
) -> Contract:
    def on(cell: Cell, shape: tuple[int, ...], fill: Fill, layout: str = "dense") -> Cases:
        prefix = label(shape) if layout == "dense" else f"{label(shape)}-{layout}"
        for call in calls(cell, Input(cell.dtype, shape, fill, layout)):
            yield Case(f"{prefix}-{call.name}", call.inputs)

    def values(cell: Cell) -> Cases:
        for size in (67, 4097) if cell.index_dtype else FEW_SIZES:
            yield from on(cell, (size,), any_bits)
        yield from on(cell, (5, 1, 67), any_bits)
        if cell.is_plain and cell.dtype in UNSIGNED:
            yield from on(cell, LARGE, any_bits)

    def contiguity(cell: Cell) -> Cases:
        first = next(on(cell, (5, 1, 19), any_bits))
        if cell.index_dtype:
            yield from (laid for laid in in_layouts(first) if laid.name.endswith(("-2", "-all")))
            return
        yield from in_layouts(first)
        yield from on(cell, (17, 40), any_bits, "transposed")
        yield from on(cell, RANK_5, any_bits, "scrambled")
        if op in ("contiguous", "reshape", "concat"):
            yield from on(cell, (3, 67, 131), any_bits, "transposed")
            if cell.dtype in UNSIGNED:
                yield from on(cell, LARGE, any_bits, "transposed")

    def overflow(cell: Cell) -> Cases:
        # 202 rows put the last position of a uint8 `at` past its top bit.
        return on(cell, (202, 3), among(extremes(cell.dtype)))

    def special(cell: Cell) -> Cases:
        yield from on(cell, (4, 33), among(specials(cell.dtype)))
        yield from on(cell, (3, 0, 2), any_bits)

    def errors(cell: Cell) -> Iterable[Case]:
        return refusals(cell, Input(cell.dtype, (3, 4)))

    all_checks = checks(values, contiguity, overflow, special, errors)
    return Contract(op, ALL, reference, all_checks, variants)


def _same_size(dtype: str) -> list[Variant]:
    targets = ALL if dtype == "bool" else NUMERIC
    return [Variant(to_dtype=to) for to in targets if bit_width(to) == bit_width(dtype)]


CONTRACTS = (
    _contract(
        "bitcast",
        lambda x, dtype: _moved(x.view(NUMPY[dtype])),
        _bitcasts,
        _bitcast_errors,
        _same_size,
    ),
    _contract("reshape", lambda x, shape: _moved(x.reshape(shape)), _reshapes, _reshape_errors),
    _contract("permute", lambda x, axes: _moved(x.transpose(axes)), _permutes, _permute_errors),
    _contract("slice", _slice, _slices, _slice_errors),
    _contract(
        "broadcast_to",
        lambda x, shape: _moved(np.broadcast_to(x, shape)),
        _broadcasts,
        _broadcast_errors,
    ),
    _contract("squeeze", lambda x, axis=None: _moved(x.squeeze(axis)), _squeezes, _squeeze_errors),
    _contract(
        "expand_dims", lambda x, axis: _moved(np.expand_dims(x, axis)), _expansions, _expand_errors
    ),
    _contract("contiguous", lambda x: Exact(x, "bits", dense=True), _copies, _copy_errors),
    _contract(
        "concat",
        lambda tensors, axis=0: _moved(np.concatenate(tensors, axis)),
        _concats,
        _concat_errors,
    ),
    _contract(
        "slice_update",
        _slice_update,
        _updates,
        _update_errors,
        lambda dtype: [PLAIN, *(Variant(index_dtype=index) for index in INTEGERS)],
    ),
)
