"""Rearranging, repeating, padding and masking. They move bits, so NaN payloads must survive."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensorproof.conformance.contracts.common.bounds import Exact
from tensorproof.conformance.contracts.common.cases import (
    MANY,
    Case,
    Cases,
    Cell,
    Input,
    case,
    in_layouts,
    label,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import Contract, Fuzzer, Gradient, checks
from tensorproof.conformance.contracts.common.data import (
    RANK_5,
    Fill,
    among,
    any_bits,
    extremes,
    noise,
    specials,
)
from tensorproof.conformance.contracts.common.draft import MOST_AXES, SOME_AXES, Draft
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    FLOATS,
    Array,
    PadWidth,
    Shape,
    as_operand,
    limits,
    name_of,
)

_Calls: TypeAlias = Callable[[Input], Cases]
"""Makes the calls that suit a tensor of two axes or more. The first is tried in every layout."""

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")
_MOST_PARTS = 40


def _moved(function: Callable[..., ArrayLike]) -> Callable[..., Exact]:
    return lambda *args, **options: Exact(np.asarray(function(*args, **options)), "bits")


def _parts(function: Callable[..., Sequence[Array]]) -> Callable[..., tuple[Exact, ...]]:
    return lambda *args, **options: tuple(
        Exact(np.asarray(part), "bits") for part in function(*args, **options)
    )


def _unstack(x: Array, axis: int = 0) -> list[Array]:
    return [np.moveaxis(x, axis, 0)[n, ...] for n in range(x.shape[axis])]


def _pad(
    x: Array, pad_width: PadWidth, mode: str = "constant", constant_values: float = 0
) -> Array:
    """NumPy pads the elements' numbers, so that no value passes through its arithmetic."""
    options = {"constant_values": x.size} if mode == "constant" else {}
    numbers = np.arange(x.size).reshape(x.shape)
    sources: Array = np.pad(numbers, pad_width, mode, **options)  # type: ignore[call-overload]
    return np.append(x, as_operand(constant_values, name_of(x)))[sources]


def _triangle(keeps: Callable[[Array, int], Array]) -> Callable[..., Array]:
    def reference(x: Array, k: int = 0) -> Array:
        rows, columns = np.indices(x.shape[-2:])
        return np.where(keeps(np.asarray(columns - rows), k), x, np.zeros((), x.dtype))

    return reference


def _moves(x: Input) -> Cases:
    yield case("first-to-last", x, 0, -1)
    yield case("two", x, (-1, 0), (0, 1))


def _move_errors(x: Input) -> Cases:
    yield case("bad-axis", x, 0, 2).raises(ValueError)
    yield case("repeated", x, (0, 1), (1, -1)).raises(ValueError)
    yield case("unpaired", x, (0, 1), 0).raises(ValueError)


def _swaps(x: Input) -> Cases:
    yield case("ends", x, 0, -1)
    yield case("same", x, 1, 1 - len(x.shape))


def _swap_errors(x: Input) -> Cases:
    yield case("bad-axis", x, 0, -3).raises(ValueError)


def _flips(x: Input) -> Cases:
    yield case("all", x)
    yield case("last", x, axis=-1)
    yield case("none", x, axis=())


def _axis_errors(x: Input) -> Cases:
    yield case("bad-axis", x, axis=2).raises(ValueError)


def _stacks(x: Input) -> Cases:
    yield case("last", [x, x.laid("dense")], axis=-1)
    yield case("first", [x, x, x])
    yield case("alone", [x], axis=1)


def _stack_errors(x: Input) -> Cases:
    yield case("mismatch", [x, Input(x.dtype, (4, 3))]).raises(ValueError)
    yield case("mixed", [x, Input(neighbour(x.dtype), x.shape)]).raises(TypeError)
    yield case("bad-axis", [x, x], axis=3).raises(ValueError)
    yield case("nothing", []).raises(ValueError)


def _unstacks(x: Input) -> Cases:
    yield case("first", x)
    if 0 < x.shape[-1] <= _MOST_PARTS:
        yield case("last", x, axis=-1)


def _splits(x: Input) -> Cases:
    yield case("positions", x, (2, -1), axis=-1)
    yield case("equal", x, x.shape[0])
    yield case("crossing-and-past-the-end", x, (2, 1, 2**40))


def _split_errors(x: Input) -> Cases:
    yield case("indivisible", x, 2).raises(ValueError)
    yield case("no-parts", x, 0).raises(ValueError)
    yield case("bad-axis", x, 1, axis=2).raises(ValueError)


def _rolls(x: Input) -> Cases:
    yield case("two-axes", x, (1, -2), axis=(0, -1))
    yield case("flat", x, 5)
    yield case("many-turns-of-one-axis-twice", x, 1000, axis=(-1, -1))


def _roll_errors(x: Input) -> Cases:
    yield case("unpaired", x, (1, 2, 3), axis=(0, 1)).raises(ValueError)
    yield case("bad-axis", x, 1, axis=2).raises(ValueError)
    yield case("fraction", x, 0.5).raises(TypeError)


