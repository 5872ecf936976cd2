"""Searching, distinct elements, repeating and running products, against NumPy and fractions."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.array_api import algorithms
from tensorproof.kernels.devices import working_devices
from tensorproof.kernels.dtypes import ALL, FLOATS, INTEGERS, integer_range, total_dtype

SHAPES = [(), (0,), (1,), (2,), (7,), (64,), (301,), (3, 0, 2), (5, 4), (2, 3, 9)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw(rng, dtype, shape):
    """Few enough values to repeat, with the dtype's extremes, and rarely or mostly zero."""
    if dtype.is_float:
        tiny = tp.finfo(dtype).smallest_normal
        pool = [-0.0, 1, -1, 2.5, tiny, -tiny, tp.finfo(dtype).max, np.inf, -np.inf]
        pool += [np.nan, -np.nan]
    else:
        values = integer_range(dtype)
        pool = [1, values[0], values[-1], values[-2], values[-1] // 2]
    x = rng.choice(np.array(pool, dtype.numpy), shape)
    return np.where(rng.random(shape) < rng.choice([0.1, 0.97]), np.zeros_like(x), x)


def sortable(x):
    """NumPy does not sort the NaNs of bfloat16."""
    return x.astype(np.float32) if x.dtype == tp.bfloat16.numpy else x


def on(device, x):
    """As a view with reversed strides."""
    return tp.flip(tp.asarray(np.flip(x), device=device)) if x.ndim else tp.asarray(x, None, device)


@pytest.fixture(params=[name for name in working_devices() if not name.startswith("cpu:")])
def device(request):
    """Without the other instruction sets, whose kernels the matrix judges."""
    return request.param


@pytest.fixture
def cases():
    """Each dtype with three shapes, and each shape with several dtypes."""
    rng, shapes = np.random.default_rng(0), itertools.cycle(SHAPES)
    return rng, [(dtype, draw(rng, dtype, next(shapes))) for dtype in ALL for _ in range(3)]


def assert_same(got, expected, dtype=tp.int64):
    assert (got.dtype, got.shape) == (dtype, np.shape(expected))
    np.testing.assert_array_equal(sortable(got.numpy()), sortable(np.asarray(expected)))


def test_nonzero_and_its_count(cases, device):
    for _, x in cases[1]:
        tensor = on(device, x)
        assert_same(algorithms.count_nonzero(tensor), np.count_nonzero(x != 0))
        if x.ndim:
            for got, expected in zip(algorithms.nonzero(tensor), np.nonzero(x != 0), strict=True):
                assert_same(got, expected)
            counts = algorithms.count_nonzero(tensor, axis=-1, keepdims=True)
            assert_same(counts, np.count_nonzero(x != 0, axis=-1, keepdims=True))


def test_unique(cases, device):
    for dtype, x in cases[1]:
        _, indices, inverse, counts = np.unique(
            sortable(x).ravel(), True, True, True, equal_nan=False
        )
        got = algorithms.unique_all(on(device, x))
        assert got.values.dtype is dtype
        assert got.values.numpy().tobytes() == x.ravel()[indices].tobytes()
        assert_same(got.indices, indices)
        assert_same(got.inverse_indices, inverse.reshape(x.shape))
        assert_same(got.counts, counts)


def test_the_shorter_forms_of_unique():
    x = tp.asarray([[3, 1], [3, 3]])
    assert algorithms.unique_values(x).tolist() == [1, 3]
    assert [part.tolist() for part in algorithms.unique_counts(x)] == [[1, 3], [1, 3]]
    assert [part.tolist() for part in algorithms.unique_inverse(x)] == [[1, 3], [[1, 0], [1, 1]]]


def test_searchsorted_and_isin(cases, device):
    rng, arrays = cases
    for dtype, x in arrays:
        values = draw(rng, dtype, SHAPES[rng.integers(len(SHAPES))])
        flat, sought = x.ravel(), on(device, values)
        order = np.argsort(sortable(flat))
        for side, sorter in zip(("left", "right"), rng.permutation([False, True]), strict=True):
            table = on(device, flat if sorter else flat[order])
            indices = on(device, order.astype(np.uint16)) if sorter else None
            got = algorithms.searchsorted(table, sought, side=side, sorter=indices)
            assert_same(got, np.searchsorted(sortable(flat)[order], sortable(values), side))
        invert = bool(rng.integers(2))
        found = algorithms.isin(sought, on(device, x), invert=invert)
        assert_same(found, (values[..., None] == flat).any(-1) != invert, tp.bool)


def test_searchsorted_finds_every_place_in_tables_of_every_length():
    for length in range(18):
        table, values = tp.arange(length), tp.arange(-1, length + 1)
        assert algorithms.searchsorted(table, values).tolist() == [0, *range(length + 1)]


def test_nan_is_sought_after_infinity():
    table, values = tp.asarray([0, np.inf, np.nan, np.nan]), tp.asarray([np.nan, np.inf, -0.0])
    assert algorithms.searchsorted(table, values).tolist() == [2, 1, 0]
    assert algorithms.searchsorted(table, values, side="right").tolist() == [4, 2, 1]


def test_repeat(cases, device):
    rng, arrays = cases
    for (dtype, x), kind in zip(arrays, itertools.cycle(INTEGERS)):
        axis = [None, *range(-x.ndim, 0)][rng.integers(x.ndim + 1)]
        length = x.size if axis is None else x.shape[axis]
        shape = [(), (1,), (length,), (length,), (length,)][rng.integers(5)]
        counts = np.asarray(rng.integers(0, 4, shape) * (rng.random(shape) < rng.choice([0.05, 1])))
        got = algorithms.repeat(on(device, x), on(device, counts.astype(kind.numpy)), axis=axis)
        assert_same(got, np.repeat(x, counts, axis), dtype)


def test_cumprod(cases, device):
    rng, arrays = cases
    for dtype, x in arrays:
        if x.ndim:
            axis, total = int(rng.integers(x.ndim)), total_dtype(dtype)
            if dtype.is_float:
                x = np.where(np.isfinite(x), rng.choice([-2, -0.5, 0.5, 2], x.shape), x)
            else:
                x = x | (rng.random(x.shape) < 0.98)
            x = x.astype(dtype.numpy)
            expected = np.cumprod(x.astype(float) if dtype.is_float else x, axis)
            assert_same(
                algorithms.cumprod(on(device, x), axis), expected.astype(total.numpy), total
            )


def test_cumprod_of_zeros_and_infinities():
    got = algorithms.cumprod(tp.asarray([[-2, 0, -3, np.inf, 1], [-2, np.inf, -1, 0, 1]]))
    assert str(got.tolist()) == "[[-2.0, -0.0, 0.0, nan, nan], [-2.0, -inf, inf, nan, nan]]"


def running_products(factors):
    return list(itertools.accumulate(map(Fraction, factors), operator.mul))


def assert_rounds_to(got, exact, roundings):
    info = tp.finfo(got)
    expected = [float(y) if abs(y) <= info.max else math.inf * (1 if y > 0 else -1) for y in exact]
    tolerance = info.eps / 2 * (1.01 if got.dtype.itemsize == 2 else roundings)
    floor = info.smallest_normal * info.eps
    np.testing.assert_allclose(got.numpy().astype(float), expected, tolerance, floor)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cumprod_rounds_once_to_16_bits_and_leaves_no_range_on_the_way(dtype):
    large = tp.finfo(dtype).max / 3
    swings = [1 / large, large, large, 1 / large, large, large, *[1 / large] * 6, *[large] * 4]
    drift = np.random.default_rng(0).uniform(0.99, 1.01, 100).tolist()
    x = tp.asarray(swings + drift, dtype)
    assert_rounds_to(algorithms.cumprod(x), running_products(x.tolist()), x.size)


@pytest.mark.parametrize(
    ("factors", "weights"),
    [
        ([3], [2]),
        ([1.5, -2, 0.25, 3, 7], [1, 2, 3, 4, 5]),
        ([2, 0, 3, 0, 5, 6], [1, 1, 1, 1, 1, 1]),
        ([1e-30, 1e-30, 1e30], [0, 1, 0]),
        ([1e30, 1e30, 1e-30, 1e-30], [0, 1, 0, 1]),
        ([0, 1e30, 1e30, 1e30, 1e-30, 1e-30], [1, 0, 0, 0, 0, 1]),
    ],
)
def test_the_gradient_of_cumprod(factors, weights):
    x = tp.asarray(factors, tp.float32)
    (got,) = tp.vjp(algorithms.cumprod, x)[1](tp.asarray(weights, tp.float32))
    exact = []
    for i in range(x.size):
        others = running_products([*x.tolist()[:i], 1, *x.tolist()[i + 1 :]])
        exact.append(sum(map(operator.mul, weights[i:], others[i:])))
    assert_rounds_to(got, exact, 2 * x.size)


def gradient(fn, x):
    return tp.value_and_grad(lambda x: tp.sum(fn(x)))(x)[1]


def test_second_derivatives_of_cumprod_at_a_zero():
    # The sum is a + ab + abc, whose derivative by a is 1 + b + bc.
    x = tp.asarray([2.0, 0.0, 40.0])
    assert gradient(lambda x: gradient(algorithms.cumprod, x)[0], x).tolist() == [0, 41, 0]
    assert gradient(algorithms.cumprod, tp.zeros((2, 0))).shape == (2, 0)


def test_gradients_reach_what_was_selected():
    x = tp.asarray([5.0, 1.0, 5.0])
    assert gradient(algorithms.unique_values, x).tolist() == [1, 1, 0]
    assert gradient(lambda x: algorithms.repeat(x, tp.asarray([2, 0, 3])), x).tolist() == [2, 0, 3]
    assert gradient(lambda x: x[algorithms.nonzero(x - 1)[0]], x).tolist() == [1, 0, 1]
    assert gradient(lambda x: x[algorithms.searchsorted(x[1:], x)], x).tolist() == [1, 2, 0]


def test_functions_of_a_fixed_shape_can_be_captured():
    def work(x, y):
        places, found = algorithms.searchsorted(tp.sort(x), y), algorithms.isin(x, y)
        return places, found, algorithms.count_nonzero(x), algorithms.cumprod(x)

    captured, rng = tp.capture(work), np.random.default_rng(0)
    for _ in range(3):
        x, y = tp.unstack(tp.asarray(rng.integers(0, 5, (2, 6)), tp.float32))
        assert [a.tolist() for a in captured(x, y)] == [a.tolist() for a in work(x, y)]


@pytest.mark.parametrize("name", ["nonzero", "repeat", "unique_values", "unique_all"])
def test_the_others_say_why_they_cannot(name):
    operands = [tp.arange(3)] * (2 if name == "repeat" else 1)
    fn, message = getattr(algorithms, name), f"^{name}: the shape of the result depends on the val"
    with pytest.raises(RuntimeError, match=message):
        tp.capture(fn)(*operands)
    with pytest.raises(RuntimeError, match=message):
        tp.explain(fn, *operands)


def test_bad_arguments():
    x, square = tp.arange(3), tp.zeros((2, 2), tp.int64)
    for name, args, options, kind, message in [
        ("nonzero", [x[0]], {}, ValueError, "at least one axis"),
        ("count_nonzero", [x], {"axis": 1}, ValueError, "axis 1 is out of range"),
        ("unique_all", [[1]], {}, TypeError, "must be a Tensor"),
        ("isin", [x, tp.zeros(1)], {}, TypeError, "dtypes differ"),
        ("isin", [x, x.to("numpy")], {}, ValueError, "devices differ"),
        ("searchsorted", [square, x], {}, ValueError, "one axis"),
        ("searchsorted", [x, x], {"side": "up"}, ValueError, "`side` must be"),
        ("searchsorted", [x, x], {"sorter": x[1:]}, ValueError, "`sorter` must have the shape"),
        ("searchsorted", [x, x], {"sorter": x + 1}, IndexError, "`sorter`.*3"),
        ("repeat", [x, x - 1], {}, ValueError, "cannot be negative"),
        ("repeat", [x, x[1:]], {}, ValueError, "must broadcast"),
        ("repeat", [x, tp.ones(3)], {}, TypeError, "integer dtype"),
        ("repeat", [x, tp.asarray([2**63 - 1, 2**63 - 1, 4])], {}, ValueError, "add up to less"),
        ("repeat", [x, tp.asarray([2, 2**64 - 1, 0], tp.uint64)], {}, ValueError, "add up to less"),
        ("repeat", [x, x * 2**45], {}, MemoryError, "no room"),
    ]:
        with pytest.raises(kind, match=f"^{name}: .*{message}"):
            getattr(algorithms, name)(*args, **options)


@pytest.mark.slow
def test_millions_of_elements(device):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 10**6, (2, 3_000_001))
    a, b = tp.asarray(x, device=device), tp.asarray(y, device=device)
    for got, expected in zip(algorithms.unique_all(a), np.unique(x, True, True, True), strict=True):
        assert_same(got, expected)
    for limit in (100, 500_000):
        assert_same(algorithms.nonzero(a < limit)[0], np.flatnonzero(x < limit))
    assert_same(algorithms.searchsorted(tp.sort(a), b), np.searchsorted(np.sort(x), y))
    assert_same(algorithms.isin(a, b), np.isin(x, y), tp.bool)
    assert_same(algorithms.repeat(a, b % 3), np.repeat(x, y % 3))
    assert_same(algorithms.cumprod(a | 1), np.cumprod(x | 1))
    factors = np.exp(rng.normal(0, 0.01, x.size)).astype(np.float32)
    products = algorithms.cumprod(tp.asarray(factors, device=device)).numpy()
    np.testing.assert_allclose(products, np.cumprod(factors, dtype=float), 4 * x.size**0.5 * 2**-24)
