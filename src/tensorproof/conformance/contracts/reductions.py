"""Reductions over any axes, and cumsum: references, gradients and fuzzing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf, nan, prod

import numpy as np

from tensorproof.conformance.contracts.common import plain, values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Exact,
    Expected,
    Growth,
    K,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    TILED,
    Case,
    Cases,
    Cell,
    Input,
    case,
    given,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    ExtraErrors,
    Formula,
    Gradient,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    apart,
    noise,
    normal,
    planted,
    stored,
)
from tensorproof.conformance.contracts.common.draft import (
    SOME_AXES,
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    FLOATS,
    NUMPY,
    Array,
    Shape,
    accumulator,
    comparable,
    is_float,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.intervals import Interval
from tensorproof.conformance.contracts.common.statistics import (
    Exponentials,
    Moments,
    into_range,
)
from tensorproof.conformance.contracts.reductions_cases import (
    NEED_AN_ELEMENT,
    SPREADS,
    Axes,
    reduction_checks,
)


def _over_axes(rule: Callable[..., Expected]) -> Callable[..., Expected]:
    """Lift a rule for the last axis: the reduced axes are moved there and merged, row-major."""

    def reference(
        x: Array, axis: Axes = None, keepdims: bool = False, **options: object
    ) -> Expected:
        named = range(x.ndim) if axis is None else (axis,) if isinstance(axis, int) else axis
        reduced = sorted(a % x.ndim for a in named)
        kept = [a for a in range(x.ndim) if a not in reduced]
        shape = [1 if a in reduced else x.shape[a] for a in (range(x.ndim) if keepdims else kept)]
        rows = x.transpose(*kept, *reduced).reshape(*shape, prod(x.shape[a] for a in reduced))
        return rule(rows, **options)

    return reference


def _modular(x: Array, fold: Callable[..., Array], axis: int = -1) -> Exact:
    """uint64 arithmetic is exact modulo 2^64, which is all that a wrapping result keeps."""
    return Exact(np.asarray(fold(x.astype(np.uint64), axis)).astype(NUMPY[accumulator(name_of(x))]))


def _float_sums(rows: Array) -> tuple[Array, Array]:
    """The sums of the terms and of their magnitudes."""
    return rows.sum(-1, np.float64), np.abs(rows).sum(-1, np.float64)


def _sum(rows: Array) -> Expected:
    if not is_float(rows):
        return _modular(rows, np.sum)
    dtype, (total, size) = name_of(rows), _float_sums(rows)
    return Bounded(np.asarray(total), dtype, lambda c: c(rows.shape[-1]) * unit(dtype) * size)


def _mean(rows: Array) -> Expected:
    dtype, n, (total, size) = name_of(rows), rows.shape[-1], _float_sums(rows)
    return Bounded(
        np.asarray(total / n), dtype, lambda c: (c(n) + K["mean"]) * unit(dtype) * size / n
    )


def _prod(rows: Array) -> Expected:
    if not is_float(rows):
        return _modular(rows, np.prod)
    fractions, exponent = wide(rows), 0
    # With the exponents summed apart, 512 fractions at a time stay in range.
    while fractions.shape[-1] > 1:
        fractions, exponents = np.frexp(fractions)
        fractions = np.multiply.reduceat(fractions, range(0, fractions.shape[-1], 512), -1)
        exponent = exponent + exponents.sum(-1)
    dtype, value = name_of(rows), np.asarray(np.ldexp(fractions.prod(-1), exponent))
    return Bounded(value, dtype, lambda c: c(rows.shape[-1]) * unit(dtype) * np.abs(value))


def _var(rows: Array, correction: float = 0) -> Expected:
    n, moments = rows.shape[-1], Moments(rows)
    scale = n / (n - correction) if n > correction else nan
    value = moments.variance[..., 0] * scale
    return Bounded(np.asarray(value), name_of(rows), lambda c: moments.error(c)[..., 0] * scale)


def _std(rows: Array, correction: float = 0) -> Expected:
    dtype, n, (power, _) = name_of(rows), rows.shape[-1], into_range(rows, 0.0)
    moments, scale = Moments(rows, power), n / (n - correction) if n > correction else nan
    spread = np.sqrt(moments.variance * scale)

    def error(c: Growth) -> Array:
        of_variance = moments.error(c) * scale
        # The roots of a and b differ by at most |a - b| / sqrt(b), and by the root of |a - b|.
        of_root = np.fmin(of_variance / spread, np.sqrt(of_variance))
        return np.asarray(np.ldexp(of_root + 2 * unit(dtype) * spread, -power)[..., 0])

    return Bounded(np.ldexp(spread, -power)[..., 0], dtype, error)


def _logsumexp(rows: Array) -> Expected:
    dtype = name_of(rows)
    terms = Exponentials(wide(rows), dtype)
    value = np.where(terms.top == inf, inf, terms.top + terms.log_total)[..., 0]
    return Bounded(value, dtype, lambda c: terms.log_error(c)[..., 0])


def _extreme(locate: Callable[..., Array]) -> Callable[[Array], Exact]:
    def rule(rows: Array) -> Exact:
        where = locate(comparable(rows), -1, keepdims=True)
        return Exact(np.take_along_axis(rows, where, -1)[..., 0], "number")

    return rule


def _position(locate: Callable[..., Array]) -> Callable[[Array], Exact]:
    return lambda rows: Exact(np.asarray(locate(comparable(rows), -1), np.int64))


def _truth(fold: Callable[..., Array]) -> Callable[[Array], Exact]:
    return lambda rows: Exact(np.asarray(fold(comparable(rows) != 0, -1)))


def _cumsum(x: Array, axis: int = -1) -> Expected:
    if not is_float(x):
        return _modular(x, np.cumsum, axis)
    dtype, terms = name_of(x), wide(x)
    counts = np.arange(1, x.shape[axis] + 1).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))

    def error(c: Growth) -> Array:
        return np.asarray(c(counts) * unit(dtype) * np.abs(terms).cumsum(axis))

    return Bounded(terms.cumsum(axis), dtype, error)


def _plain_cumsum(x: Interval, axis: int = -1) -> Interval:
    def backwards(g: Array) -> Array:
        return np.flip(np.flip(g, axis).cumsum(axis), axis)

    return x.rising(lambda x: x.cumsum(axis), lambda g: g.rising(backwards, lambda g: g))


def _plain_prod(x: Interval, axis: Axes = None, keepdims: bool = False) -> Interval:
    """The other factors are the result over this one, or the two products on either side of it."""
    is_zero = x.value == 0
    factors = np.where(is_zero, 1.0, x.value)
    others = factors.prod(axis, keepdims=True) / factors
    others = np.where(is_zero.sum(axis, keepdims=True) > is_zero, 0.0, others)
    rounded = plain.again(plain.again(Interval(x.roundings, others)))
    return x.step(x.value.prod(axis, keepdims=True), 0.0, (x, lambda g: g * rounded))


def _plain_var(
    x: Interval, axis: Axes = None, keepdims: bool = False, correction: float = 0
) -> Interval:
    return plain.square(x - plain.mean(x, axis)).sum(axis) / (plain.count(x, axis) - correction)


def _formula(reduce: Callable[[Interval, Axes], Interval]) -> Formula:
    return lambda x, axis=None, keepdims=False: reduce(x, axis)


def _with_one_extreme(axis: int, sign: int) -> Fill:
    """bfloat16 has too few values to keep a long row's apart, and only its extreme matters."""

    def fill(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
        values = rng.normal(size=shape)
        return stored(
            values + sign * (sign * values == (sign * values).max(axis, keepdims=True)), dtype
        )

    return fill


def _large_gradient_cases(cell: Cell, fill: Fill) -> Cases:
    for name, shape, axis in (
        ("tiled", TILED, -1),
        ("tiled-columns", (131, 35), 0),
        ("long-rows", (2, 1031), -1),
    ):
        if cell.op in ("max", "min"):
            fill = _with_one_extreme(axis, 1 if cell.op == "max" else -1)
        elif cell.op == "prod":
            fill = normal(0.03, 1)
        large = case(name, Input(cell.dtype, shape, fill), axis=axis)
        yield large.leaning() if name == "long-rows" else large.large()


def _gradient_cases(fill: Fill) -> Callable[[Cell], Cases]:
    def cases(cell: Cell) -> Cases:
        x = Input(cell.dtype, (2, 3, 3), fill)
        yield case("middle", x, axis=1)
        yield from _large_gradient_cases(cell, fill)
        if cell.op == "cumsum":
            yield case("long", Input(cell.dtype, (131,)))
            return
        yield case("outer-axes", x.laid("transposed"), axis=(-1, 0), keepdims=True)
        if cell.dtype == "float32":
            yield case("everything", Input(cell.dtype, (7,), fill))
            yield case("no-rows", Input(cell.dtype, (0, 3), fill), axis=1)
        if cell.op in SPREADS:
            yield case("corrected", x, axis=-1, correction=1)
        if cell.op == "std":
            # The central difference at this kink is 0.
            yield case("no-spread", given(cell.dtype, [[0.1] * 3, [0.0] * 3]), axis=1)
        if cell.op == "prod":
            zeros = planted(fill, ((0, 1, 1), (2, 0, 4)), 0)
            yield case("zeros", Input(cell.dtype, (2, 5), zeros), axis=1)
        if cell.op in ("max", "min"):
            # The central difference at a tie of two gives each a half.
            yield case("tie", given(cell.dtype, [1, 3, -2, 3, -2]))

    return cases


def _kept(g: Array, x: Array, axis: int | Shape | None) -> tuple[Array, int]:
    """|g| with the reduced axes back in place, and the elements in those."""
    named = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    shape = [1 if a in named else n for a, n in enumerate(x.shape)]
    return np.abs(wide(g)).reshape(shape), prod(x.shape[a] for a in named)


def _of_prod(g: Array, x: Array, axis: Axes = None, keepdims: bool = False) -> ExtraErrors:
    """A rounding for each of the other factors. Where one is zero, so is the error."""
    (pull, n), sizes = _kept(g, x, axis), np.abs(wide(x))
    sizes = np.where(sizes == 0, 1, sizes)
    others = sizes.prod(axis, keepdims=True) / sizes
    return [(x, lambda c: c(n) * unit(name_of(x)) * pull * others)]


def _of_var(
    g: Array, x: Array, axis: Axes = None, correction: int = 0, **options: object
) -> ExtraErrors:
    """The mean's error stands in every deviation."""
    (pull, n), u = _kept(g, x, axis), unit(name_of(x))
    size = np.broadcast_to(np.abs(wide(x)).sum(axis, keepdims=True) / n, x.shape)
    return [(x, lambda c: (c(n) + K["mean"]) * u * size * pull * 2 / (n - correction))]


def _of_std(
    g: Array, x: Array, axis: Axes = None, correction: int = 0, **options: object
) -> ExtraErrors:
    """The variance's gradient over twice the result, which has the mean's error in it too."""
    ((_, of_variance),) = _of_var(g, x, axis, correction)
    if x.size == 0:
        return []
    spread = wide(x).std(axis, ddof=correction, keepdims=True)
    is_constant = np.ptp(wide(x), axis, keepdims=True) == 0
    return [(x, lambda c: of_variance(c) / np.where(is_constant, inf, spread))]


def _of_logsumexp(g: Array, x: Array, axis: Axes = None, keepdims: bool = False) -> ExtraErrors:
    """The weights may be taken as exp(x - result), so the result's error is relative in them."""
    (pull, n), values = _kept(g, x, axis), wide(x)
    result = np.log(np.exp(values).sum(axis, keepdims=True))

    def error(c: Growth) -> Array:
        roundings = c(n) + 2 * K["exp"] + (K["log"] + 2) * np.abs(result) + 2 * np.abs(values)
        return np.asarray(pull * np.exp(values - result) * roundings * unit(name_of(x)))

    return [(x, error)]


def _fuzz(draft: Draft) -> Case:
    op, dtype = draft.cell.op, draft.cell.dtype
    shape, _ = draft.shape(least=op in NEED_AN_ELEMENT)
    axis = draft.axes(len(shape))
    axes = range(len(shape)) if axis is None else (axis,) if isinstance(axis, int) else axis
    terms = prod(shape[a] for a in axes)
    kinds = {
        **dict.fromkeys(("sum", "mean", *SPREADS), values.summable(dtype)),
        "prod": values.factors(dtype, terms),
        "logsumexp": values.LOGITS,
    }
    options: dict[str, object] = {"keepdims": True} if draft.choose.flag("keepdims", 0.3) else {}
    if op in SPREADS and (correction := draft.choose.number("correction", 0, 2, 0.4)):
        options["correction"] = correction
    call = case("", draft.tensor("x", shape, kinds.get(op)), axis=axis, **options)
    return draft.bounded(call, terms if op in ("sum", "mean") else None)


def _fuzz_cumsum(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES)
    axis = draft.axis(len(shape))
    x = draft.tensor("x", shape, values.summable(draft.cell.dtype))
    return draft.bounded(case("", x, axis=axis), shape[axis])


def _contract(
    op: str,
    dtypes: Sequence[str],
    rule: Callable[..., Expected],
    gradient: Gradient | None = None,
    *formulas: Formula,
) -> Contract:
    """`rule` reduces the last axis."""
    return Contract(
        op,
        dtypes,
        _over_axes(rule),
        reduction_checks(dtypes),
        fuzz=_fuzz,
        gradient=gradient,
        formulas=formulas,
    )


_LINEAR = Gradient(_gradient_cases(noise), is_linear=True)


CONTRACTS = (
    _contract("sum", ALL, _sum, _LINEAR, _formula(Interval.sum)),
    _contract(
        "prod",
        ALL,
        _prod,
        Gradient(_gradient_cases(normal(0.3, 1)), 1, cancellation=_of_prod),
        _plain_prod,
    ),
    _contract("mean", FLOATS, _mean, replace(_LINEAR, k=K["mean"]), _formula(plain.mean)),
    _contract(
        "var",
        FLOATS,
        _var,
        Gradient(_gradient_cases(normal(1, 2)), K["var"], cancellation=_of_var),
        _plain_var,
    ),
    _contract(
        "std",
        FLOATS,
        _std,
        Gradient(_gradient_cases(normal(1, 2)), 2 * K["var"], cancellation=_of_std),
        lambda x, **options: plain.sqrt(_plain_var(x, **options)),
    ),
    _contract("max", ALL, _extreme(np.argmax), Gradient(_gradient_cases(apart))),
    _contract("min", ALL, _extreme(np.argmin), Gradient(_gradient_cases(apart))),
    _contract("argmax", ALL, _position(np.argmax)),
    _contract("argmin", ALL, _position(np.argmin)),
    _contract("any", ALL, _truth(np.any)),
    _contract("all", ALL, _truth(np.all)),
    Contract(
        "cumsum",
        ALL,
        _cumsum,
        reduction_checks(ALL),
        fuzz=_fuzz_cumsum,
        gradient=_LINEAR,
        formulas=[_plain_cumsum],
    ),
    _contract(
        "logsumexp",
        FLOATS,
        _logsumexp,
        Gradient(_gradient_cases(normal(2)), cancellation=_of_logsumexp),
        _formula(plain.logsumexp),
        _formula(plain.fused_logsumexp),
    ),
)
