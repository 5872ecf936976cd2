"""Finite inputs never give a finite wrong result, whatever leaves the range on the way."""

import math
import sys
from dataclasses import replace

import mpmath
import numpy as np
import pytest
from conformance.subjects import ArrayKernel, judge

import tensorproof as tp
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import Bounded
from tensorproof.conformance.contracts.common.cases import Cell, Input
from tensorproof.conformance.contracts.common.data import stored
from tensorproof.conformance.contracts.common.dtypes import FLOATS, FORMATS, wide
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.kernels.devices import why_unusable, working_devices

mp = mpmath.mp.clone()
mp.dps = 40
NORMS = ["rms_norm", "layer_norm", "rms_norm_backward", "layer_norm_backward"]
FUSED = [*(name for name in working_devices() if name.startswith("cpu")), "cuda-host"]
dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
fused = pytest.mark.parametrize("device", FUSED, indirect=True)


@pytest.fixture(params=[*working_devices(), "cuda-host", "guarded-metal"])
def device(request):
    if request.param == "cuda-host":
        if sys.platform != "linux":
            pytest.skip("the host run needs Linux")
        import cuda_host

        yield cuda_host.device()
    elif request.param == "guarded-metal":
        if reason := why_unusable("mlx-cpu"):
            pytest.skip(reason)
        from mlx_backend.guard import guarded_metal

        with guarded_metal():
            yield "metal"
    else:
        yield request.param


def end_of(dtype):
    """A number near the largest, of which every power in these tests is exact."""
    return 2.0 ** (FORMATS[dtype].max_exponent - 7)


def values_of(x):
    return wide(x.numpy())


@pytest.mark.parametrize("norm", [tp.rms_norm, tp.layer_norm])
def test_a_norm_whose_squares_overflow_is_right_or_on_metal_nan(norm, device):
    got = norm(tp.asarray([[3e19, -3e19], [1e3, -1e3]], "f32", device)).numpy()

    wanted = [[math.nan] * 2 if device == "metal" else [1, -1], [1, -1]]
    np.testing.assert_allclose(got, wanted, 1e-6)


@fused
@dtypes
@pytest.mark.parametrize("op", NORMS)
def test_fused_kernels_need_no_nan_where_the_matrix_allows_it(op, dtype, device):
    cell = Cell(op, dtype, "overflow")
    cases = [case for case in CONTRACTS[op].cases(cell) if case.data == "past-the-range"]

    verdicts = [Trial(cell, case.unrandom()).judge(DeviceSubject(device)) for case in cases]

    assert cases
    assert [verdict.failure for verdict in verdicts if verdict.failure] == []


@fused
@dtypes
def test_a_huge_row_keeps_its_small_elements_and_a_constant_one_its_eps(dtype, device):
    top = end_of(dtype) * 64

    uneven = tp.rms_norm(tp.asarray([top, 0, 0, 2.0**10], dtype, device))
    level = tp.layer_norm(tp.asarray([top] * 4, dtype, device))

    np.testing.assert_allclose(values_of(uneven), [2, 0, 0, 2.0**11 / top], 1e-6)
    assert level.tolist() == [0] * 4


