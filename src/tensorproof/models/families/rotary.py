"""Rotary positions, as config.json gives them in transformers 4 and 5."""

import math

from tensorproof.models.config import Rotary
from tensorproof.models.settings import Settings

WIDEST_HEAD = 2**16


def _linear(rope: Settings, frequency: float, context: int) -> float:
    return frequency / rope.positive("factor")


def _llama3(rope: Settings, frequency: float, context: int) -> float:
    """Pairs that turn few times in the first context are slowed, those that turn often are not."""
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many <= few:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    turns = frequency * rope.size("original_max_position_embeddings", context) / math.tau
    kept = min(max((turns - few) / (many - few), 0), 1)
    return frequency * (kept + (1 - kept) / rope.positive("factor"))


SCALINGS = {"default": None, "linear": _linear, "llama3": _llama3}


def read_rotary(
    settings: Settings,
    head_width: int,
    context: int,
    *,
    base_key: str = "rope_theta",
    share_key: str = "partial_rotary_factor",
    share: float = 1.0,
) -> Rotary:
    older, newer = settings.section("rope_scaling"), settings.section("rope_parameters")
    rope = older if older.values else newer
    scaling = rope.choice(
        "rope_type" if "rope_type" in rope.values else "type", SCALINGS, "default"
    )
    base = rope.positive("rope_theta", settings.positive(base_key, 10_000.0))
    share = rope.positive("partial_rotary_factor", settings.positive(share_key, share))
    features = int(head_width * min(share, 2))
    if features % 2 or not 0 < features <= min(head_width, WIDEST_HEAD):
        raise ValueError(
            f"{settings.path}: rotary positions turn pairs of a head's {head_width} features, "
            f"which {share_key} {share:g} does not give"
        )
    rotary = Rotary.geometric(features, base)
    if scaling is not None:
        rotary = Rotary(tuple(scaling(rope, each, context) for each in rotary.frequencies))
    rope.refuse_unheeded("type", "original_max_position_embeddings")
    return rotary
