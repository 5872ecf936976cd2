"""The kernels of decoding and prefill on `cpu`, under every instruction set."""

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.backends.cpu import _native
from tensorproof.conformance.contracts.block_layouts import LAYOUTS, terms_of
from tensorproof.conformance.contracts.blocks_cases import blocks_of
from tensorproof.conformance.contracts.common.data import constant

DEVICES = [f"cpu:{name}" for name in _native.instruction_sets()]
GGUF_FORMATS = [name for name, layout in LAYOUTS.items() if layout.halves]


def random_blocks(format, rows, width, scales=None):
    shape = rows, width // LAYOUTS[format].weights * LAYOUTS[format].size
    return blocks_of(format, scales)(np.random.default_rng(0), shape, "uint8")


def assert_rows_keep_their_bits(multiply, width, device):
    x = tp.random.normal(tp.random.key(1, device), (8, width))
    alone = np.concatenate([multiply(x[row : row + 1]).numpy() for row in range(8)])
    for rows in range(2, 9):
        assert multiply(x[:rows]).numpy().tobytes() == alone[:rows].tobytes(), rows


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [131, 2048, 8200, 20001])
def test_a_row_by_floats_has_the_same_bits_among_others(device, width):
    weights = tp.random.normal(tp.random.key(0, device), (135, width), tp.bfloat16)
    assert_rows_keep_their_bits(lambda x: x @ weights.T, width, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_a_rounded_row_by_blocks_has_the_same_bits_among_others(device, format):
    blocks = tp.asarray(random_blocks(format, 37, 1280), device=device)
    assert_rows_keep_their_bits(
        lambda x: tp.block_matmul(x, blocks, format=format, activation_bits=8), 1280, device
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 5, 8])
def test_whole_numbers_sum_exactly_over_several_blocks_of_the_depth(device, rows):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-9, 10, (count, 20001)).astype("f4") for count in (rows, 135))
    found = tp.asarray(x, device=device) @ tp.asarray(weights, tp.bfloat16, device).T
    assert (found.numpy() == x @ weights.T).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["q4_0", "q5_0", "q8_0"])
@pytest.mark.parametrize(("rows", "columns"), [(9, 49), (55, 131), (61, 290)])
def test_levels_sum_exactly_over_ragged_strips_panels_and_blocks(device, format, rows, columns):
    width = 4192
    blocks = random_blocks(format, columns, width, constant(1))
    x = np.random.default_rng(1).integers(-3, 4, (rows, width)).astype("f4")
    x[:, 5::32] = 127
    operands = (tp.asarray(array, device=device) for array in (x, blocks))
    found = tp.block_matmul(*operands, format=format, activation_bits=8)
    assert (found.numpy() == x @ terms_of(blocks, None, format).levels.T).all()
