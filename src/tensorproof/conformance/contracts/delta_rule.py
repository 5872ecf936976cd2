"""gated_delta_rule and its backward op: cases and fuzzing. `with` is the dtype of both gates."""

from dataclasses import replace
from math import inf, nan, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.backward import (
    fuzz_backward,
    unfit_gradients,
    with_gradient,
)
from tensorproof.conformance.contracts.common.cases import (
    ALIKE,
    Arguments,
    Case,
    Cases,
    Cell,
    Input,
    any_float_parameters,
    case,
    in_layouts,
    neighbour,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    ExtraErrors,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    constant,
    noise,
    normal,
    planted,
    sprinkled,
    stored,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import Draft
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    WIDE_RANGE,
    Array,
    Shape,
    accumulator,
)
from tensorproof.conformance.contracts.delta_rule_formula import (
    plain_delta_rule,
    plain_delta_rule_backward,
)
from tensorproof.conformance.contracts.delta_rule_reference import delta_rule, delta_rule_backward


def _directions(spread: float | None = None) -> Fill:
    """Rows of length 1: in any direction, or within `spread` of one."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        rows = rng.normal(size=shape) if spread is None else rng.normal(1, spread, shape)
        return stored(rows / np.sqrt((rows * rows).sum(-1, keepdims=True)), dtype)

    return fill


class Sizes(NamedTuple):
    time: int
    width: int = 8
    value_width: int = 8
    batch: int = 1
    heads: int = 2
    key_heads: int = 1


class Fills(NamedTuple):
    q: Fill = noise
    k: Fill = _directions()
    v: Fill = noise
    log_decay: Fill = uniform(-0.7, 0)
    beta: Fill = uniform(0, 1)
    state: Fill | None = noise


_PAST_A_CHUNK = Sizes(67, 3, 4, batch=3)
_SHORT = Sizes(5, 3, 4, batch=9)
_USUAL = Fills()
_NO_STATE = Fills(state=None)
_NO_DECAY = Fills(log_decay=constant(0))
# The looser levels bound elements and not lengths, so they stay narrow only under such a decay.
_FADING = Fills(log_decay=uniform(-2, -1))


def _call(cell: Cell, name: object, sizes: Sizes, fills: Fills = _USUAL, **options: object) -> Case:
    time, width, value_width, batch, heads, key_heads = sizes
    q, k = (Input(cell.dtype, (batch, key_heads, time, width), fill) for fill in fills[:2])
    v = Input(cell.dtype, (batch, heads, time, value_width), fills.v)
    gates = (Input(cell.with_dtype or cell.dtype, v.shape[:3], fill) for fill in fills[3:5])
    state = Input(accumulator(cell.dtype), (batch, heads, width, value_width))
    if fills.state:
        options["state"] = replace(state, fill=fills.state)
    if not cell.op.endswith("_backward"):
        return case(name, q, k, v, *gates, **options)
    if fills.state:
        options["state_gradient"] = state
    return with_gradient(case(name, q, k, v, *gates, **options), Input(cell.dtype, v.shape))


def _values(cell: Cell) -> Cases:
    yield _call(cell, "step", Sizes(1, 24, 40, batch=2, heads=6, key_heads=2))
    yield _call(cell, "no-state", Sizes(19, 13, 7, batch=2, heads=4, key_heads=2), _NO_STATE)
    if not cell.is_plain:
        return
    yield _call(cell, "one-feature", Sizes(1, 1, 1, batch=19, heads=3, key_heads=3))
    yield _call(cell, "first-step", Sizes(1, 16, 64), _NO_STATE)
    yield _call(cell, "scaled", Sizes(3, 5, 3, batch=5), scale=-0.3)
    yield _call(cell, "wide-step", Sizes(1, 128, 128, heads=4, key_heads=2))
    yield _call(cell, "very-wide-heads", Sizes(3, 264, 136))
    yield _call(cell, "very-wide-keys", Sizes(2, 520, 3))
    yield _call(cell, "round", Sizes(64, 32, 64, key_heads=2))
    yield _call(cell, "tiled", Sizes(131, 40, 72, heads=4, key_heads=2))
    yield _call(cell, "past-a-chunk", Sizes(65, 3, 5, batch=3))
    yield _call(cell, "long-memory", Sizes(263, 2, 3), Fills(log_decay=uniform(-0.01, 0)))
    yield _call(cell, "long-keys", Sizes(35), Fills(k=noise, beta=uniform(0, 0.05)))


def _contiguity(cell: Cell) -> Cases:
    dense = _call(cell, "3x5x7", Sizes(3, 5, 7, batch=2, heads=4, key_heads=2), _FADING)
    if cell.is_plain:
        yield from in_layouts(dense)
    else:
        yield replace(dense, inputs=dense.inputs.map(Input, lambda x: x.laid("transposed")))


def _overflow(cell: Cell) -> Cases:
    large = Fills(q=normal(1e-3), v=among((65000, -65000)), state=normal(1e6))
    yield _call(cell, "state-past-65504", Sizes(5), large)
    # After one of these, a running sum has no digits left for the log-decays that follow.
    gates = cell.with_dtype or cell.dtype
    more = {"-3000": -3000.0} if cell.is_plain else {}
    for name, least in {"least": -FORMATS[gates].largest, **more}.items():
        fills = Fills(log_decay=sprinkled(uniform(-0.3, 0), (least,), 0.1))
        yield _call(cell, f"log-decay-at-{name}", _PAST_A_CHUNK if cell.is_plain else _SHORT, fills)
    if cell.is_plain:
        # exp(-sum) overflows, where a ratio of decays is taken as a product.
        yield _call(cell, "steep-decay", _PAST_A_CHUNK, Fills(log_decay=uniform(-30, -5)))
    if cell.is_plain and cell.dtype in WIDE_RANGE:
        largest = FORMATS[cell.dtype].largest
        yield _call(cell, "huge", Sizes(5), Fills(v=normal(largest / 2**16)))
        past = Fills(q=normal(1e-3), v=among((largest, -largest)), log_decay=constant(0))
        yield _call(cell, "corrections-overflow", Sizes(5), past).past_the_range()


def _special(cell: Cell) -> Cases:
    yield _call(
        cell,
        "forgets",
        _PAST_A_CHUNK if cell.is_plain else _SHORT,
        Fills(log_decay=sprinkled(constant(-0.1), (-inf,), 0.1)),
    )
    if not cell.is_plain:
        return
    yield _call(cell, "always-forgets", Sizes(5), Fills(log_decay=constant(-inf)))
    yield _call(cell, "step-forgets", Sizes(1), Fills(log_decay=constant(-inf)))
    yield _call(cell, "no-decay", _PAST_A_CHUNK, _NO_DECAY)
    yield _call(cell, "writes-nothing", Sizes(5), _NO_DECAY._replace(beta=constant(0)))
    padding = planted(_directions(), (..., slice(3), slice(None)), 0)
    yield _call(cell, "zero-keys", Sizes(7), Fills(k=padding, state=None))
    # The powers of a chunk's triangular matrix then reach 1e17, and its inverse stays below 2.
    for name, beta in {"overwrites": 1, "overshoots": 1.9}.items():
        fills = _NO_DECAY._replace(k=_directions(0.01), beta=constant(beta))
        yield _call(cell, f"one-key-{name}", Sizes(64, 4, 3, batch=3), fills)
    lost = Fills(
        log_decay=planted(uniform(-1, 0), (0, 0, 0), nan), v=planted(noise, (0, 0, 0), nan)
    )
    if not cell.op.endswith("_backward"):
        yield _call(cell, "nan-in-one-head", Sizes(5, batch=2), lost)
    for name in Sizes._fields[:4]:
        yield _call(cell, f"no-{name}", Sizes(3)._replace(**{name: 0}))


def _errors(cell: Cell) -> Cases:
    sound = _call(cell, "", Sizes(3, 5, 7, heads=4, key_heads=2))
    inputs = sound.inputs.find(Input)
    first = int(cell.op.endswith("_backward"))

    def changed(name: str, place: int, **changes: Any) -> Case:
        spoilt = {first + place: replace(inputs[first + place], **changes)}
        return Case(name, sound.inputs.substitute(Input, spoilt))

    if first:
        yield from unfit_gradients(sound)
        yield changed("other-state-gradient", 6, shape=(1, 4, 7, 5)).raises(ValueError, "state_")
    yield changed("other-width", 1, shape=(1, 2, 3, 4)).raises(ValueError)
    yield changed("other-time", 2, shape=(1, 4, 2, 7)).raises(ValueError)
    yield changed("rank-3", 2, shape=(4, 3, 7)).raises(ValueError)
    yield changed("gate-by-time", 3, shape=(1, 3, 4)).raises(ValueError, "log_decay")
    yield changed("integer-beta", 4, dtype="int32").raises(TypeError, "beta")
    yield changed("transposed-state", 5, shape=(1, 4, 7, 5)).raises(ValueError, "state")
    yield changed("narrow-state", 5, dtype="bfloat16").raises(TypeError, "state")
    yield changed("mixed", 2, dtype=neighbour(cell.dtype, FLOATS)).raises(TypeError)
    yield _call(cell, "heads-do-not-divide", Sizes(3, heads=3, key_heads=2)).raises(ValueError)
    yield _call(cell, "infinite-scale", Sizes(3), scale=inf).raises(ValueError, "scale")
    for refused in other_dtypes(cell, FLOATS):
        whole = {first + n: replace(inputs[first + n], dtype=refused) for n in range(3)}
        yield Case(refused, sound.inputs.substitute(Input, whole)).raises(TypeError)


def _gradient_cases(cell: Cell) -> Cases:
    yield _call(cell, "grouped", Sizes(2, 2, 1))
    if not cell.is_plain:
        return
    yield _call(cell, "one-token", Sizes(1, 1, 1, batch=3, heads=1), scale=-0.3)
    yield _call(cell, "no-state", Sizes(3, 2, 2, heads=1), _NO_STATE)
    yield _call(cell, "long", Sizes(131, 3, 2), _FADING).large()
    yield _call(cell, "wide-keys", Sizes(1, 133, 2, heads=1), _FADING).large()
    yield _call(cell, "wide-values", Sizes(2, 2, 133, heads=1), _FADING).large()
    yield _call(
        cell, "alike-heads", Sizes(1, 1, 1, heads=515), Fills(v=ALIKE, state=None)
    ).leaning()


def _cancellation(g: Array, *operands: Any, **options: Any) -> ExtraErrors:
    expected = delta_rule_backward(g, *operands, **options)
    return zip((*operands, options.get("state")), (x.error for x in expected), strict=True)


_LOG_DECAYS: values.Kinds = {
    "none": constant(0),
    "usual": uniform(-1, 0),
    "slight": uniform(-1e-3, 0),
    "steep": uniform(-40, 0),
    "resets": sprinkled(uniform(-0.2, 0), (-inf, -1e4, -100), 0.05),
}
_BETAS: values.Kinds = {
    "ones": constant(1),
    "usual": uniform(0, 1),
    "all-or-none": among((0, 1)),
    "overshooting": uniform(1, 1.9),
}


def _keys(width: int) -> values.Kinds:
    """No row is longer than 1, so the state cannot grow past the range."""
    most = 1 / sqrt(max(width, 1))
    return {"one": constant(most), "signs": among((most, -most)), "usual": uniform(-most, most)}


def _fuzz(draft: Draft) -> Case:
    choose, wide = draft.choose, accumulator(draft.cell.dtype)
    batch, key_heads, group = (choose.number(key, 1, 3, 0.5) for key in ("batch", "keys", "group"))
    heads = (batch, key_heads * group)
    time = choose.number("time", 0, 270 if choose.flag("long", 0.3) else 20)
    width, value_width = (
        choose.number(key, 1, 140 if choose.flag(f"large-{key}", 0.25) else 20)
        for key in ("width", "value-width")
    )
    choose.afford(batch * heads[1] * max(time, 1) * width * value_width / 4)
    q = draft.tensor("q", (batch, key_heads, time, width), values.MODEST)
    k = draft.tensor("k", q.shape, _keys(width))
    v = draft.tensor("v", (*heads, time, value_width), values.FINITE)
    log_decay = draft.tensor("log_decay", v.shape[:3], _LOG_DECAYS, draft.cell.with_dtype)
    beta = draft.tensor("beta", v.shape[:3], _BETAS, draft.cell.with_dtype)
    options: dict[str, object] = {"scale": -0.3} if choose.flag("scaled", 0.3) else {}
    if choose.flag("with-state", 0.6):
        options["state"] = draft.tensor("state", (*heads, width, value_width), values.FINITE, wide)
    return case("", q, k, v, log_decay, beta, **options)


def _fuzz_backward(draft: Draft) -> Case:
    forward = _fuzz(draft)
    _, k, v, *_ = forward.inputs.args
    if draft.choose.flag("with-state-gradient", 0.5):
        shape, wide = (*v.shape[:2], k.shape[3], v.shape[3]), accumulator(draft.cell.dtype)
        options = {"state_gradient": draft.tensor("state_gradient", shape, values.FINITE, wide)}
        forward = Case("", Arguments(forward.inputs.args, {**forward.inputs.kwargs, **options}))
    return fuzz_backward(draft, forward, v.shape)


_CHECKS = checks(_values, _contiguity, _overflow, _special, _errors)

CONTRACTS = (
    Contract(
        "gated_delta_rule",
        FLOATS,
        delta_rule,
        _CHECKS,
        any_float_parameters,
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, cancellation=_cancellation),
        formulas=[plain_delta_rule],
        audited=False,
    ),
    Contract(
        "gated_delta_rule_backward",
        FLOATS,
        delta_rule_backward,
        _CHECKS,
        any_float_parameters,
        fuzz=_fuzz_backward,
        formulas=[plain_delta_rule_backward],
        audited=False,
    ),
)
