"""adamw, with moments in the parameter's dtype, and in float32 (`with`) for a 16-bit one."""

from math import inf, nan

import numpy as np

from tensorproof.conformance.contracts.common import plain, values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Growth,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    PLAIN,
    Case,
    Cases,
    Cell,
    Input,
    Variant,
    case,
    given,
    in_layouts,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    checks,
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
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    INTEGERS,
    WIDE_RANGE,
    Array,
    Shape,
    Values,
    accumulator,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.intervals import Interval

# The published k of each moment, and of each of the two bias corrections with what it scales.
_K_MOMENT, _K_CORRECTION = 8, 16


def _adamw(
    parameter: Array,
    gradient: Array,
    first: Array,
    second: Array,
    rate: Values,
    step: Array | int,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    decay: float = 0.0,
    gradient_scale: Values | None = None,
) -> tuple[Bounded, ...]:
    dtype, (beta1, beta2), rate, start = name_of(parameter), betas, wide(rate), wide(parameter)
    u, g = unit(dtype), wide(gradient) * (1.0 if gradient_scale is None else wide(gradient_scale))
    kept, fresh = beta1 * wide(first), (1 - beta1) * g
    mean, square = kept + fresh, beta2 * wide(second) + (1 - beta2) * g * g
    correction1, correction2 = (-np.expm1(wide(step) * np.log(beta)) for beta in betas)

    def spread(of: Values) -> Array:
        return np.asarray(np.sqrt(of) / np.sqrt(correction2) + eps)

    def mean_error(c: Growth) -> Array:
        return np.asarray(_K_MOMENT * u * (np.abs(kept) + np.abs(fresh)) + 3 * c.underflow(dtype))

    def square_error(c: Growth) -> Values:
        return _K_MOMENT * u * square + 3 * c.underflow(dtype)

    def error(c: Growth) -> Array:
        least = spread(np.maximum(square - square_error(c), 0))
        greatest = (np.abs(mean) + mean_error(c)) / least * (1 + 2 * _K_CORRECTION * u)
        of_move = np.abs(rate) / correction1 * (greatest - np.abs(mean) / spread(square))
        return np.asarray(
            of_move + 4 * u * np.abs(start) * (1 + np.abs(rate) * decay) + 2 * c.underflow(dtype)
        )

    moved = start * (1 - rate * decay) - rate / correction1 * (mean / spread(square))
    at_risk = square > FORMATS[accumulator(dtype)].largest / 2
    return (
        Bounded(np.asarray(moved), dtype, error, at_risk),
        Bounded(np.asarray(mean), name_of(first), mean_error, at_risk),
        Bounded(np.asarray(square), name_of(second), square_error, at_risk),
    )


def _plain(
    parameter: Interval,
    gradient: Interval,
    first: Interval,
    second: Interval,
    rate: Interval | float,
    step: Interval | Array | int,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    decay: float = 0.0,
    gradient_scale: Interval | float | None = None,
) -> tuple[Interval, ...]:
    """What is the same for every element is worked out first, on the host."""
    pace, count = (wide(x.value if isinstance(x, Interval) else x) for x in (rate, step))
    (beta1, beta2), g = betas, gradient if gradient_scale is None else gradient * gradient_scale
    mean, square = beta1 * first + (1 - beta1) * g, beta2 * second + (1 - beta2) * plain.square(g)
    correction1, correction2 = (-np.expm1(count * np.log(beta)) for beta in betas)
    spread = plain.sqrt(square) / np.sqrt(correction2) + eps
    return parameter * (1 - pace * decay) - mean / spread * (pace / correction1), mean, square


def _step(
    cell: Cell,
    name: object,
    shape: Shape,
    fills: tuple[Fill, Fill, Fill, Fill] = (noise, noise, noise, uniform(0.1, 2)),
    rate: Input | float = 0.3,
    step: Input | float = 7,
    **options: object,
) -> Case:
    dtypes = (cell.dtype, cell.dtype, *[cell.with_dtype or cell.dtype] * 2)
    tensors = (Input(dtype, shape, fill) for dtype, fill in zip(dtypes, fills, strict=True))
    return case(name, *tensors, rate, step, **options)


