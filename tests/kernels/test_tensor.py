import copy
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorproof as tp

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


def counted(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@given(st.data())
def test_slicing_twice_is_numpys_and_keeps_the_layout_true(data):
    array = counted(data.draw(SHAPES))
    x = tp.asarray(array)
    for _ in range(2):
        key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True))
        array, x = np.asarray(array[key]), x[key]

    assert x.shape == array.shape
    assert x.is_contiguous == array.flags.c_contiguous
    # The sum is a native kernel's, which walks the strides that we computed and not NumPy's.
    np.testing.assert_array_equal((x + x).numpy(), 2 * array)


@given(st.data())
def test_reshape_is_a_view_exactly_when_numpys_is(data):
    base = counted((4, 6, 2, 3))
    order = data.draw(st.permutations(range(4)))
    key = tuple(slice(None, None, data.draw(st.sampled_from([1, 1, 2, -1]))) for _ in order)
    array, x = base.transpose(order)[key], tp.permute(tp.asarray(base, copy=False), order)[key]
    first = data.draw(st.sampled_from([n for n in range(1, 25) if array.size % n == 0]))
    shape = data.draw(st.permutations([first, -1, 1]))

    ours, theirs = tp.reshape(x, shape), array.reshape(shape)

    np.testing.assert_array_equal((ours * 1).numpy(), theirs)
    assert np.shares_memory(np.asarray(ours, copy=False), base) == np.shares_memory(theirs, base)


def test_one_array_of_indices_selects(device):
    array = counted((4, 3, 2))
    x = tp.asarray(array, device=device)

    assert x[[3, 0]].tolist() == array[[3, 0]].tolist()
    assert (
        x[1:, tp.asarray([[2, 2]], device=device), None].tolist()
        == array[1:, [[2, 2]], None].tolist()
    )
    assert x[0, [1, 2]].tolist() == array[0, [1, 2]].tolist()
    assert x[tp.argmax(x[:, 0, 0]), :, 1].tolist() == array[3, :, 1].tolist()
    assert x[[]].shape == (0, 3, 2)


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        (4, IndexError, "4 is outside an axis of length 4"),
        (-5, IndexError, "-5 is outside"),
        ((0, 0, 0), IndexError, "too many"),
        ((..., ...), IndexError, "only one"),
        (1.0, TypeError, "integer"),
        (True, TypeError, "integer"),
        (slice(None, None, 0), ValueError, "step"),
        ([True, False, True, True], TypeError, "a mask is no index"),
        ((0, None, [0]), TypeError, "next to it"),
        (([0], [0]), TypeError, "take_along_axis"),
    ],
)
def test_bad_subscripts_are_refused(key, error, words):
    with pytest.raises(error, match=words):
        tp.zeros((4, 3))[key]


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    ],
)
def test_operators_take_a_tensor_or_a_number_on_either_side(name, device):
    apply = getattr(operator, name)
    a, b = np.array([[1, 7], [3, 5]], np.int32), np.array([2, 5], np.int32)
    x, y = tp.asarray(a, device=device), tp.asarray(b, device=device)

    for got, wanted in [
        (apply(x, y), apply(a, b)),
        (apply(x, 3), apply(a, 3)),
        (apply(3, x), apply(3, a)),
    ]:
        np.testing.assert_array_equal(got.numpy(), wanted, strict=True)


def test_the_remaining_operators():
    x = tp.asarray([[1.0, -2.0], [4.0, 8.0]])

    assert (x / 2).tolist() == [[0.5, -1], [2, 4]]
    assert (8 / x).tolist() == [[8, -4], [2, 1]]
    assert (x @ x.T).tolist() == [[5, -12], [-12, 80]]
    assert (-abs(+x)).tolist() == [[-1, -2], [-4, -8]]
    assert (~(x > 0)).tolist() == [[False, True], [False, False]]
    assert (np.float64(2) * x).dtype is tp.float32


def test_a_numpy_array_is_no_operand():
    with pytest.raises(TypeError, match=r"tp\.asarray"):
        np.ones(2, np.float32) + tp.ones(2)
    with pytest.raises(TypeError, match=r"tp\.asarray"):
        tp.ones(2) == [1, 1]  # noqa: B015
    with pytest.raises(TypeError, match=r"got torch\.Tensor"):
        tp.ones(2) == torch.ones(2)  # noqa: B015


def test_python_protocols():
    x = tp.asarray([[1, 2], [3, 4], [5, 6]])

    assert len(x) == 3
    assert ("abc"[x[0, 1]], 4 in x, 7 in x) == ("c", True, False)
    assert [row.tolist() for row in x] == [[1, 2], [3, 4], [5, 6]]
    assert (int(x[1, 0]), float(x[2, 1]), bool(x[0, 0]), f"{x[0, 1]:03d}") == (3, 6.0, True, "002")
    assert (copy.deepcopy(x) + x).tolist() == (2 * x).tolist()
    with pytest.raises(TypeError, match="0-d"):
        len(x[0, 0])
    with pytest.raises(ValueError, match=r"tp\.any"):
        bool(x)
    with pytest.raises(ValueError, match="one element"):
        x.item()
    with pytest.raises(TypeError, match="slice_update"):
        x[0] = 1


def test_two_numbers_can_be_chosen_between_and_topk_names_its_results():
    x = tp.asarray([3, 9])

    assert tp.where(x > 5, 1, 0.5).tolist() == [0.5, 1]
    assert (tp.topk(x, 1).values.item(), tp.topk(x, 1).indices.item()) == (9, 1)


def test_a_long_bfloat16_tensor_prints_like_float32():
    x = tp.reshape(tp.arange(6000) % 251, (2, 100, 30))

    assert repr(tp.cast(x, "bf16")) == repr(tp.cast(x, "f32")).replace("float32", "bfloat16")


def test_repr():
    assert (
        repr(tp.asarray([1.5, 2], "bf16", "numpy"))
        == "Tensor([1.5, 2. ], dtype=bfloat16, device='numpy')"
    )
    assert repr(tp.asarray(3, device="numpy")) == "Tensor(3, dtype=int64, device='numpy')"
    assert "shape=(1000000, 1000000)" in repr(tp.broadcast_to(tp.ones(()), (10**6, 10**6)))
