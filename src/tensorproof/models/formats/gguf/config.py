"""From a GGUF file's metadata to the config.json of the same model."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorproof import nn
from tensorproof.kernels.spec import Shape
from tensorproof.models.config import Config
from tensorproof.models.families import gguf_families
from tensorproof.models.families.family import ACTIVATIONS, Family
from tensorproof.models.families.gguf import GgufOptions
from tensorproof.models.families.rope import SCALINGS, Rotary


def with_divisors(config: Config, rotary: nn.RotaryEmbedding, divisors: Sequence[float]) -> Config:
    """The same model with each frequency divided, which is how a file holds Llama 3's scaling."""
    rope = dict(config.values["rope_parameters"])
    context, pairs = config.values["max_position_embeddings"], len(divisors)
    rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    wanted = [f / divisor for f, divisor in zip(rotary.frequencies, divisors, strict=True)]
    # Every program knows the published form, and few know the general one.
    llama3 = rope | {"rope_type": "llama3", "factor": max(divisors), "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    plain = Rotary.geometric(2 * pairs, rope["rope_theta"])
    found = SCALINGS["llama3"](Config(config.path, llama3), plain, rope["rope_theta"], context)
    if rotary.magnitude == 1 and np.allclose(found.frequencies, wanted, rtol=2e-6, atol=0):
        rope = llama3
    else:
        divisors = [f / slowed for f, slowed in zip(plain.frequencies, wanted, strict=True)]
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
        rope |= {"factor": 1.0, "attention_factor": rotary.magnitude}
        rope |= {"original_max_position_embeddings": context}
    return Config(config.path, {**config.values, "rope_parameters": rope})


def config_of(metadata: Config, shapes: Mapping[str, Shape]) -> tuple[Family, Config]:
    metadata.choice("general.type", {"model": None}, "model")
    if metadata.number("split.count", 0) > 1:  # A file that was joined has 0.
        raise ValueError(
            f"{metadata.path} is one part of a split GGUF file, which is not supported; "
            "join the parts with llama-gguf-split --merge"
        )
    family = metadata.choice("general.architecture", gguf_families())
    assert family.gguf is not None
    options = GgufOptions(metadata, family.gguf.architecture, shapes)
    values: dict[str, object] = {
        "model_type": family.model_type,
        **({"architectures": [family.architecture]} if family.architecture else {}),
        "vocab_size": options.size("vocab_size", shapes.get("token_embd.weight", (1,))[0]),
        "tie_word_embeddings": "output.weight" not in shapes,
        **family.gguf.config(options),
    }
    if (key := options.key("hidden_activation")) in metadata.values:
        metadata.choice(key, ACTIVATIONS)
        values[family.gguf.activation_key] = metadata.values[key]
    options.refuse_the_rest()
    return family, Config(metadata.path, values)
