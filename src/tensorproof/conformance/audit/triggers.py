"""Find by experiment what a failure needs: change one thing in the call, and see if it is cured."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorproof.conformance.audit.edits import (
    all_dense,
    answer,
    cut,
    dense,
    holding,
    lengths,
    without,
)
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import GRADIENT, Arguments, Cell
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    Array,
    Mask,
    as_operand,
    convert,
    is_float,
    limits,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.layouts import Operand

Cures: TypeAlias = Callable[[Arguments], bool]

_SHORT = 8
_LARGE = 16
# On more elements than this, only the length is tried.
_MOST_ELEMENTS = 2**21

EXTREME = "inputs near the ends of the range"
LARGE = "large inputs"
OUTER_AXIS = "an axis other than the last"


class Trigger(NamedTuple):
    """Conditions without which a case does not fail, each in the words of a title."""

    mix: str | None = None
    """An operand of another float dtype."""
    is_strided: bool = False
    options: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    """Kinds of input, any of which may set it off. With none, ordinary ones do."""
    is_long: bool = False
    by_index_dtype: bool = False


def trigger_of(
    cell: Cell, arguments: Arguments, names: Sequence[str], worst: dict[int, int], cures: Cures
) -> Trigger:
    """`names` are the operands'. `worst` gives the worst element's place by its axis's length."""
    if mix := _mix(cell, arguments, names, cures):
        return Trigger(mix=mix)
    if any(operand.steps for operand in arguments.find(Operand)) and cures(all_dense(arguments)):
        return Trigger(is_strided=True)
    options = tuple(words for words, other in _options(cell, arguments) if cures(other))
    kinds = _kinds_needed(cell, arguments, cures)
    is_long = any(map(cures, _shorter(cell, arguments, worst, kinds)))
    return Trigger(
        options=options,
        inputs=tuple(kind.words for kind in kinds),
        is_long=is_long,
        by_index_dtype=any(map(cures, _other_indices(cell, arguments))),
    )


def _mix(cell: Cell, arguments: Arguments, names: Sequence[str], cures: Cures) -> str | None:
    if cell.dtype not in FLOATS or cell.with_dtype not in FLOATS or cell.with_dtype == cell.dtype:
        return None
    operands = enumerate(arguments.find(Operand))
    odd = {n: x for n, x in operands if name_of(x.values) == cell.with_dtype}
    with np.errstate(all="ignore"):
        alike = {n: holding(x, convert(x.values, cell.dtype)) for n, x in odd.items()}
        # A value that the narrower dtype cannot hold would make it another case altogether.
        fits = all((np.isinf(alike[n].values) == np.isinf(x.values)).all() for n, x in odd.items())
    if not (odd and fits and cures(arguments.substitute(Operand, alike))):
        return None
    name = names[min(odd)]
    return f"a {cell.with_dtype} {name if len(name) > 2 else 'operand'} on {cell.dtype} operands"


