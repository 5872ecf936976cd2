"""Whether two results are the same, within what their dtypes can hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorproof.bench.functions.results import is_flat

Array = NDArray[Any]

# By the bits of the dtype's significand. A narrower one gets two of its own steps.
_RTOL = {23: 2e-5, 52: 1e-10}
# A sum's error follows the size of its terms, even where they cancel.
_ATOL_IN_RTOLS = 4
# A mask that is added to scores leaves values that are nearly, and not quite, the largest.
_NEARLY = 0.9
# A Python float has most likely come from `.item()` or `.tolist()`.
_OF_PYTHON = np.dtype("float32")
_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    check_dtype: bool = True


def _finfo(dtype: np.dtype[Any]) -> Any:
    """None unless it is a float or a complex dtype."""
    try:
        return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    except ValueError:
        return None


def _default_rtol(dtype: np.dtype[Any]) -> float:
    if dtype.kind in "iub" or (info := _finfo(dtype)) is None:
        return 0.0
    return _RTOL.get(min(int(info.nmant), 52), 2 * float(info.eps))


def _typical_size(values: Array) -> float:
    """The median magnitude, but for zeros and the largest: a mask's -1e4 must excuse nothing."""
    sizes = np.abs(values[np.isfinite(values)])
    largest = sizes.max(initial=0) if values.size > 1 else 0
    inner = sizes[(sizes > 0) & (sizes < _NEARLY * largest)]
    return float(np.median(inner)) if inner.size else min(float(largest), 1.0)


def _described(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "a mapping" if isinstance(value, dict) else f"{value!r:.60}"


class Judge:
    """Of two snapshots. `names` are those of their functions."""

    def __init__(self, names: tuple[str, str], tolerance: Tolerance) -> None:
        self._names, self._tolerance = names, tolerance

    def _against(self, ours: object, theirs: object) -> str:
        return f"{ours} from {self._names[0]}, and {theirs} from {self._names[1]}"

    def differences(self, ours: object, theirs: object, path: str) -> Iterator[str]:
        if isinstance(ours, dict) and isinstance(theirs, dict):
            for key in ours | theirs:
                if key in ours and key in theirs:
                    yield from self.differences(ours[key], theirs[key], f"{path}[{key!r}]")
                else:
                    yield f"{path}: only {self._names[key in theirs]} has the key {key!r}"
        elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
            if is_flat(ours) and is_flat(theirs) and ours == theirs:
                return
            if set(map(type, ours + theirs)) != {float}:
                for place, pair in enumerate(zip(ours, theirs, strict=True)):
                    yield from self.differences(*pair, f"{path}[{place}]")
            elif problem := self._of_arrays(np.array(ours), np.array(theirs), [_OF_PYTHON]):
                yield f"{path}: {problem}"
        elif problem := self._of_leaves(ours, theirs, path):
            yield f"{path}: {problem}"

    def _of_leaves(self, ours: object, theirs: object, path: str) -> str | None:
        pair = ours, theirs
        if not any(isinstance(value, np.ndarray | list | dict) for value in pair):
            if (is_equal := _equal(ours, theirs)) is None:
                raise TypeError(
                    f"{path} is a {type(ours).__name__}, which cannot be compared; return the "
                    "arrays or numbers in it, or pass check=False"
                )
            if is_equal:
                return None
        if all(isinstance(value, (np.ndarray, *_NUMBERS)) for value in pair):
            dtypes = [value.dtype for value in pair if isinstance(value, np.ndarray)]
            if not dtypes and any(isinstance(value, float | complex) for value in pair):
                dtypes = [_OF_PYTHON]
            return self._of_arrays(np.asarray(ours), np.asarray(theirs), dtypes)
        return self._against(*map(_described, pair))

    def _of_arrays(self, ours: Array, theirs: Array, dtypes: list[np.dtype[Any]]) -> str | None:
        if ours.shape != theirs.shape:
            return f"the shape is {self._against(ours.shape, theirs.shape)}"
        names = [dtype.name for dtype in dtypes]
        if self._tolerance.check_dtype and len(set(names)) > 1:
            return f"the dtype is {self._against(*names)} (check_dtype=False allows that)"
        shape, ours, theirs = ours.shape, ours.ravel(), theirs.ravel()
        if all(x.dtype.kind in "iubfc" or _finfo(x.dtype) for x in (ours, theirs)):
            wrong, limits = self._wrong_numbers(ours, theirs, dtypes)
        else:
            wrong, limits = (ours != theirs).astype(float), ""
        if not wrong.any():
            return None
        worst = int(np.argmax(wrong))
        values = self._against(*(_value_text(x[worst : worst + 1].item()) for x in (ours, theirs)))
        if not shape:
            return f"{values}{limits}"
        place = [int(index) for index in np.unravel_index(worst, shape)]
        counted = f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements differ"
        return f"{counted}; the worst, at {place}, is {values}{limits}"

    def _wrong_numbers(
        self, ours: Array, theirs: Array, dtypes: list[np.dtype[Any]]
    ) -> tuple[Array, str]:
        """How far each element is past the tolerance, or 0, and that tolerance in words."""
        rtol, atol = self._tolerance.rtol, self._tolerance.atol
        if rtol is None:
            rtol = max(map(_default_rtol, dtypes), default=0.0)
        if not rtol and not atol and all(x.dtype.kind in "iub" for x in (ours, theirs)):
            return (ours != theirs).astype(float), ""  # float64 would round large integers
        wide = complex if "c" in (ours.dtype.kind, theirs.dtype.kind) else float
        a, b = ours.astype(wide), theirs.astype(wide)
        if atol is None:
            atol = _ATOL_IN_RTOLS * rtol * _typical_size(b)
        with np.errstate(all="ignore"):
            excess = np.maximum(np.abs(a - b) - atol - rtol * np.abs(b), 0)
        excess[~(np.isfinite(a) & np.isfinite(b))] = np.inf
        excess[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        return excess, f" (rtol={rtol:.2g}, atol={atol:.2g})"


def _equal(ours: object, theirs: object) -> bool | None:
    """None if `==` cannot tell: it compares identities, or gives an answer for each element."""
    if ours is theirs:
        return True
    kinds = type(ours).__mro__[:-1]
    if type(ours) is type(theirs) and all("__eq__" not in vars(kind) for kind in kinds):
        return None
    try:
        return bool(ours == theirs)
    except (TypeError, ValueError, RuntimeError):
        return None


def _value_text(value: object) -> str:
    return f"{value:.9g}" if isinstance(value, float) else repr(value)
