"""The running product, by a parallel scan.

A scan multiplies runs from the middle, which may leave the range where no running product does.
So floats carry their exponents apart, as in `prod`.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tensorproof import kernels as tp
from tensorproof.kernels import Tensor, dtypes, rules, tree
from tensorproof.kernels.ops.casting import widen
from tensorproof.kernels.ops.scaling import (
    join_exponent,
    last_exponent,
    power_of_two,
    split_exponent,
)

T = TypeVar("T")


def _rows(items: T, start: int | None, stop: int | None = None, step: int | None = None) -> T:
    rows: T = tree.map(lambda x: tp.slice(x, start, stop, step), items)
    return rows


def _joined(*parts: T) -> T:
    whole: T = tree.map(lambda *pieces: tp.concat(pieces), *parts)
    return whole


def _interleaved(a: Tensor, b: Tensor) -> Tensor:
    return tp.reshape(tp.stack([a, b], 1), (2 * len(a), *a.shape[1:]))


def _scan(combine: Callable[[T, T], T], items: T) -> T:
    """Along the first axis of a tree of tensors, in linear work and a logarithmic number of ops."""
    length = len(tree.leaves(items)[0])
    if length < 2:
        return items
    odd = _scan(combine, combine(_rows(items, 0, -1, 2), _rows(items, 1, None, 2)))
    parts = [_rows(items, 0, 1)]
    if length > 2:
        before = _rows(odd, 0, (length - 1) // 2)
        parts.append(tree.map(_interleaved, before, combine(before, _rows(items, 2, None, 2))))
    if length % 2 == 0:
        parts.append(_rows(odd, -1))
    return _joined(*parts)


class _Scaled(NamedTuple):
    """`fraction * 2 ** exponent`. Zeros, infinities and NaN stay in the fraction."""

    fraction: Tensor
    exponent: Tensor


def _scaled(x: Tensor) -> _Scaled:
    return _Scaled(*split_exponent(x))


def _times(a: _Scaled, b: _Scaled) -> _Scaled:
    fraction, carry = split_exponent(a.fraction * b.fraction)
    return _Scaled(fraction, a.exponent + b.exponent + carry)


def _plus(a: _Scaled, b: _Scaled) -> _Scaled:
    # The exponent of a zero says nothing about its size.
    a_leads = (b.fraction == 0) | ((a.fraction != 0) & (a.exponent > b.exponent))
    exponent, dtype = tp.where(a_leads, a.exponent, b.exponent), a.fraction.dtype

    def aligned(term: _Scaled) -> Tensor:
        last = last_exponent(dtype)
        return term.fraction * power_of_two(tp.clip(term.exponent - exponent, -last, last), dtype)

    fraction, carry = split_exponent(aligned(a) + aligned(b))
    return _Scaled(fraction, exponent + carry)


class _Affine(NamedTuple):
    """The map from `s` to `slope * s + offset`."""

    slope: _Scaled
    offset: _Scaled


def _then(first: _Affine, second: _Affine) -> _Affine:
    offset = _plus(_times(second.slope, first.offset), second.offset)
    return _Affine(_times(first.slope, second.slope), offset)


def _gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The product before `x[i]`, times `s[i] = g[i] + x[i + 1] s[i + 1]`. No zero is divided by."""
    one = tp.ones_like(x[:1])
    before = _scan(_times, _scaled(tp.concat([one, x[:-1]])))
    steps = _Affine(_scaled(tp.concat([one, x[:0:-1]])), _scaled(g[::-1]))
    after = _rows(_scan(_then, steps).offset, None, None, -1)
    return join_exponent(*_times(before, after))


@tp.custom_gradient(_gradient)
def _running_product(x: Tensor) -> Tensor:
    return join_exponent(*_scan(_times, _scaled(x)))


def cumprod(x: Tensor, axis: int = -1) -> Tensor:
    """The running product along `axis`, in the dtype that `prod` gives.

    As there, a result that fits is right, whatever overflows or underflows before it.
    """
    with rules.errors_of("cumulative_prod"):
        spec = rules.spec_of(x)
        axis = rules.as_axis(axis, spec)
    dtype, rows = dtypes.total_dtype(spec.dtype), tp.moveaxis(x, axis, 0)
    if dtype.is_float:
        products = tp.cast(_running_product(widen(rows)), dtype)
    else:
        products = _scan(tp.multiply, tp.cast(rows, dtype))
    return tp.moveaxis(products, 0, axis)