def _options(cell: Cell, arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
    for name, value in arguments.kwargs.items():
        if isinstance(value, Operand):
            yield f"a {name.replace('_', ' ')}", without(arguments, name)
        elif isinstance(value, bool | str):
            # A number, like a scale or an epsilon, only moves the values at which a fault shows.
            yield f"{name}={value!r}", without(arguments, name)
    axis, operands = arguments.kwargs.get("axis"), arguments.find(Operand)
    if isinstance(axis, int) and len(operands) == 1:
        values = operands[0].values
        if axis % max(values.ndim, 1) < values.ndim - 1:
            last = arguments.substitute(Operand, {0: dense(np.moveaxis(values, axis, -1))})
            yield OUTER_AXIS, replace(last, kwargs={**last.kwargs, "axis": -1})
    if len(operands) == 1 and operands[0].values.shape[-1:] == (1,):
        longer = dense(operands[0].values.repeat(_SHORT, -1))
        yield "a last axis of length 1", arguments.substitute(Operand, {0: longer})
    if CONTRACTS[cell.op].pointwise and any(map(_is_number, arguments.args)):
        with np.errstate(all="ignore"):
            args = [
                dense(as_operand(x, cell.dtype)) if _is_number(x) else x for x in arguments.args
            ]
        yield "a Python number for an operand", replace(arguments, args=tuple(args))


def _other_indices(cell: Cell, arguments: Arguments) -> Iterator[Arguments]:
    operands = enumerate(arguments.find(Operand))
    # In an op on integers of the same dtype, the data come first.
    indices = [(n, x) for n, x in operands if name_of(x.values) == cell.index_dtype]
    for n, index in indices[cell.dtype == cell.index_dtype :][:1]:
        other = np.int32 if cell.index_dtype == "int64" else np.int64
        yield arguments.substitute(Operand, {n: holding(index, index.values.astype(other))})


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


class _Kind(NamedTuple):
    """A kind of value, and the ordinary values that take its place in the experiment."""

    words: str
    where: Callable[[Array, str], Mask]
    instead: Callable[[Array], Array]
    keeps_the_answer: bool = False
    """Whether the experiment counts only in an op whose true result it does not change."""


def _mantissa(x: Array) -> Array:
    """Between 1 and 2 in size, with its sign."""
    return np.asarray(2 * np.frexp(x)[0])


def _is_extreme(x: Array, dtype: str) -> Mask:
    largest = FORMATS[dtype].largest if dtype in FLOATS else limits(dtype)[1]
    return np.isfinite(x) & (np.abs(x) > largest / 4)


def _has_an_offset(x: Array, dtype: str) -> Mask:
    return x.size > 1 and bool(0 < 4 * x.std() < abs(x.mean()))


def _has_repeats(x: Array, dtype: str) -> Mask:
    return dtype in FLOATS and x.size > 1 and bool(np.mean(np.diff(x.ravel()) == 0) >= 0.5)


def _apart(x: Array) -> Array:
    return x + np.maximum(np.abs(x), 1) * np.random.default_rng(0).uniform(-0.5, 0.5, x.shape)


def _kinds(is_pointwise: bool) -> Iterator[_Kind]:
    """The narrowest first."""
    # Among the many terms of a reduction, some are always a little below one.
    small = 2.0**-3 if is_pointwise else 2.0**-12
    yield _Kind("NaN inputs", lambda x, _: np.isnan(x), np.ones_like)
    yield _Kind("infinite inputs", lambda x, _: np.isinf(x), np.sign)
    yield _Kind(EXTREME, _is_extreme, _mantissa)
    yield _Kind("inputs near zero", lambda x, _: (x != 0) & (np.abs(x) < small), _mantissa)
    yield _Kind("inputs of zero", lambda x, _: x == 0, np.ones_like)
    if not is_pointwise:
        yield _Kind("inputs with a common offset", _has_an_offset, lambda x: x - x.flat[0], True)
    yield _Kind(LARGE, lambda x, _: np.isfinite(x) & (np.abs(x) > _LARGE), _mantissa)
    if is_pointwise:
        yield _Kind("negative inputs", lambda x, _: x < 0, np.abs)
    else:
        yield _Kind("equal inputs", _has_repeats, _apart)


def _kinds_needed(cell: Cell, arguments: Arguments, cures: Cures) -> list[_Kind]:
    if sum(operand.values.size for operand in arguments.find(Operand)) > _MOST_ELEMENTS:
        return []

    def rid_of(kinds: Sequence[_Kind]) -> Arguments:
        return reduce(lambda call, kind: _replaced(cell, call, kind), kinds, arguments)

    def applies(kind: _Kind) -> bool:
        if (other := rid_of([kind])) is arguments:
            return False
        return not kind.keeps_the_answer or np.allclose(
            answer(cell.op, other), answer(cell.op, arguments), rtol=0.01, atol=0
        )

    kinds = [*filter(applies, _kinds(CONTRACTS[cell.op].pointwise))]
    for kind in kinds:
        if cures(rid_of([kind])):
            return [kind]
    # Several kinds may each set it off. Then all must go, less those that it can do without.
    if len(kinds) < 2 or not cures(rid_of(kinds)):
        return []
    for kind in reversed([*kinds]):
        if len(others := [k for k in kinds if k is not kind]) > 1 and cures(rid_of(others)):
            kinds = others
    return kinds


def _replaced(cell: Cell, arguments: Arguments, kind: _Kind) -> Arguments:
    """The very same object if the call has no value of this kind."""
    is_changed = False

    def ordinary(values: Array) -> Array:
        nonlocal is_changed
        dtype, numbers = name_of(values), wide(values)
        # Indices and truth values have no size to blame.
        is_data = is_float(values) or (
            dtype == cell.dtype and dtype not in ("bool", cell.index_dtype)
        )
        if not (is_data and np.any(where := kind.where(numbers, dtype))):
            return values
        is_changed = True
        return np.where(where, np.asarray(kind.instead(numbers)).astype(values.dtype), values)

    def of_operand(operand: Operand) -> Operand:
        values = ordinary(operand.values)
        return operand if values is operand.values else holding(operand, values)

    def of_number(value: object) -> object:
        if type(value) is not float or cell.dtype not in FLOATS:
            return value
        rounded = as_operand(value, cell.dtype)
        return value if (other := ordinary(rounded)) is rounded else float(other)

    with np.errstate(all="ignore"):
        changed = arguments.map(Operand, of_operand)
        changed = replace(changed, args=tuple(map(of_number, changed.args)))
    return changed if is_changed else arguments


def _shorter(
    cell: Cell, arguments: Arguments, worst: dict[int, int], kinds: Sequence[_Kind]
) -> Iterator[Arguments]:
    """The call with one long axis cut short.

    The worst element and the values to blame must stay, or any rare fault would pass for one of
    length.
    """
    if CONTRACTS[cell.op].pointwise and cell.check != GRADIENT:
        return
    for length in lengths(arguments):
        if length > 4 * _SHORT:
            start = min(worst.get(length, 0), length - _SHORT)
            other = cut(arguments, {length: slice(start, start + _SHORT)})
            if all(_replaced(cell, other, kind) is not other for kind in kinds):
                yield other
