"""Tiny random checkpoints of the families with rotary positions, made by transformers."""

from pathlib import Path

import torch
import transformers
from models.checkpoints import CONTEXT, END_OF_TEXT, VOCABULARY, byte_tokenizer

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2}
OWN = {"gpt_neox": {}, "llama": GROUPED, "qwen2": GROUPED, "qwen3": GROUPED | {"head_dim": 16}}


def make_family(folder: Path, kind: str, dtype="float32", shard_size="1GB", **options) -> Path:
    config = transformers.AutoConfig.for_model(kind, **(SIZES | OWN[kind] | options))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
        parameter.data.copy_(0.25 * noise + name.endswith("norm.weight"))
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder
