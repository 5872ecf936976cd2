"""The native float64 functions are nearer the truth than their contracts ask."""

import mpmath
import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels.devices import working_devices

pytestmark = pytest.mark.parametrize("cpu", [d for d in working_devices() if d.startswith("cpu")])


def arguments(low, high):
    rng = np.random.default_rng(0)
    spread = rng.choice((-1, 1), 300) * 2.0 ** rng.uniform(-1074, 1023, 300)
    near = [rng.uniform(-n, n, 150) for n in (1.5, 40, 750, 2e6)]
    right_angles = rng.integers(1, 600_000, 100) * (np.pi / 2)
    x = np.concatenate([spread, *near, 1 + spread[:100], right_angles])
    return x[(low < x) & (x < high)]


@pytest.mark.parametrize(
    ("op", "low", "high", "most_ulps"),
    [
        ("exp", -800, 709.78, 1.5),
        ("expm1", -800, 709.78, 2.5),
        ("log", 0, np.inf, 1.5),
        ("log2", 0, np.inf, 2),
        ("log1p", -1, np.inf, 2),
        ("tanh", -800, 800, 3),
        ("erf", -30, 30, 2),
        ("sin", -np.inf, np.inf, 1.5),
        ("cos", -np.inf, np.inf, 1.5),
    ],
)
def test_the_error_is_a_few_ulps_whatever_the_argument(cpu, op, low, high, most_ulps):
    x = arguments(low, high)
    exact = (lambda v: mpmath.log(v, 2)) if op == "log2" else getattr(mpmath, op)
    got = getattr(tp, op)(tp.asarray(x, device=cpu)).tolist()
    with mpmath.workprec(100):
        errors = [abs(y - exact(v)) / np.spacing(abs(y)) for v, y in zip(x, got, strict=True)]
    assert max(errors) <= most_ulps


def test_a_power_that_float64_can_hold_is_exact(cpu):
    pairs = [(a, b) for a in range(-40, 41) for b in range(34) if abs(a) ** b < 2**53]
    cases = [(a, b, a**b) for a, b in pairs] + [(a**4, 0.75, a**3) for a in range(1, 999)]
    cases += [(-2, n, (-2.0) ** n) for n in range(-1074, 1024)]
    a, b, wanted = np.array(cases, np.float64).T
    assert (tp.asarray(a, device=cpu) ** tp.asarray(b, device=cpu)).tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("exponent", [2, 3, 0.5, 1.7])
def test_one_exponent_gives_the_bits_that_it_does_among_others(cpu, dtype, exponent):
    values = [*np.linspace(-9, 9, 296), -0.0, 0.0, np.inf, -np.inf]
    x = tp.asarray(np.repeat(values, 2), dtype, cpu)
    mixed = x ** tp.asarray([exponent, 4.5] * len(values), dtype, cpu)
    alone, among = (y[::2].astype("float64").numpy() for y in (x**exponent, mixed))
    np.testing.assert_array_equal(alone, among)
    assert alone[-4:].tolist() == [0, 0, np.inf, -np.inf if exponent == 3 else np.inf]
    assert np.signbit(alone[-4]) == (exponent == 3)
