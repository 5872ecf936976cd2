import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from models.gguf_files import HALVES, RARE, TYPES, llama_weights, random_tensor, tiny_llama, write

from tensorproof import kernels as tp
from tensorproof.models import load
from tensorproof.models.formats.gguf import checkpoint as gguf_file
from tensorproof.models.formats.gguf.config import rotary_of
from tensorproof.models.formats.gguf.header import read_header
from tensorproof.models.formats.gguf.types import BY_NAME
from tensorproof.models.formats.gguf.types import TYPES as OUR_TYPES
from tensorproof.models.loading import open_checkpoint
from tensorproof.serialization.pinned import PinnedFile

IDS = [[5, 17, 299, 0, 42, 7]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_weights_are_the_packages(path, device="cpu"):
    parameters = dict(load(path, device).named_parameters())
    for name, expected in llama_weights(gguf.GGUFReader(path)):
        found = tp.cast(parameters[name], tp.float32).numpy()
        np.testing.assert_array_equal(found, expected, name)
    return parameters


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *HALVES])
def test_weights_equal_the_gguf_packages_dequantization(path, kind, device, monkeypatch):
    monkeypatch.setattr(gguf_file, "CHUNK_ELEMENTS", 512 * 100)  # runs that end within a head
    write(path, *tiny_llama(kind, width=512 if kind.endswith(("K", "XS")) else 96))
    parameters = assert_weights_are_the_packages(path, device)
    assert parameters["model.layers.0.self_attn.k_proj.weight"].is_quantized == (kind in HALVES)


def test_every_type_that_the_package_dequantizes_is_tested_and_has_its_size():
    known = {kind.name for kind in gguf.quants._type_traits}
    assert known == {*HALVES, *RARE, "BF16", "MXFP4"}
    assert known <= BY_NAME.keys()
    for code, kind in OUR_TYPES.items():
        assert TYPES(code).name == kind.name
        assert gguf.GGML_QUANT_SIZES[code] == (kind.block_weights, kind.block_bytes)


@pytest.mark.parametrize("kind", RARE)
def test_a_rare_type_is_widened_exactly_and_one_line_says_so(path, kind, caplog, monkeypatch):
    monkeypatch.setattr(gguf_file, "CHUNK_ELEMENTS", 256 * 100)
    metadata, tensors = tiny_llama("Q8_0", 256, attn_q=kind, ffn_up=kind)
    assert_weights_are_the_packages(write(path, metadata, tensors))
    size = 2 * tensors["blk.0.attn_q.weight"][0].size / 1000
    assert caplog.messages == [
        f"Note: {kind} weights of {path} are widened to float32, and take 524.3 kB of memory for "
        f"{size:.1f} kB in the file"
    ]


def test_float64_and_quantized_vectors_open_without_a_word(path, caplog):
    metadata, tensors = tiny_llama("F64")
    norm = tensors["output_norm.weight"] = random_tensor(np.random.default_rng(0), (32,), "Q4_1")
    parameters = dict(load(write(path, metadata, tensors), dtype="float64").named_parameters())
    table = tensors["token_embd.weight"][0].view(np.float64)
    np.testing.assert_array_equal(parameters["model.embed_tokens.weight"].numpy(), table)
    np.testing.assert_array_equal(parameters["model.norm.weight"].numpy(), gguf.dequantize(*norm))
    assert not caplog.messages


def test_nvfp4_has_a_scale_for_the_whole_matrix_too(path):
    metadata, tensors = tiny_llama(width=64, ffn_up="NVFP4")
    for name, scale in (("scale", 0.375), ("input_scale", 9)):
        tensors[f"blk.0.ffn_up.{name}"] = np.float32([scale]).view(np.uint8), TYPES.F32
    found = load(write(path, metadata, tensors)).module.model.layers[0].mlp.up_proj.weight
    expected = 0.375 * gguf.dequantize(*tensors["blk.0.ffn_up.weight"])
    np.testing.assert_array_equal(found.numpy(), expected)