@pytest.mark.parametrize("size", [1e-320, 1e-170, 1e170, 1e307])
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_the_references_of_the_norms_hold_at_the_ends_of_float64(op, size):
    x = np.array([3.0, -1, 7, 2]) * size
    row = np.array([mp.mpf(value) for value in x])
    row = row - (mp.fsum(row) / 4 if op == "layer_norm" else 0)

    expected = CONTRACTS[op].reference(x, eps=0.0)

    truth = row / mp.sqrt(mp.fsum(row**2) / 4)
    np.testing.assert_allclose(expected.value, truth.astype(float), 1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_adamw_gives_nan_where_a_square_overflows(dtype, device):
    zeros, gradient = (tp.asarray(x, dtype, device) for x in ([0, 0], [end_of(dtype), 2]))

    moved, _, second = tp.adamw(zeros, gradient, zeros, zeros, 0.5, 1)

    np.testing.assert_allclose(moved.numpy(), [math.nan, -0.5], 1e-5)
    assert second.tolist()[0] == math.inf


@dtypes
@pytest.mark.parametrize("queries", [1, 19])
def test_a_score_that_overflows_does_not_hide_its_key(dtype, queries, device):
    q = tp.full((1, 1, queries, 4), end_of(dtype) ** 0.75, dtype, device)
    k, v = -q[:, :, :1], tp.ones((1, 1, 1, 4), dtype, device)

    of_v = tp.value_and_grad(lambda v: tp.sum(tp.attention(q, k, v)))(v)[1]

    assert np.isnan(values_of(tp.attention(q, k, v))).all()
    assert np.isnan(values_of(of_v)).all()


def test_a_scale_that_the_scores_cannot_hold_is_refused():
    x = tp.ones((1, 1, 1, 1))

    with pytest.raises(ValueError, match="attention: `scale` is too small"):
        tp.attention(x, x, x, scale=1e-50)


def test_a_step_that_dwarfs_a_range_leaves_its_start():
    assert tp.arange(0, 1e-300, 1e300, "f64").tolist() == [0]
    assert tp.arange(0, -1e-300, 1e300, "f64").tolist() == []


def test_a_product_past_the_range_repeats_with_any_number_of_threads(threads):
    x = np.random.default_rng(0).normal(1, 0.01, (40, 3000))
    x[17, :400], x[17, 400:800] = 2.0**-200, 2.0**200
    results = []
    for count in (1, 2, 3):
        threads(count)
        results.append(tp.prod(tp.asarray(x, device="cpu"), 1).tolist())

    assert results[0] == results[1] == results[2]
    assert results[0][17] == pytest.approx(x[17, 800:].prod(), 1e-12)


SIGNS = np.tile([1.0, -1.0], 3000)
# The op, and from a huge `h`: its operand, the cotangent, and the gradient.
GRADIENTS = {
    "a-large-divisor": (lambda x: 1 / x, lambda h: ([h], h, [-1 / h])),
    "a-small-divisor": (lambda x: 1 / x, lambda h: ([1 / h], 1 / h, [-h])),
    "a-large-base": (lambda x: x**-1.0, lambda h: ([h], h, [-1 / h])),
    "a-small-base": (lambda x: x**-1.0, lambda h: ([1 / h], 1 / h, [-h])),
    "rsqrt": (tp.rsqrt, lambda h: ([h], h, [-0.5 / h**0.5])),
    "prod": (tp.prod, lambda h: ([1 / h, h, 1 / h, h], 1, [h, 1 / h, h, 1 / h])),
    "prod-with-zero": (tp.prod, lambda h: ([h, 0, h], 1 / h, [0, h, 0])),
    "var": (
        tp.var,
        lambda h: (SIGNS * h**0.4, 1 / h / 32, SIGNS * h**-0.6 / 16 / SIGNS.size),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("op", "values"), GRADIENTS.values(), ids=GRADIENTS)
def test_a_gradient_fits_though_a_step_of_its_formula_may_not(op, values, dtype, device):
    x, cotangent, wanted = values(end_of(dtype))

    _, got = tp.value_and_grad(lambda x: tp.sum(op(x) * cotangent))(tp.asarray(x, dtype, device))

    np.testing.assert_allclose(got.numpy(), wanted, 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_our_products_are_right_where_the_contract_would_allow_nan(dtype, device):
    cell = Cell("prod", dtype, "overflow")
    cases = [case for case in CONTRACTS["prod"].cases(cell) if case.data == "past-the-range"]

    verdicts = [Trial(cell, case.unrandom()).judge(DeviceSubject(device)) for case in cases]

    assert {verdict.status for verdict in verdicts} == {"pass"}


def test_the_check_reports_an_overflow_only_where_it_shows(device):
    x = tp.asarray([3e19, -3e19], "f32", device)

    with tp.checked():
        tp.value_and_grad(tp.prod)(tp.asarray([1e-30, 1e30, 0, 1e-30, 1e30], "f32", device))
        if device != "metal":
            tp.rms_norm(x)
        else:
            with pytest.raises(tp.NumericError, match=r"give nan at \[0\], where float64 gives 1;"):
                tp.rms_norm(x)


def plain_norm(x, weight, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * weight


def nan_everywhere(x, weight, eps):
    return np.full_like(x, np.nan)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (plain_norm, "two-squares-overflow"),
        (plain_norm, "sum-of-squares-overflows-259"),
        (plain_norm, "squares-underflow-67"),
        (nan_everywhere, "squares-overflow-67"),
    ],
)
def test_the_matrix_catches_a_hidden_overflow_and_nan_in_a_row_without_one(kernel, name):
    result = judge(f"rms_norm/float32/overflow/{name}", ArrayKernel(kernel))

    assert result.status == "wrong"
    assert "elements are wrong" in result.failures[0].reason


def magnified(spec, rng):
    """The same input times a power of two from anywhere in its dtype's range."""
    if spec.dtype not in FLOATS:
        return spec
    form = FORMATS[spec.dtype]
    power = int(form.max_exponent * rng.choice([-1.1, -1, -0.55, -0.5, 0, 0, 0.49, 0.55, 0.98]))

    def fill(rng, shape, dtype):
        values = wide(spec.fill(rng, shape, dtype))
        scaled = np.ldexp(values, power).clip(-form.largest, form.largest)
        return stored(np.where(np.isfinite(values), scaled, values), dtype)

    return replace(spec, fill=fill)


class AnyOverflow(Trial):
    """NaN and inf pass everywhere, so only a finite wrong result fails."""

    def _results(self, arrays):
        results = super()._results(arrays)
        return tuple(replace(x, at_risk=True) if isinstance(x, Bounded) else x for x in results)


def finite_wrong_results(op, dtype, device, draws):
    contract, rng, subject = CONTRACTS[op], np.random.default_rng(0), DeviceSubject(device)
    cell = next(cell for cell in contract.cells() if (cell.dtype, cell.check) == (dtype, "values"))
    cases = [
        case
        for case in contract.cases(cell)
        if 1 < sum(math.prod(x.shape) for x in case.inputs.find(Input)) < 20_000
    ]
    for n in range(draws * bool(cases)):
        case = cases[rng.integers(len(cases))]
        inputs = case.inputs.map(Input, lambda spec: magnified(spec, rng))
        case = replace(case, name=f"{case.name}-{n}", inputs=inputs).past_the_range()
        if failure := AnyOverflow(cell, case).judge(subject).failure:
            yield str(failure)


SWEPT = [op for op, contract in CONTRACTS.items() if "float32" in contract.dtypes]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_no_op_gives_a_finite_wrong_result_at_any_magnitude(dtype, device):
    failures = [x for op in SWEPT for x in finite_wrong_results(op, dtype, device, 60)]

    assert failures[:5] == []
