import math
from decimal import Decimal

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels import dtypes
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.dispatch import Decline, Kernel, KernelTable
from tensorproof.kernels.errors import MissingKernelError
from tensorproof.kernels.op import OPS, PLANS_PER_OP
from tensorproof.kernels.plan import intercept


def plans_made(op):
    return OPS[op].plan_for.cache_info().misses


def forget_plans(op):
    OPS[op].plan_for.cache_clear()
    OPS[op].plan_as_called.cache_clear()


def test_offsets_and_changing_scalars_need_no_new_plan(device):
    x, v = tp.arange(50.0, device=device), tp.Variable(tp.zeros(50, device=device))

    def step(i):
        v.write(x[i : i + 3] * float(i) + tp.full(3, i / 2, device=device), i)

    step(0)
    before = [plans_made(op) for op in OPS]
    for i in range(1, 40):
        step(i)

    assert [plans_made(op) for op in OPS] == before
    assert v.value[39].item() == 39 * 39 + 19.5


def test_the_plan_cache_is_bounded():
    for length in range(PLANS_PER_OP + 10):
        tp.negative(tp.zeros(length))

    assert OPS["negative"].plan_for.cache_info().currsize == PLANS_PER_OP


def test_equal_python_values_are_not_confused(device):
    x = tp.ones((2, 2), device=device)
    tp.sum(x, 1), tp.sum(x, (0, 1))

    assert [math.copysign(1, (x * zero)[0, 0].item()) for zero in (0.0, -0.0, 0)] == [1, -1, 1]
    for axis in (1.0, True):
        with pytest.raises(TypeError, match="integer"):
            tp.sum(x, axis)


def outcome(call, argument):
    try:
        result = call(argument)
    except (TypeError, ValueError) as error:
        return repr(error)
    return result.shape, result.numpy().tobytes()


SIX = tp.reshape(tp.arange(6.0, device="numpy"), (1, 6)) * -1
LEASED = tp.Variable(SIX).value


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda n: tp.reshape(SIX, (6, n)),
        lambda n: tp.reshape(SIX, [6, n]),
        lambda n: tp.reshape(SIX, shape=(6, n)),
        lambda n: tp.reshape(LEASED, (6, n)),
        lambda n: tp.broadcast_to(SIX, (n, 6)),
        lambda n: tp.permute(SIX, (n, 1 - int(n))),
        lambda n: tp.squeeze(SIX, (n,)),
        lambda n: tp.sum(SIX, (n,)),
        lambda n: tp.var(SIX, axis=[n]),
        lambda n: tp.var(SIX, correction=n),
        lambda n: tp.argmax(SIX, n, n),
        lambda n: tp.topk(SIX, n).values,
        lambda n: tp.concat([SIX, SIX], n),
        lambda n: tp.zeros((n, 2)),
        lambda n: tp.random.uniform(tp.random.key(0), (n,)),
        lambda n: tp.rms_norm(SIX, eps=n),
        lambda n: tp.adamw(*[SIX.to("cpu")] * 4, 0.1, 1, betas=(n, 0.5))[1],
        lambda n: tp.adamw(*[SIX.to("cpu")] * 4, 0.1, 1, eps=n, decay=n)[0],
    ],
)
def test_a_cached_plan_changes_no_result_and_no_error(call, number):
    kinds = (int, float, bool, np.int64, np.float32, np.bool_, Decimal)
    spellings = [kind(number) for kind in kinds] + [-0.0] * (number == 0)
    used, on_a_miss = set(), []
    with intercept(lambda plan, _, proceed: (used.add(plan.call.op), proceed())[1]):
        outcome(call, number)
    for spelling in spellings:
        for op in used:
            forget_plans(op)
        on_a_miss.append(outcome(call, spelling))

    assert [outcome(call, spelling) for spelling in spellings * 2] == on_a_miss * 2


def test_a_shape_of_floats_is_refused_after_its_integers_were_planned():
    tp.reshape(SIX, (6,))

    with pytest.raises(TypeError, match="reshape: `shape` must be an integer, got float"):
        tp.reshape(SIX, (6.0,))


def test_a_numpy_bool_is_no_integer():
    with pytest.raises(TypeError, match="must be an integer, got bool"):
        tp.sum(SIX, np.True_)


def test_an_axis_that_can_change_is_read_on_every_call():
    class Axis:
        def __index__(self):
            return self.value

    axis = Axis()
    for axis.value, shape in [(0, (6,)), (1, (1,))]:
        assert tp.sum(SIX, axis).shape == tp.sum(SIX, (axis,)).shape == shape


