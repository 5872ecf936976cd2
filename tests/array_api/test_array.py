"""The namespace's array: its operators, indices and assignment, and its place among the ops."""

import copy
import itertools
import operator
import pickle
import weakref

import numpy as np
import pytest
from captures import Plain, counted
from modules import assert_close, assert_same, device, mlp, noise

import tensorproof as tp
from tensorproof import array_api as xp
from tensorproof import nn

__all__ = ["device"]

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
MASK = np.array([[True, False, True], [False, False, True]])
KEYS = [
    (1, slice(None, None, -2)),
    (..., None, -1),
    np.array([-1, 0, 1]),
    (slice(None), np.array([[2], [-3]]), np.array([0, 3, -1])),
    (np.array([1, 0]), slice(1, None), np.array([3, 3])),
    (0, slice(None), np.array([1, 2], np.uint8)),
    (None, np.array([1]), ..., np.array([0, 2]), 1),
    (np.array([1, 1, 0, 1]), 2),
    (np.array(1), np.array(-2)),
    MASK,
    (MASK, slice(1, 3)),
    (MASK, np.array([0, 3, 1])),
    (..., np.array([True, False, False, True])),
    (1, np.array([False, True, True]), None),
    np.zeros((2, 3, 4), bool),
    np.array(True),
    np.array(False),
    [],
    [1, 0],
]


def ours(key):
    if isinstance(key, tuple):
        return tuple(map(ours, key))
    return tp.asarray(key) if isinstance(key, np.ndarray) else key


def assert_array(got, wanted):
    assert type(got) is xp.Array
    np.testing.assert_array_equal(got.numpy(), wanted, strict=True)


def test_every_tensor_leads_to_the_namespace():
    x = tp.ones(2)

    for holder in (x, tp.Variable(x), nn.Parameter(x), xp.asarray(x)):
        assert holder.__array_namespace__() is xp is tp.array_api
        assert holder.__array_namespace__(api_version=xp.__array_api_version__) is xp
        assert holder.to_device("numpy").device == "numpy"
        assert complex(holder[0]) == 1
    with pytest.raises(ValueError, match=r"`api_version` is one of 2021.12, .*; got '2030.12'"):
        x.__array_namespace__(api_version="2030.12")
    with pytest.raises(ValueError, match="to_device: takes no stream"):
        x.to_device("cpu", stream=1)


@pytest.mark.parametrize("group", [INTEGERS, ["float16", "float32", "float64"]])
def test_promotion_within_a_kind_is_numpys(group):
    for a, b in itertools.product(group, repeat=2):
        wanted = np.result_type(a, b)
        assert xp.can_cast(tp.DType(a), tp.DType(b)) == np.can_cast(a, b)
        if wanted.kind == "f" and "int" in a:
            with pytest.raises(TypeError, match="add: no dtype holds both uint64 and int"):
                xp.ones(1, dtype=a) + xp.ones(1, dtype=b)
        else:
            assert (xp.ones(1, dtype=a) + xp.ones(1, dtype=b)).dtype == wanted


@pytest.mark.parametrize(
    ("operands", "wanted"),
    [
        ((tp.float16, tp.bfloat16), tp.float32),
        ((tp.int64, tp.float16), tp.float16),
        ((tp.uint64, tp.int8, tp.float32), tp.float32),
        ((tp.bool, tp.uint8), tp.uint8),
        ((tp.uint8, tp.int8, tp.uint16), tp.int32),
        ((tp.int8, 1, True), tp.int8),
        ((tp.int8, 0.5), tp.float32),
        ((tp.bool, 1), tp.int64),
        ((tp.bfloat16, 0.5, 1), tp.bfloat16),
    ],
)
def test_promotion_between_kinds_and_with_numbers_ignores_the_order(operands, wanted):
    assert {xp.result_type(*order) for order in itertools.permutations(operands)} == {wanted}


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
def test_an_operator_promotes_from_either_side(device, name):
    op, a, b = getattr(operator, name), np.array([3, 5, 2], np.int8), np.array([2, 1, 2], np.uint8)

    assert_array(op(xp.asarray(a), xp.asarray(b)), op(a, b))
    assert_array(op(tp.asarray(a), xp.asarray(b)), op(a, b))
    assert_array(op(xp.asarray(a), tp.Variable(tp.asarray(b))), op(a, b))
    assert_array(op(2, xp.asarray(a)), op(2, a))


def test_the_ops_and_plain_tensors_stay_strict():
    a, b = xp.ones(2, dtype=xp.int8), xp.ones(2)

    assert isinstance(a, tp.Tensor)
    assert type(tp.add(a, a)) is tp.Tensor
    for mixed in (lambda: tp.add(a, b), lambda: tp.asarray(a) + tp.asarray(b)):
        with pytest.raises(TypeError, match="dtypes differ"):
            mixed()


