"""The products of the standard's core. Its `linalg` extension is not here."""

import math
from collections.abc import Sequence

from tensorproof import kernels as tp
from tensorproof.array_api import arithmetic
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import plain, promoted
from tensorproof.kernels import rules
from tensorproof.kernels.tensor import Tensor


def matmul(x1: Tensor, x2: Tensor, /) -> Array:
    return Array(arithmetic.matmul(*promoted("matmul", (x1, x2))))


def matrix_transpose(x: Tensor, /) -> Array:
    return Array(plain("matrix_transpose", x).mT)


def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Array:
    """Sum products over the last `axes` axes of `x1` and the first of `x2`, or over two lists."""
    a, b = promoted("tensordot", (x1, x2))
    with rules.errors_of("tensordot"):
        if not isinstance(axes, Sequence):
            count = rules.as_integer(axes, "axes")
            if not 0 <= count <= min(a.ndim, b.ndim):
                raise ValueError(f"cannot sum over {count} axes of {a._spec} and {b._spec}")
            axes = range(-count, 0), range(count)
        if len(axes) != 2:
            raise ValueError(f"`axes` is a number or a pair of lists, got {axes!r}")
        of_a, of_b = rules.as_axes(axes[0], a._spec), rules.as_axes(axes[1], b._spec)
        inner = [a.shape[axis] for axis in of_a]
        if inner != [b.shape[axis] for axis in of_b]:
            raise ValueError(f"axes {of_a} of {a._spec} do not match axes {of_b} of {b._spec}")
    a = tp.moveaxis(a, of_a, range(-len(inner), 0))
    b = tp.moveaxis(b, of_b, range(len(inner)))
    rows, columns, depth = a.shape[: a.ndim - len(inner)], b.shape[len(inner) :], math.prod(inner)
    product = arithmetic.matmul(
        tp.reshape(a, (math.prod(rows), depth)), tp.reshape(b, (depth, math.prod(columns)))
    )
    return Array(tp.reshape(product, rows + columns))


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    a, b = promoted("vecdot", (x1, x2))
    with rules.errors_of("vecdot"):
        a, b = (tp.moveaxis(x, rules.as_axis(axis, x._spec), -1) for x in (a, b))
        if a.shape[-1] != b.shape[-1]:
            raise ValueError(f"the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
        rules.broadcast_shape(a._spec, b._spec)
    return Array(arithmetic.matmul(a[..., None, :], b[..., None])[..., 0, 0])
