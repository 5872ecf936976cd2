"""The layout ops. They move bits and compute nothing, so NaN payloads must survive."""

from collections.abc import Callable, Iterable
from math import prod

import numpy as np

from tensorproof.conformance.contracts.common.bounds import (
    Exact,
)
from tensorproof.conformance.contracts.common.cases import (
    MANY,
    PLAIN,
    TILED,
    Case,
    Cases,
    Cell,
    Input,
    Variant,
    case,
    given,
    in_layouts,
    label,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    Fuzzer,
    Gradient,
    checks,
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
    integers,
    specials,
)
from tensorproof.conformance.contracts.common.draft import (
    SOME_AXES,
    STEPS,
    Draft,
    resized,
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


def _slice_update(x: Array, values: Array, at: Array | int, axis: int = 0) -> Exact:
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


def _gradient_cases(cell: Cell) -> Cases:
    x = Input(cell.dtype, (3, 1, 7))
    calls: dict[str, dict[str, tuple[object, ...]]] = {
        "reshape": {"regrouped": (x, (7, -1)), "copied": (x.laid("scrambled"), (-1,))},
        "permute": {"rotated": (Input(cell.dtype, (3, 3, 3)), (1, -1, 0))},
        "broadcast_to": {"wider": (x, (2, 3, 5, 7)), "many": (Input(cell.dtype, (3,)), (MANY, 3))},
        "squeeze": {"all": (x,)},
        "expand_dims": {"second": (x, 1)},
        "contiguous": {"dense": (x,), "scrambled": (x.laid("scrambled"),)},
    }
    yield from (case(name, *arguments) for name, arguments in calls[cell.op].items())
    tiled: dict[str, tuple[object, ...]] = {
        "reshape": ((133, -1),),
        "permute": ((2, 1, 0),),
        "broadcast_to": ((2, *TILED),),
        "expand_dims": (1,),
    }
    large = Input(cell.dtype, (1, *TILED), layout="transposed")
    yield case("tiled", large, *tiled.get(cell.op, ())).large()


def _slice_gradient_cases(cell: Cell) -> Cases:
    x = Input(cell.dtype, (3, 7))
    spans = {"inside": (2, 6, 1), "back": (5, 1, -1), "stepped": (1, 7, 2), "far-back": (6, 0, -3)}
    for name, span in (spans | {"nothing": (3, 1, 1)}).items():
        yield case(name, x, *span, axis=-1)
    yield case("transposed", x.laid("transposed"), 1, 2, axis=0)
    yield case("tiled", Input(cell.dtype, TILED), 1, 132, axis=-1).large()
    yield case("tiled-back", Input(cell.dtype, (263, 19)), 262, 0, -2, axis=0).large()


def _concat_gradient_cases(cell: Cell) -> Cases:
    yield case("last", [Input(cell.dtype, (2, n)) for n in (3, 0, 3, 1)], axis=-1)
    yield case("one-held", [Input(cell.dtype, (n, 2)) for n in (1, 2, 3)]).holding(1)
    yield case("tiled", [Input(cell.dtype, (131, n)) for n in (3, 133)], axis=-1).large()


def _update_gradient_cases(cell: Cell) -> Cases:
    at = given(cell.index_dtype, 2) if cell.index_dtype else 2
    yield case("inside", Input(cell.dtype, (2, 6)), Input(cell.dtype, (2, 3)), at, axis=-1)
    if cell.is_plain:
        yield case(
            "tiled", Input(cell.dtype, (131, 137)), Input(cell.dtype, TILED), at, axis=-1
        ).large()


def _fuzz_whole(draft: Draft) -> Case:
    op, x = draft.cell.op, draft.tensor("x", draft.shape()[0])
    rank = len(x.shape)
    if op == "bitcast":
        return case("", x, draft.cell.to_dtype)
    if op == "permute":
        return case("", x, draft.permutation("axes", rank))
    if op == "expand_dims":
        return case("", x, axis=draft.axis(rank + 1))
    if op == "reshape":
        sizes = [x.shape[axis] for axis in draft.permutation("shuffle", rank, 0.4)]
        start = draft.choose.number("merge-from", 0, rank)
        stop = draft.choose.number("merge-to", start, rank)
        return case("", x, (*sizes[:start], prod(sizes[start:stop]), *sizes[stop:]))
    return case("", x)


def _fuzz_broadcast_to(draft: Draft) -> Case:
    shape, _ = draft.shape()
    return case("", draft.tensor("x", draft.narrowed("x", shape)), shape)


def _fuzz_slice(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES)
    axis = draft.axis(len(shape))

    def end(key: str) -> int | None:
        """Counted from either side, and at times past it."""
        if not draft.choose.flag(f"with-{key}", 0.7):
            return None
        place = draft.choose.number(key, 0, shape[axis] + 2)
        return -1 - place if draft.choose.flag(f"{key}-from-end", 0.4) else place

    step = STEPS[draft.choose.pick("step", list(STEPS))]
    return case("", draft.tensor("x", shape), end("start"), end("stop"), step, axis=axis)


def _fuzz_concat(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES, scale=0.5)
    axis = draft.axis(len(shape))
    parts = [draft.tensor("x", shape)]
    for name in "yzuvw"[: draft.choose.number("others", 0, 5)]:
        size = draft.choose.number(f"{name}.size", 0, shape[axis] + 2)
        parts.append(draft.tensor(name, resized(shape, axis, size)))
    draft.choose.afford(sum(prod(part.shape) for part in parts))
    return case("", parts, axis=axis)


def _fuzz_slice_update(draft: Draft) -> Case:
    index, (shape, _) = draft.cell.index_dtype, draft.shape(ranks=SOME_AXES)
    axis = draft.axis(len(shape))
    length = draft.choose.number("length", 0, shape[axis])
    at = draft.choose.number("at", 0, min(shape[axis] - length, limits(index or "int64")[1]))
    x, part = draft.tensor("x", shape), draft.tensor("y", resized(shape, axis, length))
    return case("", x, part, Input(index, (), constant(at)) if index else at, axis=axis)


def _contract(
    op: str,
    reference: Callable[..., Exact],
    calls: Calls,
    refusals: Calls,
    fuzz: Fuzzer,
    gradient_cases: Callable[[Cell], Cases] | None,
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
    gradient = Gradient(gradient_cases, is_linear=True) if gradient_cases else None
    return Contract(op, ALL, reference, all_checks, variants, fuzz=fuzz, gradient=gradient)


def _same_size(dtype: str) -> list[Variant]:
    targets = ALL if dtype == "bool" else NUMERIC
    return [Variant(to_dtype=to) for to in targets if bit_width(to) == bit_width(dtype)]


CONTRACTS = (
    _contract(
        "bitcast",
        lambda x, dtype: _moved(x.view(NUMPY[dtype])),
        _bitcasts,
        _bitcast_errors,
        _fuzz_whole,
        None,
        _same_size,
    ),
    _contract(
        "reshape",
        lambda x, shape: _moved(x.reshape(shape)),
        _reshapes,
        _reshape_errors,
        _fuzz_whole,
        _gradient_cases,
    ),
    _contract(
        "permute",
        lambda x, axes: _moved(x.transpose(axes)),
        _permutes,
        _permute_errors,
        _fuzz_whole,
        _gradient_cases,
    ),
    _contract("slice", _slice, _slices, _slice_errors, _fuzz_slice, _slice_gradient_cases),
    _contract(
        "broadcast_to",
        lambda x, shape: _moved(np.broadcast_to(x, shape)),
        _broadcasts,
        _broadcast_errors,
        _fuzz_broadcast_to,
        _gradient_cases,
    ),
    _contract(
        "squeeze",
        lambda x, axis=None: _moved(x.squeeze(axis)),
        _squeezes,
        _squeeze_errors,
        _fuzz_whole,
        _gradient_cases,
    ),
    _contract(
        "expand_dims",
        lambda x, axis: _moved(np.expand_dims(x, axis)),
        _expansions,
        _expand_errors,
        _fuzz_whole,
        _gradient_cases,
    ),
    _contract(
        "contiguous",
        lambda x: Exact(x, "bits", dense=True),
        _copies,
        _copy_errors,
        _fuzz_whole,
        _gradient_cases,
    ),
    _contract(
        "concat",
        lambda tensors, axis=0: _moved(np.concatenate(tensors, axis)),
        _concats,
        _concat_errors,
        _fuzz_concat,
        _concat_gradient_cases,
    ),
    _contract(
        "slice_update",
        _slice_update,
        _updates,
        _update_errors,
        _fuzz_slice_update,
        _update_gradient_cases,
        lambda dtype: [PLAIN, *(Variant(index_dtype=index) for index in INTEGERS)],
    ),
)
