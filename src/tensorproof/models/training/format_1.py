"""The tensors of a checkpoint of format 1, which had names of its own, and joined q, k and v."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from tensorproof.kernels.spec import Shape
from tensorproof.serialization.reader import DTYPES, StoredTensor

# Its name for a layer, and the ends of the names that the families have for it or for its parts.
_LAYERS = {
    "tokens": "wte embed_in embed_tokens",
    "positions": "wpe",
    "attention_norm": "ln_1 input_layernorm",
    "qkv": "c_attn query_key_value q_proj k_proj v_proj attn_wq attn_wk attn_wv",
    "q_norm": "q_norm",
    "k_norm": "k_norm",
    "attention_out": "attn.c_proj dense o_proj attn_wo",
    "mlp_norm": "ln_2 post_attention_layernorm",
    "mlp_in": "c_fc dense_h_to_4h gate_proj up_proj mlp_fc1",
    "mlp_out": "mlp.c_proj dense_4h_to_h down_proj mlp_fc2",
    "final_norm": "ln_f final_layer_norm norm",
    "head": "lm_head embed_out",
}


def format_1_name(name: str) -> str | None:
    """That of the tensor which held the parameter `name`, or some rows more."""
    layer, _, kind = name.rpartition(".")
    block = re.search(r"(\d+)\.", layer)
    for old, ends in _LAYERS.items():
        if f".{layer}".endswith(tuple(f".{end}" for end in ends.split())):
            return f"blocks.{block[1]}.{old}.{kind}" if block else f"{old}.{kind}"
    return None


def by_module_names(
    stored: Mapping[str, StoredTensor], shapes: Mapping[str, Shape]
) -> dict[str, StoredTensor]:
    """`shapes` are those of a trainer's state, in order. A tensor that fits none keeps its name."""
    parts: dict[str, list[str]] = {}
    for name in shapes:
        kind, _, parameter = name.partition("/")
        parts.setdefault(f"{kind}/{format_1_name(parameter)}", []).append(name)
    found = {}
    for old, tensor in stored.items():
        names = parts.get(old, [])
        rows = sum(shapes[name][0] for name in names)
        if not names or tensor.shape[:1] != (rows,) or tensor.dtype_code not in DTYPES:
            found[old] = tensor
            continue
        offset = tensor.offset
        for name in names:
            shape = (shapes[name][0], *tensor.shape[1:])
            found[name] = replace(tensor, name=name, shape=shape, offset=offset)
            offset += math.prod(shape) * DTYPES[tensor.dtype_code].itemsize
    return found
