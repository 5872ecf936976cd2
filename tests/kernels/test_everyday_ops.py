"""What the matrix cannot show of the everyday ops: views, defaults, kinks, order and fairness."""

import math

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels.plan import intercept


def gradient(fn, values, device, dtype="float32"):
    return tp.value_and_grad(lambda x: tp.sum(fn(x)))(tp.asarray(values, dtype, device))[1].tolist()


def computed(fn):
    """The calls that `fn` makes of kernels that are no views."""
    calls = []

    def note(plan, arguments, proceed):
        if plan.kernel is not None and not plan.is_view:
            calls.append(plan.call)
        return proceed()

    with intercept(note):
        fn()
    return calls


@pytest.mark.parametrize(
    "view",
    [
        lambda x: tp.flip(x),
        lambda x: tp.moveaxis(x, 0, -1),
        lambda x: tp.swapaxes(x, 0, 2),
        lambda x: tp.split(x, 3, axis=1),
        lambda x: tp.unstack(x, axis=2),
        lambda x: tp.einsum("ijk->kij", x),
        lambda x: tp.einsum("ijj->ij", x),
    ],
)
def test_a_view_copies_nothing(view):
    x = tp.ones((2, 3, 3))

    assert computed(lambda: view(x)) == []


def test_defaults_and_the_device_of_the_model(device):
    x, key = tp.ones((2, 3), "int8", device), tp.random.key(0, device)
    made = {
        "int8": [tp.zeros_like(x), tp.ones_like(x), tp.full_like(x, 3)],
        "float32": [
            tp.eye(2, device=device),
            tp.linspace(0, 1, 3, device=device),
            tp.one_hot(x, 2),
        ],
        "int64": [tp.random.randint(key, 3, 0, 9), tp.einsum("ij->ji", x)],
        "bool": [tp.random.bernoulli(key)],
    }

    for dtype, tensors in made.items():
        assert {(t.dtype.name, t.device) for t in tensors} == {(dtype, x.device)}
    assert tp.zeros_like(x, device="numpy").device == "numpy"


@pytest.mark.parametrize(
    "width", [2, (2,), (1, 2), ((1, 2),), ((1,), (2,)), np.array([[0, 1], [2, 0]])]
)
def test_pad_reads_widths_as_numpy_does(width):
    x = np.arange(6).reshape(2, 3)

    assert tp.pad(tp.asarray(x), width).tolist() == np.pad(x, width).tolist()


def test_linspace_gives_numpys_bits(device):
    got = tp.linspace(-0.3, 7.7, 101, "float64", device)

    assert got.tolist() == np.linspace(-0.3, 7.7, 101).tolist()


def test_every_part_of_a_split_has_its_gradient(device):
    def weighted(parts):
        return tp.stack([tp.sum(part) * (n + 1) for n, part in enumerate(parts)])

    assert gradient(lambda x: weighted(tp.split(x, [1, 3])), [0] * 4, device) == [1, 2, 2, 3]
    assert gradient(lambda x: weighted(tp.unstack(x)), [0] * 3, device) == [1, 2, 3]


def test_gradients_at_ties_and_in_the_tails(device):
    ends, inf = [-math.inf, -1e30, 0, 1e30, math.inf], math.inf

    assert gradient(tp.softplus, ends, device) == [0, 0, 0.5, 1, 1]
    assert gradient(lambda x: tp.logaddexp(x, tp.stop_gradient(x)), ends, device) == [0.5] * 5
    assert gradient(lambda x: tp.logaddexp(-inf, x), ends[1:], device) == [1] * 4
    assert gradient(tp.expm1, [0, 1e-30], device) == [1, 1]
    for fn in (tp.softplus, tp.expm1):
        assert gradient(fn, [-60], device) == pytest.approx([math.exp(-60)], rel=5e-6, abs=0)


@pytest.mark.parametrize("value", [0.0, 0.1, -3e38])
def test_equal_values_have_no_spread_and_no_gradient(value, device):
    assert tp.std(tp.full(67, value, device=device)).item() == 0
    assert gradient(tp.std, [value] * 67, device) == [0] * 67


@pytest.mark.parametrize(
    ("dtype", "size"), [("f32", 3e38), ("f32", 1e-30), ("f64", 1e308), ("f64", 1e-300)]
)
def test_std_is_right_where_the_variance_leaves_the_range(dtype, size, device):
    values = [size, size, -size, -size]

    assert tp.std(tp.asarray(values, dtype, device)).item() == pytest.approx(size, rel=1e-6, abs=0)
    assert gradient(tp.std, values, device, dtype) == pytest.approx([0.25, 0.25, -0.25, -0.25])