def test_division_products_and_numbers_that_do_not_fit(device):
    a = np.array([[100, 3], [7, 1]], np.int8)
    x = xp.asarray(a)

    assert_array(x / 2, a / np.float32(2))
    assert_array(tp.asarray(a) @ x, a @ a)
    assert_array(xp.asarray([-1.0, 1.0]) * 1e300, np.array([-np.inf, np.inf], np.float32))
    assert 7.0 in x
    assert 7.5 not in x
    assert operator.ne(x, None) is True
    with pytest.raises(TypeError, match="add: 300 does not fit int8"):
        x + 300
    with pytest.raises(TypeError, match=r"add: `x2` must be a Tensor, got numpy\.ndarray"):
        x + a


def test_augmented_assignment_binds_the_name_and_keeps_dtype_and_shape():
    x = first = xp.ones(2, dtype=xp.int16)

    x += xp.ones(2, dtype=xp.int8)

    assert (x.tolist(), x.dtype, first.tolist()) == ([2, 2], tp.int16, [1, 1])
    with pytest.raises(TypeError, match=r"cannot turn int16\[2\] into float32\[2\]"):
        x /= 2
    with pytest.raises(ValueError, match=r"cannot turn int16\[2\] into int16\[3, 2\]"):
        x += xp.ones((3, 1), dtype=xp.int8)


def test_methods_and_copies_are_arrays_too():
    x = xp.reshape(xp.arange(4.0), (2, 2))
    made = [x.T, x.mT, -x, +x, abs(x), ~(x > 0), x.sum(0), x.astype("i8"), x.to_device("cpu"), *x]
    made += [copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]

    assert {type(y) for y in made} == {xp.Array}
    assert_same(made[-3:], [x] * 3)
    assert repr(x) == "Array([[0., 1.],\n       [2., 3.]], dtype=float32, device='cpu')"


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reading_and_assigning_at_a_key_is_as_in_numpy(device, key):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    x, shape = xp.asarray(array), array[key].shape
    distinct = -np.arange(array[key].size, dtype=np.float32).reshape(shape)

    assert_array(x[ours(key)], array[key])
    for value in (distinct, 7, np.full(shape[-1:], 5, np.int8)):
        x[ours(key)], array[key] = ours(value), value
        assert_array(x, array)


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (np.array([-3]), IndexError, r"-3 in `index` is outside \[0, 2\)"),
        ((np.array([0]), np.array([3])), IndexError, r"3 in `index` is outside \[0, 3\)"),
        ((np.array([0, 1]), np.array([0, 1, 2])), IndexError, r"\[2\] and \[3\] do not broadcast"),
        (np.ones(3, bool), IndexError, r"the mask bool\[3\] does not fit float32\[2, 3\]"),
        (np.ones((2, 3, 1), bool), IndexError, "does not fit"),
        ((np.array([0]), 0, 0), IndexError, "3 indices are too many"),
        (np.array([0.5]), TypeError, "needs an integer dtype"),
        ((np.array([0]), 0.5), TypeError, "must be an integer, got float"),
    ],
)
def test_a_bad_key_is_refused(key, error, message):
    x = xp.zeros((2, 3))

    with pytest.raises(error, match=message):
        x[ours(key)]
    with pytest.raises(error, match=message):
        x[ours(key)] = 1


@pytest.mark.parametrize("kind", [tp.asarray, tp.Variable])
def test_an_array_as_an_index_brings_its_rules_to_a_tensor(device, kind):
    array = np.array([[1, np.nan], [0, 4]], np.float32)
    x = kind(tp.asarray(array))

    assert_array(x[xp.isfinite(x)], array[np.isfinite(array)])
    assert_array(x[xp.nonzero(x)], array[np.nonzero(array)])
    assert_array(x[:, xp.asarray([-1])], array[:, [-1]])


def test_a_bad_value_is_refused():
    x = xp.zeros((2, 3), dtype=xp.int32)

    for key in (0, xp.asarray([True, False])):
        with pytest.raises(ValueError, match="assignment: `value` must broadcast to"):
            x[key] = xp.ones(2, dtype=xp.int32)
    with pytest.raises(TypeError, match="cannot hold float32"):
        x[0] = xp.ones(3)
    with pytest.raises(TypeError, match=r"0\.5 does not fit int32"):
        x[0] = 0.5
    assert not xp.any(x)


def test_assignment_changes_one_array_and_no_tensor():
    tensor = tp.zeros(3)
    variable = tp.Variable(tensor)
    x, y = xp.asarray(tensor), xp.asarray(variable)
    same, view, twin = xp.asarray(x), x[:], xp.asarray(x, copy=True)

    x[0] = y[0] = 1

    assert x.tolist() == y.tolist() == same.tolist() == [1, 0, 0]
    assert_same([tensor, variable.value, view, twin], [tp.zeros(3)] * 4)
    with pytest.raises(TypeError, match="tensors do not change"):
        tensor[0] = 1


def rectified(x):
    """By the array's own operators alone."""
    y = x * xp.arange(1, 5)
    y[y < 0] = 0
    y[xp.asarray([0, 0])] = y[xp.asarray([1, -1])]
    return xp.sum(y)


