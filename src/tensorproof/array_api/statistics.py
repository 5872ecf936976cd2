"""Reductions, running sums and products, and differences."""

from collections.abc import Callable

from tensorproof import kernels as tp
from tensorproof.array_api.algorithms import cumprod
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import converted, floating, plain, promoted
from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.rules import Axes
from tensorproof.kernels.tensor import Operand, Tensor


def _total(
    user: str, compute: Callable[[Tensor], Tensor], x: Tensor, dtype: DTypeLike | None
) -> Tensor:
    """`x` is converted first. Integers wrap alike whether each step narrows or only the last."""
    tensor = plain(user, x)
    if dtype is None:
        return compute(tensor)
    with rules.errors_of(user):
        chosen = dtypes.as_dtype(dtype)
    return converted(compute(converted(tensor, chosen)), chosen)


def sum(
    x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Array:
    return Array(_total("sum", lambda terms: tp.sum(terms, axis, keepdims), x, dtype))


def prod(
    x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Array:
    return Array(_total("prod", lambda terms: tp.prod(terms, axis, keepdims), x, dtype))


def _running(
    user: str,
    scan: Callable[[Tensor, int], Tensor],
    x: Tensor,
    axis: int | None,
    dtype: DTypeLike | None,
    initial: int | None,
) -> Array:
    x = plain(user, x)
    x = x if x.ndim else x[None]
    with rules.errors_of(user):
        if axis is None and x.ndim > 1:
            raise ValueError(f"needs an `axis` for {x._spec}")
        along = 0 if axis is None else rules.as_axis(axis, x._spec)
    totals = _total(user, lambda terms: scan(terms, along), x, dtype)
    if initial is None:
        return Array(totals)
    first = tp.full(rules.replace_axis(x.shape, along, 1), initial, totals.dtype, x.device)
    return Array(tp.concat([first, totals], along))


def cumulative_sum(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    return _running("cumulative_sum", tp.cumsum, x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    return _running("cumulative_prod", cumprod, x, axis, dtype, 1 if include_initial else None)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return Array(tp.max(x, axis, keepdims))


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return Array(tp.min(x, axis, keepdims))


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return Array(tp.all(x, axis, keepdims))


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return Array(tp.any(x, axis, keepdims))


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return Array(tp.mean(floating("mean", x), axis, keepdims))


def var(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    return Array(tp.var(floating("var", x), axis, keepdims, correction=correction))


def std(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    return Array(tp.std(floating("std", x), axis, keepdims, correction=correction))


def diff(
    x: Tensor,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Array:
    """Each entry minus the one before it, `n` times over. Of bools, whether the two differ."""
    with rules.errors_of("diff"):
        axis = rules.as_axis(axis, rules.spec_of(x))
        if rules.as_integer(n, "n") < 0:
            raise ValueError(f"`n` cannot be negative, got {n}")
    edge = rules.replace_axis(x.shape, axis, 1)
    parts = promoted("diff", [part for part in (prepend, x, append) if part is not None])
    parts = [part if part.ndim else tp.broadcast_to(part, edge) for part in parts]
    x = tp.concat(parts, axis) if len(parts) > 1 else parts[0]
    difference = tp.not_equal if x.dtype is dtypes.bool_ else tp.subtract
    for _ in range(n):
        x = difference(tp.slice(x, 1, axis=axis), tp.slice(x, stop=-1, axis=axis))
    return Array(x)
