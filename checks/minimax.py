"""Derive the coefficients in `array_api/elementary/series.py`, by the Remez exchange.

    python checks/minimax.py

Each odd function is fitted as `t + t z P(z)` with `z = t^2`, for the least relative error.
"""

from collections.abc import Callable
from itertools import groupby

import mpmath
import numpy as np
from mpmath import mpf

POINTS = 600
# The function, the largest t, and the number of terms in float32 and in float64.
FITS = {
    "ATAN": (mpmath.atan, 0.5625, 6, 13),
    "ASIN": (mpmath.asin, 0.5, 5, 12),
    "SINH": (mpmath.sinh, 1.5, 4, 8),
}


def fit(f: Callable[[mpf], mpf], limit: float, terms: int) -> tuple[list[mpf], mpf]:
    """The coefficients of P from the constant term up, and the worst relative error."""
    grid = [limit * mpmath.sinpi(mpf(i + 1) / (2 * POINTS)) for i in range(POINTS)]
    rows = [[t ** (2 * k + 3) / f(t) for k in range(terms)] for t in grid]
    targets = [1 - t / f(t) for t in grid]
    nodes = [POINTS * (i + 1) // (terms + 1) - 1 for i in range(terms + 1)]
    while True:
        system = [[*rows[i], (-1) ** place] for place, i in enumerate(nodes)]
        *coefficients, _ = mpmath.lu_solve(system, [targets[i] for i in nodes])
        errors = [mpmath.fdot(row, coefficients) - y for row, y in zip(rows, targets, strict=True)]
        runs = groupby(enumerate(errors), key=lambda entry: entry[1] > 0)
        peaks = [max(run, key=lambda entry: abs(entry[1]))[0] for _, run in runs]
        if peaks == nodes:
            return coefficients, max(map(abs, errors))
        nodes = peaks


def main() -> None:
    mpmath.mp.dps = 60
    for name, (f, limit, *counts) in FITS.items():
        for kind, terms in zip((np.float32, np.float64), counts, strict=True):
            coefficients, error = fit(f, limit, terms)
            print(f"{name} in {kind.__name__}, within 2^{float(mpmath.log(error, 2)):.1f}:")
            print(f"    ({', '.join(str(kind(float(c))) for c in coefficients)})")


if __name__ == "__main__":
    main()