def test_gradients_pass_through_promotion_indices_and_assignment(device):
    x = tp.asarray([1.0, 2.0, -3.0, 4.0])
    checkpointed = tp.checkpoint(rectified)

    for fn, given in itertools.product((rectified, checkpointed), (x, xp.asarray(x))):
        value, gradient = tp.value_and_grad(lambda y, fn=fn: fn(xp.asarray(y)))(given)
        assert (value.item(), gradient.tolist()) == (36, [0, 2, 0, 8])
    positive = tp.value_and_grad(lambda y: xp.sum(y[y > 0] ** 2))
    assert positive(xp.asarray(x))[1].tolist() == [2, 4, 0, 8]


def test_a_custom_gradient_gets_and_gives_arrays():
    @tp.custom_gradient(lambda g, y, x: g * (x * xp.arange(2)))
    def scaled(x):
        return x[[True, True]] * 3

    value, gradient = tp.value_and_grad(lambda x: xp.sum(scaled(x)[[-1]]))(xp.asarray([2.0, 5.0]))

    assert (value.item(), gradient.tolist()) == (15, [0, 5])


def test_a_custom_gradient_gets_its_arguments_as_they_were():
    @tp.custom_gradient(lambda g, y, terms, scales: [g * scales[0] for _ in terms])
    def total(terms, scales):
        return sum(terms) * scales[0]

    def loss(x):
        terms, scale = [x, x], xp.asarray([2.0, 3.0])
        terms.append(total(terms, scales=[scale]))
        scale[0] = 9
        return xp.sum(terms[-1])

    assert tp.value_and_grad(loss)(tp.ones(2))[1].tolist() == [4, 6]


@pytest.mark.parametrize(
    "read", [lambda w: w, lambda w: w[:], lambda w: w.flatten(), lambda w: +w, copy.copy]
)
def test_a_checkpoint_runs_again_on_what_an_array_held(read):
    layer = nn.Module()
    layer.weights = xp.asarray([2.0, 3.0])

    def loss(x):
        scaled = tp.checkpoint(lambda x: tp.multiply(x, read(layer.weights)))
        first = scaled(x)
        layer.weights[0] = 10
        second = scaled(x)
        layer.weights[1] = 100
        return xp.sum(first + second)

    assert tp.value_and_grad(loss)(xp.ones(2))[1].tolist() == [12, 6]
    assert layer.weights.tolist() == [10, 100]


def test_a_checkpoint_keeps_no_array_that_its_function_made():
    made = []

    @tp.checkpoint
    def layer(x):
        hidden = xp.exp(x)
        made.append(weakref.ref(hidden._read()))
        return hidden * 2

    def loss(x):
        y = layer(x)
        assert made[0]() is None
        return xp.sum(y)

    assert tp.value_and_grad(loss)(tp.zeros(2))[1].tolist() == [2, 2]


def test_a_captured_function_replays_on_arrays(device):
    captured, runs = counted(lambda x: {"total": rectified(x), "same": x})

    for seed in range(3):
        x = xp.asarray(noise(4, seed=seed))
        got = captured(x)
        assert_close(got, {"total": rectified(x), "same": x})
        assert {type(y) for y in got.values()} == {xp.Array}
    assert len(runs) == 1


def test_a_captured_function_notices_an_assignment_to_what_it_reads():
    enclosed, held = xp.ones(2), Plain(xp.ones(2))
    captured, runs = counted(lambda x, holder: x * enclosed * holder.x)
    x = tp.ones(2)

    assert [captured(x, held).tolist() for _ in range(2)] == [[1, 1]] * 2
    assert len(runs) == 1
    enclosed[0] = 2
    assert captured(x, held).tolist() == [2, 1]
    held.x[1] = 3
    assert captured(x, held).tolist() == [2, 3]


def test_a_captured_functions_assignments_reach_its_caller():
    x, total = xp.zeros(2), xp.zeros(1)

    @tp.capture
    def count(x):
        x[0] += 1

    @tp.capture
    def add(x):
        total[0] += xp.sum(x)

    for _ in range(3):
        count(x)
        add(x)

    assert (x.tolist(), total.tolist()) == ([3, 0], [6])


def test_a_mask_under_capture_is_refused():
    with pytest.raises(RuntimeError, match="indexing by a mask: the shape of the result depends"):
        tp.capture(lambda x: x[x > 0])(xp.ones(2))


def test_modules_variables_and_files_take_arrays(tmp_path):
    model = mlp()
    x = noise(3, next(iter(model.parameters())).shape[1])
    array = xp.asarray(x)
    variable, parameter = tp.Variable(array), nn.Parameter(array)
    loss_and_grads = nn.value_and_grad(model, lambda x: xp.mean(model(x)))

    assert_same(loss_and_grads(array), loss_and_grads(x))
    tp.save(tmp_path / "x.safetensors", {"x": array})
    array[0] = 0
    assert_same(
        [variable.value, parameter.value, tp.load(tmp_path / "x.safetensors")["x"]], [x] * 3
    )
    variable.assign(array)
    assert_same(variable.value, array)
