"""Derive polynomials' coefficients by the Remez exchange, for the least relative error.

    python checks/minimax.py

They are those of `array_api/elementary/series.py` and of `native/simd/float64_functions.h`.
"""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple, TypeAlias

import mpmath
import numpy as np
from mpmath import mpf

POINTS = 600
Function: TypeAlias = Callable[[mpf], mpf]


class Form(NamedTuple):
    """`f(t)` as `lead(t) + factor(t) * P(variable(t))`, on a grid of t."""

    f: Function
    lead: Function
    factor: Function
    variable: Function
    grid: list[mpf]


def up_to(limit: float) -> list[mpf]:
    return [limit * mpmath.sinpi(mpf(i + 1) / (2 * POINTS)) for i in range(POINTS)]


def between(low: float, high: float) -> list[mpf]:
    shares = (mpmath.sinpi(mpf(i) / (2 * POINTS - 2)) ** 2 for i in range(POINTS))
    return [low + (high - low) * share for share in shares]


def odd(f: Function, limit: float, slope: int = 1) -> Form:
    """`slope t + t z P(z)`, with `z = t^2`."""
    return Form(f, lambda t: slope * t, lambda t: t**3, lambda t: t * t, up_to(limit))


def tail_ratio(u: mpf) -> mpf:
    """`(a + 5) exp(a^2 / 2)` times the normal distribution's tail, at `u = (a - 5) / (a + 5)`."""
    a = 5 * (1 + u) / (1 - u)
    return (a + 5) * mpmath.exp(a * a / 2) * mpmath.ncdf(-a)


def forms() -> dict[str, tuple[Form, int | None, int]]:
    """Each with its number of terms in float32, if it is used there, and in float64."""

    def same(t: mpf) -> mpf:
        return t

    def square(t: mpf) -> mpf:
        return t * t

    def log_of_ratio(s: mpf) -> mpf:
        return 2 * mpmath.atanh(s)

    def log_to_cube(s: mpf) -> mpf:
        return 2 * s + 2 * s**3 / 3

    expm1 = Form(mpmath.expm1, same, square, same, between(-0.347, 0.347))
    long_log = Form(log_of_ratio, log_to_cube, lambda s: s**5, square, up_to(0.1716))
    cos = Form(mpmath.cos, lambda t: 1 - t * t / 2, lambda t: t**4, square, up_to(0.786))
    erf = Form(mpmath.erf, same, same, square, up_to(1))
    tail = Form(tail_ratio, lambda u: mpf(0), lambda u: mpf(1), same, between(-1, 0.78))
    return {
        "ATAN": (odd(mpmath.atan, 0.5625), 6, 13),
        "ASIN": (odd(mpmath.asin, 0.5), 5, 12),
        "SINH": (odd(mpmath.sinh, 1.5), 4, 8),
        "expm1": (expm1, None, 11),
        "log": (odd(log_of_ratio, 0.1716, slope=2), None, 7),
        "log, for powers": (long_log, None, 8),
        "sin": (odd(mpmath.sin, 0.786), None, 6),
        "cos": (cos, None, 6),
        "erf": (erf, None, 12),
        "tail_ratio": (tail, None, 22),
    }


def fit(form: Form, terms: int) -> tuple[list[mpf], mpf]:
    """The coefficients of P from the constant term up, and the worst relative error."""
    f, lead, factor, variable, grid = form
    values = [(t, f(t)) for t in grid]
    rows = [[factor(t) * variable(t) ** k / abs(y) for k in range(terms)] for t, y in values]
    targets = [(y - lead(t)) / abs(y) for t, y in values]
    nodes = [POINTS * (i + 1) // (terms + 1) - 1 for i in range(terms + 1)]
    while True:
        system = [[*rows[i], (-1) ** place] for place, i in enumerate(nodes)]
        *coefficients, _ = mpmath.lu_solve(system, [targets[i] for i in nodes])
        errors = [mpmath.fdot(row, coefficients) - y for row, y in zip(rows, targets, strict=True)]
        runs = groupby(enumerate(errors), key=lambda entry: entry[1] > 0)
        peaks = [max(run, key=lambda entry: abs(entry[1]))[0] for _, run in runs]
        while len(peaks) > len(nodes):
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if peaks == nodes:
            return coefficients, max(map(abs, errors))
        nodes = peaks


def main() -> None:
    mpmath.mp.dps = 60
    for name, (form, *counts) in forms().items():
        for kind, terms in zip((np.float32, np.float64), counts, strict=True):
            if terms is None:
                continue
            coefficients, error = fit(form, terms)
            print(f"{name} in {kind.__name__}, within 2^{float(mpmath.log(error, 2)):.1f}:")
            print(f"    ({', '.join(str(kind(float(c))) for c in coefficients)})")


if __name__ == "__main__":
    main()
