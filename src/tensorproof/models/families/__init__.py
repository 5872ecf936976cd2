"""Checkpoint families. Each maps its own config keys and tensor names onto the one GPT.

A missing config key has the default that transformers gives it.
"""

from tensorproof.models.families import gpt2, llama, neox
from tensorproof.models.families.family import Family

# By the `model_type` of config.json.
FAMILIES: dict[str, Family] = {
    "gpt2": gpt2.FAMILY,
    "gpt_neox": neox.FAMILY,
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
}
