"""Methods, variables as operands, the default device, and errors in the user's terms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from modules import assert_close, assert_same, noise

import tensorproof as tp
from tensorproof import nn

REDUCTIONS = "sum prod mean max min argmax argmin any all logsumexp var std"
FUNCTIONS = "abs round exp log sqrt rsqrt square tanh sigmoid contiguous squeeze"
METHODS = {
    **dict.fromkeys(REDUCTIONS.split(), (1, True)),
    **dict.fromkeys(FUNCTIONS.split(), ()),
    **dict.fromkeys(["cumsum", "softmax", "log_softmax"], (0,)),
    "reshape": ((3, 2),),
    "permute": ((2, 0, 1),),
    "swapaxes": (0, 1),
    "clip": (0.2, 0.5),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_is_its_op_and_a_variable_serves_for_a_tensor(name):
    x, op = abs(noise(2, 3, 1)), getattr(tp, name)
    wanted = op(x, *METHODS[name])

    for holder in (x, tp.Variable(x), nn.Parameter(x)):
        assert_same(getattr(holder, name)(*METHODS[name]), wanted)
        assert_same(op(holder, *METHODS[name]), wanted)


def test_the_other_methods_and_numpys_functions():
    x = noise(2, 3)
    array = x.numpy()

    assert_same([x.reshape(3, -1), x.permute(1, 0)], [array.reshape(3, 2), array.T])
    assert_same([x.flatten(), x.astype("f64")], [array.ravel(), array.astype(np.float64)])
    assert_close([x.std(correction=1), x.var()], [array.std(ddof=1), array.var()])
    for function in (np.sum, np.mean, np.max, np.round, np.transpose, np.cumsum, np.squeeze):
        assert_same(function(x), function(array))


def test_augmented_assignment_writes_a_variable_and_rebinds_a_tensor():
    x = first = tp.ones(2)
    v = same = tp.Variable(x)

    x += 1
    v += x
    v *= 4
    v -= 2
    v /= 5

    assert (first.tolist(), same.tolist(), v is same) == ([1, 1], [2, 2], True)


def test_the_default_device_holds_inside_for_this_thread():
    def devices():
        key = tp.random.key(0)
        made = [tp.ones(1), tp.asarray([1]), tp.arange(2), key, tp.random.normal(key, 1)]
        return {x.device for x in (*made, nn.Linear(1, 1).weight)}

    outside = devices()
    with tp.default_device("numpy"), ThreadPoolExecutor(1) as pool:
        assert devices() == {"numpy"}
        assert pool.submit(devices).result() == outside
        assert tp.default_device("cpu")(devices)() == {"cpu"}
    assert devices() == outside
    with pytest.raises(ValueError, match="did you mean 'numpy'"):
        tp.default_device("nunpy")


def test_a_replay_follows_the_default_device():
    ones = tp.capture(lambda: tp.ones(1))

    assert [tp.default_device(d)(ones)().device for d in ("cpu", "numpy")] == ["cpu", "numpy"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([[1, 2, 3], [4]], r"\[0\] is 3 long and \[1\] is 1 long"),
        ([[[1], [2]], [[3], 4]], r"\[1\]\[0\] is 1 long and \[1\]\[1\] is a number"),
        ([tp.ones(2), tp.ones(3)], r"\[0\] is 2 long and \[1\] is 3 long"),
    ],
)
def test_ragged_rows_are_named(rows, words):
    with pytest.raises(ValueError, match=f"^asarray: rows must be of one length, but {words}"):
        tp.asarray(rows)


@pytest.mark.parametrize(
    ("read", "user"),
    [
        (lambda x: x.item(), "item"),
        (lambda x: x.tolist(), "tolist"),
        (lambda x: x.numpy(), r"x\.numpy\(\)"),
        (lambda x: np.asarray(x), r"np\.asarray"),
        (lambda x: 1 if x > 0 else 0, "bool"),
        (int, "int"),
        (float, "float"),
        (lambda x: f"{x:.2f}", "format"),
        (lambda x: x.to("numpy"), "to"),
        (lambda x: np.from_dlpack(x), "dlpack"),
    ],
)
def test_a_read_inside_capture_is_named(read, user):
    with pytest.raises(RuntimeError, match=f"^{user}: a captured function cannot read a value"):
        tp.capture(lambda x: read(x + 1))(tp.ones((), device="cpu"))


@pytest.mark.parametrize("dtype", ["complex64", "datetime64[s]"])
def test_an_unknown_numpy_dtype_is_named(dtype):
    with pytest.raises(TypeError, match=r"^asarray: unknown dtype '\w+64.*'; use one of bool"):
        tp.asarray(np.zeros(2, dtype))


@pytest.mark.parametrize(
    ("owner", "name", "remedy"),
    [
        (tp.ones(1), "clamp", "x.clip"),
        (tp.ones(1), "repeat", "tp.tile"),
        (tp, "concatenate", "tp.concat"),
        (tp, "multinomial", "tp.random.categorical"),
    ],
)
def test_a_name_of_numpys_or_pytorchs_leads_to_ours(owner, name, remedy):
    with pytest.raises(AttributeError, match=f"; use {remedy}"):
        getattr(owner, name)


def test_a_keyword_of_pytorchs_leads_to_ours():
    with pytest.raises(TypeError, match=r"^softmax: .* 'dim'; use `axis=`"):
        tp.softmax(tp.ones(2), dim=0)
    with pytest.raises(TypeError, match=r"^sum: .* 'keepdim'; use `keepdims=`"):
        tp.sum(tp.ones(2), 0, keepdim=True)