def test_keywords_and_lists_reach_the_same_result():
    x = tp.reshape(tp.arange(6), [2, 3])

    assert tp.sum(keepdims=True, axis=[0, 1], x=x).tolist() == [[15]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: tp.zeros((8, 64)) + tp.zeros(64, "i32"),
            TypeError,
            "add: dtypes differ, float32[8, 64] and int32[64]; cast one with tp.cast",
        ),
        (lambda x: x + x.to("numpy"), ValueError, "add: devices differ, cpu and numpy"),
        (lambda x: tp.add(1, 2), TypeError, "add: `x1` must be a Tensor, got int"),
        (lambda x: tp.softmax([1.0]), TypeError, "softmax: `x` must be a Tensor, got list"),
        (lambda x: tp.softmax(x, dim=0), TypeError, "softmax: got an unexpected keyword"),
        (lambda x: tp.softmax(x, 0, axis=0), TypeError, "softmax: multiple values"),
        (lambda x: tp.softmax(x, 0, 0), TypeError, "softmax: too many positional"),
        (lambda x: tp.cast(x), TypeError, "cast: missing a required argument: 'dtype'"),
        (lambda x: tp.var(x, 0, False, 1), TypeError, "var: too many positional"),
        (lambda x: tp.rms_norm(x, eps=1e39), ValueError, "rms_norm: `eps` is too large"),
        (
            lambda x: tp.attention(*[x[None, None, None]] * 3, scale=1e39),
            ValueError,
            "attention: `scale`",
        ),
        (lambda x: tp.topk(x, x), TypeError, "topk: `k` must be an integer, got Tensor"),
        (lambda x: tp.sum(x, {0: 1}), TypeError, "sum: `axis` must be an integer, got dict"),
        (
            lambda x: tp.zeros(1, device="cpuu"),
            ValueError,
            "zeros: unknown device 'cpuu'; did you mean 'cpu'?",
        ),
        (lambda x: tp.zeros(1, device="cpu:sse9"), ValueError, "zeros: unknown device 'cpu:sse9'"),
        (lambda x: tp.zeros(1, device=0), TypeError, "zeros: a device is a name"),
    ],
)
def test_errors_name_the_op_and_the_cause(call, error, message):
    with pytest.raises(error) as raised:
        call(tp.zeros(2))

    assert str(raised.value).startswith(message)


@pytest.mark.parametrize(
    "make",
    [
        lambda device: tp.zeros((10**6, 10**6), device=device),
        lambda device: tp.zeros((2**40, 2**40), device=device),
        lambda device: tp.arange(1e300, device=device),
        lambda device: tp.ones((10**6, 1), device=device) @ tp.ones((1, 10**6), device=device),
        lambda device: tp.argsort(tp.broadcast_to(tp.ones((), device=device), (2**40,))),
        lambda device: tp.broadcast_to(tp.ones((), device=device), (2**40,)).numpy(),
    ],
)
def test_a_tensor_too_large_for_memory_is_refused_in_one_line(make, device):
    with pytest.raises(MemoryError, match=r"^\S+: [^\n]*memory[^\n]*$"):
        make(device)


def test_builders_are_tried_in_order_and_a_gap_is_named(monkeypatch):
    table = KernelTable()
    table.register("sin", dtypes.FLOATS)(lambda call: Decline("not today"))
    table.register("sin", [tp.float32])(lambda call: Kernel("second", lambda x: x + 1))
    x, half = tp.zeros(7, device="numpy"), tp.zeros(7, "f16", "numpy")
    monkeypatch.setattr(backend_for("numpy"), "table", table)
    forget_plans("sin")
    try:
        assert tp.sin(x).tolist() == [1] * 7
        assert "second\n  (declined: not today)" in str(tp.explain(tp.sin, x))
        with pytest.raises(MissingKernelError, match="numpy has no kernel for float16; not today"):
            tp.sin(half)
    finally:
        forget_plans("sin")


def test_explain_shows_kernels_copies_and_decompositions():
    x = tp.zeros((64, 32))
    half = tp.cast(x, "f16")

    assert tp.explain(tp.softmax, x).kernel == "native.softmax_rows"
    assert "copies float32[32, 64] to make it dense" in str(tp.explain(tp.rms_norm, x.T))
    assert "copies" not in str(tp.explain(tp.matmul, x, half.T))
    assert "copies float16[32, 64] as float32" in str(
        tp.explain(tp.matmul, x.to("numpy"), half.T.to("numpy"))
    )
    assert "decomposed\n  max(" in str(tp.explain(tp.softmax, x.to("numpy")))
    assert "copy(" in str(tp.explain(tp.reshape, x.T, -1))


def test_explain_runs_nothing():
    vast = tp.broadcast_to(tp.ones(()), (2**25, 2**25))

    assert tp.explain(lambda: tp.exp(vast) + 1).kernel == "native.elementwise"
    with pytest.raises(RuntimeError, match="nothing runs"):
        tp.explain(lambda: tp.sum(vast).item())


def test_interceptors_nest_and_see_inside_composites():
    seen = []

    def watcher(name):
        def handle(plan, arguments, proceed):
            seen.append((name, plan.call.op))
            if name == "outer":
                tp.abs(arguments[0])  # a handler does not see its own ops
            return proceed()

        return handle

    x = tp.asarray([-1.0, 2.0], device="numpy")
    with intercept(watcher("outer")), intercept(watcher("inner")):
        y = tp.relu(x)

    assert y.tolist() == [0, 2]
    assert seen == [
        ("inner", "relu"),
        ("outer", "relu"),
        ("inner", "maximum"),
        ("outer", "maximum"),
    ]
