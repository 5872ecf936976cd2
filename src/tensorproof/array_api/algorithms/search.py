"""Binary search, for all the values at once."""

import math
from collections.abc import Callable

from tensorproof import kernels as tp
from tensorproof.kernels import Tensor, dtypes, rules
from tensorproof.kernels.constants import constant


def bisect(table: Tensor, values: Tensor, precedes: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For each value, how many of a sorted vector's entries precede it."""
    start, length = tp.zeros(values.shape, tp.int64, values.device), table.size
    while length:
        # The answer lies from `start` to `start + length`, so no probe leaves the table.
        step = (length + 1) // 2
        probes = tp.index_select(table[step - 1 :], start)
        start = tp.where(precedes(probes, values), start + step, start)
        length -= step
    return start


def _comparable(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    specs = rules.spec_of(x1, "x1"), rules.spec_of(x2, "x2")
    rules.require_same_device(*specs)
    rules.require_same_dtype(*specs)
    return tp.stop_gradient(x1), tp.stop_gradient(x2)


def searchsorted(
    x1: Tensor, x2: Tensor, /, *, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    """The int64 places at which the values `x2` would keep the vector `x1` sorted, with NaN last.

    A value goes to that `side` of its equals. `sorter` holds the indices that sort `x1`.
    """
    with rules.errors_of("searchsorted"):
        table, values = _comparable(x1, x2)
        if table.ndim != 1:
            raise ValueError(f"`x1` must have one axis, got {table._spec}")
        if side not in ("left", "right"):
            raise ValueError(f'`side` must be "left" or "right", got {side!r}')
        if sorter is not None:
            order = rules.spec_of(sorter, "sorter")
            rules.require_same_device(table._spec, order)
            rules.require_dtype(order, dtypes.INTEGERS, "sorter")
            rules.require_shape(order, table.shape, "sorter")
    if sorter is not None:
        try:
            table = tp.index_select(table, sorter)
        except IndexError as error:
            raise IndexError(f"searchsorted: in `sorter`, {error}") from None
    places = bisect(table, values, tp.less if side == "left" else tp.less_equal)
    if not table.dtype.is_float:
        return places
    if side == "right":
        return tp.where(tp.isnan(values), table.size, places)
    first_nan = bisect(table, constant(math.inf, table.dtype, table.device), tp.less_equal)
    return tp.where(tp.isnan(values), first_nan, places)


def isin(x1: Tensor, x2: Tensor, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals one of `x2`, which NaN never does."""
    with rules.errors_of("isin"):
        values, members = _comparable(x1, x2)
        invert = rules.as_flag(invert, "invert")
    if not members.size:
        return tp.full(values.shape, invert, dtypes.bool_, values.device)
    table = tp.sort(members.flatten())
    # A value past all the others is compared with the last.
    nearest = tp.index_select(table, bisect(table[:-1], values, tp.less))
    return nearest != values if invert else nearest == values
