"""A native kernel that is asked for a dtype which it lacks must not run as another."""

import pytest

from tensorproof.backends.cpu import _native
from tensorproof.kernels import dtypes

ROWS = {"rows": [], "groups": [], "length": 4, "step": 1, "width": 1}
PRODUCT = {"batches": [], "rows": 1, "columns": 16, "depth": 128} | {
    f"{matrix}_{step}": 1 for matrix in "abc" for step in ("down", "across")
}


@pytest.fixture(params=_native.instruction_sets())
def add_step(request):
    def add(kernel, **parameters):
        codes = {n: dtypes.ALL.index(v) for n, v in parameters.items() if v in dtypes.ALL}
        _native.Program(request.param, 0, False).add_step(kernel, [], parameters | codes)

    return add


@pytest.mark.parametrize(
    ("kernel", "handled"),
    [
        ("logsumexp", dtypes.FLOATS),
        ("matmul_tiny", [dtypes.float32, dtypes.float64]),
        ("matmul_decoding", [dtypes.float16, dtypes.bfloat16, dtypes.float32]),
        ("matmul_few_rows_dot", dtypes.FLOATS),
        ("matmul_packed", [dtypes.float32, dtypes.float64, dtypes.int64, dtypes.uint64]),
    ],
)
def test_a_kernel_is_built_for_its_own_dtypes_alone(add_step, kernel, handled):
    for dtype in dtypes.ALL:
        operands = dict.fromkeys(("dtype", "a_dtype", "b_dtype", "c_dtype"), dtype)
        parameters = (PRODUCT if "matmul" in kernel else ROWS) | operands
        if dtype in handled:
            add_step(kernel, **parameters)
        else:
            with pytest.raises(RuntimeError, match=f"does not handle {dtype.name}$"):
                add_step(kernel, **parameters)


def test_an_integer_product_refuses_a_float_operand(add_step):
    operands = {"a_dtype": dtypes.int8, "b_dtype": dtypes.float16, "c_dtype": dtypes.int64}
    with pytest.raises(RuntimeError, match="does not handle float16"):
        add_step("matmul_packed", dtype=dtypes.int64, **operands, **PRODUCT)


def test_adamw_refuses_moments_that_it_would_misread(add_step):
    with pytest.raises(RuntimeError, match="does not handle float16"):
        add_step("adamw", dtype=dtypes.bfloat16, first_dtype=dtypes.float16)


@pytest.mark.parametrize("kernel", ["logsumexp", "reduce_rows", "cumsum", "copy"])
def test_a_dtype_that_only_python_knows_is_refused(add_step, kernel):
    with pytest.raises(RuntimeError, match=r"`DType` in kernel\.h lacks"):
        add_step(kernel, op="sum", dtype=len(dtypes.ALL), **ROWS)


@pytest.mark.parametrize("kernel", ["reduce_rows", "locate_rows"])
def test_an_unknown_reduction_is_refused(add_step, kernel):
    with pytest.raises(RuntimeError, match=r"no native kernel for .*median"):
        add_step(kernel, op="median", dtype=dtypes.float32, **ROWS)
