"""`value_and_grad` as a whole. Each op's own gradient is judged by the matrix."""

import copy
import gc
import tracemalloc
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels.autograd.rule import RULES
from tensorproof.kernels.op import OPS

Pair = namedtuple("Pair", "left right")


def floats(*values, device=None):
    return tp.asarray(values, "float32", device)


def gradient(fn, x):
    return tp.value_and_grad(fn)(x)[1]


def derivative(fn, x):
    return gradient(lambda x: tp.sum(fn(x)), x).tolist()


def test_the_gradient_has_the_form_of_the_first_argument(device):
    def one(value):
        return floats(value, device=device)

    def loss(tree, factor, *, offset):
        pair, (last,) = tree["layers"]
        return tp.sum(tree["w"] * pair.left + pair.right * last * factor) + offset

    tree = {"w": one(2), "layers": [Pair(one(3), one(5)), (one(7),)], "bias": None, "none": []}

    value, got = tp.value_and_grad(loss)(tree, 10, offset=1)

    assert value.item() == 357
    assert (list(got), got["bias"], got["none"]) == (list(tree), None, [])
    assert [type(part) for part in (got["layers"], *got["layers"])] == [list, Pair, tuple]
    leaves = [got["w"], *got["layers"][0], *got["layers"][1]]
    assert [leaf.item() for leaf in leaves] == [3, 2, 70, 50]
    assert {leaf.device for leaf in leaves} == {device}


def test_each_gradient_is_dense_and_in_its_operands_dtype_even_if_unused():
    tree = [tp.ones((2, 3), "bfloat16").T, tp.ones((4,), "float16")]

    used, unused = gradient(lambda xs: tp.sum(tp.cast(xs[0], "float64")), tree)

    assert (used.dtype, used.tolist(), used.is_contiguous) == (tp.bfloat16, [[1, 1]] * 3, True)
    assert (unused.dtype, unused.tolist(), unused.is_contiguous) == (tp.float16, [0] * 4, True)


def test_one_tensor_in_two_places_is_two_inputs_and_a_constant_elsewhere():
    x = floats(3)

    first, second = gradient(lambda xs: tp.sum(xs[0] * 2 + xs[1] * x), [x, x])

    assert (first.item(), second.item()) == (2, 3)


def test_every_use_adds_its_share():
    def uses(x):
        return tp.concat([x[:2], x[1:3] * 10, x[::-1][:1] * 100, x[::3] * 1000, x * x])

    assert derivative(uses, floats(1, 2, 3, 4, 5)) == [1003, 15, 16, 1008, 110]


def test_the_value_may_be_the_input_or_a_constant():
    assert gradient(lambda x: x, tp.asarray(3.0)).item() == 1
    assert gradient(lambda x: tp.asarray(1.0), tp.asarray(3.0)).item() == 0


def test_aux_is_handed_on_and_takes_no_part():
    def loss(x):
        return tp.sum(x * x), {"doubled": x * 2, "note": "text"}

    (value, aux), got = tp.value_and_grad(loss, has_aux=True)(floats(1, 2))

    assert (value.item(), got.tolist()) == (5, [2, 4])
    assert (aux["doubled"].tolist(), aux["note"]) == ([2, 4], "text")


def holds_itself():
    tree = []
    tree.append(tree)
    return tree


@pytest.mark.parametrize(
    ("fn", "has_aux", "tree", "error", "cause"),
    [
        (tp.sum, False, {"ids": [tp.arange(3)]}, TypeError, r"\['ids'\]\[0\].*only floats"),
        (tp.sum, False, Pair(floats(1), 0.5), TypeError, r"\.right"),
        (tp.sum, False, np.ones(3), TypeError, "ndarray"),
        (tp.sum, False, [tp.Variable(tp.arange(2))], TypeError, "only floats"),
        (tp.sum, False, holds_itself(), ValueError, "holds itself"),
        (tp.exp, False, floats(1, 2), ValueError, "reduce it"),
        (tp.argmax, False, floats(1, 2), TypeError, "0-d float"),
        (lambda x: (tp.sum(x), 1), False, floats(1), TypeError, "has_aux=True"),
        (tp.sum, True, floats(1), TypeError, "a pair"),
        (tp.sum, "yes", floats(1), TypeError, "has_aux"),
        ("sum", False, floats(1), TypeError, "must be a function"),
    ],
)
def test_wrong_use_is_named(fn, has_aux, tree, error, cause):
    with pytest.raises(error, match=f"^value_and_grad: .*{cause}"):
        tp.value_and_grad(fn, has_aux)(tree)


def quantized(x, scales):
    return tp.quantized_matmul(x, tp.full((1, 2), 0x99999999, "uint32"), scales, bits=4)


def selected(scales):
    return tp.quantized_select(tp.arange(1), tp.zeros((1, 2), "uint32"), scales, bits=4)


