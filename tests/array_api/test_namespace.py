"""The namespace's functions beside NumPy's. `checks/array_api_suite.py` runs the standard's own."""

import array
import math

import numpy as np
import pytest
from modules import device

import tensorproof as tp
from tensorproof import array_api as xp

__all__ = ["device"]

RANDOM = np.random.default_rng(0)
OPERANDS = {
    "x": RANDOM.uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32),
    "wide": RANDOM.uniform(-2, 2, (3, 4)),
    "v": np.array([3, -1, 2, 2], np.int8),
    "u": np.array([1, 200, 0, 7], np.uint8),
    "m": np.array([[True, False, True, True], [False, False, True, False]]),
    "odd": np.array([np.inf, -np.inf, 1.5, -1.5, np.nan], np.float32),
}
REAL = "abs acos asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan"
REAL += " log log1p log2 log10 negative positive real reciprocal round sign signbit sin sinh sqrt"
REAL += " square tan tanh trunc"
PAIRS = "add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal"
PAIRS += " logaddexp maximum minimum multiply nextafter not_equal pow remainder subtract"
BITS = "and or xor left_shift right_shift"
REDUCTIONS = "all any argmax argmin count_nonzero max mean min prod std sum var"
CALLS = [
    *(f"{name}(x)" for name in REAL.split()),
    *(f"{name}(x, wide)" for name in PAIRS.split()),
    *(f"bitwise_{name}(u, xp.abs(v))" for name in BITS.split()),
    *(f"logical_{name}(m, True)" for name in ("and", "or", "xor")),
    *(f"{name}(x, axis=1, keepdims=True)" for name in REDUCTIONS.split()),
    *(f"{name}(v)" for name in ("unique_all", "unique_counts", "unique_inverse", "unstack")),
    *(f"{name}_like(v, dtype=xp.float32)" for name in ("zeros", "ones")),
    *(f"{name}((2, 1), dtype=xp.uint8)" for name in ("zeros", "ones")),
    *(f"{name}(x, k=1)" for name in ("tril", "triu")),
    *"""
    acosh(x + 1); bitwise_invert(v); logical_not(m); subtract(1, x); trunc(v)
    clip(x, 0.3, 0.6); clip(u, min=-5, max=100); clip(v, max=1000); clip(x)
    arange(2, 9, 3); linspace(0, 1, 4, dtype=xp.float64, endpoint=False); eye(2, 3, k=1, dtype=bool)
    full((2,), 3); full((2,), u[1]); full_like(v, 4)
    meshgrid(v, v[:2], v[:3]); meshgrid(v, v[:2], indexing="ij")
    asarray([wide[0], x[0, 0]]); asarray([[v[0], u[1]], [v[2], v[1]]]); from_dlpack(x)
    astype(x * 9, xp.int8); broadcast_arrays(v, m); broadcast_to(v, (2, 4))
    concat([v, u]); concat([x, wide], axis=None); stack([v, u], axis=-1)
    expand_dims(v, axis=(0, -1)); squeeze(x[:1], axis=0); reshape(x.mT, (-1, 2), copy=True)
    permute_dims(x, (2, 0, 1)); moveaxis(x, 0, -1); flip(x, axis=1); roll(x, (1, 2), axis=(0, 2))
    repeat(v, 2); repeat(x, xp.abs(v), axis=2); repeat(v, v[:1]); tile(v, (2, 2))
    take(x, v, axis=-1); take_along_axis(wide, v[None], axis=1)
    matmul(x, wide.T); matmul(v, u); matrix_transpose(x); vecdot(x, wide); vecdot(x, wide, axis=-2)
    tensordot(x, wide); tensordot(x, x, axes=([2, 0], [2, 0])); tensordot(v, u, axes=0)
    sum(u); sum(u, dtype=xp.uint8); sum(m); sum(x, dtype=xp.float64); prod(v); var(x, correction=1)
    cumulative_sum(u); cumulative_sum(x, axis=1, include_initial=True); cumulative_sum(v[0])
    cumulative_prod(v, dtype=xp.int8); cumulative_prod(x, axis=0, include_initial=True)
    diff(x, axis=1, n=2); diff(m); diff(v, prepend=u, append=v[0]); diff(v, n=0)
    where(m, v, u); where(m, 0.5, x[0, 0]); nonzero(m); isin(v, u); isin(2, v, invert=True)
    searchsorted(xp.sort(v), u); searchsorted(v, 2, side="right", sorter=xp.argsort(v))
    sort(odd); argsort(v, stable=True); sort(xp.unique_values(v))
    """.strip()
    .replace("\n   ", ";")
    .split("; "),
]