def test_einsum_is_one_matmul_on_views():
    q, k = tp.ones((2, 5, 3, 8)), tp.ones((2, 7, 3, 8))

    assert [call.op for call in computed(lambda: tp.einsum("bqhd,bkhd->bhqk", q, k))] == ["matmul"]


@pytest.mark.parametrize("subscripts", ["ij,jk,k->i", "ij,kl,l,jk->i", "i,j,ij->", "i,ij,jk->k"])
def test_einsum_makes_no_matrix_where_vectors_will_do(subscripts):
    operands = [tp.ones((30,) * len(term)) for term in subscripts.partition("->")[0].split(",")]

    calls = computed(lambda: tp.einsum(subscripts, *operands))

    assert max(call.output.size for call in calls) == 30


def test_randint_is_even_over_a_range_that_a_remainder_would_bias():
    count, third = 30_000, 2**64 // 3
    draws = tp.random.randint(tp.random.key(1), count, 0, 2 * third, "uint64").numpy()

    # A remainder would give the lower half two thirds of the draws. Five deviations are allowed.
    for half in (draws < third, draws % 2 == 0):
        assert abs(half.sum() - count / 2) < 5 * math.sqrt(count) / 2


def test_small_draws_have_their_frequencies():
    count, key = 30_000, tp.random.key(2)
    dice = np.bincount(tp.random.randint(key, count, -2, 4).numpy() + 2)
    hits = tp.sum(tp.random.bernoulli(key, 0.1, count)).item()

    assert len(dice) == 6
    assert np.abs(dice - count / 6).max() < 5 * math.sqrt(count * 5 / 36)
    assert abs(hits - count / 10) < 5 * math.sqrt(count * 0.09)


def test_wrapping_inside_a_draw_is_no_fault_but_a_square_that_wraps_is():
    with tp.checked():
        tp.random.randint(tp.random.key(0), 67, -(2**62), 2**62 + 1)
        with pytest.raises(tp.NumericError, match="does not fit int8"):
            tp.square(tp.asarray([12], "int8"))


def test_they_replay_in_a_capture(device):
    def step(x, key):
        rows = tp.repeat(tp.tril(tp.pad(x, 1, "reflect")), [1, 0, 2, 1], axis=0)
        hot = tp.one_hot(tp.random.randint(key, 4, 0, 4), 4) * tp.eye(4, device=device)
        return tp.std(tp.einsum("ij,kj->ik", tp.softplus(tp.roll(rows, 1)), hot), axis=0)

    captured = tp.capture(step)
    for seed in range(3):
        key = tp.random.key(seed, device)
        x = tp.random.normal(key, (2, 2))

        np.testing.assert_allclose(captured(x, key).numpy(), step(x, key).numpy(), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_expm1_keeps_the_sign_of_a_zero(dtype, device):
    got = tp.expm1(tp.asarray([0.0, -0.0], dtype, device)).tolist()

    assert [repr(zero) for zero in got] == ["0.0", "-0.0"]


@pytest.mark.parametrize(
    "op",
    [
        *(tp.zeros_like, tp.flip, tp.tril, tp.square, tp.reciprocal, tp.floor, tp.std),
        lambda x: tp.flip(x, ()),
        lambda x: tp.stack([x, x]),
        lambda x: tp.split(x, 1)[0],
        lambda x: tp.roll(x, 1),
        lambda x: tp.repeat(x, 2),
        lambda x: tp.tile(x, 2),
        lambda x: tp.pad(x, 1),
        lambda x: tp.logaddexp(1, x),
        lambda x: tp.einsum("ij,jk", x, x),
        lambda x: tp.random.bernoulli(tp.random.key(0), x),
    ],
)
def test_a_variable_reads_as_its_value(op):
    x = tp.asarray([[0.1, 0.4], [0.7, 0.9]])

    got = op(tp.Variable(x))

    assert type(got) is tp.Tensor
    assert got.tolist() == op(x).tolist()


def test_limits():
    assert tp.finfo("bf16")[:5] == (16, 2**-7, 255 * 2.0**120, -255 * 2.0**120, 2**-126)
    assert tp.finfo(tp.ones(1, "f16"))[:] == (16, 2**-10, 65504, -65504, 2**-14, tp.float16)
    assert tp.finfo(np.float64).eps == 2**-52
    assert tp.iinfo(tp.int8)[:] == (8, 127, -128, tp.int8)
    assert (tp.iinfo("uint64").min, tp.iinfo("uint64").max) == (0, 2**64 - 1)
    for info, dtype in ((tp.finfo, "int32"), (tp.iinfo, "float32"), (tp.iinfo, "bool")):
        with pytest.raises(TypeError, match=f"^{info.__name__}: needs an? .* got {dtype}"):
            info(dtype)