def _values(cell: Cell) -> Cases:
    for size in (1, 67, 256, 10_007):
        yield _step(cell, size, (size,), decay=0.1)
    # A parameter of zero shows the move itself, and so a correction that cancelled.
    fresh = (constant(0), noise, constant(0), constant(0))
    for step in (1, 2, 1000):
        yield _step(cell, f"from-zero-{step}", (67,), fresh, step=step, betas=(0.9, 0.9999))
    yield _step(cell, "no-momentum", (67,), betas=(0.0, 0.0), gradient_scale=0.25)
    yield _step(cell, "eps-matters", (67,), betas=(0.85, 0.99), eps=0.25, step=1)
    for n, counter in enumerate((*INTEGERS, *FLOATS) if cell.is_plain else ("int32",)):
        rate, scale = given(FLOATS[n % 4], 0.3), given(FLOATS[n // 3], 0.7)
        third = given(counter, 3)
        yield _step(cell, f"{counter}-step", (19,), rate=rate, step=third, gradient_scale=scale)


def _contiguity(cell: Cell) -> Cases:
    dense = _step(cell, "5x37", (5, 37), rate=given("float32", 0.3), step=given("int64", 3))
    yield from in_layouts(
        dense, lambda s: ("transposed", "offset", "broadcast") if s else ("squeezed",)
    )


def _overflow(cell: Cell) -> Cases:
    heavy = (noise, normal(10_000), noise, uniform(0.1, 2))
    yield _step(cell, "squares-past-65504", (67,), heavy)
    yield _step(cell, "loss-scaled", (67,), heavy, gradient_scale=2.0**-16)
    slight = (constant(0), normal(1e-5), constant(0), constant(0))
    yield _step(cell, "squares-below-float16", (67,), slight, step=1)
    yield _step(cell, "step-past-bfloat16", (67,), (constant(0), *heavy[1:]), step=301)
    yield _step(cell, "step-past-int32", (67,), step=given("int64", 2**32 + 1))
    if cell.dtype in WIDE_RANGE:
        vast = (noise, sprinkled(noise, (1e21, -1e30, 3e38), 0.5), *heavy[2:])
        yield _step(cell, "squares-overflow", (67,), vast).past_the_range()


def _special(cell: Cell) -> Cases:
    zero, tiny = constant(0), FORMATS[cell.dtype].smallest
    yield _step(cell, "no-gradient", (67,), (noise, among((0.0, -0.0)), zero, zero), decay=0.1)
    yield _step(cell, "subnormals", (67,), (zero, among((tiny, -9 * tiny)), zero, zero))
    bad = sprinkled(noise, (nan, inf, -inf), 0.2)
    yield _step(cell, "not-finite", (131,), (bad, bad, noise, constant(1)))
    yield _step(cell, "no-rate", (67,), rate=0.0, decay=0.1)
    yield _step(cell, "0d", ())
    yield _step(cell, "empty", (3, 0))


def _errors(cell: Cell) -> Cases:
    for name, options in {
        "step": {"step": 0},
        "rate": {"rate": -0.1},
        "betas": {"betas": (0.9, 1.0)},
        "eps": {"eps": -1.0},
        "decay": {"decay": nan},
        "gradient_scale": {"gradient_scale": given("float32", [1, 1])},
    }.items():
        yield _step(cell, f"bad-{name}", (3,), **options).raises(ValueError, name)  # type: ignore[arg-type]
    parameter, gradient, first, second, *rest = _step(cell, "sound", (3,)).inputs.args
    short, other = Input(second.dtype, (2,)), Input(neighbour(cell.dtype, FLOATS), (3,))
    yield case("short-moment", parameter, gradient, first, short, *rest).raises(ValueError)
    yield case("mixed", parameter, other, first, second, *rest).raises(TypeError)
    yield case("integers", *[Input("int32", (3,))] * 4, *rest).raises(TypeError)


def _moments(dtype: str) -> list[Variant]:
    wider = accumulator(dtype)
    return [PLAIN] if wider == dtype else [PLAIN, Variant(with_dtype=wider)]


def _fuzz(draft: Draft) -> Case:
    (shape, _), choose, moments = draft.shape(), draft.choose, draft.cell.with_dtype
    return case(
        "",
        draft.tensor("parameter", shape, values.SUMMABLE),
        draft.tensor("gradient", shape, values.SUMMABLE),
        draft.tensor("first", shape, values.FINITE, moments),
        draft.tensor(
            "second", shape, {"positive": uniform(0, 4), "slight": uniform(0, 1e-6)}, moments
        ),
        10.0 ** -choose.number("rate", 0, 6),
        choose.number("step", 1, 5000, 0.7),
        betas=(1 - 0.1 ** choose.number("beta1", 0, 2), 1 - 0.1 ** choose.number("beta2", 0, 4)),
        decay=choose.number("decay", 0, 3) / 10,
        gradient_scale=0.3 if choose.flag("scaled", 0.5) else None,
    )


CONTRACTS = (
    Contract(
        "adamw",
        FLOATS,
        _adamw,
        checks(_values, _contiguity, _overflow, _special, _errors),
        _moments,
        fuzz=_fuzz,
        formulas=[_plain],
        audited=False,
    ),
)
