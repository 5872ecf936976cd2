"""The references, against arithmetic that shares nothing with them."""

import math
from fractions import Fraction
from itertools import accumulate, product

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import GROWTH, Bounded
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.contracts.common.data import any_bits, extremes, stored
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    INTEGERS,
    NUMPY,
    convert,
    limits,
    round_to,
)
from tensorproof.conformance.contracts.common.layouts import LAYOUTS, apply_step, lay_out
from tensorproof.conformance.contracts.random import threefry
from tensorproof.conformance.matrix.judge import Trial

mp = mpmath.mp.clone()
mp.dps = 60
seeded = settings(derandomize=True, database=None, deadline=None)


def reference(op, *args, **options):
    with np.errstate(all="ignore"):
        return CONTRACTS[op].reference(*args, **options)


def precise(array):
    return np.frompyfunc(mp.mpf, 1, 1)(array)


def assert_within_its_share(expected, truth):
    """A float64 bound is doubled to allow for the reference, which must keep to its half."""
    bound = expected.measure(expected.value, GROWTH["any"], False).bound
    error = np.abs(precise(expected.value) - np.asarray(truth, object))
    assert np.all(error <= bound / 2 + FORMATS["float64"].smallest)


def nearest(value, dtype):
    """A rational number rounded to nearest even, by the definition."""
    form = FORMATS[dtype]
    exponent = 1 - form.max_exponent
    if value:
        guess = value.numerator.bit_length() - value.denominator.bit_length()
        exponent = max(exponent, guess - (abs(value) < Fraction(2) ** guess))
    step = Fraction(2) ** (exponent + 1 - form.precision)
    rounded = round(value / step) * step
    return float(rounded) if abs(rounded) <= form.largest else math.copysign(math.inf, value)


@pytest.mark.parametrize("dtype", FLOATS)
@seeded
@given(st.floats(allow_nan=False, allow_infinity=False) | st.floats(-7e4, 7e4))
def test_rounding_matches_fractions(dtype, value):
    assert float(round_to(value, dtype)) == nearest(Fraction(value), dtype)


