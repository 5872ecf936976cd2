"""Tiny GGUF files, written by the `gguf` package."""

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
# Where each quantized type keeps the float16 numbers of a block.
HALVES = {"Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}
HALVES |= {"Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q5_K": [0, 2]}
HALVES |= {"IQ4_NL": [0], "IQ4_XS": [0]}

# Those that only the `gguf` package takes apart. IQ1_M spreads its float16 over four bytes.
RARE = {kind: [0] for kind in "IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split()}  # noqa: SIM905
RARE |= {"IQ1_M": [], "TQ1_0": [52], "TQ2_0": [64], "NVFP4": []}


def random_tensor(random, shape, kind):
    """(bytes, type). Every bit of a block is random, but for the size of its scales."""
    if kind == "F64":
        return random.normal(0, 0.1, shape).view(np.uint8), TYPES.F64
    if kind not in HALVES | RARE:
        floats = random.normal(0, 0.1, shape).astype(np.float32)
        return gguf.quantize(floats, TYPES[kind]).view(np.uint8), TYPES[kind]
    weights, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    for at in (HALVES | RARE)[kind]:
        halves = random.normal(0, 1e-4 if weights == 256 else 3e-3, (len(blocks), 1))
        blocks[:, at : at + 2] = halves.astype(np.float16).view(np.uint8)
    if kind == "IQ1_M":
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x10
    if kind == "NVFP4":
        blocks[:, :4] &= 0x1F
    return blocks.reshape(*shape[:-1], -1), TYPES[kind]


def write(path, metadata, tensors, alignment=None):
    """`tensors` maps a name to its bytes and its type. A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tiny_llama(kind="F32", width=32, **own_kinds):
    """The metadata and tensors of one block with four heads, of which two have keys."""
    random = np.random.default_rng(0)
    metadata = {
        "general.architecture": "llama",
        "llama.context_length": 64,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.block_count": 1,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    rows = dict.fromkeys(["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], width)
    rows |= {"attn_k": width // 2, "attn_v": width // 2}
    tensors = {"token_embd.weight": random_tensor(random, (300, width), kind)}
    for name, count in rows.items():
        own = own_kinds.get(name, kind)
        tensors[f"blk.0.{name}.weight"] = random_tensor(random, (count, width), own)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        tensors[f"{name}.weight"] = random_tensor(random, (width,), "F32")
    return metadata, tensors


def llama_weights(reader):
    """Our matrices of a Llama file, by the `gguf` package's reader and its dequantization."""
    stored = {tensor.name: tensor for tensor in reader.tensors}

    def floats(name, heads_key=None):
        tensor = stored[f"{name}.weight"]
        rows = gguf.dequantize(tensor.data, tensor.tensor_type)
        if heads_key is None:
            return rows
        heads = np.split(rows, reader.fields[f"llama.attention.{heads_key}"].contents())
        return np.concatenate([half for head in heads for half in (head[0::2], head[1::2])])

    yield "model.embed_tokens.weight", floats("token_embd")
    for i in range(reader.fields["llama.block_count"].contents()):
        theirs, ours = f"blk.{i}", f"model.layers.{i}"
        yield f"{ours}.self_attn.q_proj.weight", floats(f"{theirs}.attn_q", "head_count")
        yield f"{ours}.self_attn.k_proj.weight", floats(f"{theirs}.attn_k", "head_count_kv")
        yield f"{ours}.self_attn.v_proj.weight", floats(f"{theirs}.attn_v")
        yield f"{ours}.self_attn.o_proj.weight", floats(f"{theirs}.attn_output")
        for part in ("gate", "up", "down"):
            yield f"{ours}.mlp.{part}_proj.weight", floats(f"{theirs}.ffn_{part}")
