"""Holds a family to transformers in float64, on random weights.

`write_random` makes a folder, `exact_logits` asks transformers, and `assert_agrees` compares.
"""

import copy
from pathlib import Path

import numpy as np
import torch
import transformers
from models.checkpoints import END_OF_TEXT, VOCABULARY, byte_tokenizer, mean_kl
from torch.overrides import TorchFunctionMode

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models import load
from tensorproof.models.generation.decoder import Decoder

MOST_KL = 1e-7
WINDOW = 7
# No size is round, nor a multiple of another by chance.
ODD = {
    "vocab_size": VOCABULARY,
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 83,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": None,
    "pad_token_id": None,
}
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 37))
CHUNKS = (3, 1, 11, 2, 9, 1)  # below and past WINDOW


def randomize(model, seed=0):
    """Gains, biases and scalars too: at their first values, dropping one would go unseen."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
        if tensor.ndim < 2 or "bias" in name:
            tensor.copy_(0.25 * noise + bool((tensor == 1).all()))
        else:  # Activations stay near 1, so that no softmax is flat or saturated.
            tensor.copy_(1.5 * noise / tensor.shape[-1] ** 0.5)
    return model


def write_random(folder, config, dtype="float32", auto=None, **saving) -> Path:
    """`config` is one of transformers', and `auto` its class of models, if not the causal ones."""
    auto = auto or transformers.AutoModelForCausalLM
    model = randomize(auto.from_config(config, dtype=getattr(torch, dtype)))
    model.save_pretrained(folder, **saving)
    byte_tokenizer().save(str(Path(folder, "tokenizer.json")))
    return Path(folder)


def odd_config(kind, **options):
    """An option of `...` leaves that key out."""
    values = {key: value for key, value in (ODD | options).items() if value is not ...}
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(values))  # which it fills in


class InFloat64(TorchFunctionMode):
    """transformers takes its norms, angles and softmaxes in float32, even in a float64 model."""

    def __enter__(self):
        torch.set_default_dtype(torch.float64)  # that of a quotient of integers
        return super().__enter__()

    def __exit__(self, *raised):
        torch.set_default_dtype(torch.float32)
        return super().__exit__(*raised)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        keywords = {key: widened(value) for key, value in (kwargs or {}).items()}
        return function(*map(widened, args), **keywords)


def exact_model(folder, auto=None):
    """With eager attention, since sdpa ignores soft caps and sinks. Call it under `InFloat64`."""
    auto = auto or transformers.AutoModelForCausalLM
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with InFloat64():
        model, report = auto.from_pretrained(
            folder, dtype=torch.float64, output_loading_info=True, **options
        )
    assert not report["missing_keys"]
    return model


def exact_logits(folder_or_model, ids=IDS, auto=None) -> np.ndarray:
    is_model = isinstance(folder_or_model, torch.nn.Module)
    model = folder_or_model if is_model else exact_model(folder_or_model, auto)
    with InFloat64(), torch.inference_mode():
        return model(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()


def in_chunks(model, ids, sizes) -> np.ndarray:
    """The logits of every token, through one cache. `sizes` repeat until the ids are read."""
    tokens = tp.asarray(ids, device=model.device)
    cache, parts, start = nn.Cache(model.module, tokens.shape[1], len(tokens)), [], 0
    while start < tokens.shape[1]:
        chunk = tokens[:, start : start + sizes[len(parts) % len(sizes)]]
        with cache.step(chunk.shape[1]) as step:
            parts.append(model.module(chunk, step).numpy())
        start += chunk.shape[1]
    return np.concatenate(parts, axis=1)


def decoded(model, ids, prompt=1) -> np.ndarray:
    """The logits from the prompt's last token on, as generation gets them: by a replayed step."""
    tokens = tp.asarray(ids, device=model.device)
    decoder = Decoder(model._model, tokens.shape[1], len(tokens))
    starts = [0, *range(prompt, tokens.shape[1])]
    spans = zip(starts, [*starts[1:], None], strict=True)
    return np.stack([decoder.feed(tokens[:, start:stop]).numpy() for start, stop in spans], axis=1)


def assert_close(wanted, logits, way="whole"):
    assert logits.shape == wanted.shape
    assert (kl := mean_kl(wanted, logits)) < MOST_KL, f"{way}: a mean KL of {kl:.1e}"


def assert_agrees(folder_or_model, wanted, device=None, ids=IDS):
    """Whole, in uneven chunks, token by token, and so after a prompt that is past the window."""
    is_path = isinstance(folder_or_model, str | Path)
    model = load(folder_or_model, device) if is_path else folder_or_model
    assert wanted.std(-1).mean() > 0.5, "logits this flat would hide a fault"
    prompt = ids.shape[1] - 4
    assert_close(wanted, model(ids).numpy())
    assert_close(wanted, in_chunks(model, ids, CHUNKS), "in chunks")
    assert_close(wanted, decoded(model, ids), "token by token")
    assert_close(wanted[:, prompt - 1 :], decoded(model, ids, prompt), "after a prompt")
