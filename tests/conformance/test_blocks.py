"""The contracts of the stored formats: their references against peers, and flawed kernels."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from conformance.subjects import ArrayKernel, judge, sound

from tensorproof.conformance.contracts.block_layouts import LAYOUTS

F32 = np.float32
matmul, select = sound("block_matmul"), sound("block_select")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def weights_of(blocks, scales=None, *, format, out_dtype="float32"):
    return select(np.arange(len(blocks)), blocks, scales, format=format, out_dtype=out_dtype)


@pytest.mark.parametrize("format", ["q4_k", "q5_k", "q6_k", "q4_0", "q5_0", "q8_0", "mxfp4"])
def test_the_reference_reads_any_bytes_as_the_gguf_package_does(format):
    blocks = np.random.default_rng(0).integers(0, 256, (300, 2 * LAYOUTS[format].size), np.uint8)
    if format == "mxfp4":  # whose NaN scale ggml takes for a number
        blocks[:, ::17] %= 255

    theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])

    np.testing.assert_array_equal(weights_of(blocks, format=format), theirs)


def test_the_reference_reads_every_small_float_as_ml_dtypes_does():
    every = np.arange(256, dtype=np.uint8)[:, None]
    pairs = np.tile(np.arange(16, dtype=np.uint8) * 17, (256, 1))
    levels = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(F32).repeat(2)

    float8 = weights_of(every, np.ones((256, 1), F32), format="e4m3")
    mxfp4 = weights_of(pairs, every, format="e2m1")

    np.testing.assert_array_equal(float8, every.view(ml_dtypes.float8_e4m3fn).astype(F32))
    np.testing.assert_array_equal(mxfp4, every.view(ml_dtypes.float8_e8m0fnu).astype(F32) * levels)


def test_the_reference_reads_mxfp4_as_transformers_does():
    torch = pytest.importorskip("torch")
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (1, 40, 3, 16), np.uint8)
    scales = rng.integers(2, 252, (1, 40, 3), np.uint8)

    theirs = mxfp4.convert_moe_packed_tensors(
        torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32
    )

    ours = weights_of(blocks.reshape(40, 48), scales[0], format="e2m1")
    np.testing.assert_array_equal(ours, theirs[0].T.numpy())


def altering(format, change):
    """A product that reads one format's operands wrongly."""

    def kernel(x, *matrix, **options):
        is_own = options["format"] == format and matrix[0].size
        return matmul(x, *(change(*map(np.array, matrix)) if is_own else matrix), **options)

    return kernel


def swaps_the_nibbles(blocks, scales):
    return blocks << 4 | blocks >> 4, scales


def takes_the_factors_as_unsigned(blocks):
    blocks.reshape(len(blocks), -1, 210)[..., 192:208] &= 127
    return (blocks,)


def drops_the_top_bits_of_the_last_scales(blocks):
    blocks.reshape(len(blocks), -1, 144)[..., 4:12] &= 63
    return (blocks,)


def reads_nan_as_a_number(codes, scales):
    return np.where(codes % 128 == 127, codes - 1, codes), scales


def flushes_subnormal_codes(codes, scales):
    return np.where(codes % 128 < 8, 0, codes), scales


def gives_a_ragged_edge_the_scale_before(codes, scales):
    if codes.shape[1] % 128 and scales.shape[1] > 1:
        scales[:, -1] = scales[:, -2]
    return codes, scales


def reads_the_nan_scale_as_a_number(blocks, scales):
    return blocks, np.where(scales == 255, 127, scales)


def reads_the_least_scale_as_zero(blocks, scales):
    return blocks * (scales > 0).repeat(16, 1), scales


def expands_the_weights_to_bfloat16(x, *matrix, format, activation_bits=None):
    if activation_bits:
        return matmul(x, *matrix, format=format, activation_bits=8)
    return x @ weights_of(*matrix, format=format, out_dtype="bfloat16").astype(F32).T


def puts_each_group_of_x_on_a_grid_of_31_bits(x, *matrix, **options):
    if x.shape[-1] % 32 == 0 and "activation_bits" not in options:
        groups = x.reshape(-1, 32).astype(np.float64)
        step = 2 ** np.ceil(np.log2(np.abs(groups).max(-1, keepdims=True)) - 31)
        x = (np.rint(groups / step) * step).reshape(x.shape).astype(F32)
    return matmul(x, *matrix, **options)


def rounds_x_unasked(*operands, activation_bits=None, **options):
    return matmul(*operands, activation_bits=8, **options)


@pytest.mark.parametrize(
    ("kernel", "cases"),
    [
        (altering("e2m1", swaps_the_nibbles), "values/rows-19-e2m1"),
        (altering("q6_k", takes_the_factors_as_unsigned), "values/vector-q6_k"),
        (altering("q4_k", drops_the_top_bits_of_the_last_scales), "values/rows-1-q4_k"),
        (altering("e4m3", reads_nan_as_a_number), "special/nan-codes-1-e4m3"),
        (altering("e4m3", flushes_subnormal_codes), "special/every-code-1-e4m3"),
        (altering("e4m3", gives_a_ragged_edge_the_scale_before), "values/batched-e4m3"),
        (altering("e2m1", reads_the_nan_scale_as_a_number), "special/odd-scales-1-e2m1"),
        (altering("e2m1", reads_the_least_scale_as_zero), "special/subnormal-scales-1-e2m1"),
        (expands_the_weights_to_bfloat16, "values/rows-1-q4_k"),
        (puts_each_group_of_x_on_a_grid_of_31_bits, "values/span-60-e2m1"),
        (rounds_x_unasked, "values/rows-1-q4_k"),
    ],
)
def test_a_planted_fault_is_caught(kernel, cases):
    result = judge(f"block_matmul/float32/{cases}", ArrayKernel(kernel))

    assert result.status == "wrong"
    assert all("elements are wrong" in failure.reason for failure in result.failures)
