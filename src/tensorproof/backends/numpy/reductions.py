"""Reductions, scans, sorting and the matrix product."""

import math
from collections.abc import Callable

import numpy as np

from tensorproof.backends.numpy import blas
from tensorproof.backends.numpy.table import TABLE, computed_in, kernel
from tensorproof.kernels import dtypes
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.dispatch import Call, Kernel


def _total_dtype(call: Call) -> np.dtype[np.generic]:
    """NumPy adds one term at a time along most axes, where a float32 total stalls at 2^24."""
    return (dtypes.float64 if call.dtype.is_float else call.output.dtype).numpy


def _product(x: HostArray, axes: tuple[int, ...], dtype: np.dtype[np.generic]) -> object:
    try:
        with np.errstate(over="raise", under="raise"):
            return np.prod(x, axes, dtype)
    except FloatingPointError:
        pass
    # With the exponents summed apart, 512 fractions at a time stay in range.
    rows = np.moveaxis(x.astype(dtype), axes, range(len(axes)))
    fractions, exponents = np.frexp(rows.reshape(-1, *rows.shape[len(axes) :]))
    exponent = exponents.sum(0, np.int64)
    while len(fractions) > 1:
        runs = np.multiply.reduceat(fractions, range(0, len(fractions), 512))
        fractions, exponents = np.frexp(runs)
        exponent += exponents.sum(0, np.int64)
    return np.ldexp(fractions[0], exponent)


@TABLE.register(["sum", "prod"], dtypes.ALL)
def total(call: Call) -> Kernel:
    reduce: Callable[..., object] = np.sum if call.op == "sum" else _product
    axes = call.attributes["axes"]
    return kernel(call, lambda x: reduce(x, axes, _total_dtype(call)), computed_in(call.dtype))


@TABLE.register("cumsum", dtypes.ALL)
def cumsum(call: Call) -> Kernel:
    axis = call.attributes["axis"]
    return kernel(call, lambda x: np.cumsum(x, axis, _total_dtype(call)), computed_in(call.dtype))


@TABLE.register(["max", "min"], dtypes.ALL)
def extreme(call: Call) -> Kernel:
    reduce, axes = getattr(np, call.op), call.attributes["axes"]
    return kernel(call, lambda x: reduce(x, axes), computed_in(call.dtype))


@TABLE.register(["argmax", "argmin"], dtypes.ALL)
def extreme_position(call: Call) -> Kernel:
    locate, axes = getattr(np, call.op), call.attributes["axes"]
    length = math.prod(call.operands[0].shape[axis] for axis in axes)

    def compute(x: HostArray) -> object:
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(call.output.size, length)
        return locate(rows, axis=1)

    return kernel(call, compute, computed_in(call.dtype))


@TABLE.register("argsort", dtypes.ALL)
def argsort(call: Call) -> Kernel:
    axis = call.attributes["axis"]

    def compute(x: HostArray) -> object:
        if not call.attributes["descending"]:
            return np.argsort(x, axis, stable=True)
        # Reversed before as well as after, so that ties keep their order.
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)

    return kernel(call, compute, computed_in(call.dtype))


@TABLE.register("matmul", dtypes.NUMERIC)
def matmul(call: Call) -> Kernel:
    accumulator = call.attributes["accumulator"]
    return kernel(call, blas.matmul, accumulator, accumulator)