def _repeats(x: Input) -> Cases:
    yield case("first", x, 3, axis=0)
    yield case("flat", x, 2)
    yield case("each-its-own", x, tuple((n + 2) % 3 for n in range(x.shape[-1])), axis=-1)
    yield case("never", x, 0, axis=1)


def _repeat_errors(x: Input) -> Cases:
    yield case("negative", x, -1).raises(ValueError)
    yield case("too-few-counts", x, (1, 2), axis=0).raises(ValueError)
    yield case("bad-axis", x, 2, axis=2).raises(ValueError)


def _tiles(x: Input) -> Cases:
    yield case("last-two", x, (2, 3))
    yield case("new-axis", x, (2, *[1] * len(x.shape)))
    yield case("never", x, (0, 1))


def _tile_errors(x: Input) -> Cases:
    yield case("negative", x, (2, -1)).raises(ValueError)
    yield case("fraction", x, (1.5,)).raises(TypeError)


def _pads(x: Input) -> Cases:
    ends = ((2, 1), *[(0, 0)] * (len(x.shape) - 2), (0, 3))
    value = -0.0 if x.dtype in FLOATS else True if x.dtype == "bool" else limits(x.dtype)[1]
    yield case("constant", x, ends, constant_values=value)
    yield case("zeros", x, 1)
    # Wider than the first axis, so that the pattern comes round again.
    ends = ((2 * x.shape[0] + 1, 1), *ends[1:])
    yield from (case(mode, x, ends, mode=mode) for mode in _COPYING_MODES)


def _pad_errors(x: Input) -> Cases:
    yield case("negative", x, (1, -1)).raises(ValueError)
    yield case("three-axes", x, ((1, 1),) * 3).raises(ValueError)
    yield case("unknown-mode", x, 1, mode="mirror").raises(ValueError, "reflect")
    yield case("edge-of-nothing", Input(x.dtype, (0, 3)), 1, mode="edge").raises(ValueError)
    if x.dtype not in FLOATS:
        yield case("fraction", x, 1, constant_values=0.5).raises(TypeError)


def _triangles(x: Input) -> Cases:
    yield case("above", x, k=1)
    yield case("main", x)
    yield case("below", x, k=-2)
    yield case("far-outside", x, k=1000)


def _triangle_errors(x: Input) -> Cases:
    yield case("vector", Input(x.dtype, (3,))).raises(ValueError)
    yield case("fraction", x, k=0.5).raises(TypeError)


def _fuzz_move(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES)
    count = draft.choose.number("moved", 1, len(shape))
    source, destination = (draft.permutation(key, len(shape))[:count] for key in ("from", "to"))
    return case("", draft.tensor("x", shape), source, destination)


def _fuzz_swap(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES)
    other = draft.choose.number("other", 0, len(shape) - 1)
    return case("", draft.tensor("x", shape), draft.axis(len(shape)), other)


def _fuzz_flip(draft: Draft) -> Case:
    shape, _ = draft.shape()
    return case("", draft.tensor("x", shape), axis=draft.axes(len(shape)))


def _fuzz_stack(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=range(MOST_AXES), scale=0.25)
    parts = [draft.tensor(name, shape) for name in "xyzu"[: draft.choose.number("count", 1, 4)]]
    return case("", parts, axis=draft.axis(len(shape) + 1))


def _fuzz_parts(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES, scale=0.25)
    axis, sizes = draft.axis(len(shape)), list(shape)
    if draft.cell.op == "unstack":
        sizes[axis] = min(sizes[axis], _MOST_PARTS)
        return case("", draft.tensor("x", tuple(sizes)), axis=axis)
    count, n = draft.choose.number("count", 1, 4), shape[axis]
    if draft.choose.flag("positions", 0.5):
        cuts = tuple(draft.choose.signed(f"cut{cut}", n + 2) for cut in range(count))
        return case("", draft.tensor("x", shape), cuts, axis=axis)
    sizes[axis] *= count
    return case("", draft.tensor("x", tuple(sizes)), count, axis=axis)


def _fuzz_roll(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES)
    axis, shift = draft.axes(len(shape)), draft.choose.signed("shift", 2 * max(shape) + 1)
    if isinstance(axis, tuple) and axis:
        return case("", draft.tensor("x", shape), tuple(shift + a for a in axis), axis=axis)
    return case("", draft.tensor("x", shape), shift, axis=None if axis == () else axis)


def _fuzz_repeat(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES, scale=0.2)
    x, count = draft.tensor("x", shape), draft.choose.number("count", 0, 5)
    if draft.choose.flag("flat", 0.2):
        return case("", x, count)
    axis = draft.axis(len(shape))
    if 0 < shape[axis] <= _MOST_PARTS and draft.choose.flag("uneven", 0.5):
        return case("", x, tuple((count + n * n) % 5 for n in range(shape[axis])), axis=axis)
    return case("", x, count, axis=axis)


