"""Minimax polynomials for odd functions near 0. `checks/minimax.py` derives the coefficients."""

from typing import NamedTuple

from tensorproof.kernels import Tensor, float64


class OddSeries(NamedTuple):
    """`f(t) = t + t z P(z)` for `z = t^2` and `abs(t) <= limit`, within 1/7 of a rounding."""

    limit: float
    single: tuple[float, ...]
    double: tuple[float, ...]

    def tail(self, t: Tensor, z: Tensor) -> Tensor:
        """`t z P(z)`. It is small beside `t`, so its own roundings hardly reach the sum."""
        *others, last = self.double if t.dtype is float64 else self.single
        total = z * last
        for coefficient in reversed(others):
            total = (total + coefficient) * z
        return t * total


ATAN = OddSeries(
    0.5625,
    (-0.3333331, 0.19998606, -0.14256026, 0.10814899, -0.07537146, 0.03285333),
    (
        -0.3333333333333302,
        0.19999999999921445,
        -0.1428571427874587,
        0.11111110798987671,
        -0.09090900817029494,
        0.0769216610899861,
        -0.06665019475711716,
        0.058689122844182325,
        -0.05184921204859558,
        0.04435049051273211,
        -0.03370411990165396,
        0.019249657221737045,
        -0.00584600893066797,
    ),
)
ASIN = OddSeries(
    0.5,
    (0.16666752, 0.074952975, 0.04547037, 0.024179531, 0.04216629),
    (
        0.16666666666665408,
        0.07500000000337002,
        0.04464285682833424,
        0.0303819591368552,
        0.022371758051076305,
        0.017359704771631068,
        0.013885235293462509,
        0.012169213017353369,
        0.006527969016458373,
        0.019528282324608962,
        -0.01622427930943945,
        0.031912287766415505,
    ),
)
SINH = OddSeries(
    1.5,
    (0.16666663, 0.008333521, 0.000198155, 2.8939855e-06),
    (
        0.16666666666666666,
        0.008333333333333394,
        0.00019841269841239546,
        2.7557319231341323e-06,
        2.5052107400896203e-08,
        1.6059120404268915e-10,
        7.64371977137454e-13,
        2.8944131332767565e-15,
    ),
)
