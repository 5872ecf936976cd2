"""The GGUF files on which llama.cpp runs beside us, made from a Hugging Face folder.

llama.cpp's converter is in no wheel, so the file of floats is written here, with the `gguf`
package. The quantized files come from it through llama.cpp's own quantizer.
"""

import ctypes
import importlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.files import replacing
from tensorproof.kernels.quantized_matrix import dequantized
from tensorproof.models.families import BUILT_IN
from tensorproof.models.families.gguf import Gguf
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.gguf.config import rotary_of
from tensorproof.models.formats.gguf.placement import placements
from tensorproof.models.formats.source import Name
from tensorproof.models.loading import open_checkpoint
from tensorproof.nn.rotary import geometric_frequencies

if TYPE_CHECKING:
    from gguf import GGUFWriter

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


def _add_tokenizer(writer: "GGUFWriter", checkpoint: FolderCheckpoint) -> None:
    from gguf import TokenType

    tokenizer = checkpoint.tokenizer()
    if tokenizer is None:
        raise FileNotFoundError(f"{checkpoint.name} has no tokenizer, which llama.cpp needs")
    description = json.loads(tokenizer.to_str())
    tokens = [f"[PAD{i}]" for i in range(checkpoint.vocab_size)]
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


def _add_rotary(writer: "GGUFWriter", rotary: nn.RotaryEmbedding) -> None:
    plain = geometric_frequencies(rotary.dim, rotary.base)
    writer.add_rope_dimension_count(rotary.dim)
    writer.add_rope_freq_base(rotary.base)
    if rotary.magnitude != 1:
        writer.add_rope_scaling_attn_factors(rotary.magnitude)
    if rotary.frequencies != plain:
        factors = np.divide(plain, rotary.frequencies)
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))


def _add_sizes(writer: "GGUFWriter", checkpoint: FolderCheckpoint) -> None:
    module = checkpoint.skeleton
    sizes, layers = vars(module)["sizes"], list(module.modules())
    writer.add_context_length(sizes.context)
    writer.add_embedding_length(sizes.width)
    writer.add_block_count(sizes.layers)
    writer.add_feed_forward_length(sizes.mlp_width)
    writer.add_head_count(sizes.heads)
    norm = next(layer for layer in layers if isinstance(layer, nn.RMSNorm | nn.LayerNorm))
    assert norm.eps is not None, "every built-in family gives its norms an eps"
    if isinstance(norm, nn.RMSNorm):
        attention = next(layer for layer in layers if isinstance(layer, nn.DotProductAttention))
        writer.add_head_count_kv(attention.num_kv_heads)
        writer.add_key_length(attention.head_dim)
        writer.add_value_length(attention.head_dim)
        writer.add_layer_norm_rms_eps(norm.eps)
    else:
        writer.add_layer_norm_eps(norm.eps)
    if writer.arch == "gptneox":
        writer.add_parallel_residual(checkpoint.config.flag("use_parallel_residual", True))
    if rotary := rotary_of(module):
        _add_rotary(writer, rotary)


def _add_tensors(
    writer: "GGUFWriter", checkpoint: FolderCheckpoint, layout: Gguf, kind: str
) -> None:
    import gguf

    # By the package's own names, so that a test of reading such a file checks ours against them.
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(architecture, vars(checkpoint.skeleton)["sizes"].layers)
    places = placements(layout, checkpoint.skeleton, checkpoint.tensors)
    for own, (parameter, _) in checkpoint.tensors.items():
        name = names.get_name(own, (".weight", ".bias"))
        assert name is not None
        stored = kind if parameter.ndim == 2 and name != "position_embd.weight" else "F32"
        rows = dequantized(checkpoint.read(own, "numpy", FLOAT_TYPES[stored])).numpy()
        if (order := places[own].rows) is not None:
            rows = rows[order]
        writer.add_tensor(name, rows.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[stored])


def write_floats(model: Name, path: Path, kind: str = "F16") -> Path:
    """Write a Hugging Face checkpoint as a GGUF file of F32, F16 or BF16."""
    import gguf

    checkpoint = open_checkpoint(model)
    if type(checkpoint) is not FolderCheckpoint:
        raise ValueError(f"{checkpoint.name} is not a Hugging Face folder of floats")
    layout = checkpoint.family.gguf
    if layout is None or checkpoint.family.model_type not in BUILT_IN:
        raise ValueError(
            f"no GGUF file of the family {checkpoint.family.model_type} can be written"
        )
    writer = gguf.GGUFWriter(path, layout.architecture)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    _add_sizes(writer, checkpoint)
    _add_tokenizer(writer, checkpoint)
    _add_tensors(writer, checkpoint, layout, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_quantized(floats: Path, path: Path, kind: str) -> Path:
    """Quantize a GGUF file as llama-quantize does. `kind` is Q8_0, Q4_0, Q4_K_M or the like."""
    llama_cpp = importlib.import_module("llama_cpp")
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
