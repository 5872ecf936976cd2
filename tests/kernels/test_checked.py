"""`tp.checked`: what it reports, and what it lets pass."""

import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorproof as tp
from tensorproof.kernels import dtypes

INF, NAN = math.inf, math.nan


def fault(op, *args, **kwargs) -> tp.NumericError:
    with pytest.raises(tp.NumericError) as caught, tp.checked():
        op(*args, **kwargs)
    return caught.value


@pytest.fixture
def of(device):
    return lambda values, dtype="f32": tp.asarray(values, dtype, device)


def test_the_error_names_the_op_its_operands_the_layers_and_the_value(of):
    with tp.layer("block 5"), tp.layer("attention"):
        error = fault(tp.matmul, of([[1, 1], [300, 200]], "f16"), of([[100], [200]], "f16"))
    assert str(error) == (
        "matmul in block 5 > attention: 70,000 at [1, 0] does not fit float16, which ends at "
        "65,504; got `a` float16[2, 2] up to 300, `b` float16[2, 1] up to 200"
    )
    assert (error.op, error.layers, error.value) == ("matmul", ("block 5", "attention"), 70000)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_each_kind_of_fault(of):
    big = 2**63 - 1
    for op, arguments, words in [
        (tp.log, [of([1, -2])], "nan at [1]; got `x` float32[2] holding -2"),
        (tp.divide, [of([1]), 0], "finite inputs give inf"),
        (tp.exp, [of(1000, "f64")], "give inf; got `x` float64[] holding 1,000"),
        (tp.exp, [of([100], "bf16")], "2.68812e+43 at [0] does not fit bfloat16"),
        (tp.cast, [of([70000], "i32"), "f16"], "70,000 at [0] does not fit float16"),
        (tp.cast, [of([127.9, 128]), "i8"], "128 at [1] does not fit int8, and saturates at 127"),
        (tp.cast, [of([-0.9, -1]), "u8"], "-1 at [1] does not fit uint8, and saturates at 0"),
        (tp.cast, [of([2.0**63]), "i64"], "saturates"),
        (tp.cast, [of([NAN]), "i32"], "nan at [0] does not fit int32, and becomes 0"),
        (tp.cast, [of([-1], "i8"), "u64"], "wraps to 18,446,744,073,709,551,615"),
        (tp.sum, [of([big, 1], "i64")], "9,223,372,036,854,775,808 does not fit int64"),
        (tp.cumsum, [of([big, 1, -1], "i64")], "808 at [1]"),
        (tp.prod, [of([2**32, 2**32], "u64")], "wraps to 0"),
        (tp.abs, [of([-128], "i8")], "128 at [0] does not fit int8, and wraps to -128"),
        (tp.pow, [of([3], "i64"), 2**40], "does not fit int64"),
        (tp.matmul, [of([big, 2], "i64"), of([1, 1], "i64")], "809 does not fit"),
        (tp.index_add, [of([200], "u8"), of([0, 0], "i8"), of([50, 50], "u8")], "300 at [0]"),
    ]:
        error = fault(op, *arguments)
        assert error.op == op.__name__
        assert words in str(error)


