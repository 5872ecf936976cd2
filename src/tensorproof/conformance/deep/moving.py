"""Random calls of the ops that create, move, index or draw."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from numpy.random import Generator

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.cases import Case, Input, case
from tensorproof.conformance.contracts.common.data import any_bits, constant
from tensorproof.conformance.contracts.common.draft import MOST_AXES, Draft
from tensorproof.conformance.contracts.common.dtypes import FLOATS, SIGNED, Array, Shape, limits

_SOME_AXES = range(1, MOST_AXES + 1)
_STEPS = {"one": 1, "two": 2, "seven": 7, "back": -1, "back-three": -3}


def _resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _filled(draft: Draft) -> Case:
    value = (draft.scalar("value"),) if draft.cell.op == "full" else ()
    return case("", draft.shape()[0], *value, dtype=draft.cell.dtype)


def _arange(draft: Draft) -> Case:
    dtype, (count,) = draft.cell.dtype, draft.choose.sizes("count")
    step: float = _STEPS[draft.choose.pick("step", list(_STEPS))]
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


def _whole(draft: Draft) -> Case:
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


def _broadcast_to(draft: Draft) -> Case:
    shape, _ = draft.shape()
    return case("", draft.tensor("x", draft.narrowed("x", shape)), shape)


def _slice(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=_SOME_AXES)
    axis = draft.axis(len(shape))

    def end(key: str) -> int | None:
        """Counted from either side, and at times past it."""
        if not draft.choose.flag(f"with-{key}", 0.7):
            return None
        place = draft.choose.number(key, 0, shape[axis] + 2)
        return -1 - place if draft.choose.flag(f"{key}-from-end", 0.4) else place

    step = _STEPS[draft.choose.pick("step", list(_STEPS))]
    return case("", draft.tensor("x", shape), end("start"), end("stop"), step, axis=axis)


def _concat(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=_SOME_AXES, scale=0.5)
    axis = draft.axis(len(shape))
    parts = [draft.tensor("x", shape)]
    for name in "yzuvw"[: draft.choose.number("others", 0, 5)]:
        size = draft.choose.number(f"{name}.size", 0, shape[axis] + 2)
        parts.append(draft.tensor(name, _resized(shape, axis, size)))
    draft.choose.afford(sum(prod(part.shape) for part in parts))
    return case("", parts, axis=axis)


def _slice_update(draft: Draft) -> Case:
    index, (shape, _) = draft.cell.index_dtype, draft.shape(ranks=_SOME_AXES)
    axis = draft.axis(len(shape))
    length = draft.choose.number("length", 0, shape[axis])
    at = draft.choose.number("at", 0, min(shape[axis] - length, limits(index or "int64")[1]))
    x, part = draft.tensor("x", shape), draft.tensor("y", _resized(shape, axis, length))
    return case("", x, part, Input(index, (), constant(at)) if index else at, axis=axis)


def _indexing(draft: Draft) -> Case:
    op, dtype, index_dtype = draft.cell.op, draft.cell.dtype, str(draft.cell.index_dtype)
    shape, (count,) = draft.shape("picks", ranks=range(1, MOST_AXES), least=1)
    axis = draft.axis(len(shape))
    size = shape[axis]
    if op == "take_along_axis":
        others = draft.narrowed("index", shape, keep_rank=True)
        picks = _resized(others, axis, count)
    else:
        forms = {"vector": (count,), "scalar": (), "matrix": (2, count // 2)}
        picks = forms[draft.choose.pick("form", list(forms), 0.4)]
    kinds = values.summable(dtype) if op == "index_add" else None
    x = draft.tensor("x", shape, kinds)
    index = draft.tensor("index", picks, values.positions(size), index_dtype)
    added = [draft.tensor("y", _resized(shape, axis, *picks), kinds)] if op == "index_add" else []
    stray = _stray(draft, index_dtype, size) if prod(picks) else None
    if stray is None:
        return draft.bounded(case("", x, index, *added, axis=axis), count + 1)
    return case("", x, _ending_in(index, stray), *added, axis=axis).raises(IndexError, stray)


def _stray(draft: Draft, dtype: str, size: int) -> int | None:
    """Now and then an index outside the axis, if the dtype has one."""
    least, greatest = limits(dtype)
    strays = {"next": size, "greatest": greatest} if size <= greatest else {}
    strays |= {"minus-one": -1, "least": least} if dtype in SIGNED else {}
    return strays.get(draft.choose.pick("stray", ("none", *strays), 0.05))


def _ending_in(index: Input, value: int) -> Input:
    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        array = index.fill(rng, shape, dtype)
        array.flat[-1] = value
        return array

    return replace(index, fill=fill)


def _random(draft: Draft) -> Case:
    op = draft.cell.op
    if op == "random.key":
        return case("", draft.choose.number("key", 0, 2**64 - 1))
    key = draft.tensor("key", (2,), {"any-bits": any_bits}, "uint32")
    if op == "random.split":
        return case("", key, *draft.choose.sizes("count", scale=0.25))
    if op == "random.categorical":
        shape, _ = draft.shape(ranks=_SOME_AXES, least=1, scale=0.25)
        return case("", key, draft.tensor("x", shape, values.LOGITS))
    return case("", key, draft.shape(scale=0.25)[0], dtype=draft.cell.dtype)


_WHOLE = ("bitcast", "reshape", "permute", "squeeze", "expand_dims", "contiguous")
_RANDOM = ("key", "split", "bits", "uniform", "normal", "categorical")

GENERATORS: dict[str, Callable[[Draft], Case]] = {
    **dict.fromkeys(("zeros", "ones", "full"), _filled),
    "arange": _arange,
    **dict.fromkeys(_WHOLE, _whole),
    "broadcast_to": _broadcast_to,
    "slice": _slice,
    "concat": _concat,
    "slice_update": _slice_update,
    **dict.fromkeys(("index_select", "take_along_axis", "index_add"), _indexing),
    **{f"random.{name}": _random for name in _RANDOM},
}
