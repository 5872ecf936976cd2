"""The standard's real elementwise functions that the op set lacks, written in its ops.

Each takes tensors of one float dtype. None reads a value, so all can be captured.
"""

from tensorproof.array_api.elementary.exact import copysign, nextafter, signbit, trunc
from tensorproof.array_api.elementary.hyperbolic import acosh, asinh, atanh, cosh, sinh
from tensorproof.array_api.elementary.magnitudes import hypot, log10
from tensorproof.array_api.elementary.trigonometric import acos, asin, atan, atan2, tan

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "copysign",
    "cosh",
    "hypot",
    "log10",
    "nextafter",
    "signbit",
    "sinh",
    "tan",
    "trunc",
]
