"""Elementwise primitives. Most are NumPy's function of the same name."""

import math
from collections.abc import Callable

import numpy as np

from tensorproof.backends.numpy.table import TABLE, computed_in, kernel
from tensorproof.kernels import dtypes
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.dispatch import Call, Kernel

_AS_IN_NUMPY = """
    add subtract multiply divide floor_divide remainder maximum minimum negative abs round
    equal not_equal less less_equal greater greater_equal isnan isfinite
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_invert bitwise_left_shift bitwise_right_shift exp log log1p sqrt sin cos tanh
"""


def _pow(base: HostArray, exponent: HostArray) -> HostArray:
    if base.dtype.kind == "f":
        # NumPy turns a lone exponent of 0.5 into sqrt, which differs at -0 and -inf.
        base, exponent = (x.flatten() for x in np.broadcast_arrays(base, exponent))
        # C's pow may give NaN there for a signalling NaN.
        return np.where((base == 1) | (exponent == 0), 1, np.power(base, exponent))
    # NumPy refuses negative exponents. Only 1 and -1 have a whole result there.
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def _erf(x: HostArray) -> HostArray:
    """NumPy has no erf, so the C library's is called on each element."""
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size)


_FUNCTIONS: dict[str, Callable[..., HostArray]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "pow": _pow,
    "erf": _erf,
}


@TABLE.register(_FUNCTIONS, dtypes.ALL)
def elementwise(call: Call) -> Kernel:
    return kernel(call, _FUNCTIONS[call.op], *(computed_in(spec.dtype) for spec in call.operands))


@TABLE.register("where", dtypes.ALL)
def where(call: Call) -> Kernel:
    return kernel(call, np.where)
