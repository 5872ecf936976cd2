"""Layers whose weights are a checkpoint's own bytes."""

import numpy as np
import pytest

import tensorproof as tp
from tensorproof import nn
from tensorproof.conformance.contracts import blocks_cases
from tensorproof.kernels.ops.block_formats import FORMATS
from tensorproof.kernels.quantized_matrix import Quantized, bytes_of, dequantized
from tensorproof.kernels.regrouping import regrouped

each_format = pytest.mark.parametrize("format", FORMATS)


def matrix(format, rows=19, width=256):
    rng = np.random.default_rng(0)
    operands = (x.fill(rng, x.shape, x.dtype) for x in blocks_cases.matrix(format, rows, width))
    return Quantized.of_blocks(format, *map(tp.asarray, operands))


def noise(*shape):
    return tp.asarray(np.random.default_rng(1).standard_normal(shape, np.float32))


@each_format
def test_a_state_dict_keeps_the_bytes_through_a_file(format, tmp_path):
    weight, x = matrix(format), noise(3, 256)
    first, second = nn.Linear(256, 19, bias=False), nn.Embedding(19, 256)
    first.load_state_dict(weight.tensors)

    tp.save(tmp_path / "layer.safetensors", first.state_dict())
    second.load_state_dict(tp.load(tmp_path / "layer.safetensors"))

    assert f"format={format}" in repr(first)
    assert second.state_dict()[format].tolist() == weight.codes.tolist()
    rows = second(tp.arange(19)).numpy()
    np.testing.assert_allclose(first(x).numpy(), x.numpy() @ rows.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: {"e2m1": state["e2m1"]},
        lambda state: {"mxfp4": state["e2m1"]},
        lambda state: {name: tensor[:18] for name, tensor in state.items()},
        lambda state: state | {"scales": tp.cast(state["scales"], tp.float32)},
    ],
)
def test_blocks_that_do_not_fit_a_layer_are_refused(change):
    with pytest.raises(ValueError, match=r"misshapen \(the \w+ blocks of weight\)"):
        nn.Linear(256, 19, bias=False).load_state_dict(change(matrix("e2m1").tensors))


@each_format
def test_an_adapter_below_stored_blocks_gets_the_gradients_that_floats_give(format):
    weight, x = matrix(format), noise(3, 256)
    gradients = []
    for state in (weight.tensors, {"weight": dequantized(weight)}):
        layer = nn.Linear(256, 19, bias=False)
        layer.load_state_dict(state)
        layer.add_lora(2)
        _, gradient = tp.value_and_grad(lambda x, layer=layer: tp.sum(tp.tanh(layer(x))))(x)
        gradients.append(gradient.numpy())

    np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-4)


@each_format
def test_regrouping_changes_no_weight(format):
    weight = matrix(format, width=512)

    other = regrouped(weight)

    assert other.format in (None, "e2m1", "e4m3")
    assert dequantized(other).tolist() == dequantized(weight).tolist()


@pytest.mark.parametrize("block", [(128, 128), (1, 300), (200, 300), (64, 256), (7, 384)])
def test_float8_scales_of_any_block_reach_their_weights(block):
    codes = tp.full((200, 300), 0x38, tp.uint8)  # ones
    scales = noise(-(-200 // block[0]), -(-300 // block[1]))

    weight = Quantized.of_float8(codes[70:], scales, block, first_row=70)

    expected = scales.numpy().repeat(block[0], 0).repeat(block[1], 1)[70:200, :300]
    assert dequantized(weight).tolist() == expected.tolist()
    assert bytes_of(weight) <= 1.05 * 130 * 300


def test_float8_blocks_of_another_width_are_refused():
    with pytest.raises(ValueError, match="multiple of 128 weights of one, and these serve 32"):
        Quantized.of_float8(tp.zeros((32, 64), tp.uint8), tp.ones((1, 2)), (32, 32))


@pytest.mark.parametrize("span", [0, 12, 30, 70])
def test_a_product_with_one_weight_returns_any_x_to_its_last_bit(span):
    """Whatever else its group holds, since `cpu` splits a group into limbs."""
    codes = np.zeros((32, 16), np.uint8)
    codes[np.arange(32), np.arange(32) // 2] = [0x02, 0x20] * 16
    identity = Quantized.of_blocks("e2m1", tp.asarray(codes), tp.full((32, 1), 127, tp.uint8))
    rng = np.random.default_rng(span)
    for _ in range(50):
        x = np.ldexp(rng.standard_normal(32), rng.integers(-span, 1, 32)).astype(np.float32)

        assert identity.project(tp.asarray(x)).tolist() == x.tolist()
