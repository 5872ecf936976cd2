"""The random ops. One key gives one stream of Threefry-2x32 bits, so they have right answers."""

from collections.abc import Callable
from math import inf, nan, pi, prod

import numpy as np

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Exact,
    Expected,
    K,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    case,
    given,
    in_layouts,
    label,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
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
    noise,
    normal,
    planted,
    specials,
    sprinkled,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import (
    SOME_AXES,
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    INTEGERS,
    NUMPY,
    UNSIGNED,
    Array,
    Shape,
    accumulator,
    bit_width,
    limits,
    name_of,
    wide,
)

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_WORD = 2**32 - 1
_KEY = Input("uint32", (2,), any_bits)


def threefry(key: Array, counters: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds; the high half of each uint64 counter is its first word."""
    first, second = key.tolist()
    schedule = (first, second, first ^ second ^ _KEY_PARITY)
    a: Array = (counters >> 32).astype(np.uint32) + np.uint32(first)
    b: Array = counters.astype(np.uint32) + np.uint32(second)
    for done in range(1, 21):
        rotation = _ROTATIONS[(done - 1) % 8]
        a += b
        b = (b << rotation | b >> (32 - rotation)) ^ a
        if done % 4 == 0:
            injection = done // 4
            a += np.uint32(schedule[injection % 3])
            b += np.uint32((schedule[(injection + 1) % 3] + injection) & _WORD)
    return a, b


def _blocks(key: Array, count: int) -> tuple[Array, Array]:
    return threefry(key, np.arange(count, dtype=np.uint64))


def _key(seed: int) -> Exact:
    return Exact(np.array(divmod(seed, 2**32), np.uint32))


def _split(key: Array, n: int = 2) -> Exact:
    return Exact(np.stack(_blocks(key, n), axis=1))


def _bits(key: Array, shape: Shape, dtype: str = "uint32") -> Exact:
    a, b = _blocks(key, prod(shape))
    words = a.astype(np.uint64) << 32 | b if dtype == "uint64" else (a ^ b).astype(NUMPY[dtype])
    return Exact(words.reshape(shape))


def _uniform(key: Array, shape: Shape, dtype: str) -> Exact:
    width, precision = 64 if dtype == "float64" else 32, FORMATS[dtype].precision
    top = _bits(key, shape, f"uint{width}").value >> (width - precision)
    return Exact(np.asarray(top * 2.0**-precision).astype(NUMPY[dtype]))


def _normal(key: Array, shape: Shape, dtype: str) -> Bounded:
    draws = wide(_uniform(key, (*shape, 2), accumulator(dtype)).value)
    radius, angle = np.sqrt(-2 * np.log1p(-draws[..., 0])), 2 * pi * draws[..., 1]
    value = np.asarray(radius * np.cos(angle))
    # The angle is rounded as a constant, as a product, and in the cosine's own reduction.
    size = 16 * np.abs(value) + 3 * radius * np.abs(angle * np.sin(angle))
    return Bounded(value, dtype, lambda c: unit(dtype) * size)


def _categorical(key: Array, logits: Array) -> Exact:
    values = wide(logits)
    top = values.max(-1, keepdims=True)
    draws = ((_bits(key, logits.shape).value >> 9) + 0.5) * 2.0**-23
    gumbel = -np.log(-np.log(draws))
    scores = values - top + gumbel
    best = scores.argmax(-1, keepdims=True)
    # Where the best two scores lie within rounding of each other, either may win.
    rest = np.where(np.arange(values.shape[-1]) == best, -inf, scores)
    gap = scores.max(-1) - rest.max(-1)
    slack = 4 * K["log"] * unit(name_of(logits)) * (1 + np.abs(gumbel).max(-1))
    second = np.where(gap <= slack, rest.argmax(-1), best[..., 0])
    drawable = np.isfinite(top[..., 0])
    return Exact(np.where(drawable, best[..., 0], -1), alternative=np.where(drawable, second, -1))


def _randint(key: Array, shape: Shape, low: int, high: int, dtype: str) -> Exact:
    pairs = _bits(key, (prod(shape), 2), "uint64").value.tolist()
    draws = [low + ((first << 64 | second) * (high - low) >> 128) for first, second in pairs]
    return Exact(np.array(draws, NUMPY[dtype]).reshape(shape))


def _bernoulli(key: Array, p: Array | float = 0.5, shape: Shape | None = None) -> Exact:
    chances = wide(np.asarray(p))
    draws = _bits(key, chances.shape if shape is None else shape, "uint64").value >> 1
    whole = np.nan_to_num(np.clip(chances, 0, 1)) * 2.0**63
    return Exact(np.asarray(draws < whole.astype(np.uint64)))


def _seeds(*seeds: int) -> Callable[[Cell], Cases]:
    return lambda cell: (case(seed, seed) for seed in seeds)


def _key_errors(cell: Cell) -> Cases:
    yield case("negative", -1).raises(ValueError)
    yield case("too-large", 2**64).raises(ValueError)
    yield case("fraction", 0.5).raises(TypeError)


def _draw(cell: Cell, name: object, shape: Shape, key: Input = _KEY, fill: Fill = noise) -> Case:
    if cell.op == "random.split":
        return case(name, key, prod(shape))
    if cell.op == "random.categorical":
        return case(name, key, Input(cell.dtype, shape, fill))
    if cell.op == "random.bernoulli":
        return case(name, key, Input(cell.dtype, shape, uniform(0, 1) if fill is noise else fill))
    ends = (3, 103) if cell.op == "random.randint" else ()
    return case(name, key, shape, *ends, dtype=cell.dtype)


def _values(cell: Cell) -> Cases:
    if cell.op == "random.categorical":
        shapes: list[Shape] = [(19, size) for size in FEW_SIZES[1:-1]] + [(67,), (1, 50_257)]
    else:
        shapes = [(size,) for size in FEW_SIZES]
    for shape in (*shapes, RANK_5):
        yield _draw(cell, label(shape), shape)
    if cell.op == "random.bernoulli":
        yield case("number", _KEY, 0.3, shape=(5, 67))
        yield case("broadcast", _KEY, Input(cell.dtype, (5, 1), uniform(0, 1)), shape=(2, 5, 67))
    elif cell.op != "random.randint" and cell.dtype in ("uint32", "float32"):
        yield _draw(cell, "large", LARGE)


def _contiguity(cell: Cell) -> Cases:
    return in_layouts(_draw(cell, "19x37", (19, 37)))


def _overflow(cell: Cell) -> Cases:
    yield _draw(cell, "greatest-key", (19, 7), given("uint32", [_WORD, _WORD]))
    yield _draw(cell, "top-bit-key", (19, 7), given("uint32", [2**31, 2**31]))
    if cell.op == "random.randint":
        least, greatest = limits(cell.dtype)
        # With two thirds of the range, a remainder would make half the values twice as likely.
        spans = {
            "whole-range": (least, greatest + 1),
            "all-but-one": (least + 1, greatest + 1),
            "two-thirds": (least, least + (greatest - least) * 2 // 3),
            "only-the-greatest": (greatest, greatest + 1),
        }
        for name, ends in spans.items():
            yield case(name, _KEY, (259,), *ends, dtype=cell.dtype)
    if cell.op == "random.categorical":
        yield _draw(cell, "far-above-zero", (67, 19), fill=normal(1, 30000))
        yield _draw(cell, "extremes", (67, 19), fill=among(extremes(cell.dtype)))


def _special(cell: Cell) -> Cases:
    yield _draw(cell, "zero-key", (19, 7), given("uint32", [0, 0]))
    yield _draw(cell, "empty", (0, 7))
    if cell.op != "random.categorical":
        yield _draw(cell, "0d", ())
        if cell.op == "random.bernoulli":
            yield _draw(cell, "specials", (259,), fill=among(specials(cell.dtype)))
            yield from (case(f"number-{p}", _KEY, p, shape=(67,)) for p in (0, 1))
        return
    yield _draw(cell, "mostly-impossible", (259, 5), fill=sprinkled(noise, (-inf,), 0.7))
    yield _draw(cell, "only-the-last", (19, 259), fill=planted(constant(-inf), (..., -1), -50))
    yield _draw(cell, "no-distribution", (67, 19), fill=sprinkled(noise, (nan, inf), 0.03))


def _fuzz(draft: Draft) -> Case:
    op = draft.cell.op
    if op == "random.key":
        return case("", draft.choose.number("key", 0, 2**64 - 1))
    key = draft.tensor("key", (2,), {"any-bits": any_bits}, "uint32")
    if op == "random.split":
        return case("", key, *draft.choose.sizes("count", scale=0.25))
    if op == "random.categorical":
        shape, _ = draft.shape(ranks=SOME_AXES, least=1, scale=0.25)
        return case("", key, draft.tensor("x", shape, values.LOGITS))
    if op == "random.bernoulli":
        shape, _ = draft.shape(scale=0.25)
        kinds = {"chances": uniform(0, 1), **values.anything(draft.cell.dtype)}
        return case("", key, draft.tensor("p", draft.narrowed("p", shape), kinds), shape=shape)
    if op == "random.randint":
        least, greatest = limits(draft.cell.dtype)
        most = (greatest - least + 1) >> draft.choose.number(
            "halvings", 0, bit_width(draft.cell.dtype)
        )
        span = draft.choose.number("span", 1, most)
        low = least + draft.choose.number("low", 0, greatest + 1 - span - least)
        return case("", key, draft.shape(scale=0.05)[0], low, low + span, dtype=draft.cell.dtype)
    return case("", key, draft.shape(scale=0.25)[0], dtype=draft.cell.dtype)


def _contract(op: str, dtypes: tuple[str, ...], reference: Callable[..., Expected]) -> Contract:
    def errors(cell: Cell) -> Cases:
        yield _draw(cell, "signed-key", (3,), Input("int32", (2,))).raises(TypeError)
        yield _draw(cell, "long-key", (3,), Input("uint32", (3,))).raises(ValueError)
        if op == "random.categorical":
            yield _draw(cell, "no-outcomes", (3, 0)).raises(ValueError)
        elif op == "random.bernoulli":
            yield from (case(f"number_{p}", _KEY, p).raises(ValueError) for p in (-0.1, 1.5, nan))
            yield case("mismatch", _KEY, Input(cell.dtype, (3,)), shape=(4,)).raises(ValueError)
        else:
            yield _draw(cell, "negative-size", (-1,)).raises(ValueError)
        if op == "random.randint":
            past = limits(cell.dtype)[1] + 2
            yield case("no-span", _KEY, (3,), 5, 5, dtype=cell.dtype).raises(ValueError)
            yield case("too-large", _KEY, (3,), 0, past, dtype=cell.dtype).raises(TypeError)
            yield case("fraction", _KEY, (3,), 0, 2.5, dtype=cell.dtype).raises(TypeError)
        for refused in other_dtypes(cell, dtypes) if op != "random.split" else ():
            yield _draw(cell._replace(dtype=refused), refused, (3,)).raises(TypeError)

    return Contract(
        op, dtypes, reference, checks(_values, _contiguity, _overflow, _special, errors), fuzz=_fuzz
    )


CONTRACTS = (
    Contract(
        "random.key",
        ("uint32",),
        _key,
        {
            "values": _seeds(0, 1, 42, 0x0123456789ABCDEF),
            "overflow": _seeds(2**31, 2**32 - 1, 2**32, 2**53 + 1, 2**63, 2**64 - 1),
            "errors": _key_errors,
        },
        fuzz=_fuzz,
    ),
    _contract("random.split", ("uint32",), _split),
    _contract("random.bits", UNSIGNED, _bits),
    _contract("random.uniform", FLOATS, _uniform),
    _contract("random.normal", FLOATS, _normal),
    _contract("random.randint", INTEGERS, _randint),
    _contract("random.bernoulli", FLOATS, _bernoulli),
    _contract("random.categorical", FLOATS, _categorical),
)
