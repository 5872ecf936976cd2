"""Row-major products through `Blas`, as the column-major model of cuBLAS computes them."""

import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuda_host import HostRunError, cublas_model
from cuda_host.samples import Samples
from tensorproof.backends.cuda import cublas
from tensorproof.backends.cuda.cublas import MAX_SIZE, Blas
from tensorproof.kernels.dtypes import as_dtype

PAIRS = [(name, name) for name in ("float16", "bfloat16", "float32", "float64")]
PAIRS += [("float16", "float32"), ("bfloat16", "float32")]
SQUARE = {
    **dict.fromkeys(["transpose_a", "transpose_b"], False),
    **dict.fromkeys(["m", "n", "k", "lda", "ldb", "ldc", "batches"], 2),
    **dict.fromkeys(["stride_a", "stride_b", "stride_c"], 4),
    **dict.fromkeys(["dtype", "out_dtype"], "float32"),
}


@pytest.fixture(scope="module")
def second_gpu():
    gpu = Samples(1, gpus=2)
    return gpu, Blas(gpu)


@given(
    sizes=st.tuples(*[st.integers(1, 5)] * 2, st.integers(0, 5), st.integers(1, 3)),
    transposed=st.tuples(st.booleans(), st.booleans()),
    broadcast=st.tuples(st.booleans(), st.booleans()),
    padding=st.tuples(*[st.integers(0, 3)] * 3),
    dtypes=st.sampled_from(PAIRS),
)
def test_every_layout_gives_the_row_major_product(
    second_gpu, sizes, transposed, broadcast, padding, dtypes
):
    (gpu, blas), (m, n, k, batches), random = second_gpu, sizes, np.random.default_rng(0)

    def stored(rows, columns, pad, dtype, is_transposed=False, is_broadcast=False):
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        shape = 1 if is_broadcast else batches, rows + pad, columns + pad
        whole = random.integers(-4, 5, shape).astype(as_dtype(dtype).numpy)
        part = whole[:, :rows, :columns]
        pitch = shape[2] if rows > 1 else 0
        return whole, part.mT if is_transposed else part, pitch, whole[0].size * (not is_broadcast)

    a, left, lda, stride_a = stored(m, k, padding[0], dtypes[0], transposed[0], broadcast[0])
    b, right, ldb, stride_b = stored(k, n, padding[1], dtypes[0], transposed[1], broadcast[1])
    c, out, ldc, stride_c = stored(m, n, padding[2], dtypes[1])
    values = *transposed, m, n, k, lda, ldb, ldc, batches, stride_a, stride_b, stride_c, *dtypes
    memories = [gpu.put(array) for array in (a, b, c)]
    blas.gemm(**dict(zip(SQUARE, values, strict=True)))(*(memory.ptr for memory in memories))
    out[...] = left.astype(float) @ right.astype(float)
    assert np.array_equal(gpu.get(memories[2], c.shape, c.dtype), c)


def multiply(gpu, blas, offset=0, **changes):
    memories = [gpu.put(np.ones(8, np.float32)) for _ in range(3)]
    blas.gemm(**SQUARE | changes)(*(memory.ptr + offset for memory in memories))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lda": 1}, "ldb is 1, for 2 rows"),
        ({"ldc": 1}, "ldc is 1"),
        ({"stride_b": 5}, "A, 36 bytes .* not within one live allocation"),
        ({"stride_c": 3}, "matrices of C overlap"),
        ({"stride_a": -4}, "negative"),
        ({"out_dtype": "float16"}, "unsupported types"),
        ({"offset": 2}, "misaligned"),
    ],
)
def test_the_model_refuses_what_cublas_would_not_compute(second_gpu, changes, message):
    with pytest.raises(HostRunError, match=message):
        multiply(*second_gpu, **changes)


def test_the_model_refuses_a_lax_math_mode_and_a_lost_workspace(monkeypatch):
    gpu = Samples()
    blas = Blas(gpu)
    multiply(gpu, blas)
    gpu.cublas.cublasSetStream_v2(blas._handle, ctypes.c_void_p(gpu.stream))
    with pytest.raises(HostRunError, match="no workspace"):
        multiply(gpu, blas)
    monkeypatch.setattr(cublas, "_DISALLOW_REDUCED_PRECISION_REDUCTION", 0)
    with pytest.raises(HostRunError, match="math mode"):
        multiply(gpu, Blas(gpu))


def test_a_size_that_would_wrap_is_refused(second_gpu):
    with pytest.raises(ValueError, match="above 2147483647"):
        multiply(*second_gpu, ldb=MAX_SIZE + 1)


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(3, MemoryError, "no memory left for cuBLAS"), (13, RuntimeError, "cublasCreate_v2 .* 13")],
)
def test_a_failure_raises(status, error, message):
    gpu = Samples()
    gpu.cublas.status = status
    with pytest.raises(error, match=message):
        Blas(gpu)


def test_the_models_constants_are_nvidias():
    nvidia = pytest.importorskip("nvmath.bindings.cublas")
    data_type = pytest.importorskip("nvmath").CudaDataType
    names = {code: data_type(code).name for code in cublas_model.DATA_TYPES}
    assert {names[code]: dtype.name for code, dtype in cublas_model.DATA_TYPES.items()} == {
        "CUDA_R_16F": "float16",
        "CUDA_R_16BF": "bfloat16",
        "CUDA_R_32F": "float32",
        "CUDA_R_64F": "float64",
    }
    for code, dtype in cublas_model.COMPUTE_TYPES.items():
        assert nvidia.ComputeType(code).name == f"COMPUTE_{8 * dtype.itemsize}F"
    assert nvidia.Math.DISALLOW_REDUCED_PRECISION_REDUCTION == cublas_model.STRICT_MATH
    assert (nvidia.Operation.N, nvidia.Operation.T, nvidia.GemmAlgo.DEFAULT) == (0, 1, -1)
