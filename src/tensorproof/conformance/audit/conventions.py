"""Cases that no audited library defines, and conventions that several share."""

from dataclasses import replace

import numpy as np

from tensorproof.conformance.audit.causes import Convention
from tensorproof.conformance.audit.edits import dense
from tensorproof.conformance.audit.evidence import Evidence
from tensorproof.conformance.audit.symptoms import has_stalled
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    INTEGERS,
    Mask,
    accumulator,
    bit_width,
    bits_of,
    comparable,
    flush_subnormals,
    has_subnormals,
    is_float,
    limits,
    name_of,
    wide,
)
from tensorproof.conformance.matrix.judge import Trial

EVERY_OP = CONTRACTS.keys()
POINTWISE = tuple(op for op, contract in CONTRACTS.items() if contract.pointwise)
SHIFTS = ("bitwise_left_shift", "bitwise_right_shift")
DIVISIONS = ("floor_divide", "remainder")


def _outside_the_integers(e: Evidence) -> Mask:
    target = name_of(e.expected.value)
    if e.dtype not in FLOATS or target not in INTEGERS:
        return False
    (least, greatest), whole = limits(target), np.trunc(e.operand(0))
    return ~((whole >= least) & (whole < float(greatest + 1)))


def _no_quotient(e: Evidence) -> Mask:
    if e.dtype not in INTEGERS:
        return False
    a, b = e.operand(0), e.operand(1)
    return np.asarray((b == 0) | ((a == limits(e.dtype)[0]) & (b == -1)))


def _unrounded_scalar(e: Evidence) -> Mask:
    arguments = (*e.arguments.args, *e.arguments.kwargs.values())
    if e.dtype not in FLOATS or not any(type(value) in (int, float) for value in arguments):
        return False
    return e.meets(e.if_inputs(lambda x: x.astype(np.float32) if x.itemsize == 2 else x))


def _masked_rows(e: Evidence) -> Mask:
    masked = (e.x == -np.inf).all(e.option("axis", -1), keepdims=e.op != "cross_entropy")
    return np.asarray(np.isnan(e.got) & (masked if masked.ndim == e.got.ndim else masked.any()))


def _unseeing_rows(e: Evidence) -> Mask:
    """Queries that see no key. With values of one, only theirs come out as zero."""
    q, k, v = (np.ones(x.shape, x.dtype) for x in e.arguments.args)
    return np.asarray(e.reference(replace(e.arguments, args=(q, k, v))).value == 0)


def _partial_product_leaves_the_range(e: Evidence) -> Mask:
    if e.dtype not in FLOATS:
        return False
    form = FORMATS[accumulator(e.dtype)]
    greatest = e.if_inputs(lambda x: np.maximum(np.abs(wide(x)), 1)).value
    least = e.if_inputs(lambda x: np.where(x == 0, 1, np.minimum(np.abs(wide(x)), 1))).value
    return (greatest > form.largest) | (least < form.smallest_normal)


def _negative_base(e: Evidence) -> Mask:
    if e.dtype not in FLOATS:
        return False
    return np.asarray(np.isnan(e.got) & (e.operand(0) < 0) & (e.operand(1) % 1 != 0))


def _signalling_nan(e: Evidence) -> Mask:
    if e.dtype not in FLOATS:
        return False
    quiet_bit = 1 << (FORMATS[e.dtype].precision - 2)
    signals: Mask = False
    for x in e.arguments.args:
        if isinstance(x, np.ndarray):
            signals = signals | (np.isnan(wide(x)) & (bits_of(x) & quiet_bit == 0))
    return np.isnan(e.got) & signals


def _no_freedom(e: Evidence) -> Mask:
    return np.asarray(e.x.size <= e.option("correction", 0) * e.got.size)


def _rounded_steps(e: Evidence) -> Mask:
    """Within a rounding for each step so far. A range that has stopped growing is not excused."""
    if e.dtype not in FLOATS or has_stalled(e.got, e.wanted):
        return False
    reach = np.maximum.accumulate(np.abs(e.wanted))
    return np.asarray(
        np.abs(e.got - e.wanted) <= 2 * FORMATS[e.dtype].unit * reach * np.arange(1, e.got.size + 1)
    )


def _nothing_counts(e: Evidence) -> Mask:
    ignored = e.arguments.args[1] == e.option("ignore_index", -100)
    return np.asarray(np.isnan(e.got) & (e.option("reduction", "mean") == "mean") & ignored.all())


def _flushed(e: Evidence) -> Mask:
    if e.dtype in FLOATS and any(map(has_subnormals, e.arguments.find(np.ndarray))):
        # A comparison or a sort takes them for zeros too, and may then hand them on as they are.
        got = flush_subnormals(e.output) if is_float(e.output) else e.output
        as_zeros = comparable(got) == comparable(e.if_inputs(flush_subnormals).value)
        return np.asarray(as_zeros | _flushed_in_arithmetic(e))
    return _flushed_in_arithmetic(e)


def _flushed_in_arithmetic(e: Evidence) -> Mask:
    if not is_float(e.output):
        return False
    if e.op == "matmul":
        # Each of the products may be flushed, though their sum is a normal number.
        lost = e.x.shape[-1] * FORMATS[accumulator(e.dtype)].smallest_normal
        if (np.abs(e.got - e.wanted) <= lost).all():
            return True
    as_they_are, flushed = e.expected, e.if_inputs(flush_subnormals)
    fits = np.minimum(*(e.against(x, flushes=True).ratio for x in (as_they_are, flushed))) <= 1
    if e.dtype == "float16" and not any(map(has_subnormals, e.arguments.find(np.ndarray))):
        # Its smallest normal is so large that any rounding error near 0.1 would pass for a flush.
        return np.asarray(fits & (np.abs(e.got) < FORMATS["float16"].smallest_normal))
    return np.asarray(fits)