def _fuzz_tile(draft: Draft) -> Case:
    shape, _ = draft.shape(scale=0.05)
    counts = [
        draft.choose.number(f"count{n}", 1, 3) for n in range(draft.choose.number("counts", 0, 5))
    ]
    draft.choose.afford(prod(shape) * prod(counts))
    return case("", draft.tensor("x", shape), tuple(counts))


def _fuzz_pad(draft: Draft) -> Case:
    mode = draft.choose.pick("mode", ("constant", *_COPYING_MODES))
    shape, _ = draft.shape(ranks=SOME_AXES, least=mode != "constant", scale=0.25)
    widths = tuple(
        tuple(draft.choose.number(f"{side}{axis}", 0, 9, 0.5) for side in ("before", "after"))
        for axis in reversed(range(len(shape)))
    )
    draft.choose.afford(prod(n + sum(ends) for n, ends in zip(shape, widths, strict=True)))
    x = draft.tensor("x", shape)
    if mode != "constant":
        return case("", x, widths, mode=mode)
    # A number's payload is not kept on its way through Python.
    value = draft.scalar("value")
    return case("", x, widths, constant_values=value if value == value else 0)


def _fuzz_triangle(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=range(2, MOST_AXES + 1))
    return case("", draft.tensor("x", shape), k=draft.choose.signed("k", max(shape[-2:]) + 1))


def _contract(
    op: str,
    reference: Callable[..., Exact | tuple[Exact, ...]],
    calls: _Calls,
    refusals: _Calls,
    fuzz: Fuzzer,
    many: tuple[object, ...] = (),
) -> Contract:
    """`many` holds the further arguments of a call that copies each element many times."""

    def on(cell: Cell, shape: Shape, fill: Fill, layout: str = "dense") -> Cases:
        for call in calls(Input(cell.dtype, shape, fill, layout)):
            yield replace(call, name=f"{label(shape)}-{call.name}")

    def values(cell: Cell) -> Cases:
        yield from on(cell, (3, 5, 19), any_bits)
        if cell.dtype in ("uint8", "float32"):
            yield from on(cell, (1, 1), any_bits)
            yield from on(cell, (33, 259), any_bits)

    def contiguity(cell: Cell) -> Cases:
        yield next(on(cell, RANK_5, any_bits, "scrambled"))
        if cell.dtype in ("uint8", "float32"):
            yield from in_layouts(next(on(cell, (5, 19), any_bits)))

    def overflow(cell: Cell) -> Cases:
        yield next(on(cell, (4, 33), among(extremes(cell.dtype))))

    def special(cell: Cell) -> Cases:
        yield next(on(cell, (4, 33), among(specials(cell.dtype))))
        if cell.dtype in ("uint8", "float32"):
            yield from on(cell, (3, 0, 2), any_bits)

    def errors(cell: Cell) -> Cases:
        yield from refusals(Input(cell.dtype, (3, 4)))
        _, *others = (first := next(calls(Input(cell.dtype, (3, 4)))).inputs).args
        yield case("not-a-tensor", "text", *others, **first.kwargs).raises(TypeError)

    def gradient(cell: Cell) -> Cases:
        yield from on(cell, (3, 4), noise)
        for shape in ((3, 132), (132, 4)):
            yield from (call.large() for call in on(cell, shape, noise))
        if many:
            yield case("many-copies", Input(cell.dtype, (2, 2)), *many)

    all_checks = checks(values, contiguity, overflow, special, errors)
    return Contract(
        op, ALL, reference, all_checks, fuzz=fuzz, gradient=Gradient(gradient, is_linear=True)
    )


CONTRACTS = (
    _contract("moveaxis", _moved(np.moveaxis), _moves, _move_errors, _fuzz_move),
    _contract("swapaxes", _moved(np.swapaxes), _swaps, _swap_errors, _fuzz_swap),
    _contract("flip", _moved(np.flip), _flips, _axis_errors, _fuzz_flip),
    _contract("stack", _moved(np.stack), _stacks, _stack_errors, _fuzz_stack),
    _contract("unstack", _parts(_unstack), _unstacks, _axis_errors, _fuzz_parts),
    _contract("split", _parts(np.split), _splits, _split_errors, _fuzz_parts),
    _contract("roll", _moved(np.roll), _rolls, _roll_errors, _fuzz_roll),
    _contract("repeat", _moved(np.repeat), _repeats, _repeat_errors, _fuzz_repeat, (MANY,)),
    _contract("tile", _moved(np.tile), _tiles, _tile_errors, _fuzz_tile, ((23, 23),)),
    _contract("pad", _moved(_pad), _pads, _pad_errors, _fuzz_pad, (22, "edge")),
    _contract(
        "tril", _moved(_triangle(np.less_equal)), _triangles, _triangle_errors, _fuzz_triangle
    ),
    _contract(
        "triu", _moved(_triangle(np.greater_equal)), _triangles, _triangle_errors, _fuzz_triangle
    ),
)