WAYS_OUT = {
    "bitcast": lambda x: tp.bitcast(x, "int32"),
    "scales of a product": lambda x: quantized(tp.ones(16), x[None]),
    "scales of rows": lambda x: selected(x[None]),
    "item": lambda x: x.item(),
    "float": lambda x: float(x[0]),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "np.asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "new variable": tp.Variable,
    "assign": lambda x: tp.Variable(floats(0)).assign(x),
    "write": lambda x: tp.Variable(floats(0, 0)).write(x, 1),
}


@pytest.mark.parametrize("way", WAYS_OUT.values(), ids=WAYS_OUT)
def test_what_would_lose_a_gradient_raises_until_it_is_stopped(way):
    def loss(x, before):
        way(before(x * 2))
        return tp.sum(x)

    with pytest.raises(TypeError, match=r"no gradient passes through.*stop_gradient"):
        tp.value_and_grad(loss)(floats(1), lambda x: x)
    assert tp.value_and_grad(loss)(floats(1), tp.stop_gradient)[1].item() == 1


COPIES = {
    "asarray": tp.asarray,
    "asarray to a dtype": lambda x: tp.asarray(x, "float64"),
    "asarray to a device": lambda x: tp.asarray(x, device="numpy").to("cpu"),
    "asarray of a list": lambda x: tp.asarray([x[0]]),
    "to the same device": lambda x: x.to("cpu"),
    "to another device": lambda x: x.to("numpy").to("cpu"),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "bitcast to itself": lambda x: tp.bitcast(x, "float32"),
    "a fill value": lambda x: tp.full((1,), x[0]),
    "an attribute": lambda x: tp.arange(x[0], 4.0),
    "plus": lambda x: +x,
    "iteration": lambda x: next(iter(x)),
}


@pytest.mark.parametrize("way", COPIES.values(), ids=COPIES)
def test_a_copy_keeps_the_gradient_or_raises(way):
    try:
        got = derivative(way, floats(3))
    except TypeError:
        return
    assert got == [1]


def test_a_primitive_with_no_rule_raises(monkeypatch):
    monkeypatch.delitem(RULES, "exp")

    with pytest.raises(TypeError, match=r"^exp: no gradient passes through this op"):
        derivative(tp.exp, floats(1))
    assert derivative(lambda x: x * tp.exp(floats(0)), floats(1)) == [1]


def test_every_rule_is_for_an_op():
    assert RULES.keys() <= OPS.keys()


def test_integers_bools_and_stopped_tensors_are_constants():
    def mixed(x):
        whole = tp.cast(tp.cast(x, "int32"), "float32")
        chosen = tp.index_select(x, tp.argmax(x)) if tp.any(x > 0) else x
        return x * whole + x * tp.stop_gradient(x) + chosen

    assert derivative(mixed, floats(1.5, 2.5)) == [2.5, 6.5]


def test_a_variable_is_a_constant_and_its_value_an_input():
    weight, count = tp.Variable(floats(3)), tp.Variable(floats(0))

    def loss(w):
        count.assign(count.value + 1)
        return tp.sum(w * w * weight.value)

    got = gradient(loss, weight.value)
    weight.assign(weight.value - got)

    assert (got.item(), weight.value.item(), count.value.item()) == (18, -15, 1)


def test_a_variable_that_is_written_before_the_backward_pass_reads_it_raises():
    factor = tp.Variable(floats(3))

    def loss(x):
        value = tp.sum(x * factor.value)
        factor.assign(floats(4))
        return value

    with pytest.raises(RuntimeError, match="Variable"):
        gradient(loss, floats(1))


@pytest.mark.parametrize(
    ("fn", "values", "wanted"),
    [
        (tp.relu, (-1, 0, 1), [0, 0, 1]),
        (tp.abs, (-1, 0, 1), [-1, 0, 1]),
        (lambda x: tp.maximum(x, 1), (0, 1, 2), [0, 0.5, 1]),
        (lambda x: tp.clip(x, 0, 1), (-1, 0, 1, 2), [0, 1, 1, 0]),
        (tp.max, (2, 2, 1, 2, 2), [0.25, 0.25, 0, 0.25, 0.25]),
        (lambda x: tp.topk(x, 1)[0], (1, 2, 2), [0, 1, 0]),
        (lambda x: x**0, (0, 2), [0, 0]),
        (lambda x: 0**x, (1, 2), [0, 0]),
        (tp.logsumexp, (-np.inf, -np.inf), [0, 0]),
    ],
)
def test_the_slope_at_a_kink_is_as_documented(fn, values, wanted):
    assert derivative(fn, floats(*values)) == wanted


def test_rounded_activations_pass_their_gradient_straight_through():
    codes, scales = tp.full((1, 2), 0x99999999, "uint32"), tp.full((1, 1), 0.5)

    def product(x):
        return tp.quantized_matmul(x, codes, scales, bits=4, activation_bits=8)

    assert derivative(product, tp.arange(16.0)) == [0.5] * 16


