"""Layers whose weights are a checkpoint's own bytes."""

import numpy as np
import pytest

import tensorproof as tp
from tensorproof import nn
from tensorproof.conformance.contracts import blocks_cases
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.ops.block_formats import FORMATS
from tensorproof.kernels.quantized_matrix import Quantized, dequantized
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


def test_a_layer_that_moves_takes_a_layout_for_its_devices_kernels(device):
    weight, layer = matrix("q4_k"), nn.Linear(256, 19, bias=False, device="cpu")
    layer.load_state_dict(weight.tensors)

    layer.to(device)

    assert ("q4_k" in layer.state_dict()) == backend_for(device).keeps_gguf_blocks
    assert layer.weight.tolist() == dequantized(weight).tolist()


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