def test_what_is_meant_passes(of, device):
    key, big = tp.random.key(2**64 - 1, device), 2**63 - 1
    with tp.checked():
        assert tp.arange(5, -6, -5, "i8", device).tolist() == [5, 0, -5]
        tp.random.normal(tp.random.split(key)[1], (9,))
        tp.random.bits(key, (9,), "u8")
        assert tp.random.categorical(key, of([-INF, 0])).item() == 1
        tp.bitcast(of([0x7FC00000], "u32"), "f32")
        tp.full((2,), -INF, device=device)
        assert tp.softmax(of([1, 2]) + of([0, -INF])).tolist() == [1, 0]
        assert tp.logsumexp(of([-INF, -INF])).item() == -INF
        tp.log_softmax(of([[0, -INF], [-INF, -INF]]))
        assert tp.gelu(of([1e30]), approximate=True).item() == pytest.approx(1e30)
        assert (of([255], "u8") << 4).item() == 240
        assert (of([5], "i8") // 0).item() == (of([0], "i8") ** -1).item() == 0
        assert tp.sum(of([big, 1, -1], "i64")).item() == big
        assert tp.prod(of([2**62] * 20 + [0], "i64")).item() == 0
        assert (of([big, big - 1024], "i64") @ of([1024 - big, big], "i64")).item() == 0
        assert "exp" in repr(tp.explain(tp.logsumexp, of([1])))
    assert tp.exp(of(1000)).item() == INF


def test_nan_and_inf_from_outside_raise_nothing_and_hide_nothing(of):
    with tp.checked():
        of([INF, NAN, INF, 0]) * of([0, 1, 2, INF]) / 0
        tp.pow(of([2, -2, 0.5]), of([INF, NAN, -INF]))
        tp.sum(of([INF, 3e38, 3e38]))
        tp.layer_norm(of([NAN, NAN]), eps=0)
    assert "at [1]" in str(fault(tp.add, of([1, 3e38]), of([-INF, 3e38])))
    assert "at [1]" in str(fault(tp.sum, of([[NAN, 1], [3e38, 3e38]]), axis=1))


def test_attention_gets_one_verdict_fused_or_not(of):
    def attend(size):
        q = of(np.full((1, 1, 1, 4), size))
        k = of(np.array([size, 1, NAN]).repeat(4).reshape(1, 1, 3, 4))
        return tp.attention(q, k, k, mask=of([0, -INF, 0]), key_length=of([2], "i32"))

    with tp.checked():
        assert attend(2).tolist() == [[[[2] * 4]]]
    error = fault(attend, 1e20)
    assert (error.op, error.value) == ("attention", pytest.approx(4e40))
    assert "in its matmul, 4e+40" in str(error)


def test_gradients_the_optimizer_and_quantized_products_are_checked(of):
    def loss(x):
        with tp.layer("head"):
            return tp.sum(tp.sqrt(x))

    assert fault(tp.value_and_grad(loss), of([0])).layers == ("head", "gradient of sqrt")
    with tp.checked():
        assert tp.value_and_grad(loss)(of([4]))[1].tolist() == [0.25]
    zero = of([0])
    error = fault(tp.adamw, zero, of([1e30]), zero, zero, 1e-3, 1)
    assert (error.op, error.value) == ("adamw", pytest.approx(1e57, rel=1e-3))
    codes, scales = of([[0xFFFFFFFF] * 4], "u32"), of([[100]], "f16")
    error = fault(tp.quantized_matmul, of([[100] * 32], "f16"), codes, scales, bits=4)
    assert (error.op, error.value) == ("quantized_matmul", 32 * 100 * 100 * 7)


@given(
    st.sampled_from(dtypes.INTEGERS),
    st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv]),
    st.data(),
)
def test_an_integer_op_raises_exactly_when_it_wraps(dtype, op, data):
    limits = dtypes.integer_range(dtype)
    edges = st.sampled_from([limits.start, limits.stop - 1, 1, max(limits.start, -1)])
    a, b = (data.draw(edges | st.integers(limits.start, limits.stop - 1)) for _ in "ab")
    true = op(a, b or 1)
    operands = tp.asarray(a, dtype), tp.asarray(b or 1, dtype)
    if true in limits:
        with tp.checked():
            assert op(*operands).item() == true
    else:
        assert fault(op, *operands).value == (true if abs(true) < 2**99 else pytest.approx(true))


def test_a_captured_step_is_checked_even_after_it_was_recorded(of):
    total = tp.Variable(of([1], "f16"))
    step = tp.capture(lambda x: total.assign(total.value * x))
    for _ in range(3):
        step(of([30], "f16"))
    error = fault(step, of([30], "f16"))
    assert (error.op, total.value.tolist()) == ("multiply", [27008])