def test_q_k_and_v_may_be_one_tensor(path):
    metadata, tensors = tiny_llama("Q4_0")
    expected = load(write(path, metadata, tensors))(IDS).numpy()
    parts = [tensors.pop(f"blk.0.attn_{part}.weight")[0] for part in "qkv"]
    tensors["blk.0.attn_qkv.weight"] = np.concatenate(parts), TYPES.Q4_0
    np.testing.assert_array_equal(load(write(path, metadata, tensors))(IDS).numpy(), expected)


@pytest.mark.parametrize(
    ("kinds", "parts"),
    [
        ("Q4_K Q4_K Q6_K", 2),
        ("Q5_0 Q5_0 Q8_0", 2),
        ("Q4_0 F16 Q4_1", 3),
        ("F16 BF16 F32", 3),
        ("Q2_K Q3_K Q5_K", 3),
        ("IQ4_NL IQ4_NL Q5_1", 2),
        ("IQ4_NL Q8_0 Q5_1", 3),
    ],
)
def test_q_k_and_v_may_differ_in_type(path, tmp_path, kinds, parts):
    q, k, v = kinds.split()
    metadata, tensors = tiny_llama("Q8_0", 256, attn_q=q, attn_k=k, attn_v=v)
    parameters = assert_weights_are_the_packages(write(path, metadata, tensors, alignment=256))
    qkv = (parameters[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv")
    assert len({id(weight._block.whole if weight._block else weight) for weight in qkv}) == parts
    floats = {n: (gguf.dequantize(*t).view(np.uint8), TYPES.F32) for n, t in tensors.items()}
    expected = load(write(tmp_path / "floats.gguf", metadata, floats))(IDS).numpy()
    np.testing.assert_allclose(load(path)(IDS).numpy(), expected, atol=1e-5)


def test_linear_scaling_divides_the_frequencies(path):
    metadata, tensors = tiny_llama()
    metadata |= {"llama.rope.freq_base": 16.0, "llama.rope.scaling.factor": 4.0}
    module = open_checkpoint(write(path, metadata, tensors)).skeleton
    assert rotary_of(module).frequencies == (1 / 4, 1 / 8, 1 / 16, 1 / 32)
    assert module.model.norm.eps == 1e-5
    write(path, metadata | {"llama.rope.scaling.type": "none"}, tensors)
    assert rotary_of(open_checkpoint(path).skeleton).frequencies[0] == 1


def test_keys_that_leave_the_logits_alone_are_let_pass(path):
    metadata, tensors = tiny_llama()
    expected = load(write(path, metadata, tensors))(IDS).numpy()
    metadata |= {"split.count": 0, "split.no": 0, "split.tensors.count": len(tensors)}
    metadata |= {"llama.pooling_type": 3, "llama.attention.layer_norm_epsilon": 0.5}
    metadata |= {"llama.expert_group_count": 1, "llama.hidden_activation": "silu"}
    metadata |= {"general.sampling.temp": 0.6, "quantize.imatrix.chunks_count": 9}
    np.testing.assert_array_equal(load(write(path, metadata, tensors))(IDS).numpy(), expected)


def test_a_header_of_several_reads_is_whole(path):
    metadata, tensors = tiny_llama()
    lists = {"a.words": [f"é{i}" * (i % 7) for i in range(9000)], "a.numbers": [*range(40000)]}
    values = read_header(PinnedFile(write(path, metadata | lists, tensors))).metadata
    assert values == metadata | lists


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"general.architecture": "mamba"}, 'general.architecture must be .* but is "mamba"'),
        ({"general.type": "adapter"}, "adapter"),
        ({"split.count": 3}, "first of 3 parts"),
        ({"llama.expert_count": 8}, "llama.expert_count is not supported"),
        ({"llama.attention.causal": False}, "llama.attention.causal is not supported"),
        ({"llama.attention.sliding_window": 8}, "sliding_window is not supported"),
        ({"llama.logit_scale": 0.0}, "llama.logit_scale is not supported"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.dimension_count": 4}, "dimension_count must be 8"),
        ({"llama.attention.value_length": 4}, "value_length must be 8"),
        ({"llama.attention.head_count": [4, 2]}, "head_count must be an integer"),
        ({"llama.context_length": None}, "context_length must be an integer, but is missing"),
        ({"llama.block_count": 2**30}, "block_count must be an integer from 1 to 10000"),
        ({"llama.block_count": 2}, r"9 missing \(blk.1.attn_norm.weight"),
        ({"llama.feed_forward_length": 2**30}, r"3 misshapen \(blk.0.ffn_gate.weight is \[32, 32"),
        ({"llama.nested": [[1], [2]]}, "llama.nested is an array of arrays"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(path, change, message):
    metadata, tensors = tiny_llama()
    with pytest.raises(ValueError, match=message):
        load(write(path, metadata | change, tensors))


@pytest.mark.parametrize(
    ("name", "shape", "kind", "message"),
    [
        ("blk.0.ffn_up.scale", (2,), "F32", r"1 unexpected \(blk.0.ffn_up.scale\)"),
        ("output.bias", (300,), "F32", r"1 unexpected \(output.bias\)"),
        ("rope_freqs.weight", (4,), "F32", "rope_freqs.weight must hold 4 positive numbers"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(path, name, shape, kind, message):
    metadata, tensors = tiny_llama()
    tensors[name] = random_tensor(np.random.default_rng(0), shape, kind)
    with pytest.raises(ValueError, match=message):
        load(write(path, metadata, tensors))


def _after(data, text):
    return data.index(text) + len(text)


@pytest.mark.parametrize(
    ("where", "new", "message"),
    [
        (lambda data: 0, b"GGML", "not a GGUF file"),
        (lambda data: 4, struct.pack("<I", 4), "GGUF version 4"),
        (lambda data: 4, struct.pack(">I", 3), "big-endian"),
        (lambda data: 8, struct.pack("<Q", 2**60), "claims more than the file's"),
        (lambda data: 16, struct.pack("<Q", 2**30), "claims more than the file's"),
        (lambda data: 24, struct.pack("<Q", 2**63), "claims more than the file's"),
        (lambda data: _after(data, b"a.list") + 8, struct.pack("<Q", 2**33), "a.list claims more"),
        (lambda data: _after(data, b"embd.weight") + 12, struct.pack("<Q", 2**40), "claims to end"),
        (lambda data: _after(data, b"embd.weight") + 20, struct.pack("<I", 999), "number 999"),
        (lambda data: _after(data, b"attn_q.weight") + 24, bytes(8), "overlap"),
        (lambda data: _after(data, b"blk.0.attn_"), b"k", "holds blk.0.attn_k.weight twice"),
    ],
)
def test_a_false_header_is_refused_before_anything_is_allocated(path, where, new, message):
    metadata, tensors = tiny_llama()
    data = bytearray(write(path, metadata | {"a.list": ["x", "y"]}, tensors).read_bytes())
    data[where(data) : where(data) + len(new)] = new
    path.write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_file_that_is_cut_anywhere_is_refused(path):
    data = write(path, *tiny_llama("Q4_0")).read_bytes()
    for length in [*range(0, 1100, 7), len(data) // 2, len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"truncated|not a GGUF file"):
            load(path)


def test_a_damaged_header_gives_a_model_or_a_message_that_names_the_file(path):
    data, random = write(path, *tiny_llama("Q4_0")).read_bytes(), np.random.default_rng(0)
    messages = []
    for at in random.integers(0, _after(data, b"output_norm.weight") + 24, 300):
        path.write_bytes(data[:at] + random.bytes(1) + data[at + 1 :])
        try:
            load(path)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 200
    assert all(str(path) in message for message in messages)


def test_a_file_is_known_without_its_extension(path):
    expected = load(write(path, *tiny_llama()))(IDS).numpy()
    np.testing.assert_array_equal(load(path.rename(path.with_name("blob")))(IDS).numpy(), expected)
