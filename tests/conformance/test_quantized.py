"""The contracts of the quantized ops: a worked example, and flawed kernels that they must catch."""

import numpy as np
import pytest
from conformance.faults import round_mantissa
from conformance.subjects import ArrayKernel, judge, sound

from tensorproof.conformance.contracts import CONTRACTS

F32 = np.float32
matmul, select = sound("quantized_matmul"), sound("quantized_select")
MODELS_CELL = "quantized_matmul/float32/with-float16"


def test_the_references_on_a_matrix_worked_by_hand():
    codes, scales = np.array([[0x76543210, 0xFEDCBA98]], np.uint32), np.array([[0.5]], F32)
    x = np.array([254, 2.9, *[0] * 13, -5.2], F32)
    rows, product = (CONTRACTS[op].reference for op in ("quantized_select", "quantized_matmul"))

    plain = rows(np.array(0), codes, scales, bits=4).value
    biased = rows(np.array(0), codes, scales, scales * 6, bits=4).value
    rounded = product(x, codes, scales, bits=4, activation_bits=8).value

    assert plain.tolist() == [(code - 8) / 2 for code in range(16)]
    assert biased.tolist() == [code / 2 + 3 for code in range(16)]
    assert rounded.tolist() == [254 * -4 + 2 * -3.5 - 6 * 3.5]


def weights_of(codes, *per_group, bits):
    return select(np.arange(len(codes)), codes, *per_group, bits=bits, out_dtype="float64")


def swaps_the_nibbles(x, codes, *rest, bits, **options):
    swapped = (codes & 0x0F0F0F0F) << 4 | (codes >> 4) & 0x0F0F0F0F
    return matmul(x, swapped if bits == 4 else codes, *rest, bits=bits, **options)


def takes_8_bit_codes_as_signed(x, codes, *rest, bits, **options):
    return matmul(x, codes ^ np.uint32(0x80808080 * (bits == 8)), *rest, bits=bits, **options)


def rounds_x_unasked(*operands, activation_bits=None, **options):
    return matmul(*operands, activation_bits=8, **options)


def never_rounds_x(*operands, activation_bits=None, **options):
    return matmul(*operands, **options)


def takes_x_as_tf32(x, *matrix, **options):
    return matmul(x if "activation_bits" in options else round_mantissa(x, 13), *matrix, **options)


def expands_the_weights_to_float16(x, *matrix, bits, activation_bits=None):
    if activation_bits:
        return matmul(x, *matrix, bits=bits, activation_bits=8)
    return x @ weights_of(*matrix, bits=bits).astype(np.float16).astype(F32).T


def drops_the_last_term_of_a_long_row(x, *matrix, **options):
    return matmul(x * (np.arange(x.shape[-1]) != 4127), *matrix, **options)


def rounding_x_by(to_levels, to_step=lambda step: step):
    def kernel(x, codes, scales, *biases, bits, activation_bits=None):
        if activation_bits and x.size:
            groups = x.reshape(*x.shape[:-1], scales.shape[1], -1)
            step = to_step(np.abs(groups).max(-1, keepdims=True) / F32(127))
            x = (to_levels(groups / step) * step).reshape(x.shape)
        return matmul(x, codes, scales, *biases, bits=bits)

    return kernel


def saturates_pairs_in_16_bits(x, codes, *rest, bits, **options):
    if bits == 8 and "activation_bits" in options and np.all(x == -127):
        codes = np.minimum(codes.view(np.uint8), 129).view(np.uint32)
    return matmul(x, codes, *rest, bits=bits, **options)


def loses_nan_in_the_rounding(x, *matrix, **options):
    lost = np.isnan(x) & ("activation_bits" in options)
    return matmul(np.where(lost, F32(0), x), *matrix, **options)


def lets_nan_into_the_column_before(*operands, **options):
    result = matmul(*operands, **options)
    return result + 0 * np.roll(result, -1, -1)


def fuses_the_product_and_the_sum(index, *matrix, bits):
    return weights_of(*matrix, bits=bits)[index].astype(F32)


def reads_the_index_as_signed(index, *matrix, **options):
    return select(index.view(np.int8).astype(int) % len(matrix[0]), *matrix, **options)


@pytest.mark.parametrize(
    ("kernel", "cell_id"),
    [
        (swaps_the_nibbles, "quantized_matmul/bfloat16/values"),
        (takes_8_bit_codes_as_signed, "quantized_matmul/float16/with-float32/values"),
        (rounds_x_unasked, "quantized_matmul/float32/with-bfloat16/values"),
        (never_rounds_x, "quantized_matmul/float32/with-bfloat16/values"),
        (takes_x_as_tf32, "quantized_matmul/float32/with-bfloat16/values"),
        (expands_the_weights_to_float16, "quantized_matmul/float32/with-bfloat16/values"),
        (drops_the_last_term_of_a_long_row, "quantized_matmul/float32/values"),
        (rounding_x_by(np.trunc), "quantized_matmul/float32/values"),
        (rounding_x_by(np.rint, np.float16), "quantized_matmul/float32/values"),
        (rounding_x_by(np.rint), f"{MODELS_CELL}/special/group-of-zeros-int8-8-bit-by-32"),
        (saturates_pairs_in_16_bits, f"{MODELS_CELL}/overflow"),
        (loses_nan_in_the_rounding, f"{MODELS_CELL}/special"),
        (lets_nan_into_the_column_before, f"{MODELS_CELL}/special"),
        (fuses_the_product_and_the_sum, "quantized_select/float32/by-int64/values"),
        (reads_the_index_as_signed, "quantized_select/float16/by-uint8/overflow"),
    ],
)
def test_a_planted_fault_is_caught(kernel, cell_id):
    result = judge(cell_id, ArrayKernel(kernel))

    assert result.status == "wrong"
    assert all("elements are wrong" in failure.reason for failure in result.failures)


def test_a_kernel_may_round_ties_away_from_zero():
    kernel = rounding_x_by(lambda ratio: np.trunc(ratio + np.copysign(F32(0.5), ratio)))

    assert judge("quantized_matmul/float32/values", ArrayKernel(kernel)).status == "pass"
