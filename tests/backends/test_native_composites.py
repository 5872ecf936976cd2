"""Kernels that stand in for several passes, at sizes that are shared between threads."""

from itertools import combinations

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.backends.cpu import _native
from tensorproof.kernels.devices import working_devices
from tensorproof.kernels.op import OPS
from tensorproof.kernels.plan import intercept

pytestmark = pytest.mark.parametrize("cpu", [d for d in working_devices() if d.startswith("cpu")])

CALLS = """tp.tril(x, 3); tp.triu(x.mT, -70); tp.eye(333, 301, -7, dtype, cpu)
    tp.pad(x, ((0, 1), (2, 0), (1, 3)), constant_values=5); tp.slice_update(x, x[:, :9], 4, 1)
    tp.arange(60_001, dtype=dtype, device=cpu); tp.linspace(-3.1, 7, 70_001, dtype, cpu)
    tp.linspace(1, 0, 999, dtype, cpu, endpoint=False); tp.one_hot(tp.argmax(x, 1), 211, dtype)
    tp.random.uniform(key, 30_001, dtype); tp.random.normal(key, 30_001, dtype)
    tp.random.randint(key, 9_001, -7, 99, "int8"); tp.random.randint(key, 9_001, -2**63, 2**62)"""


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("call", [c.strip() for c in CALLS.replace("\n", ";").split(";")])
def test_a_kernel_gives_the_bits_of_its_body(cpu, call, dtype):
    key = tp.random.key(3, cpu)
    names = {"tp": tp, "cpu": cpu, "dtype": dtype, "key": key}
    names["x"] = tp.random.normal(key, (2, 211, 157), dtype)
    replaced = []

    def by_body(plan, arguments, proceed):
        if not call.partition("(")[0].endswith(f".{plan.call.op}"):
            return proceed()
        replaced.append(plan.kernel.name)
        return OPS[plan.call.op].body(*arguments)

    with intercept(by_body):
        wanted = eval(call, names)
    assert replaced[0].startswith("native.")
    assert eval(call, names).numpy().tobytes() == wanted.numpy().tobytes()


def test_the_calls_above_are_shared_between_threads(cpu):
    x, before = tp.zeros((2, 211, 157), device=cpu), _native.kernel_usage()
    tp.tril(x), tp.linspace(-3.1, 7, 70_001, device=cpu), tp.one_hot(tp.argmax(x, 1), 211)
    after = _native.kernel_usage()
    assert all(after[name][1] > before[name][1] for name in ("band", "linspace", "one_hot"))


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float64"])
def test_axes_that_lie_apart_are_reduced_without_a_copy(cpu, dtype):
    values = np.random.default_rng(0).integers(-9, 10, (3, 4, 5, 6, 7))
    x = tp.asarray(values, dtype, cpu)
    for axes in (*combinations(range(5), 2), *combinations(range(5), 3)):
        for op in ("sum", "min") if dtype == "int8" else ("sum", "max", "mean", "var"):
            got = getattr(tp, op)(x, axes).astype("float64").numpy()
            tolerance = 2**-8 if dtype == "bfloat16" else 1e-14
            np.testing.assert_allclose(got, getattr(np, op)(values, axes), tolerance)
    assert tp.explain(tp.sum, x, (0, 2, 4)).kernel.count("copy") == 0


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "power"), [("float16", 14), ("float32", 120), ("float64", 1000)])
def test_a_product_comes_back_into_range(cpu, dtype, power, axis):
    factors = np.repeat([2.0**power, -(2.0**-power), 3], [4001, 4001, 1])
    rows = np.stack([factors * (np.arange(8003) != n - 10) for n in range(11)])
    x = tp.asarray(np.moveaxis(rows, 1, axis), dtype, cpu)
    assert tp.prod(x, axis).tolist() == [-3] * 10 + [0]


@pytest.mark.parametrize("index_dtype", ["int16", "int64"])
def test_of_many_bad_indices_the_first_is_named(cpu, index_dtype):
    indices = np.zeros((300, 100), index_dtype)
    indices[140, 7], indices[140:, 50] = -3, 999
    with pytest.raises(IndexError, match="-3 in `indices`"):
        tp.take_along_axis(tp.zeros((300, 9), device=cpu), tp.asarray(indices, device=cpu))


def test_transposed_operands_are_transposed_once(cpu):
    a, b = np.random.default_rng(0).standard_normal((2, 3, 70, 90))
    x, y = (tp.asarray(values, device=cpu).mT for values in (a, b))
    assert tp.explain(tp.add, x, y).kernel == "native.elementwise+transpose"
    np.testing.assert_array_equal(tp.clip(x, y, 0.5).numpy(), np.clip(a, b, 0.5).mT)


@pytest.mark.parametrize("op", ["gelu", "erf", "softplus", "log1p"])
def test_a_table_holds_what_float32_computes(cpu, op):
    x = tp.bitcast(tp.arange(2**16, dtype="uint16", device=cpu), "bfloat16")
    function = getattr(tp, op)
    got, wanted = function(x), function(x.astype("float32")).astype("bfloat16")
    np.testing.assert_array_equal(got.astype("float32").numpy(), wanted.astype("float32").numpy())
