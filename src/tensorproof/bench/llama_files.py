"""The GGUF files on which llama.cpp runs beside us, made from a Hugging Face folder.

llama.cpp's converter is in no wheel, so the file of floats is written here, with the `gguf`
package. The quantized files come from it through llama.cpp's own quantizer.
"""

import ctypes
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.files import replacing
from tensorproof.models.config import Rotary
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.gguf.config import ARCHITECTURES
from tensorproof.models.formats.source import Name
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.weights import dequantize

FLOAT_TYPES = {"F32": tp.float32, "F16": tp.float16, "BF16": tp.bfloat16}


def _pre_tokenizer(description: dict[str, Any]) -> str:
    """llama.cpp's name for the way in which a tokenizer.json splits text."""
    steps = json.dumps(description["pre_tokenizer"])
    if description["model"]["type"] != "BPE" or "ByteLevel" not in steps:
        raise ValueError("only a byte-level BPE tokenizer can be written for llama.cpp here")
    if "Digits" in steps:
        return "smollm"
    if "Split" in steps:
        return "llama-bpe" if "{1,3}" in steps else "qwen2"
    return "olmo" if description["normalizer"] else "gpt-2"


def _add_tokenizer(writer: Any, checkpoint: FolderCheckpoint) -> None:
    from gguf import TokenType

    tokenizer = checkpoint.tokenizer()
    if tokenizer is None:
        raise FileNotFoundError(f"{checkpoint.name} has no tokenizer, which llama.cpp needs")
    description = json.loads(tokenizer.to_str())
    tokens = [f"[PAD{i}]" for i in range(checkpoint.config.vocab_size)]
    types = [TokenType.UNUSED] * len(tokens)
    for token, i in tokenizer.get_vocab().items():
        tokens[i], types[i] = token, TokenType.NORMAL
    for added in description["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(description))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    if checkpoint.bos:
        writer.add_bos_token_id(checkpoint.bos[0])
    if checkpoint.eos:
        writer.add_eos_token_id(checkpoint.eos[0])
    writer.add_add_bos_token(bool(tokenizer.encode("").ids))
    if template := checkpoint.chat_template():
        writer.add_chat_template(template.text)


def _add_rotary(writer: Any, checkpoint: FolderCheckpoint, rotary: Rotary) -> None:
    settings = checkpoint.settings
    older = settings.positive("rope_theta", settings.positive("rotary_emb_base", 10_000.0))
    base = settings.section("rope_parameters").positive("rope_theta", older)
    plain = Rotary.geometric(2 * len(rotary.frequencies), base)
    writer.add_rope_dimension_count(2 * len(rotary.frequencies))
    writer.add_rope_freq_base(base)
    if rotary.magnitude != 1:
        writer.add_rope_scaling_attn_factors(rotary.magnitude)
    if rotary.frequencies != plain.frequencies:
        factors = np.divide(plain.frequencies, rotary.frequencies)
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))


def _add_sizes(writer: Any, checkpoint: FolderCheckpoint) -> None:
    config = checkpoint.config
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    if config.gated:
        writer.add_head_count_kv(config.key_heads)
        writer.add_key_length(config.head_width)
        writer.add_value_length(config.head_width)
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.qkv_by_head:
        writer.add_parallel_residual(config.parallel_residual)
    if config.rotary:
        _add_rotary(writer, checkpoint, config.rotary)


def _add_tensors(writer: Any, checkpoint: FolderCheckpoint, kind: str) -> None:
    import gguf

    config = checkpoint.config
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(architecture, config.layers)
    for parameter, pieces in checkpoint.pieces.items():
        is_matrix = len(pieces[0].shape) == 2 and parameter != "positions.weight"
        stored = kind if is_matrix else "F32"
        whole = dequantize(checkpoint.read(parameter, "numpy", FLOAT_TYPES[stored])).numpy()
        for piece in pieces:
            name = names.get_name(checkpoint.family.full_name(piece.name), (".weight", ".bias"))
            assert name is not None
            order: Any = np.arange(piece.rows.start, piece.rows.stop)
            if writer.arch == "llama" and (".attn_q." in name or ".attn_k." in name):
                order = order.reshape(-1, 2, config.head_width // 2).transpose(0, 2, 1)
            elif config.qkv_by_head and ".attn_qkv." in name:
                order = order.reshape(config.heads, 3, -1).transpose(1, 0, 2)
            data = whole[order.reshape(-1)].view(np.uint8)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[stored])


def write_floats(model: Name, path: Path, kind: str = "F16") -> Path:
    """Write a Hugging Face checkpoint as a GGUF file of F32, F16 or BF16."""
    import gguf

    checkpoint = open_checkpoint(model)
    if type(checkpoint) is not FolderCheckpoint:
        raise ValueError(f"{checkpoint.name} is not a Hugging Face folder of floats")
    model_type = checkpoint.settings.values["model_type"]
    architecture = next(name for name, known in ARCHITECTURES.items() if known[0] == model_type)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    _add_sizes(writer, checkpoint)
    _add_tokenizer(writer, checkpoint)
    _add_tensors(writer, checkpoint, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_quantized(floats: Path, path: Path, kind: str) -> Path:
    """Quantize a GGUF file as llama-quantize does. `kind` is Q8_0, Q4_0, Q4_K_M or the like."""
    llama_cpp: Any = importlib.import_module("llama_cpp")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(options)):
        raise ValueError(f"llama.cpp could not quantize {floats} to {kind}")
    return path


def llama_file(model: Name, folder: Path, kind: str) -> Path:
    """The file FOLDER/KIND.gguf of this model, which is made unless it is there."""
    path = folder / f"{kind}.gguf"
    if not path.exists():
        with replacing(path) as draft:
            if kind in FLOAT_TYPES:
                write_floats(model, draft, kind)
            else:
                write_quantized(llama_file(model, folder, "F16"), draft, kind)
    return path
