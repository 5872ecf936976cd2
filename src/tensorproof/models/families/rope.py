"""Rotary positions, as config.json gives them in transformers 4 and 5."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.nn.rotary import geometric_frequencies

WIDEST_HEAD = 2**16


class Rotary(NamedTuple):
    """Pair `i` of a head turns by `frequencies[i]` radians a token."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # by which the turned features of queries and keys are multiplied
    long: tuple[int, tuple[float, ...]] | None = None  # a length, and the frequencies past it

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
    growth = 0.1 * math.log(max(factor, 1))
    usual = 1 + growth
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):  # One alone has no meaning.
        above, below = (1 + growth * rope.positive(key) for key in ("mscale", "mscale_all_dim"))
        usual = above / below
    magnitude = rope.positive("attention_factor", usual)
    return Rotary(_blended(plain, factor, kept), magnitude)


def _divided(rope: Config, key: str, plain: Rotary) -> tuple[float, ...]:
    divisors, pairs = rope.get(key), len(plain.frequencies)
    is_list = isinstance(divisors, list) and len(divisors) == pairs
    if not (is_list and all(type(d) in (int, float) and 1e-30 < d < 1e30 for d in divisors)):
        raise rope.invalid(key, f"{pairs} positive numbers")
    return tuple(f / d for f, d in zip(plain.frequencies, divisors, strict=True))


def _longrope(rope: Config, plain: Rotary, base: float, context: int) -> Rotary:
    """A divisor for each pair, and others for a text that is longer than the first context."""
    short, long = (_divided(rope, f"{length}_factor", plain) for length in ("short", "long"))
    first = rope.size("original_max_position_embeddings", context)
    factor = max(rope.positive("factor", context / first), 1)
    usual = math.sqrt(1 + math.log(factor, max(first, 2)))
    magnitude = rope.positive("attention_factor", usual)
    return Rotary(short, magnitude, None if long == short else (first, long))


def _proportional(rope: Config, plain: Rotary, base: float, context: int) -> Rotary:
    """The pairs are those of the whole head, and all but a share of them stand still."""
    factor = rope.positive("factor", 1)
    turning = int(rope.positive("partial_rotary_factor", 1) * len(plain.frequencies))
    if turning > len(plain.frequencies):
        raise rope.invalid("partial_rotary_factor", "1 at most")
    return Rotary(tuple(f / factor * (i < turning) for i, f in enumerate(plain.frequencies)))


SCALINGS: dict[str, Callable[[Config, Rotary, float, int], Rotary]] = {
    "default": lambda rope, plain, base, context: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def rope_section(config: Config) -> Config:
    """The keys of the rotary positions, of a family whose layers all have the same."""
    older, newer = config.section("rope_scaling"), config.section("rope_parameters")
    return older if older.values else newer


def scaling_key(rope: Config) -> str:
    return "rope_type" if "rope_type" in rope.values else "type"


def extended_context(config: Config, context: int) -> int:
    """YaRN is turned on by adding its section to a config, whose context then stays behind."""
    rope = rope_section(config)
    if "full_attention" in rope.values:  # as in a Gemma
        rope = rope.section("full_attention")
    if rope.get(scaling_key(rope)) != "yarn":
        return context
    first = rope.size("original_max_position_embeddings", context)
    return max(context, min(int(first * rope.positive("factor", 1)), 2**31))


def _refuse_hidden(config: Config, rope: Config, key: str, outer_key: str, used: float) -> None:
    """A `rope_scaling` that is added to a config of transformers 5 hides all `rope_parameters`."""
    stated = config.section("rope_parameters").values.get(key)
    is_default = rope.values.get(key) is None and config.values.get(outer_key) is None
    if is_default and stated not in (None, used):
        raise ValueError(
            f"{config.path}: rope_scaling takes the place of rope_parameters, whose {key} would be "
            "lost; move its keys into rope_parameters"
        )


def read_rotary(
    config: Config,
    head_width: int,
    context: int,
    *,
    rope: Config | None = None,
    base_key: str = "rope_theta",
    base: float = 10_000.0,
    share_key: str = "partial_rotary_factor",
    share: float = 1.0,
    without_effect: Iterable[str] = (),
) -> nn.RotaryEmbedding:
    """`base` and `share` are the family's defaults, and `rope` is by default `rope_section`'s."""
    rope = rope or rope_section(config)
    scaling = rope.choice(scaling_key(rope), SCALINGS, "default")
    base = rope.positive("rope_theta", config.positive(base_key, base))
    share = rope.positive("partial_rotary_factor", config.positive(share_key, share))
    _refuse_hidden(config, rope, "rope_theta", base_key, base)
    _refuse_hidden(config, rope, "partial_rotary_factor", share_key, share)
    features = head_width if scaling is _proportional else int(head_width * min(share, 2))
    if features % 2 or not 0 < features <= min(head_width, WIDEST_HEAD):
        raise ValueError(
            f"{config.path}: rotary positions turn pairs of a head's {head_width} features, "
            f"which {share_key} {share:g} does not give"
        )
    filled = rope.with_defaults({"partial_rotary_factor": share})
    rotary = scaling(filled, Rotary.geometric(features, base), base, context)
    rope.refuse_unheeded("type", "finetuned", "original_max_position_embeddings", *without_effect)
    return nn.RotaryEmbedding(
        features, base, frequencies=rotary.frequencies, magnitude=rotary.magnitude, long=rotary.long
    )


def read_whole_rotary(
    config: Config, head_width: int, context: int, **options: Any
) -> nn.RotaryEmbedding:
    """For a family that in transformers turns all of a head, whatever share the config names."""
    rotary = read_rotary(config, head_width, context, **options)
    if rotary.dim != head_width:
        family = config.values.get("model_type", "this family")
        raise ValueError(f"{config.path}: partial_rotary_factor is not supported for {family}")
    return rotary


def share_of(part: int, whole: int) -> float:
    """The `partial_rotary_factor` that gives `part`, though the product is rounded down."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 1)