def test_every_function_is_compared():
    others = "Array asarray broadcast_shapes can_cast empty empty_like finfo iinfo isdtype"
    others += " result_type unique_values __array_namespace_info__"
    functions = {name for name in xp.__all__ if callable(getattr(xp, name))}

    assert functions == {call.partition("(")[0] for call in CALLS} | set(others.split())


@pytest.mark.parametrize("call", CALLS)
def test_a_function_of_plain_tensors_gives_what_numpys_does(device, call):
    tensors = {name: tp.asarray(operand) for name, operand in OPERANDS.items()}

    got, wanted = (
        eval(f"xp.{call}", tensors | {"xp": xp}),
        eval(f"xp.{call}", OPERANDS | {"xp": np}),
    )

    several = isinstance(wanted, tuple)
    assert isinstance(got, tuple) == several
    assert getattr(got, "_fields", None) == getattr(wanted, "_fields", None)
    for own, theirs in zip(got, wanted, strict=True) if several else [(got, wanted)]:
        assert (type(own), own.device) == (xp.Array, tensors["x"].device)
        np.testing.assert_allclose(own.numpy(), theirs, rtol=3e-6, strict=True)


def test_where_the_standard_differs_from_numpy(device):
    odd, ties = xp.asarray(OPERANDS["odd"]), xp.asarray([2, 1, 2])
    by_infinity = odd[2:4] // math.inf

    np.testing.assert_array_equal((odd // 2).numpy(), [np.inf, -np.inf, 0, -1, np.nan])
    assert (by_infinity.tolist(), xp.signbit(by_infinity).tolist()) == ([0, 0], [False, True])
    assert xp.argsort(ties, descending=True).tolist() == [0, 2, 1]
    assert xp.clip(odd, max=xp.zeros(1, dtype=xp.float64)).dtype is xp.float32
    assert xp.clip(xp.asarray([-1, 2**60 + 1]), 0.0, math.inf).tolist() == [0, 2**60 + 1]
    assert {xp.sqrt(ties).dtype, xp.mean(ties).dtype, xp.hypot(ties, 1).dtype} == {xp.float32}


def test_a_float_that_is_too_large_becomes_infinite():
    made = [xp.asarray([1e300, 2]), xp.asarray((7e4, 2.0), dtype=xp.float16), xp.full(2, -1e300)]

    assert [x.tolist() for x in made] == [[math.inf, 2], [math.inf, 2], [-math.inf] * 2]
    assert [x.dtype for x in made] == [xp.float32, xp.float16, xp.float32]


def test_copies_and_sharing():
    source = np.arange(3.0)
    shared, copied = xp.from_dlpack(source), xp.from_dlpack(source, copy=True)
    plain = xp.asarray(source)

    source[0] = 9

    assert [shared[0].item(), copied[0].item(), plain[0].item()] == [9, 0, 0]
    assert xp.asarray(plain) is xp.astype(plain, xp.float64, copy=False) is plain
    assert not np.shares_memory(*map(np.from_dlpack, (plain, xp.astype(plain, xp.float64))))
    assert xp.from_dlpack(source, device="mlx-cpu").tolist() == [9, 1, 2]
    assert xp.astype(plain, xp.int8, device="numpy").device == "numpy"
    assert xp.asarray(array.array("h", [1, 2])).dtype is xp.int16
    assert "dltensor" in repr(plain.__dlpack__(copy=False))


def test_a_list_of_arrays_and_numbers_keeps_gradients():
    def loss(x):
        return xp.sum(xp.asarray([[x[0], 1], [2.5, x[0] * x[1]]]))

    assert tp.value_and_grad(loss)(tp.asarray([2.0, 3.0]))[1].tolist() == [4, 2]


def test_inspection(device):
    info, x = xp.__array_namespace_info__(), xp.empty(2)

    assert info.default_device() == x.device in info.devices()
    assert info.default_dtypes()["real floating"] is x.dtype is xp.empty_like(x).dtype
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert xp.zeros((1,) * info.capabilities()["max dimensions"]).ndim == 32
    assert xp.isdtype(xp.bfloat16, ("integral", "real floating"))
    assert not xp.isdtype(xp.bool, ("numeric", "complex floating", xp.int8))
    assert not xp.can_cast(xp.int8, xp.float64)
    assert xp.broadcast_shapes((2, 1), (3,), ()) == (2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("exp([1.0])", TypeError, "exp: `x` must be a Tensor, got list"),
        ("Array([1.0])", TypeError, "Array: cannot hold a list; use asarray"),
        ("add(1, 2)", TypeError, "add: `x1` must be a Tensor, got int"),
        ("add(x, x.to('numpy'))", ValueError, "add: devices differ"),
        ("add(x, 1j)", TypeError, "add: `x2` must be a Tensor, got complex"),
        ("asarray([x, x[0]])", ValueError, "asarray: rows differ in shape"),
        ("asarray(x, dtype=xp.int8, copy=False)", ValueError, "needs a copy"),
        ("from_dlpack([1])", AttributeError, "list has no `__dlpack__`"),
        ("reshape(x.T, (6,), copy=False)", ValueError, "need a copy"),
        ("expand_dims(x, (0, -4))", IndexError, "an axis is repeated"),
        ("clip(xp.arange(3), 0.5)", TypeError, "clip: 0.5 does not fit int64"),
        ("clip(xp.arange(3), max=x)", TypeError, "cannot hold a bound of float32"),
        ("asarray([1e300], dtype=xp.int8)", TypeError, "does not fit int8"),
        ("full(2, 300, dtype=xp.int8)", TypeError, "full: 300 does not fit int8"),
        ("full(2, x)", ValueError, "full: `fill_value` must have the shape"),
        ("concat([])", ValueError, "concat: needs at least one array"),
        ("stack(x)", TypeError, "stack: needs a list of arrays"),
        ("broadcast_arrays(x, x.T)", ValueError, "shapes do not broadcast"),
        ("meshgrid(x)", ValueError, "meshgrid: needs vectors"),
        ("meshgrid(x[0], indexing='yx')", ValueError, "'xy' or 'ij'"),
        ("tensordot(x, x, axes=1)", ValueError, "do not match"),
        ("tensordot(x, x, axes=3)", ValueError, "cannot sum over 3 axes"),
        ("vecdot(x, x[:, :1])", ValueError, "the vectors have 3 and 1 elements"),
        ("cumulative_sum(x)", ValueError, "needs an `axis`"),
        ("diff(x, n=-1)", ValueError, "`n` cannot be negative"),
        ("take(x, xp.asarray([-4]), axis=1)", IndexError, "take: -4 in `indices`"),
        ("isdtype(xp.int8, 'integer')", ValueError, "`kind` is a dtype or one of"),
        ("result_type(1, 2.0)", ValueError, "needs at least one array or dtype"),
        ("linalg", AttributeError, "extension is not here"),
        ("complex64", AttributeError, "no complex dtypes"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        eval(f"xp.{call}", {"xp": xp, "x": xp.ones((2, 3))})
