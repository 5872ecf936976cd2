"""The elementwise functions that the op set lacks, against NumPy in float64 and against mpmath."""

import itertools
import math
from functools import cache

import ml_dtypes
import mpmath
import numpy as np
import pytest

import tensorproof as tp
from tensorproof.array_api import elementary
from tensorproof.kernels.dtypes import FLOATS

# The worst error in ulps that float32 and float64 may have. The last seven rest on the device's own
# exp, log, log1p, sin and cos.
ULPS = {
    "acos": 1.5,
    "asin": 2.1,
    "atan": 2.1,
    "atan2": 2.1,
    "hypot": 1.3,
    "acosh": 3,
    "asinh": 2.5,
    "atanh": 2.5,
    "cosh": 3.5,
    "sinh": 3.5,
    "log10": 3,
    "tan": 3.5,
}
ULPS_IN_16_BITS = 0.501
BINARY = ("atan2", "hypot", "copysign", "nextafter")
EXACT = ("copysign", "nextafter", "signbit", "trunc")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def in_numpy(name):
    return getattr(np, f"arc{name[1:]}" if name.startswith("a") else name)


def in_mpmath(name):
    return getattr(mpmath, name)


def run(name, operands, device):
    return getattr(elementary, name)(*(tp.asarray(x, device=device) for x in operands)).numpy()


def landmarks(dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    small = [0, info.smallest_subnormal, info.smallest_normal]
    sizes = np.array([*small, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2.5, info.max, np.inf, np.nan])
    sizes = sizes.astype(dtype.numpy)
    return np.concatenate([sizes, -sizes])


def sample(dtype, count, rng):
    """Every 16-bit float. Of the others, any bits, and more where the formulas change or cancel."""
    if dtype.itemsize == 2:
        return np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    top, signs = math.log(tp.finfo(dtype).max), rng.choice([-1, 1], (3, count))
    parts = [
        np.frombuffer(rng.bytes(count * dtype.itemsize), dtype.numpy),
        rng.uniform(-1, 1, count),
        rng.uniform(-4, 4, count),
        signs[0] * 2 ** rng.uniform(-30, 70, count),
        signs[1] * (1 + signs[2] * tp.finfo(dtype).eps ** rng.random(count)),
        rng.uniform(-top, top, count),
        rng.uniform(top - 0.2, top + 0.8, count),
        rng.integers(1, 10**5, count) * (math.pi / 2),
    ]
    return np.concatenate([part.astype(dtype.numpy) for part in parts])


def operands_of(name, dtype, count):
    rng = np.random.default_rng(0)
    x, marks = sample(dtype, count, rng), landmarks(dtype)
    if name not in BINARY:
        return [np.concatenate([marks, x])]
    alike = (x.astype(np.float64) * rng.uniform(-3, 3, x.size)).astype(dtype.numpy)
    other = np.where(rng.random(x.size) < 0.5, alike, rng.permutation(x))
    pairs = np.meshgrid(marks, marks)
    return [np.concatenate([grid.ravel(), y]) for grid, y in zip(pairs, (x, other), strict=True)]


@cache
def case(name, dtype):
    """Operands, the results rounded to float64, and what that rounding left out."""
    operands = operands_of(name, dtype, 40 if dtype is tp.float64 else 2000)
    wide = [x.astype(np.float64) for x in operands]
    expected = in_numpy(name)(*wide)
    rest = np.zeros_like(expected)
    if dtype is tp.float64:
        # mpmath has no -0, by which atan2 chooses its side.
        is_plain = np.all([np.isfinite(x) & (x != 0) for x in (expected, *wide)], axis=0)
        with mpmath.workprec(100):
            for i in np.flatnonzero(is_plain):
                rest[i] = in_mpmath(name)(*(x[i] for x in wide)) - expected[i]
    return operands, expected, rest


def worst_ulps(got, expected, rest=0):
    """Infinite unless NaN, infinities and the signs of zeros are where they belong."""
    info, rounded = ml_dtypes.finfo(got.dtype), expected.astype(got.dtype).astype(expected.dtype)
    got = got.astype(expected.dtype)
    exponent = np.frexp(np.maximum(np.abs(expected), float(info.smallest_normal)))[1] - 1
    errors = np.abs(np.ldexp(got - expected - rest, info.nmant - exponent))
    is_special = ~np.isfinite(rounded) | ~np.isfinite(got) | (expected == 0)
    errors[is_special] = np.where(got == rounded, 0, np.inf)[is_special]
    errors[np.signbit(got) != np.signbit(expected)] = np.inf
    errors[np.isnan(got) & np.isnan(expected)] = 0
    return float(errors.max())


@pytest.fixture(params=["cpu", "numpy", "mlx-cpu"])
def host(request):
    if request.param == "mlx-cpu":
        pytest.importorskip("mlx.core")
    return request.param


@pytest.mark.parametrize("name", ULPS)
def test_errors_and_special_cases(name, host):
    for dtype in FLOATS:
        operands, expected, rest = case(name, dtype)
        got = run(name, operands, host)
        assert got.dtype == dtype.numpy
        bound = ULPS_IN_16_BITS if dtype.itemsize == 2 else ULPS[name]
        assert worst_ulps(got, expected, rest) <= bound, dtype


@pytest.mark.parametrize("name", ULPS)
def test_errors_under_the_rules_of_metal_which_flushes_subnormals(name):
    pytest.importorskip("mlx.core")
    from mlx_backend.guard import guarded_metal

    operands, expected, _ = case(name, tp.float32)
    is_kept = ~np.any([(x != 0) & (np.abs(x) < 2.0**-126) for x in (expected, *operands)], axis=0)
    with guarded_metal():
        got = run(name, [x[is_kept] for x in operands], "metal")
    assert worst_ulps(got, expected[is_kept]) <= ULPS[name]


@pytest.mark.slow
@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a wider float than float64")
@pytest.mark.parametrize("dtype", [tp.float32, tp.float64], ids=str)
@pytest.mark.parametrize("name", ULPS)
def test_errors_over_two_million_values(name, dtype, host):
    operands = operands_of(name, dtype, 250_000)
    wide = np.longdouble if dtype is tp.float64 else np.float64
    error = worst_ulps(
        run(name, operands, host), in_numpy(name)(*(x.astype(wide) for x in operands))
    )
    print(f"\n{name} in {dtype} on {host}: {error:.2f} ulps")
    assert error <= ULPS[name]


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name, host):
    for dtype in FLOATS:
        operands = operands_of(name, dtype, 100)
        got, expected = run(name, operands, host), in_numpy(name)(*operands)
        if name == "nextafter":  # NumPy's float16 gives the first of two zeros.
            expected = np.where(operands[0] == operands[1], operands[1], expected)
        assert got.dtype == expected.dtype
        has_free_bits = np.isnan(got) & np.isnan(expected) & (name != "copysign")
        word = f"u{got.itemsize}"
        assert np.all((got.view(word) == expected.view(word)) | has_free_bits), dtype