def _no_spread(e: Evidence) -> Mask:
    return np.asarray(np.isnan(e.got) & (np.ptp(e.x, e.option("axis"), keepdims=True) == 0))


def _causal_from_the_top_left(e: Evidence) -> Mask:
    if not e.option("causal"):
        return False
    q, k, _ = e.arguments.args
    seen, mask = np.tri(q.shape[2], k.shape[2]) > 0, e.option("mask")
    if q.shape[2] == k.shape[2] and e.option("key_length") is None:
        return False
    options = dict(e.trial.arguments.kwargs)
    if window := options.pop("window", None):
        seen &= np.tri(q.shape[2], k.shape[2], -min(window, q.shape[2])) == 0
    if mask is not None:
        hidden = np.full((), -np.inf if is_float(mask) else False, mask.dtype)
        seen = np.where(seen, mask, hidden)
    options |= {"causal": False, "mask": dense(seen)}
    case = e.trial.case
    # As a forward case, so that no gradient is worked out for it.
    cell = e.trial.cell._replace(check="values") if e.trial.varied else e.trial.cell
    other = Evidence(Trial(cell, case, replace(e.trial.arguments, kwargs=options)), e.outputs, 0)
    # From the top left, a window passes the last key if there are more queries.
    unseeing = (np.isnan(other.got) | bool(window)) & _unseeing_rows(other)
    return other.meets(other.expected) | other.within_16_bit_steps() | unseeing


CAUSAL_FROM_THE_TOP_LEFT = Convention(
    "a causal mask starts at the top left",
    "The first query sees the first key. In the contract the last query sees "
    "the last key, which is what decoding over a cache needs.",
    ("attention",),
    _causal_from_the_top_left,
)


COMMON = (
    Convention(
        "casts of floats that no integer holds are undefined",
        "As in C, NaN, an infinity or a value outside the target's range may give anything. The "
        "contract saturates, and gives 0 for NaN.",
        ("cast",),
        _outside_the_integers,
    ),
    Convention(
        "integer division without a quotient is undefined",
        "Dividing by zero, or the least integer by -1, has no answer in the dtype. The contract "
        "gives 0 for the first and wraps the second.",
        DIVISIONS,
        _no_quotient,
    ),
    Convention(
        "shifts by a negative count or by the whole width are undefined",
        "As in C, such a count may give anything. The contract shifts every bit out.",
        SHIFTS,
        lambda e: (e.operand(1) < 0) | (e.operand(1) >= bit_width(e.dtype)),
    ),
    Convention(
        "negative powers of integers are undefined",
        "The true answer is a fraction, or none at all. The contract truncates it.",
        ("pow",),
        lambda e: e.dtype in INTEGERS and e.operand(1) < 0,
    ),
    Convention(
        "the sign of a zero or the payload of a NaN is not kept",
        "The number is the same and its bits are not. The library makes no promise of those.",
        EVERY_OP,
        lambda e: is_float(e.output) and (e.got == e.wanted) | np.isnan(e.got) & np.isnan(e.wanted),
    ),
    Convention(
        "a Python number is not rounded to the tensor's dtype",
        "It meets a 16-bit tensor as a float32, and the result is right for that operand. The "
        "contract rounds it first.",
        POINTWISE,
        _unrounded_scalar,
    ),
    Convention(
        "a row of all -inf gives NaN",
        "The documented formula is 0 / 0 there. The contract takes the row as fully masked.",
        ("softmax", "log_softmax", "cross_entropy"),
        _masked_rows,
    ),
    Convention(
        "attention is undefined for a query that sees no key",
        "Its softmax is 0 / 0. The contract gives zeros.",
        ("attention",),
        _unseeing_rows,
    ),
    Convention(
        "silu and gelu of -inf are NaN",
        "The documented formula is -inf times 0 there. The contract gives the limit, which is 0.",
        ("silu", "gelu"),
        lambda e: (e.operand(0) == -np.inf) & np.isnan(e.got),
    ),
    Convention(
        "the order of a product is unspecified",
        "Some order of these factors leaves the range on the way, and the library promises none.",
        ("prod",),
        _partial_product_leaves_the_range,
    ),
    Convention(
        "-inf to a fractional power is NaN",
        "No negative number has a real root. The contract follows C, which gives inf or 0.",
        ("pow",),
        _negative_base,
    ),
    Convention(
        "a variance with no degrees of freedom is undefined",
        "The documented formula divides by zero or less. The contract gives NaN.",
        ("var", "std"),
        _no_freedom,
    ),
    Convention(
        "a range of floats gathers rounding error",
        "Its step or its sums are rounded to the dtype. The contract rounds each element once.",
        ("arange",),
        _rounded_steps,
    ),
    Convention(
        "a signalling NaN gives NaN where a quiet one would not",
        "IEEE 754 allows it. The contract gives 1 for any NaN to the power 0, and for 1 to a NaN.",
        ("pow",),
        _signalling_nan,
    ),
    Convention(
        "the mean loss over no targets is NaN",
        "The documented formula is 0 / 0 there. The contract gives 0.",
        ("cross_entropy",),
        _nothing_counts,
    ),
    Convention(
        "subnormals are flushed to zero",
        "The result is right if numbers below the dtype's smallest normal count as zero. The "
        "library does not promise to keep them.",
        EVERY_OP,
        _flushed,
    ),
)

OF_GRADIENTS = (
    Convention(
        "the gradient of std is NaN where all values are equal",
        "It has no derivative there, as `abs` has none at 0. The contract gives 0.",
        ("std",),
        _no_spread,
    ),
)
