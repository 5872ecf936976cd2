import operator

import numpy as np
import pytest

import tensorproof as tp


def test_a_variable_starts_as_a_copy_and_is_written_in_place(device):
    x = tp.zeros((2, 4), "i32", device)
    v = tp.Variable(x)
    address = np.asarray(v.value, copy=False).ctypes.data

    v.write(tp.ones((2, 2), "i32", device), 1, axis=1)
    v.write(tp.full((1, 4), 5, "i32", device), tp.asarray(1, "u8", device))

    assert v.value.tolist() == [[0, 1, 1, 0], [5, 5, 5, 5]]
    # On MLX the copy shares the memory of `x` until the first write.
    assert np.asarray(v.value, copy=False).ctypes.data == address or device in ("metal", "mlx-cpu")
    assert not tp.any(x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 2)])
def test_assign_replaces_everything(shape, device):
    v = tp.Variable(tp.zeros(shape, device=device))

    v.assign(v.value + 2)

    np.testing.assert_array_equal(v.value.numpy(), np.full(shape, 2, np.float32), strict=True)


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x,
        lambda x: x.T[0],
        tp.contiguous,
        lambda x: tp.cast(x, x.dtype),
        lambda x: tp.bitcast(x, "i32"),
        lambda x: tp.expand_dims(x, 0),
        lambda x: tp.broadcast_to(x, (2, 2, 2)),
    ],
)
@pytest.mark.parametrize("use", [lambda x: x + x, lambda x: x + 1, tp.sum, tp.Tensor.numpy])
def test_a_tensor_read_before_a_write_raises_after_it(derive, use, device):
    v = tp.Variable(tp.zeros((2, 2), device=device))
    old = derive(v.value)

    v.write(tp.ones((1, 2), device=device), 0)

    with pytest.raises(RuntimeError, match="written since"):
        use(old)


@pytest.mark.parametrize(
    "derive", [tp.asarray, tp.clip, tp.round, lambda x: tp.sum(x, ()), lambda x: tp.concat([x])]
)
def test_what_was_computed_from_the_value_does_not_follow_it(derive, device):
    v = tp.Variable(tp.zeros(2, "i64", device))
    kept = derive(v.value)

    v.assign(tp.ones(2, "i64", device))

    assert kept.tolist() == [0, 0]


def test_a_variable_can_be_written_from_itself(device):
    v = tp.Variable(tp.arange(100, device=device))

    v.write(v.value[:99], 1)
    v.assign(v.value[::-1])

    assert v.value.tolist() == [*range(98, -1, -1), 0]


def test_a_refused_write_changes_nothing(device):
    v = tp.Variable(tp.zeros(4, device=device))
    before, ones = v.value, tp.ones(2, device=device)

    with pytest.raises(IndexError, match=r"write: 3 in `at` is outside \[0, 3\)"):
        v.write(ones, 3)
    with pytest.raises(TypeError, match="write: dtypes differ"):
        v.write(tp.cast(ones, "f16"), 0)
    with pytest.raises(ValueError, match=r"assign: .*\[4\]"):
        v.assign(ones)
    tp.explain(v.write, ones, 0)

    assert before.tolist() == [0, 0, 0, 0]


OPERATORS = "add sub mul floordiv mod pow matmul and or xor lshift rshift"


@pytest.mark.parametrize("name", OPERATORS.split())
def test_every_augmented_assignment_writes_the_variable(name):
    values, other = np.array([[7, 9], [12, 5]]), np.array([[2, 3], [1, 2]])
    v, in_place = tp.Variable(tp.asarray(values)), getattr(operator, f"i{name}")

    assert in_place(v, tp.asarray(other)) is v
    assert v.tolist() == in_place(values, other).tolist()
