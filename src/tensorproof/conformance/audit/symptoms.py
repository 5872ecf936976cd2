"""What is wrong with a wrong number. Each title claims only what its test has seen."""

from collections.abc import Iterator

import numpy as np

from tensorproof.conformance.audit.causes import Cause
from tensorproof.conformance.audit.evidence import Evidence
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import Bounded, Exact
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    Array,
    Mask,
    convert,
    is_float,
    name_of,
)

_TOTALS = ("sum", "mean", "cumsum", "index_add", "matmul")
# An error this many times its bound is still in the last two or three bits of the result.
_LAST_BITS = 4

LAST_BITS = Cause(
    "differs",
    "the last bits are less accurate than the contract asks",
    f"The error is over the contract's bound, but no more than {_LAST_BITS} times it. The library "
    "states no accuracy for these ops.",
)


SIXTEEN_BIT_STEPS = Cause(
    "differs",
    "16-bit ops round their intermediate values to 16 bits",
    "The error is that of a few such roundings, which cancellation can make large beside the "
    "result. The contract computes in float32, and the library states no precision for the steps.",
)


def stall(op: str, dtype: str) -> Cause:
    return Cause(
        "wrong",
        f"{op} stalls in {dtype}",
        f"The running total is kept in {dtype}, so each addition is rounded and the total stops "
        "growing once a term is less than half its spacing.",
    )


def gradient_stall(e: Evidence) -> Cause:
    """An elementwise op's gradient sums only to undo broadcasting, which all such ops share."""
    of = "a broadcast operand" if CONTRACTS[e.op].pointwise else e.op
    return stall(f"the gradient of {of}", name_of(e.output))


def coarse_total(op: str, dtype: str) -> Cause:
    return Cause(
        "wrong",
        f"{op} loses accuracy or range in {dtype}",
        f"The result is not the total rounded once, as when partial sums are kept in {dtype}.",
    )


def symptoms(e: Evidence) -> Iterator[tuple[Cause, Mask]]:
    """Causes with the elements that each accounts for, the most telling first."""
    op, dtype = f"the gradient of {e.op}" if e.is_gradient else e.op, e.dtype
    if not e.has_shape:
        yield _wrong(f"{op} gives the wrong shape", "The result has another shape."), True
        return
    if op == "cast" and (target := e.expected.dtype) in FLOATS:
        for middle in ("float32", "float64"):
            reason = (
                f"It rounds to {middle} first, and a value just off a tie then goes the wrong way."
            )
            twice = convert(convert(e.arguments.args[0], middle), target)
            yield _wrong(f"cast to {target} rounds twice", reason), e.meets(Exact(twice))
    if not is_float(e.output):
        yield (
            _wrong(f"{op} gives wrong {_kind(e)}", "The answer is exact, and this is not it."),
            True,
        )
        return
    if op in _TOTALS:
        yield stall(op, dtype), _stalled(e)
    if op == "arange" and has_stalled(e.got, e.wanted):
        yield stall(op, dtype), e.wanted == e.wanted[-1]
    finite, close = np.isfinite(e.wanted), e.measure.ratio <= _LAST_BITS
    if op in _TOTALS and dtype in ("float16", "bfloat16"):
        yield coarse_total(op, dtype), ~close
    if e.is_gradient:
        yield gradient_stall(e), _gradient_stalled(e)
        yield _wrong(f"{op} is zero", _ZERO), not e.got.any()
    if dtype == "float64":
        reason = "The error is that of float32 arithmetic, millions of times what float64 allows."
        coarse = (e.measure.ratio > 2**12) & np.isfinite(e.got) & e.within(2**31)
        if e.is_gradient:
            # Its bound is mostly the error of the differences, which no arithmetic would scale.
            coarse = ~close & (np.abs(e.got - e.wanted) <= 2.0**-20 * np.abs(e.wanted).max())
        if e.growth.may_overflow and isinstance(e.expected, Bounded):
            # Squares that underflow lose as many digits.
            coarse = coarse & np.logical_not(e.expected.at_risk)
        yield _wrong(f"{op} is only as accurate as float32", reason), coarse
    yield (
        _wrong(f"{op} gives inf or NaN in place of a finite answer", _MIDWAY),
        (finite & ~np.isfinite(e.got)),
    )
    yield _wrong(f"{op} loses a NaN", _NOT_NAN), np.isnan(e.wanted)
    yield _wrong(f"{op} misses an infinite answer", _NOT_INFINITE), ~finite
    far = ~(close | e.within_16_bit_steps())
    if e.growth.may_overflow:
        lost = far if e.got.any() else True
        yield _wrong(f"{op} hides an overflow or underflow", _HIDDEN), lost
    yield _wrong(f"{op} is inaccurate", _INACCURATE), far
    yield SIXTEEN_BIT_STEPS, ~close
    yield LAST_BITS, True


_MIDWAY = "The true result fits the dtype, and inf or NaN came back."
_HIDDEN = "A value on the way left the range, and a finite wrong number came back."
_NOT_NAN = "The true result is NaN, and a number came back."
_NOT_INFINITE = "The true result is infinite, and something else came back."
_ZERO = "The result depends on the operand, and every element of its gradient came back as zero."
_INACCURATE = f"The error is more than {_LAST_BITS} times the bound that rounding accounts for."


def _wrong(title: str, reason: str) -> Cause:
    return Cause("wrong", title, reason)


def _kind(e: Evidence) -> str:
    return "truth values" if e.output.dtype == np.bool_ else "integers"


def has_stalled(got: Array, wanted: Array) -> bool:
    """Whether the last quarter of a sequence stands still where it should move."""
    late = 3 * len(got) // 4
    return len(got) > 0 and bool(got[late] == got[-1] and wanted[late] != wanted[-1])


def _stalled(e: Evidence) -> Mask:
    """Totals of equal terms that fall well short. A mean shows the same shortfall."""
    terms = e.arguments.args[2 if e.op == "index_add" else 0]
    first = terms.flat[0] if terms.size else 0
    if not (first > 0 and (terms == first).all()):
        return False
    return (e.got > 0) & (e.got < 0.97 * e.wanted) & np.isfinite(e.wanted)


def _gradient_stalled(e: Evidence) -> Mask:
    """A total of ones that stands at the last whole number to which one can still be added."""
    last = 2.0 ** FORMATS[name_of(e.output)].precision
    stands = (e.got == last) & (e.got < 0.97 * e.wanted)
    return np.asarray(stands & (e.trial.cotangent == 1).all())
