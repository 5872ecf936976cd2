"""Interval arithmetic for a kernel that rounds on the way, and its reverse-mode derivative.

An op's plain formula, run on intervals, bounds every way in which its roundings can fall. Each
step records how a gradient goes back through it, in the same arithmetic, so the formula bounds
its backward pass too. The accumulator's own roundings are left to the op's E.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorproof.conformance.contracts.common.dtypes import (
    Array,
    FloatFormat,
    Mask,
    Shape,
    Values,
    summed_to,
    wide,
)
from tensorproof.lazy import cached_property

Ends: TypeAlias = tuple[Array, Array]
Rule: TypeAlias = Callable[["Interval"], "Interval"]
"""From the gradient of a result to that of one operand."""
Source: TypeAlias = tuple["Interval", Rule]
Map: TypeAlias = Callable[[Array], Array]


class Level(NamedTuple):
    """What a kernel may round besides its result, and to which format."""

    operands: FloatFormat | None = None
    """Those of a matrix product."""
    results: FloatFormat | None = None
    """That of every step."""
    flushes: bool = False


class Roundings:
    """One run of a formula at a level."""

    def __init__(self, level: Level) -> None:
        self.operands, self.results, self._flushes = level
        self.has_overflowed = False

    def floor(self, form: FloatFormat) -> float:
        """The most that rounding loses of a subnormal."""
        return form.smallest_normal if self._flushes else form.smallest / 2


class Interval:
    """A step's exact value, and the ends between which a kernel has it before rounding it."""

    __array_ufunc__ = None

    def __init__(
        self,
        roundings: Roundings,
        value: Values,
        ends: Ends | None = None,
        sources: Sequence[Source] = (),
        is_given: bool = False,
    ) -> None:
        """Rounding leaves a given value as it is wherever the format holds it."""
        self.roundings, self.value, self.sources = roundings, wide(value), sources
        self.ends, self.is_given = ends or (self.value, self.value), is_given
        self.shape: Shape = self.value.shape

    @cached_property
    def as_result(self) -> Ends:
        return self._rounded(self.roundings.results)

    @cached_property
    def as_operand(self) -> Ends:
        form = self.roundings.operands
        return self.as_result if form == self.roundings.results else self._rounded(form)

    def radius(self, ends: Ends) -> Array:
        """How far the ends lie from the value. It is not finite where the kernel's need not be."""
        farthest = np.maximum(ends[1] - self.value, self.value - ends[0])
        return np.where(np.isfinite(self.value), farthest, 0.0)

    def constant(self, value: "Values | Interval") -> "Interval":
        """A number may be rounded, but libraries hand it to a kernel in float32's range."""
        if isinstance(value, Interval):
            return value
        form = self.roundings.results
        if form and np.ndim(value) == 0 and np.abs(value) > form.largest:
            return self.exactly(value)
        return Interval(self.roundings, value, is_given=True)

    def exactly(self, value: Values) -> "Interval":
        """A value that is never rounded."""
        return _Unrounded(self.roundings, value)

    def step(self, value: Values, radius: Values, *sources: Source) -> "Interval":
        """A result that was bounded by other means."""
        return Interval(
            self.roundings, value, (wide(value - radius), wide(value + radius)), sources
        )

    def through(self, *sources: Source) -> "Interval":
        """The same values, with these ways back for a gradient."""
        return Interval(self.roundings, self.value, self.ends, sources, self.is_given)

    def view(self, move: Map, back: Rule) -> "Interval":
        """Elements are moved or copied, and so not rounded again."""
        value, ends = _mapped(move, self.value, self.ends)
        return Interval(self.roundings, value, ends, [(self, back)], self.is_given)

    def rising(self, function: Map, back: Rule) -> "Interval":
        """A step whose results never fall as an element rises, such as a sum."""
        value, ends = _mapped(function, self.value, self.as_result)
        return Interval(self.roundings, value, ends, [(self, back)])

    def reshape(self, shape: Shape) -> "Interval":
        return self.view(lambda x: x.reshape(shape), lambda g: g.reshape(self.shape))

    def swapaxes(self, a: int, b: int) -> "Interval":
        return self.view(lambda x: x.swapaxes(a, b), lambda g: g.swapaxes(a, b))

    def where(self, kept: Mask, others: float = 0.0) -> "Interval":
        return self.view(lambda x: np.where(kept, x, others), lambda g: g.where(kept))

    def joined(self, other: "Interval") -> "Interval":
        """Two parts of one tensor, each of which is zero where the other is not."""
        (low, high), (other_low, other_high) = self.ends, other.ends
        sources = [(x, lambda g: g) for x in (self, other)]
        return Interval(
            self.roundings,
            self.value + other.value,
            (low + other_low, high + other_high),
            sources,
            self.is_given and other.is_given,
        )

    def sum(self, axis: int | Shape | None = -1) -> "Interval":
        """The axes stay. A sum runs in the accumulator at every level, and is rounded once."""
        return self.rising(
            lambda x: np.sum(x, axis, keepdims=True), lambda g: g.broadcast_to(self.shape)
        )

    def broadcast_to(self, shape: Shape) -> "Interval":
        return self.view(lambda x: np.broadcast_to(x, shape), lambda g: g)

    def __neg__(self) -> "Interval":
        value, (low, high) = _mapped(np.negative, self.value, self.ends)
        return Interval(self.roundings, value, (high, low), [(self, lambda g: -g)], self.is_given)

    def __add__(self, other: "Values | Interval") -> "Interval":
        other = self.constant(other)
        return at_corners(np.add, self, other).through((self, lambda g: g), (other, lambda g: g))

    def __sub__(self, other: "Values | Interval") -> "Interval":
        return self + -self.constant(other)

    def __mul__(self, other: "Values | Interval") -> "Interval":
        other = self.constant(other)
        result = at_corners(np.multiply, self, other)
        return result.through((self, lambda g: g * other), (other, lambda g: g * self))

    def __truediv__(self, other: "Values | Interval") -> "Interval":
        other = self.constant(other)
        result, (low, high) = at_corners(np.divide, self, other), other.as_result
        if (may_vanish := (low <= 0) & (high >= 0) & (other.value != 0)).any():
            result = result.step(
                result.value, np.where(may_vanish, np.nan, result.radius(result.ends))
            )
        return result.through((self, lambda g: g / other), (other, lambda g: -g * (result / other)))

    def __matmul__(self, other: "Interval") -> "Interval":
        """Of matrices or batches of them."""
        return multiplied(np.matmul, self, other).through(
            (self, lambda g: g @ other.swapaxes(-1, -2)),
            (other, lambda g: self.swapaxes(-1, -2) @ g),
        )

    def __radd__(self, other: Values) -> "Interval":
        return self + other

    def __rsub__(self, other: Values) -> "Interval":
        return -self + other

    def __rmul__(self, other: Values) -> "Interval":
        return self * other

    def __rtruediv__(self, other: Values) -> "Interval":
        return self.constant(other) / self

    def _rounded(self, form: FloatFormat | None) -> Ends:
        if form is None:
            return self.ends
        floor, (low, high) = self.roundings.floor(form), self.ends
        moves = ~_holds(form, self.value) if self.is_given else True

        def most(end: Array) -> Array:
            size = np.abs(end)
            lost = np.minimum(size, np.maximum(form.unit * size, floor))
            return np.where(np.isfinite(end) & moves, lost, 0.0)

        below, above = low < -form.largest, high > form.largest
        self.roundings.has_overflowed |= bool(((below | above) & np.isfinite(self.value)).any())
        return np.where(below, -np.inf, low - most(low)), np.where(above, np.inf, high + most(high))


