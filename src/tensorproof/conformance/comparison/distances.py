"""How far apart two runs' values are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

from tensorproof.conformance.contracts.common.bounds import unit
from tensorproof.conformance.contracts.common.dtypes import FORMATS, Array, is_float, name_of, wide
from tensorproof.conformance.matrix.describe import signature

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Difference:
    """Between the two devices' values of one output."""

    name: str
    """Its place in what the function returned, such as "output[1]['weight']"."""
    form: str
    size: int
    unequal: int
    """How many elements differ at all."""
    largest: float
    """The largest absolute difference. It is inf where only one side is finite."""
    relative: float
    """The norm of the difference over the larger norm."""
    parts: bool
    """Whether it is more than rounding: any difference, unless the values are floats."""


def tolerance_for(dtypes: Iterable[str]) -> float:
    """Floats have parted once they have lost half the digits of the narrowest dtype in use."""
    units = [FORMATS[dtype].unit for dtype in dtypes if dtype in FORMATS]
    return sqrt(max(units, default=FORMATS["float64"].unit))


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0.0)


def _peak(x: Array) -> float:
    flat = x.reshape(-1)
    chunks = (flat[start : start + _CHUNK] for start in range(0, x.size, _CHUNK))
    return max((float(np.abs(_finite(wide(chunk))).max()) for chunk in chunks), default=0.0)


def distance(ours: Array, theirs: Array) -> tuple[int, float, float]:
    """The count of unequal elements, the largest difference, and the relative one."""
    ours, theirs = ours.reshape(-1), theirs.reshape(-1)
    scale = max(_peak(ours), _peak(theirs)) or 1.0
    unequal, largest, squares = 0, 0.0, np.zeros(3)
    for start in range(0, ours.size, _CHUNK):
        first, second = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
        a, b = wide(first), wide(second)
        with np.errstate(all="ignore"):
            is_same = (first == second) | (np.isnan(a) & np.isnan(b))
            gaps = np.where(is_same, 0.0, np.abs(a - b))
            gaps = np.where(np.isnan(gaps), inf, gaps)
            squares += [np.square(x / scale).sum() for x in (gaps, _finite(a), _finite(b))]
        unequal += int(np.count_nonzero(~is_same))
        largest = max(largest, float(gaps.max()))
    return unequal, largest, sqrt(squares[0] / (squares[1:].max() or 1.0))


def differences(
    ours: Mapping[str, object], theirs: Mapping[str, object], tolerance: float
) -> list[Difference]:
    # What should be zero, like the gradient of an attention's key bias, is noise on both devices.
    floats = [x for x in ours.values() if isinstance(x, np.ndarray) and is_float(x)]
    noise = max((_peak(x) * unit(name_of(x)) for x in floats), default=0.0)
    found = []
    for name in {**ours, **theirs}:
        a, b = ours.get(name), theirs.get(name)
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            is_same = type(a) is type(b) and a == b
            form = _form(a) if is_same else f"{_form(a)} against {_form(b)}"
            gap = 0.0 if is_same else inf
            found.append(Difference(name, form, 1, int(not is_same), gap, gap, not is_same))
        elif signature(a) != signature(b):
            form, size = f"{signature(a)} against {signature(b)}", max(a.size, b.size)
            found.append(Difference(name, form, size, size, inf, inf, True))
        else:
            unequal, largest, relative = distance(a, b)
            parts = relative > tolerance and largest > noise if is_float(a) else unequal > 0
            found.append(Difference(name, signature(a), a.size, unequal, largest, relative, parts))
    return found


def _form(value: object) -> str:
    if isinstance(value, np.ndarray):
        return signature(value)
    return "nothing" if value is None else f"{value!r:.60}"