def test_a_quantized_matrix_is_expanded_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr("tensorproof.kernels.ops.quantized._WEIGHTS_AT_ONCE", 16)
    codes, scales = tp.full((5, 2), 0x99999999, "uint32"), tp.arange(5.0)[:, None]

    def product(x):
        return tp.quantized_matmul(x, codes, scales, bits=4) * 10 ** tp.arange(5.0)

    assert derivative(product, tp.ones(16)) == pytest.approx([43210] * 16)


@pytest.mark.parametrize(
    "fn",
    [
        tp.gelu,
        tp.softmax,
        tp.layer_norm,
        lambda x: x[::2] @ x[1::2].T,
        lambda x: tp.cross_entropy(x, tp.arange(4) % 3),
        lambda x: tp.attention(*[x[None, None]] * 3, causal=True),
    ],
)
def test_a_gradient_has_a_gradient(fn):
    x, direction = (tp.random.normal(tp.random.key(n), (4, 3), "float64") for n in (1, 2))

    def along(x):
        return tp.sum(gradient(lambda x: tp.sum(tp.sin(fn(x))), x) * direction)

    difference = (along(x + direction * 1e-5) - along(x - direction * 1e-5)).item() / 2e-5

    assert tp.sum(gradient(along, x) * direction).item() == pytest.approx(difference, 1e-6)


def test_an_inner_gradient_does_not_confuse_the_outer_input_with_its_own():
    def outer(x):
        return x * gradient(lambda y: x * y + y, x)

    assert gradient(outer, tp.asarray(3.0)).item() == 7


def test_an_error_in_the_function_leaves_no_trace():
    kept = []

    def fails(x):
        kept.append(x * 2)
        raise KeyError

    with pytest.raises(KeyError):
        gradient(fails, floats(1))

    assert kept[0].item() == 2


def test_each_thread_has_its_own_tape():
    with ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda n: derivative(lambda x: sum([x * n] * 50), floats(1)), range(8))

    assert list(got) == [[50 * n] for n in range(8)]


def test_a_long_chain_needs_no_recursion():
    assert derivative(lambda x: sum([x] * 5000), floats(1)) == [5000]


def test_a_small_transformer_agrees_with_pytorch(device):
    torch = pytest.importorskip("torch")
    functional, rng = torch.nn.functional, np.random.default_rng(0)
    shapes = {"table": (11, 8), "gain": (8,), "shift": (8,), "qkv": (24, 8), "up": (8, 16)}
    weights = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    ids = rng.integers(0, 11, (3, 7))

    def ours(w, ids):
        x = tp.index_select(w["table"], ids[:, :-1])
        qkv = tp.reshape(tp.layer_norm(x, w["gain"], w["shift"]) @ w["qkv"].T, (3, 6, 3, 2, 4))
        mixed = tp.attention(*tp.permute(qkv, (2, 0, 3, 1, 4)), causal=True)
        x = x + tp.reshape(tp.permute(mixed, (0, 2, 1, 3)), x.shape)
        x = x + tp.gelu(tp.rms_norm(x) @ w["up"]) @ w["up"].T
        return tp.cross_entropy(x @ w["table"].T, ids[:, 1:])

    def theirs(w, ids):
        x = w["table"][ids[:, :-1]]
        qkv = functional.layer_norm(x, (8,), w["gain"], w["shift"]) @ w["qkv"].T
        heads = qkv.reshape(3, 6, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(x.shape)
        x = x + functional.gelu(functional.rms_norm(x, (8,), eps=1e-5) @ w["up"]) @ w["up"].T
        return functional.cross_entropy((x @ w["table"].T).flatten(0, 1), ids[:, 1:].flatten())

    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    wanted = theirs(leaves, torch.tensor(ids))
    wanted.backward()

    tensors = {name: tp.asarray(array, "float32", device) for name, array in weights.items()}
    value, got = tp.value_and_grad(ours)(tensors, tp.asarray(ids, device=device))

    assert value.item() == pytest.approx(wanted.item(), 1e-6)
    for name, leaf in leaves.items():
        np.testing.assert_allclose(got[name].numpy(), leaf.grad, 0, 5e-6, err_msg=name)


@pytest.fixture
def no_collector():
    """So that a cycle of references counts as a leak."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_only_what_a_gradient_needs_is_kept_and_nothing_afterwards():
    seen = {}

    def watched(name, x):
        seen[name] = weakref.ref(x._array)
        return x

    def loss(x):
        value = tp.sum(watched("summed", tp.sin(watched("needed", watched("added", x + 1) + 1))))
        return value, [name for name, array in seen.items() if array() is not None]

    (_, alive), _ = tp.value_and_grad(loss, has_aux=True)(tp.ones(100))

    assert alive == ["needed"]
    assert seen["needed"]() is None


@pytest.mark.usefixtures("no_collector")
def test_the_backward_pass_frees_as_it_goes():
    x, depth = tp.ones(1 << 16, device="numpy"), 20

    def loss(x):
        for _ in range(depth):
            x = tp.sin(x)
        return tp.sum(x)

    gradient(loss, x)
    tracemalloc.start()
    gradient(loss, x)
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert depth - 1 < peak / (4 * x.size) < depth + 6
    assert left < x.size
