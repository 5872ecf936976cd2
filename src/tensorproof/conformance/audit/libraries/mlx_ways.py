"""What MLX's refusals mean, and where it has a convention of its own."""

from typing import Any

import numpy as np

from tensorproof.conformance.audit.causes import Convention, missing
from tensorproof.conformance.audit.evidence import Evidence
from tensorproof.conformance.contracts.common.dtypes import FLOATS, convert, wide

_IGNORED_BY_DEFAULT = -100


def _floor_of_the_rounded_quotient(e: Evidence) -> Any:
    if e.dtype not in FLOATS:
        return False
    a, b = (wide(convert(e.operand(n), e.dtype)) for n in (0, 1))
    documented = np.floor(wide(convert(a / b, e.dtype)))
    return (e.got == documented) | np.isnan(e.got) & np.isnan(documented)


NO_IGNORED_TARGETS = Convention(
    "cross_entropy ignores no target",
    "`nn.losses.cross_entropy` has no ignore_index, so -100 is an index out of range like another.",
    ("cross_entropy",),
    lambda e: (e.arguments.args[1] == _IGNORED_BY_DEFAULT).any(),
)

CONVENTIONS = (
    NO_IGNORED_TARGETS,
    Convention(
        "floor_divide of floats is the floor of the rounded quotient",
        "That is as documented. The contract, like Python, takes the floor of the exact one.",
        ("floor_divide",),
        _floor_of_the_rounded_quotient,
    ),
)


REFUSALS = {
    r"std::bad_cast|arange\(\): incompatible": missing(
        "Python integers past int64 are refused", "They cannot be given even for a uint64 array."
    ),
    "must be 32-bit integers": missing(
        "a slice's bounds and step must fit int32", "Larger ones are refused, and not clamped."
    ),
    "zero size array|Received empty array|Updates with shape .* too large": missing(
        "some ops refuse empty arrays", "They raise an error although the answer is defined."
    ),
    "Only inexact types": missing("{op} takes no integers", "It is for floats alone."),
    "Mask type must promote": missing(
        "{op} refuses a mask wider than its queries", "The mask must be converted first."
    ),
    "float64 is not supported on the GPU": missing(
        "float64 is refused on the GPU", "It runs only on the CPU stream."
    ),
}
