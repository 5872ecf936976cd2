"""rms_norm_backward and layer_norm_backward, with a weight of each float dtype."""

from functools import partial
from math import inf, nan
from typing import Any

import numpy as np

from tensorproof.conformance.contracts import norms
from tensorproof.conformance.contracts.backward import unfit_gradients
from tensorproof.conformance.contracts.common.bounds import Bounded, Growth, K, unit
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    case,
    checks,
    in_layouts,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    constant,
    noise,
    normal,
    sprinkled,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    Array,
    Shape,
    accumulator,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.statistics import Moments, into_range, row_sums


def _over_rows(terms: Array) -> Array:
    return np.asarray(np.sum(terms, tuple(range(terms.ndim - 1))))


def _norm_backward(
    centres: bool, gradient: Array, x: Array, weight: Array | None = None, eps: float = 1e-5
) -> tuple[Bounded, ...]:
    """For the normalised row y and weighted gradient p: (p - mean(p) - y mean(p y)) / sigma."""
    dtype, n, rows = name_of(x), x.shape[-1], int(np.prod(x.shape[:-1]))
    power, floor = into_range(x, eps)
    u, g, moments = unit(dtype), wide(gradient), Moments(x, power)
    forward = (norms._layer_norm if centres else norms._rms_norm)(x, eps=eps)
    spread = floor + (moments.variance if centres else row_sums(np.ldexp(wide(x), power) ** 2) / n)
    scale = np.ldexp(1 / np.sqrt(spread), power)
    y, p = forward.value, g if weight is None else g * wide(weight)
    drift, stretch = row_sums(p) / n if centres else 0.0, row_sums(p * y) / n

    def input_error(c: Growth) -> Any:
        of_y, summing = forward.error(c), (c(n) + 2 * K["mean"]) * u
        of_drift = centres * summing * row_sums(np.abs(p)) / n
        of_stretch = row_sums(np.abs(p) * (of_y + summing * np.abs(y))) / n + c.underflow(dtype)
        of_scale = K["layer_norm"] * u + (moments.error(c) / spread if centres else c(n) * u) / 2
        terms = np.abs(p) + np.abs(drift) + np.abs(y * stretch)
        carried = of_drift + of_y * (np.abs(stretch) + of_stretch) + np.abs(y) * of_stretch
        return scale * (carried + of_scale * terms + 4 * c.underflow(dtype)) + c.underflow(dtype)

    def weight_error(c: Growth) -> Any:
        return _over_rows(
            np.abs(g) * (forward.error(c) + c(rows) * u * np.abs(y)) + c.underflow(dtype)
        )

    of_x = Bounded(scale * (p - drift - y * stretch), dtype, input_error, forward.at_risk)
    of_weight = Bounded(_over_rows(g * y), accumulator(dtype), weight_error)
    of_bias = Bounded(_over_rows(g), accumulator(dtype), lambda c: c(rows) * u * _over_rows(abs(g)))
    return (of_x, of_weight, of_bias) if centres else (of_x, of_weight)


def _call(
    cell: Cell, name: object, shape: Shape, fill: Fill = noise, pull: Fill = noise, **options: Any
) -> Case:
    weight = Input(cell.with_dtype or cell.dtype, shape[-1:])
    gradient, x = Input(cell.dtype, shape, pull), Input(cell.dtype, shape, fill)
    return case(name, gradient, x, weight=weight, **options)


def _values(cell: Cell) -> Cases:
    yield _call(cell, "67", (3, 7, 67), normal(2, 0.5), normal(1, 0.5))
    if not cell.is_plain:
        return
    for size in (1, 128, 257, 4097):
        yield _call(cell, size, (3, size), normal(2, 0.5), normal(1, 0.5))
    yield case("no-weight", *_call(cell, "", (5, 67)).inputs.args)
    yield _call(cell, "eps-matters", (5, 67), normal(0.3), eps=0.25)
    yield _call(cell, "far-from-zero", (5, 67), normal(1, 100 if "16" in cell.dtype else 3000))
    yield _call(cell, "large", (131, 129))
    # 16-bit running totals stop growing at 256 or 2,048.
    yield _call(cell, "many-rows", (5003, 3), pull=constant(1)).unrandom()


def _contiguity(cell: Cell) -> Cases:
    laid = [*in_layouts(_call(cell, "5x37", (5, 37)))]
    yield from laid if cell.is_plain else laid[-1:]


def _overflow(cell: Cell) -> Cases:
    yield _call(cell, "past-65504", (5, 67), normal(1000), uniform(20000, 60000))
    if cell.is_plain:
        yield _call(cell, "huge", (3, 67), normal(FORMATS[cell.dtype].largest ** 0.4))
        yield _call(cell, "squares-below-float16", (3, 259), normal(1e-4), eps=1e-12)
    for name, shape, fill, eps in norms.rows_past_the_range(cell):
        yield _call(cell, name, shape, fill, normal(1000), eps=eps).past_the_range()


def _special(cell: Cell) -> Cases:
    yield _call(cell, "zeros", (2, 67), among((0.0, -0.0)))
    if cell.is_plain:
        tiny = FORMATS[cell.dtype].smallest
        yield _call(cell, "subnormal-gradients", (2, 67), pull=among((tiny, -5 * tiny, 9 * tiny)))
        yield _call(cell, "not-finite", (19, 67), sprinkled(noise, (nan, inf, -inf), 0.01))
        yield _call(cell, "nan-gradients", (19, 67), pull=sprinkled(noise, (nan,), 0.01))
        yield _call(cell, "vector", (67,))
        yield _call(cell, "no-rows", (0, 5))
        yield _call(cell, "empty-rows", (3, 0))


def _errors(cell: Cell) -> Cases:
    sound = _call(cell, "sound", (3, 4))
    yield from unfit_gradients(sound)
    short = Input(cell.with_dtype or cell.dtype, (3,))
    yield case("short-weight", *sound.inputs.args, weight=short).raises(ValueError, "weight")


CONTRACTS = tuple(
    Contract(
        op,
        FLOATS,
        partial(_norm_backward, op == "layer_norm_backward"),
        checks(_values, _contiguity, _overflow, _special, _errors),
        norms._any_float_parameters,
    )
    for op in ("rms_norm_backward", "layer_norm_backward")
)