@pytest.mark.parametrize(("dtype", "last"), [(tp.float32, 37), (tp.float64, 307)], ids=str)
def test_log10_is_exact_at_powers_of_ten(dtype, last, host):
    exponents = list(range(-last, last + 2))
    powers = tp.asarray([float(f"1e{n}") for n in exponents], dtype, host)
    assert elementary.log10(powers).tolist() == exponents


def test_hypot_with_zero_is_the_magnitude(host):
    for dtype in (tp.float32, tp.float64):
        x = sample(dtype, 200, np.random.default_rng(0))
        np.testing.assert_array_equal(run("hypot", [x, np.zeros_like(x)], host), np.abs(x))


def test_trunc_keeps_integers():
    assert elementary.trunc(tp.asarray([2**64 - 1], tp.uint64)).tolist() == [2**64 - 1]


def gradients(name, *operands):
    fn = getattr(elementary, name)
    return tp.value_and_grad(lambda xs: tp.sum(fn(*xs) * 0.25))(operands)[1]


INSIDE, SIZES = [0, 1e-30, -0.3, 0.5, 0.9921875], [1e-30, 0.5625, 1, 1.5, 7, 1e30]
DERIVATIVES = {
    "acos": (lambda x: -1 / np.sqrt(1 - x * x), INSIDE),
    "asin": (lambda x: 1 / np.sqrt(1 - x * x), INSIDE),
    "atanh": (lambda x: 1 / (1 - x * x), INSIDE),
    "atan": (lambda x: 1 / (1 + x * x), [0, -2, *SIZES]),
    "asinh": (lambda x: 1 / np.sqrt(1 + x * x), [0, -2, *SIZES]),
    "acosh": (lambda x: 1 / np.sqrt(x * x - 1), [1.0078125, 2, 1e30]),
    "cosh": (np.sinh, [*INSIDE, -1.5, 89]),
    "sinh": (np.cosh, [*INSIDE, -1.5, 89]),
    "tan": (lambda x: 1 / np.cos(x) ** 2, [0, -2, *SIZES]),
    "log10": (lambda x: 1 / (x * math.log(10)), SIZES),
    "trunc": (np.zeros_like, [0, -2.5, *SIZES]),
}
PARTIALS = {
    "atan2": lambda y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "hypot": lambda x, y: (x / np.hypot(x, y), y / np.hypot(x, y)),
    "copysign": lambda x, y: (np.sign(x) * np.copysign(1, y), 0 * x * y),
    "nextafter": lambda x, y: (1 + 0 * x * y, 0 * x * y),
}


