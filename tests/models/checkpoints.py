"""Tiny random GPT-2 checkpoints made by transformers, and its answers for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_OF_TEXT = 256
VOCABULARY = 257
CONTEXT = 80


def byte_tokenizer() -> Tokenizer:
    """One token a byte, so that every character beyond ASCII spans several tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def make_checkpoint(folder: Path, dtype="float32", shard_size="1GB", **options) -> Path:
    sizes = {"n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": CONTEXT}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": END_OF_TEXT, "eos_token_id": None}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**(sizes | tokens | options)))
    model.to(getattr(torch, dtype))
    # Biases and gains too: at their initial 0 and 1, dropping one would go unseen.
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
        parameter.data.copy_(0.3 * noise + ("ln_" in name and name.endswith("weight")))
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder: Path, change) -> None:
    """Save `change(tensors)` in place of the checkpoint's tensors."""
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


def reference_model(name_or_folder):
    # Not eager attention, whose upcasting option works in float32.
    return transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder, dtype=torch.float64, attn_implementation="sdpa"
    )


def reference_logits(reference, ids) -> np.ndarray:
    with torch.inference_mode():
        return reference(torch.tensor(ids)).logits.numpy()


def reference_greedy(reference, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt])
    output = reference.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def mean_kl(reference: np.ndarray, logits: np.ndarray) -> float:
    p, q = (torch.tensor(x, dtype=torch.float64).log_softmax(-1) for x in (reference, logits))
    return (p.exp() * (p - q)).sum(-1).mean().item()
