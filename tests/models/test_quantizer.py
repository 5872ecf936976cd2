import gguf
import numpy as np
import pytest

from tensorproof import kernels as tp
from tensorproof.kernels.quantized_matrix import dequantized
from tensorproof.nn import quantizer
from tensorproof.nn.quantizer import quantized

MATRIX = np.random.default_rng(0).standard_t(6, (70, 128)).astype(np.float32) / 20


def round_trip(matrix, bits, importance=None, device="cpu"):
    weights = None if importance is None else tp.asarray(importance, tp.float32, device)
    return dequantized(quantized(tp.asarray(matrix, device=device), bits, weights)).numpy()


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_error_is_less_than_that_of_llama_cpps_rounding(bits, device, monkeypatch):
    monkeypatch.setattr(quantizer, "RUN_ELEMENTS", 4096)
    kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
    theirs = gguf.dequantize(gguf.quantize(MATRIX, kind), kind)
    ours = round_trip(MATRIX, bits, device=device)
    assert np.mean((ours - MATRIX) ** 2) < 0.95 * np.mean((theirs - MATRIX) ** 2)


@pytest.mark.parametrize("width", [16, 48, 64])
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_that_lie_on_levels_are_kept(bits, width):
    random, half = np.random.default_rng(1), 2 ** (bits - 1)
    levels = random.integers(-half, half, (6, width))
    levels[:, ::16] = -half
    matrix = (levels * np.array([[0.25], [-0.5], [0], [2**-20], [1024], [3]])).astype(np.float32)
    np.testing.assert_array_equal(round_trip(matrix, bits), matrix)


def test_an_important_column_gets_less_error():
    importance = np.where(np.arange(128) % 32 == 5, 1000, 1)
    errors = [(round_trip(MATRIX, 4, i) - MATRIX)[:, 5::32] ** 2 for i in (None, importance)]
    assert errors[1].mean() < errors[0].mean() / 4


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e9, 1e30])
def test_a_weight_that_codes_cannot_reach_is_refused(value):
    matrix = MATRIX.copy()
    matrix[3, 7] = value
    with pytest.raises(ValueError, match="cannot quantize the matrix: it holds"):
        round_trip(matrix, 4)
