"""From a GGUF file's metadata to the config.json of the same model."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import gguf_families
from tensorproof.models.families.family import ACTIVATIONS, Family
from tensorproof.models.families.gguf_options import ROPE_FREQS, GgufOptions
from tensorproof.models.families.rope import SCALINGS, Rotary
from tensorproof.models.formats.checkpoint import HOST
from tensorproof.nn.init import seeded


def with_divisors(
    config: Config, rotary: nn.RotaryEmbedding, divisors: Sequence[float], magnitude: float
) -> Config:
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
    if magnitude == 1 and np.allclose(found.frequencies, wanted, rtol=2e-6, atol=0):
        rope = llama3
    else:
        divisors = [f / slowed for f, slowed in zip(plain.frequencies, wanted, strict=True)]
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
        rope |= {"factor": 1.0, "attention_factor": magnitude}
        rope |= {"original_max_position_embeddings": context}
    return Config(config.path, {**config.values, "rope_parameters": rope})


def rotary_of(module: nn.Module) -> nn.RotaryEmbedding | None:
    return next((m for m in module.modules() if isinstance(m, nn.RotaryEmbedding)), None)


def family_for(metadata: Config, options: Callable[[str], GgufOptions]) -> Family:
    metadata.choice("general.type", {"model": None}, "model")
    families = metadata.choice("general.architecture", gguf_families())
    usual = []
    for family in families:
        assert family.gguf is not None
        if family.gguf.claims is None:
            usual.append(family)
        elif family.gguf.claims(options(family.gguf.architecture)):
            return family
    return (usual or families)[0]


def config_of(family: Family, options: GgufOptions) -> Config:
    assert family.gguf is not None
    metadata, shapes = options.metadata, options.shapes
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
    config = Config(metadata.path, values)
    if ROPE_FREQS in shapes and ROPE_FREQS not in options.asked:
        with tp.default_device(HOST), nn.without_weights(), seeded(0):
            rotary = rotary_of(family.built(config))
        if rotary and (divisors := options.factors(ROPE_FREQS, len(rotary.frequencies))):
            more = metadata.positive(options.key("rope.scaling.attn_factor"), 1)
            config = with_divisors(
                config, rotary, divisors, more if rotary.magnitude == 1 else rotary.magnitude
            )
    options.refuse_the_rest()
    return config
