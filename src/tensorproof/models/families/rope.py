"""Rotary positions, as config.json gives them in transformers 4 and 5."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.nn.rotary import geometric_frequencies

WIDEST_HEAD = 2**16


class Rotary(NamedTuple):
    """Pair `i` of a head turns by `frequencies[i]` radians a token."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # by which the turned features of queries and keys are multiplied

    @classmethod
    def geometric(cls, features: int, base: float) -> "Rotary":
        return cls(geometric_frequencies(features, base))


def _blended(plain: Rotary, factor: float, kept: Iterable[float]) -> tuple[float, ...]:
    """Each frequency between itself, where `kept` is 1 or more, and a `factor`th of it."""
    shares = (min(max(share, 0), 1) for share in kept)
    return tuple(f * (s + (1 - s) / factor) for f, s in zip(plain.frequencies, shares, strict=True))


def _linear(rope: Config, plain: Rotary, base: float, context: int) -> Rotary:
    return Rotary(tuple(frequency / rope.positive("factor") for frequency in plain.frequencies))


def _llama3(rope: Config, plain: Rotary, base: float, context: int) -> Rotary:
    """Pairs that turn few times in the first context are slowed, those that turn often are not."""
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many <= few:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    first = rope.size("original_max_position_embeddings", context)
    kept = ((f * first / math.tau - few) / (many - few) for f in plain.frequencies)
    return Rotary(_blended(plain, rope.positive("factor"), kept))


def _yarn(rope: Config, plain: Rotary, base: float, context: int) -> Rotary:
    """As Llama 3's, but it blends by a pair's number, and sharpens the attention."""
    first, pairs = rope.size("original_max_position_embeddings", context), len(plain.frequencies)
    factor = rope.positive("factor", context / first)
    if base <= 1:
        raise rope.invalid("rope_theta", "above 1")
    low, high = (
        pairs * math.log(first / (math.tau * turns), base)
        for turns in (rope.positive("beta_fast", 32), rope.positive("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = (1 - (pair - low) / (high - low or 0.001) for pair in range(pairs))
    magnitude = rope.positive("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rotary(_blended(plain, factor, kept), magnitude)


def _longrope(rope: Config, plain: Rotary, base: float, context: int) -> Rotary:
    """A divisor for each pair. Two lists would move the cached keys as a text grew long."""
    divisors, pairs = rope.get("short_factor"), len(plain.frequencies)
    is_list = isinstance(divisors, list) and len(divisors) == pairs
    if not (is_list and all(type(d) in (int, float) and 1e-30 < d < 1e30 for d in divisors)):
        raise rope.invalid("short_factor", f"{pairs} positive numbers")
    if rope.get("long_factor") != divisors:
        raise rope.invalid("long_factor", "the same as short_factor")
    rope.get("factor")  # which only gives the next its default
    magnitude = rope.positive("attention_factor")
    return Rotary(tuple(f / d for f, d in zip(plain.frequencies, divisors, strict=True)), magnitude)


SCALINGS: dict[str, Callable[[Config, Rotary, float, int], Rotary]] = {
    "default": lambda rope, plain, base, context: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def read_rotary(
    config: Config,
    head_width: int,
    context: int,
    *,
    base_key: str = "rope_theta",
    share_key: str = "partial_rotary_factor",
    share: float = 1.0,
) -> nn.RotaryEmbedding:
    older, newer = config.section("rope_scaling"), config.section("rope_parameters")
    rope = older if older.values else newer
    scaling = rope.choice(
        "rope_type" if "rope_type" in rope.values else "type", SCALINGS, "default"
    )
    base = rope.positive("rope_theta", config.positive(base_key, 10_000.0))
    share = rope.positive("partial_rotary_factor", config.positive(share_key, share))
    features = int(head_width * min(share, 2))
    if features % 2 or not 0 < features <= min(head_width, WIDEST_HEAD):
        raise ValueError(
            f"{config.path}: rotary positions turn pairs of a head's {head_width} features, "
            f"which {share_key} {share:g} does not give"
        )
    rotary = scaling(rope, Rotary.geometric(features, base), base, context)
    rope.refuse_unheeded("type", "finetuned", "original_max_position_embeddings")
    return nn.RotaryEmbedding(
        features, base, frequencies=rotary.frequencies, magnitude=rotary.magnitude
    )
