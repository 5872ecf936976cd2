"""The cases of the products by experts. One set serves plain matrices and each kind of codes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from tensorproof.conformance.contracts import blocks_cases
from tensorproof.conformance.contracts.block_layouts import LAYOUTS
from tensorproof.conformance.contracts.common.backward import stray_indices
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
    PAST_A_GRID,
    Fill,
    among,
    any_bits,
    constant,
    integers,
    noise,
    normal,
    planted,
    stored,
)
from tensorproof.conformance.contracts.common.dtypes import FORMATS, Array, Shape, limits
from tensorproof.conformance.contracts.quantized_cases import changed

PLAIN, CODES, BLOCKS = "expert_matmul", "quantized_expert_matmul", "block_expert_matmul"
BACKWARD = "expert_matmul_backward"
# The first of each are the ones that every cell tries.
FORMS = {
    PLAIN: ("nk", "kn"),
    CODES: ("4-bit-by-32-biased", "8-bit-by-16", "4-bit-by-64", "8-bit-by-32-biased"),
    BLOCKS: ("e2m1", "q5_0", *(name for name in LAYOUTS if name not in ("e2m1", "q5_0"))),
    BACKWARD: ("rows",),
}


class Sizes(NamedTuple):
    choices: Shape
    experts: int = 5
    n: int = 21
    k: int = 67
    """It is rounded up to what the form can hold."""
    is_shared: bool = True


def width_in(op: str, form: str, k: int) -> int:
    if op == CODES:
        group = int(form.split("-")[3])
        return -(-k // group) * group
    return blocks_cases.whole_blocks(form, k) if op == BLOCKS else k


def _poisoned(fill: Fill, experts: int, unused: bool) -> Fill:
    """The first and the last expert, at which padding and clamping point, are all NaN."""

    def poisoned(rng: Generator, shape: Shape, dtype: str) -> Array:
        values, rows = fill(rng, shape, dtype), shape[0] // experts
        values[:rows] = values[-rows:] = stored(255 if dtype == "uint8" else nan, dtype)
        return values

    return poisoned if unused else fill


def stack(
    cell: Cell, form: str, sizes: Sizes, fill: Fill | None = None, unused: bool = False
) -> tuple[list[Input], dict[str, object]]:
    """The experts' operands and the options that go with them. `fill` is of weights or scales."""
    count, rows, k = sizes.experts, sizes.experts * sizes.n, width_in(cell.op, form, sizes.k)
    dtype = cell.with_dtype or cell.dtype
    if cell.op == PLAIN:
        layout = "dense" if form == "nk" else "transposed"
        weights = _poisoned(fill or noise, count, unused)
        return [Input(dtype, (count, sizes.n, k), weights, layout)], {}
    if cell.op == BLOCKS:
        ordinary = blocks_cases.ordinary_scales(form)
        matrix = blocks_cases.matrix(form, rows, k, _poisoned(ordinary, count, unused))
        return matrix, {"num_experts": count, "format": form}
    bits, group = int(form[0]), int(form.split("-")[3])
    per_group = Input(dtype, (rows, k // group), _poisoned(fill or normal(0.05), count, unused))
    codes = Input("uint32", (rows, k * bits // 32), any_bits)
    matrix = [codes, *[per_group] * (1 + form.endswith("biased"))]
    return matrix, {"num_experts": count, "bits": bits}


def arranged(cell: Cell, name: str, x: Input, experts: Input, *stack: Input, **of: object) -> Case:
    """Each op has its own order."""
    if cell.to_dtype:
        of["out_dtype"] = cell.to_dtype
    operands = (x, *stack, experts) if cell.op == PLAIN else (x, experts, *stack)
    return case(name, *operands, **of)


def call(
    cell: Cell,
    name: object,
    sizes: Sizes,
    form: str | None = None,
    *,
    routing: Fill | None = None,
    x: Fill = noise,
    weights: Fill | None = None,
    unused: bool = False,
    **options: object,
) -> Case:
    """With `unused`, the first and the last expert hold NaN, and no row takes them."""
    form = form or FORMS[cell.op][0]
    rows = sizes.choices[:-1] if sizes.is_shared else sizes.choices
    routing = routing or integers(int(unused), max(sizes.experts - 1 - unused, 0))
    experts = Input(str(cell.index_dtype), sizes.choices, routing)
    shape = (*rows, width_in(cell.op, form, sizes.k))
    if cell.op == BACKWARD:
        gradient = Input(cell.dtype, (*sizes.choices, sizes.n), weights or noise)
        own = Input(cell.with_dtype or cell.dtype, shape, x)
        target = {"out_dtype": cell.to_dtype} if cell.to_dtype else {}
        return case(name, gradient, own, experts, sizes.experts, **target)
    matrix, of = stack(cell, form, sizes, weights, unused)
    name = f"{name}-{form}{'-int8' * bool(options)}"
    return arranged(cell, name, Input(cell.dtype, shape, x), experts, *matrix, **of, **options)


def is_thorough(cell: Cell) -> bool:
    """Whether this is the cell that models run, which tries what is the same in every dtype."""
    narrow = {PLAIN: "bfloat16", CODES: "float16"}.get(cell.op)
    dtypes = cell.dtype, cell.index_dtype, cell.with_dtype, cell.to_dtype
    return dtypes == ("float32", "int64", narrow, None)


def is_uniform(cell: Cell) -> bool:
    """Whether all its floats have one dtype, under the usual index."""
    return (cell.index_dtype, cell.with_dtype, cell.to_dtype) == ("int64", None, None)


def _ways(cell: Cell, forms: int | None = 2) -> Iterator[tuple[str, dict[str, Any]]]:
    """Forms, with x as it is and rounded to int8."""
    for form in FORMS[cell.op][:forms]:
        yield form, {}
        if cell.op in (CODES, BLOCKS):
            yield form, {"activation_bits": 8}


def _with_loads(*loads: int) -> Fill:
    """Expert i gets the i-th number of choices, in random places."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        chosen = np.repeat(np.arange(len(loads)), loads)
        return stored(rng.permutation(chosen).reshape(shape), dtype)

    return fill


# Each side of the counts at which a kernel or a tile changes, and an expert with none.
_LOADS = (1, 2, 0, 4, 5, 8, 9, 16, 17, 3, 65)
_STEP, _BATCH = Sizes((1, 3)), Sizes((2, 9, 2))


def _values(cell: Cell) -> Cases:
    yield call(cell, "small", Sizes((4, 2), 3, 5, 19))
    for (form, options), is_shared in zip(_ways(cell), cycle((True, False))):
        yield call(cell, "step", _STEP._replace(is_shared=not is_shared), form, **options)
        yield call(cell, "batch", _BATCH._replace(is_shared=is_shared), form, **options)
    if is_thorough(cell) or (is_uniform(cell) and cell.op in (PLAIN, BACKWARD)):
        uneven = Sizes((sum(_LOADS) // 2, 2), len(_LOADS), 35, 131)
        for form, options in _ways(cell, None):
            yield call(cell, "loads", uneven, form, routing=_with_loads(*_LOADS), **options)
            # These are split between threads, inside an expert too.
            yield call(cell, "wide-step", Sizes((2,), 3, 147, 530), form, **options)
    if not is_thorough(cell):
        return
    yield call(cell, "one-choice", Sizes((), is_shared=False))
    yield call(cell, "one-for-each-row", Sizes((7,), is_shared=False))
    yield call(cell, "one-expert", Sizes((9, 2), 1))
    yield call(cell, "the-same-twice", _STEP, routing=constant(3))
    yield call(cell, "many-experts", Sizes((150, 4), 300, 3, 5))
    yield call(cell, "deep", Sizes((3, 2), 2, 5, 8259))
    for form, options in _ways(cell, 1):
        crowded = Sizes((401, 2), 7, 133, 19)
        yield call(cell, "crowded", crowded, form, routing=_with_loads(0, 801, 1), **options)
    if cell.op in (PLAIN, BACKWARD):
        yield call(cell, "many-rows", Sizes((PAST_A_GRID, 1), 3, 2, 2))
        small = integers(-3, 3)
        yield call(cell, "whole", Sizes((35, 2), 3, 5, 4099), x=small, weights=small).exact()


def _contiguity(cell: Cell) -> Cases:
    for name, sizes in {"step": _STEP, "batch": Sizes((7, 2), 3, 9, 35, False)}.items():
        laid = list(in_layouts(call(cell, name, sizes)))
        yield from laid if is_thorough(cell) else laid[-3:-1]


def _overflow(cell: Cell) -> Cases:
    # The top bit of a narrow index, and an index that fits while index times stride does not.
    top = min(limits(str(cell.index_dtype))[1], 300)
    high = among((top, top // 2 + 1, 0))
    yield call(cell, "top-bit", Sizes((3, 2), top + 1, 3, 5), routing=high)
    if cell.index_dtype == "int64":
        for name, sizes in {"step": _STEP, "batch": _BATCH}.items():
            yield call(cell, f"past-65504-{name}", sizes, x=normal(300), weights=normal(100))
    if cell.op == BACKWARD and cell.index_dtype == "int64":
        # A 16-bit running total stops growing at 256 or 2,048.
        ones = constant(1)
        yield call(cell, "ones", Sizes((2500, 2), 1, 2, 3), x=ones, weights=ones).exact()


def _special(cell: Cell) -> Cases:
    few = is_thorough(cell) or (cell.index_dtype == "int64" and cell.op == PLAIN)
    for form, options in _ways(cell, None) if few else [*_ways(cell)][:1]:
        for name, sizes in {"step": _STEP, "batch": _BATCH}.items():
            yield call(cell, f"nan-in-unused-{name}", sizes, form, unused=True, **options)
    if not (is_thorough(cell) or is_uniform(cell)):
        return
    # They must stay in their own rows, or in their own experts' gradients.
    odd = planted(noise, ((0, 3, 6), 0), (inf, nan, -inf))
    for name, sizes in {"step": Sizes((7, 1), 9), "batch": Sizes((19, 1), 7)}.items():
        yield call(cell, f"odd-x-{name}", sizes, x=odd)
    if cell.op == PLAIN:
        tiny = among([n * FORMATS[cell.dtype].smallest for n in (1, 5, -3)])
        yield call(cell, "subnormals", Sizes((67, 2), 3), x=tiny, weights=integers(500, 1000))
    yield call(cell, "no-rows", Sizes((0, 2)))
    yield call(cell, "no-choices", Sizes((3, 0)))
    yield call(cell, "no-columns", Sizes((3, 2), n=0))
    yield call(cell, "no-terms", Sizes((13, 2), k=0))


def _errors(cell: Cell) -> Cases:
    def stray(choices: int, name: str, fill: Fill) -> Case:
        return call(cell, f"{name}-of-{choices}", Sizes((choices,), 5, 3, 5), routing=fill)

    for choices in (2, 19):
        yield from stray_indices(cell, partial(stray, choices))
    if not is_thorough(cell):
        return
    sound, places = call(cell, "sound", Sizes((3, 2))), {PLAIN: (0, 2), BACKWARD: (1, 2)}
    of_x, of_experts = places.get(cell.op, (0, 1))
    x, experts = sound.inputs.args[of_x], sound.inputs.args[of_experts]
    width = x.shape[-1]
    for name, position, value, error in (
        ("other-rows", of_x, replace(x, shape=(4, width)), ValueError),
        ("other-choices", of_x, replace(x, shape=(3, 1, width)), ValueError),
        ("0d", of_x, replace(x, shape=()), ValueError),
        ("integer-x", of_x, replace(x, dtype="int8"), TypeError),
        ("float-experts", of_experts, replace(experts, dtype="float32"), TypeError),
        ("bool-experts", of_experts, replace(experts, dtype="bool"), TypeError),
        ("integer-result", "out_dtype", "int32", TypeError),
    ):
        yield changed(sound, name, position, value).raises(error)
    yield call(cell, "stray-without-columns", Sizes((2,), n=0), routing=constant(5)).raises(
        IndexError, 5
    )
    if cell.op == BACKWARD:
        gradient = replace(sound.inputs.args[0], shape=(3, 21))
        yield changed(sound, "other-gradient", 0, gradient).raises(ValueError, "gradient")
        return
    yield changed(sound, "inner-mismatch", 0, replace(x, shape=(3, 7))).raises(ValueError)
    if cell.op == PLAIN:
        matrix = Input(cell.dtype, (21, width))
        yield changed(sound, "one-matrix", 1, matrix).raises(ValueError, "weights")
        yield call(cell, "no-experts", Sizes((2,), 0)).raises(IndexError, 0)
    else:
        for count in (0, 4):
            yield changed(sound, f"{count}-experts", "num_experts", count).raises(ValueError, count)


CHECKS = checks(_values, _contiguity, _overflow, _special, _errors)
