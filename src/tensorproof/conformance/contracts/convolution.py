"""causal_conv1d, with a weight of any float dtype, and its backward op."""

from collections.abc import Callable
from dataclasses import replace
from math import inf, nan

import numpy as np

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.backward import (
    fuzz_backward,
    unfit_gradients,
    with_gradient,
)
from tensorproof.conformance.contracts.common.bounds import Bounded, Exact, Growth, unit
from tensorproof.conformance.contracts.common.cases import (
    ALIKE,
    MANY,
    Case,
    Cases,
    Cell,
    Input,
    any_float_parameters,
    case,
    in_layouts,
    label,
    neighbour,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import Contract, Gradient, checks
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    integers,
    noise,
    specials,
    sprinkled,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import Draft
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    WIDE_RANGE,
    Array,
    Shape,
    Values,
    accumulator,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.intervals import Interval, pulled_back

# A product, and a weight that is first rounded to the accumulator.
_K = 2


def _after_state(x: Array, taps: int, state: Array | None) -> Array:
    before = np.zeros((len(x), taps - 1, x.shape[2]), x.dtype) if state is None else state
    return np.concatenate([before, x], 1)


def _windows(tokens: Array, taps: int) -> Array:
    """[taps, batch, time, channels]."""
    time = tokens.shape[1] - taps + 1
    return np.stack([tokens[:, tap : tap + time] for tap in range(taps)])


def _from_windows(windows: Array) -> Array:
    """For each token, the sum over the places at which `_windows` has it."""
    taps, batch, time, channels = windows.shape
    tokens = np.zeros((batch, time + taps - 1, channels))
    for tap, window in enumerate(windows):
        tokens[:, tap : tap + time] += window
    return tokens


def _sum(value: Array, size: Array, terms: int, dtype: str) -> Bounded:
    def error(c: Growth) -> Values:
        return (c(terms) + _K) * unit(dtype) * size + terms * c.underflow(dtype)

    return Bounded(value, dtype, error)


def _convolution(x: Array, weight: Array, state: Array | None = None) -> tuple[Bounded, Exact]:
    taps = weight.shape[1]
    tokens = _after_state(x, taps, state)
    terms = _windows(wide(tokens), taps) * wide(weight).T[:, None, None]
    result = _sum(terms.sum(0), np.abs(terms).sum(0), taps, name_of(x))
    return result, Exact(tokens[:, x.shape[1] :], "bits")


def _convolution_backward(
    gradient: Array, x: Array, weight: Array, state: Array | None = None
) -> tuple[Bounded, ...]:
    dtype, taps, g = name_of(x), weight.shape[1], wide(gradient)
    shares = g * wide(weight).T[:, None, None]
    of_tokens, size = _from_windows(shares), _from_windows(np.abs(shares))
    of_x, of_state = (
        _sum(of_tokens[:, part], size[:, part], taps, dtype)
        for part in (slice(taps - 1, None), slice(taps - 1))
    )
    terms, rows = g * _windows(wide(_after_state(x, taps, state)), taps), len(x) * x.shape[1]
    of_weight = _sum(terms.sum((1, 2)).T, np.abs(terms).sum((1, 2)).T, rows, accumulator(dtype))
    return of_x, of_weight, of_state


def _plain(x: Interval, weight: Interval, state: Interval | None = None) -> list[Interval]:
    (batch, time, channels), taps = x.shape, weight.shape[1]

    def part(whole: Interval, start: int, stop: int) -> Interval:
        return whole.view(lambda a: a[:, start:stop], lambda g: placed(g, start, stop))

    def placed(some: Interval, start: int, stop: int) -> Interval:
        margins = (0, 0), (start, time + taps - 1 - stop), (0, 0)
        return some.view(lambda a: np.pad(a, margins), lambda g: part(g, start, stop))

    tokens = placed(x, taps - 1, time + taps - 1)
    if state is not None:
        tokens = tokens.joined(placed(state, 0, taps - 1))
    windows = tokens.view(
        lambda a: _windows(a, taps), lambda g: g.rising(_from_windows, lambda g: g)
    )
    terms = windows * weight.swapaxes(0, 1).reshape((taps, 1, 1, channels))
    return [terms.sum(0).reshape((batch, time, channels)), part(tokens, time, time + taps - 1)]


def _plain_backward(
    gradient: Interval, x: Interval, weight: Interval, state: Interval | None = None
) -> list[Interval]:
    state = state or x.constant(np.zeros((x.shape[0], weight.shape[1] - 1, x.shape[2])))
    return pulled_back(_plain(x, weight, state)[0], gradient, (x, weight, state))


def _call(
    cell: Cell,
    name: object,
    shape: Shape,
    taps: int = 4,
    fill: Fill = noise,
    weights: Fill = noise,
    has_state: bool = True,
) -> Case:
    batch, _, channels = shape
    state = {"state": Input(cell.dtype, (batch, taps - 1, channels), fill)} if has_state else {}
    weight = Input(cell.with_dtype or cell.dtype, (channels, taps), weights)
    forward = case(name, Input(cell.dtype, shape, fill), weight, **state)
    is_backward = cell.op.endswith("_backward")
    return with_gradient(forward, Input(cell.dtype, shape, weights)) if is_backward else forward


def _values(cell: Cell) -> Cases:
    # Fewer tokens than the state holds leave a part of it in the next one.
    for time in (1, 2, 3, 19):
        yield _call(cell, label((2, time, 67)), (2, time, 67))
    yield _call(cell, "first-token", (2, 1, 33), has_state=False)
    yield _call(cell, "no-state", (3, 11, 33), has_state=False)
    if cell.is_plain:
        for taps in (1, 2, 5, 19):
            yield _call(cell, f"{taps}-taps", (2, 7, 37), taps)
        yield _call(cell, "one-channel", (1, 67, 1))
        yield _call(cell, "wide", (1, 1, 4097))
        yield _call(cell, "large", (2, 131, 263))
        yield _call(cell, "long", (3, 1025, 5), 3, integers(-3, 3), integers(0, 3)).exact()


def _contiguity(cell: Cell) -> Cases:
    dense = _call(cell, "2x5x19", (2, 5, 19))
    if cell.is_plain:
        yield from in_layouts(dense)
    else:
        yield replace(dense, inputs=dense.inputs.map(Input, lambda x: x.laid("transposed")))


def _overflow(cell: Cell) -> Cases:
    shape, largest = (2, 5, 19), FORMATS[cell.dtype].largest
    yield _call(cell, "past-65504", shape, 4, among((65000, -65000)), among((1, 0.75)))
    yield _call(cell, "huge", shape, 4, among((largest / 16, -largest / 16, 1)), uniform(-1, 1))
    if cell.is_plain and cell.dtype in WIDE_RANGE:
        fill = among((largest, -0.75 * largest, 1))
        yield _call(cell, "products-overflow", shape, 4, fill, uniform(-2, 2)).past_the_range()


def _special(cell: Cell) -> Cases:
    yield _call(cell, "specials", (2, 19, 37), 3, among(specials(cell.dtype)))
    yield _call(cell, "rare-nan-inf", (2, 19, 37), 4, sprinkled(noise, (nan, inf), 0.02))
    for shape in ((2, 0, 5), (0, 3, 5), (2, 3, 0)):
        yield _call(cell, label(shape), shape)


def _errors(cell: Cell) -> Cases:
    sound = _call(cell, "", (2, 3, 5))
    *gradient, x, weight = sound.inputs.args
    if gradient:
        yield from unfit_gradients(sound)
    for name, shape in {"other-channels": (4, 4), "no-taps": (5, 0), "rank-3": (5, 1, 4)}.items():
        yield case(name, *gradient, x, Input(weight.dtype, shape)).raises(ValueError, "weight")
    yield case("no-batch", *gradient, Input(cell.dtype, (3, 5)), weight).raises(ValueError)
    longer, mixed = Input(cell.dtype, (2, 4, 5)), Input(neighbour(cell.dtype, FLOATS), (2, 3, 5))
    yield case("longer-state", *gradient, x, weight, state=longer).raises(ValueError, "state")
    yield case("mixed-state", *gradient, x, weight, state=mixed).raises(TypeError)
    for refused in other_dtypes(cell, FLOATS):
        yield case(refused, *gradient, Input(refused, x.shape), weight).raises(TypeError)


def _gradient_cases(cell: Cell) -> Cases:
    yield _call(cell, "with-state", (2, 3, 2), 3)
    yield _call(cell, "one-token", (1, 1, 2), has_state=False)
    if cell.is_plain:
        yield _call(cell, "tiled", (1, 131, 133)).large()
        yield _call(cell, "alike", (1, MANY, 3), fill=ALIKE).leaning()


def _fuzzer(kinds: values.Kinds) -> Callable[[Draft], Case]:
    def fuzz(draft: Draft) -> Case:
        taps = draft.choose.number("taps", 1, 9) if draft.choose.flag("not-four", 0.6) else 4
        batch, time, channels = draft.choose.sizes("batch", "time", "channels", scale=1 / taps)
        x = draft.tensor("x", (batch, time, channels), kinds)
        weight = draft.tensor("weight", (channels, taps), values.FINITE, draft.cell.with_dtype)
        if not draft.choose.flag("with-state", 0.6):
            return case("", x, weight)
        return case("", x, weight, state=draft.tensor("state", (batch, taps - 1, channels), kinds))

    return fuzz


def _fuzz_backward(draft: Draft) -> Case:
    forward = _fuzzer(values.FINITE)(draft)
    return fuzz_backward(draft, forward, forward.inputs.args[0].shape)


_CHECKS = checks(_values, _contiguity, _overflow, _special, _errors)

CONTRACTS = (
    Contract(
        "causal_conv1d",
        FLOATS,
        _convolution,
        _CHECKS,
        any_float_parameters,
        fuzz=_fuzzer(values.SUMMABLE),
        gradient=Gradient(_gradient_cases, _K, is_linear=True),
        formulas=[_plain],
        audited=False,
    ),
    Contract(
        "causal_conv1d_backward",
        FLOATS,
        _convolution_backward,
        _CHECKS,
        any_float_parameters,
        fuzz=_fuzz_backward,
        formulas=[_plain_backward],
        audited=False,
    ),
)