@pytest.mark.parametrize(
    ("source", "target"), [*product(("float64", "float32", "int32", "int64", "uint64"), FLOATS)]
)
def test_casts_match_fractions_on_the_matrixs_own_traps(source, target):
    checked = 0
    for check, name in (("values", "near-ties"), ("overflow", "limits")):
        cell = Cell("cast", source, check, to_dtype=target)
        for case in (case for case in CONTRACTS["cast"].cases(cell) if case.name == name):
            x = Trial(cell, case).arguments.args[0].values
            x = x[np.isfinite(x)]
            wanted = [nearest(Fraction(value), target) for value in x.tolist()]
            assert convert(x, target).astype(np.float64).tolist() == wanted
            checked += x.size
    assert checked


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_become_integers_toward_zero_and_saturating(dtype):
    least, greatest = limits(dtype)
    x = np.array([np.nan, np.inf, -np.inf, 1e30, 2.9, -0.9, -2.9])

    assert convert(x, dtype).tolist() == [0, greatest, least, greatest, 2, 0, max(least, -2)]


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def tanh_gelu(x):
    return x * logistic(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


@pytest.mark.parametrize(
    ("op", "options", "truth"),
    [
        ("exp", {}, mp.exp),
        ("log", {}, mp.log),
        ("log1p", {}, mp.log1p),
        ("sqrt", {}, mp.sqrt),
        ("rsqrt", {}, lambda x: 1 / mp.sqrt(x)),
        ("sin", {}, mp.sin),
        ("cos", {}, mp.cos),
        ("tanh", {}, mp.tanh),
        ("erf", {}, mp.erf),
        ("sigmoid", {}, logistic),
        ("silu", {}, lambda x: x * logistic(x)),
        ("gelu", {}, lambda x: x * mp.ncdf(x)),
        ("gelu", {"approximate": True}, tanh_gelu),
    ],
)
def test_functions_match_mpmath(op, options, truth):
    x = 10 ** np.random.default_rng(0).uniform(-8, 2, 200)
    if op not in ("log", "log1p", "sqrt", "rsqrt"):
        x[::2] *= -1

    assert_within_its_share(reference(op, x, **options), [truth(mp.mpf(value)) for value in x])


def softmax(row):
    terms = [mp.exp(value) for value in row]
    return np.array(terms, object) / mp.fsum(terms)


def variance(row):
    return mp.fsum((row - mp.fsum(row) / len(row)) ** 2) / len(row)


@pytest.mark.parametrize(
    ("op", "truth"),
    [
        ("sum", mp.fsum),
        ("prod", mp.fprod),
        ("mean", lambda row: mp.fsum(row) / len(row)),
        ("var", variance),
        ("cumsum", lambda row: list(accumulate(row))),
        ("logsumexp", lambda row: mp.log(mp.fsum(map(mp.exp, row)))),
        ("softmax", softmax),
        ("log_softmax", lambda row: [mp.log(weight) for weight in softmax(row)]),
        ("rms_norm", lambda row: row / mp.sqrt(mp.fsum(row**2) / len(row) + 1e-5)),
        ("layer_norm", lambda row: (row - mp.fsum(row) / len(row)) / mp.sqrt(variance(row) + 1e-5)),
    ],
)
def test_row_ops_match_mpmath(op, truth):
    row = np.random.default_rng(1).normal(1, 3, 67)

    assert_within_its_share(reference(op, row), truth(precise(row)))


def test_matmul_rope_and_cross_entropy_match_mpmath():
    rng = np.random.default_rng(2)
    a, b, angles = rng.normal(size=(3, 8)), rng.normal(size=(8, 5)), rng.normal(size=4)
    cos, sin = np.cos(angles), np.sin(angles)
    turned = (precise(a[0, ::2]) + mp.j * precise(a[0, 1::2])) * (
        precise(cos) + mp.j * precise(sin)
    )
    loss = -(mp.log(softmax(precise(a[0]))[5]) + mp.log(softmax(precise(a[2]))[0])) / 2

    assert_within_its_share(reference("matmul", a, b), precise(a) @ precise(b))
    assert_within_its_share(
        reference("rope", a[0], cos, sin, interleaved=True),
        [part for z in turned for part in (z.real, z.imag)],
    )
    assert_within_its_share(reference("cross_entropy", a, np.array([5, -100, 0])), loss)


def test_attention_matches_a_loop_in_mpmath():
    rng = np.random.default_rng(3)
    q, k, v = (rng.normal(size=shape) for shape in ((2, 4, 3, 4), (2, 2, 6, 4), (2, 2, 6, 5)))
    mask, lengths = rng.normal(size=(3, 6)), np.array([5, 2])
    truth = np.zeros((2, 4, 3, 5), object)
    for b, h, i in np.ndindex(2, 4, 3):
        if (seen := i + lengths[b] - 3 + 1) > 0:
            scores = precise(k[b, h // 2, :seen]) @ precise(q[b, h, i]) / 2 + mask[i, :seen]
            truth[b, h, i] = softmax(scores) @ precise(v[b, h // 2, :seen])

    expected = reference("attention", q, k, v, causal=True, mask=mask, key_length=lengths)

    assert_within_its_share(expected, truth)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_modular_references_match_python_integers(dtype):
    def wrapped(value, dtype):
        least, greatest = limits(dtype)
        return (value - least) % (greatest - least + 1) + least

    x = any_bits(np.random.default_rng(4), (19,), dtype) | NUMPY[dtype].type(1)
    terms, widened = x.tolist(), "uint64" if dtype.startswith("u") else "int64"
    scattered = reference("index_add", x[:1], np.zeros(19, np.int8), x)

    assert reference("sum", x).value.item() == wrapped(sum(terms), widened)
    assert reference("prod", x).value.item() == wrapped(math.prod(terms), widened)
    assert reference("cumsum", x).value.tolist() == [wrapped(n, widened) for n in accumulate(terms)]
    assert reference("matmul", x, x).value.item() == wrapped(sum(n * n for n in terms), widened)
    assert scattered.value.item() == wrapped(terms[0] + sum(terms), dtype)


@pytest.mark.parametrize("descending", [False, True])
@seeded
@given(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5])))
def test_order_matches_pythons_stable_sort(descending, values):
    def rank(position):
        return (1, 0) if math.isnan(values[position]) else (0, values[position])

    expected = reference("argsort", np.array(values, np.float32), descending=descending)

    assert expected.value.tolist() == sorted(range(len(values)), key=rank, reverse=descending)


@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [
        ((0, 0), 0, (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 2**64 - 1, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), 0x243F6A88_85A308D3, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_random123s_known_answers(key, counter, answer):
    a, b = threefry(np.array(key, np.uint32), np.array([counter], np.uint64))

    assert (a.item(), b.item()) == answer


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_extremes_are_finite_and_reach_the_end_of_the_range(dtype):
    largest = stored(max(extremes(dtype)), dtype)

    assert np.isfinite(largest)
    with np.errstate(over="ignore"):
        assert np.isinf(np.nextafter(largest, stored(np.inf, dtype)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 6), (2, 3, 2, 5, 3)])
def test_a_layout_rebuilds_its_operand_and_poisons_the_gaps(layout, shape):
    operand = lay_out(shape, "float32", layout, np.random.default_rng(5).standard_normal)
    rebuilt = operand.base.copy()
    for step in operand.steps:
        rebuilt = apply_step(rebuilt, step)

    assert operand.base.flags.c_contiguous
    assert rebuilt.shape == shape
    assert np.array_equal(rebuilt, operand.values)
    assert np.count_nonzero(~np.isnan(operand.base)) == np.unique(operand.values).size


@pytest.mark.parametrize(
    ("got", "wanted", "error", "passes"),
    [
        (1.0, 1.0004, 0.0, True),
        (1.0, 1.0006, 0.0, False),
        (1.0, 1.0006, 0.0002, True),
        (np.nan, 1.0, np.inf, False),
        (1.0, 1.0, np.nan, True),
        (2.0, 1.0, np.nan, False),
        (1.0, np.nan, 0.0, False),
        (np.nan, np.nan, 0.0, True),
        (np.inf, 65520.0, 0.0, True),
        (np.inf, 65519.0, 0.0, False),
        (np.inf, 65519.0, 1.0, True),
        (-np.inf, 65520.0, 0.0, False),
        (65504.0, np.inf, np.inf, False),
        (0.0, 2.0**-25, 0.0, True),
        (0.0, 2.0**-22, 0.0, False),
    ],
)
def test_the_bound_at_its_edges_in_float16(got, wanted, error, passes):
    expected = Bounded(np.array(wanted), "float16", lambda c: error)
    with np.errstate(all="ignore"):
        ratio = expected.measure(np.array(got, np.float16), GROWTH["any"], False).ratio

    assert (ratio <= 1) == passes
    assert not np.isnan(ratio)