class _Unrounded(Interval):
    def _rounded(self, form: FloatFormat | None) -> Ends:
        return self.ends


def _holds(form: FloatFormat, value: Array) -> Array:
    spacing = np.maximum(np.frexp(value)[1], 2 - form.max_exponent) - form.precision
    steps = np.ldexp(value, -spacing)
    return np.asarray(steps == np.rint(steps))


def _mapped(function: Map, value: Array, ends: Ends) -> tuple[Array, Ends]:
    result = wide(function(value))
    if ends[0] is ends[1]:
        return result, (result, result)
    return result, (wide(function(ends[0])), wide(function(ends[1])))


def at_corners(function: Callable[..., Array], *operands: Interval) -> Interval:
    """An elementwise step that is monotonic in each operand, while the others stand still."""
    value = wide(function(*(x.value for x in operands)))
    choices = [ends[:1] if ends[0] is ends[1] else ends for ends in (x.as_result for x in operands)]
    if all(len(choice) == 1 for choice in choices):
        return Interval(operands[0].roundings, value)
    corners = [function(*corner) for corner in product(*choices)]
    ends = wide(reduce(np.minimum, corners)), wide(reduce(np.maximum, corners))
    return Interval(operands[0].roundings, value, ends)


def multiplied(function: Callable[..., Array], *operands: Interval) -> Interval:
    """A sum of products with one factor from each operand, which a matrix unit may compute."""
    value, radius = function(*(x.value for x in operands)), np.zeros(())
    sizes = [np.abs(x.value) for x in operands]
    for n, x in enumerate(operands):
        if (moved := x.radius(x.as_operand)).any():
            radius = radius + function(*sizes[:n], moved, *sizes[n + 1 :])
            sizes[n] = sizes[n] + moved
    if not radius.any():
        return Interval(operands[0].roundings, value)
    return operands[0].step(value, radius)


def pulled_back(
    result: Interval, gradient: Interval, operands: Sequence[Interval]
) -> list[Interval]:
    """The gradient for each of `operands`, given that of `result`."""
    leads_back: dict[Interval, bool] = {}

    # Without recursion, since a recurrence is as deep as its tokens are many.
    path = [result]
    while path:
        sources = [x for x, _ in path[-1].sources]
        if unseen := next((x for x in sources if x not in leads_back), None):
            path.append(unseen)
        else:
            node = path.pop()
            leads_back[node] = any(leads_back[x] for x in sources) or node in operands
    parts, totals = {result: [gradient]}, {}
    # A step was entered after all of its sources.
    for node in reversed(leads_back):
        if node in parts:
            totals[node] = _gathered(parts.pop(node))
            for source, rule in node.sources:
                if leads_back[source]:
                    parts.setdefault(source, []).append(_fitted(rule(totals[node]), source.shape))
    return [totals.get(x) or x.constant(np.zeros(x.shape)) for x in operands]


def _fitted(gradient: Interval, shape: Shape) -> Interval:
    if gradient.shape == shape:
        return gradient
    return gradient.rising(lambda x: summed_to(x, shape), lambda g: g)


def _gathered(parts: Sequence[Interval]) -> Interval:
    """Their sum, two at a time in any order."""
    if len(parts) == 1:
        return parts[0]
    first, form = parts[0], parts[0].roundings.results
    radius: Values = sum(x.radius(x.as_result) for x in parts)
    if form:
        size = radius + sum(np.abs(x.value) for x in parts)
        radius = radius + (len(parts) - 2) * form.unit * size
    return first.step(sum(x.value for x in parts), radius)