def assert_near(got, expected):
    info = tp.finfo(got)
    # The reference for atanh and its like cancels seven bits in float64.
    tolerance = {2: 0.51, 4: 6, 8: 64}[got.dtype.itemsize] * info.eps
    np.testing.assert_allclose(got.numpy().astype(float), expected, tolerance, info.smallest_normal)


@pytest.mark.parametrize("dtype", [tp.bfloat16, tp.float32, tp.float64], ids=str)
def test_gradients(dtype):
    for name, (derivative, points) in DERIVATIVES.items():
        x = tp.asarray(points, dtype)
        assert_near(gradients(name, x)[0], derivative(x.numpy().astype(float)) / 4)
    points = [0, 1e-30, -3e-30, 1, -2, 3e38]
    for name, partials in PARTIALS.items():
        pairs = tp.asarray(list(itertools.product(points, points))[1:], dtype).T
        got = gradients(name, *tp.unstack(pairs))
        for share, expected in zip(got, partials(*pairs.numpy().astype(float)), strict=True):
            assert_near(share, expected / 4)


def test_gradients_are_finite_at_the_origin_and_at_infinity():
    zero, far = tp.zeros(()), tp.asarray(-math.inf)
    for name, operands, expected in [
        ("hypot", (zero, zero), [0, 0]),
        ("atan2", (zero, zero), [0, 0]),
        ("hypot", (far, zero), [-0.25, 0]),
        ("atan2", (far, far), [0, 0]),
        ("atan", (far,), [0]),
        ("asinh", (far,), [0]),
        ("acosh", (-far,), [0]),
    ]:
        got = [share.item() for share in gradients(name, *operands)]
        assert got == pytest.approx(expected, abs=1e-38), name


def test_a_broadcast_operand_gets_the_sum_of_its_gradients():
    column, row = tp.asarray([[3.0], [0.0]]), tp.asarray([4.0, -4.0])
    of_column, of_row = gradients("hypot", column, row)
    assert_near(of_column, [[0.3], [0]])
    assert_near(of_row, [0.45, -0.45])


@pytest.mark.parametrize("name", ULPS)
def test_second_derivatives(name):
    at, others = 1.25 if name == "acosh" else 0.25, [-0.75] * (name in BINARY)
    constants = [tp.asarray(other, tp.float64) for other in others]
    _, second = tp.value_and_grad(lambda x: gradients(name, x, *constants)[0])(
        tp.asarray(at, tp.float64)
    )
    expected = mpmath.diff(lambda x: in_mpmath(name)(x, *others), at, 2) / 4
    assert second.item() == pytest.approx(float(expected), rel=1e-13)


@pytest.mark.parametrize("name", elementary.__all__)
def test_capture_layouts_and_bad_operands(name):
    fn, count = getattr(elementary, name), 2 if name in BINARY else 1
    captured = tp.capture(fn)
    for values in ([[0.1, 0.2]] * 2, [[-0.9, 3e30], [0, 1.5]], [[math.nan, -math.inf], [1, -7]]):
        x = tp.asarray(values)
        operands = [x.T, x[0, ::-1]][:count]
        dense = [tp.contiguous(tp.broadcast_to(operand, (2, 2))) for operand in operands]
        np.testing.assert_array_equal(captured(*operands).numpy(), fn(*dense).numpy())
    for shape in [(), (0, 3)]:
        assert fn(*[tp.ones(shape)] * count).shape == shape
    with pytest.raises(TypeError, match=f"^{name}: needs .*float dtype"):
        fn(*[tp.asarray([True])] * count)
    with pytest.raises(TypeError, match=f"^{name}: `x1?` must be a Tensor"):
        fn(*[1.0] * count)
    if count == 2:
        with pytest.raises(TypeError, match=f"^{name}: dtypes differ"):
            fn(tp.ones(2), tp.ones(2, tp.float16))
        with pytest.raises(ValueError, match=f"^{name}: .*broadcast"):
            fn(tp.ones(2), tp.ones(3))


@pytest.mark.parametrize("name", ULPS)
def test_nothing_on_the_way_to_a_finite_result_trips_checked(name):
    operands, expected, _ = case(name, tp.float32)
    is_finite = np.all([np.abs(x) < 3e38 for x in (expected, *operands)], axis=0)
    with tp.checked():
        assert np.isfinite(run(name, [x[is_finite] for x in operands], "cpu")).all()
