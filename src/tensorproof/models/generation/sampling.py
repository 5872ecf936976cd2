"""Chooses the next token from logits, on their device, in one captured call."""

import copy
import math
import numbers
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.models.generation.penalties import Changes, Tally

# Top-p looks among this many tokens, and sorts the vocabulary only if they lack the mass.
CANDIDATES = 1024
# A long row is drawn from in two steps: a block of this many tokens, then a token in the block.
BLOCK = 256
# Settings are held within float32's range. Beyond these, they would draw the same tokens.
SMALLEST, LARGEST = 1e-30, 1e30
# What a row gives in place of a token, so that one read tells the host everything.
NOT_FINITE, TOO_FEW_CANDIDATES, ALL_BANNED = -1, -2, -3

# Row `b` adds -inf to those of eight logits whose bit is clear in the byte `b`.
_EXCLUSIONS = np.array(
    [[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)], np.float32
)


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}")


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")


def check_settings(
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seed: int | None = None,
) -> None:
    for name, value in (("temperature", temperature), ("top_p", top_p), ("min_p", min_p)):
        check_number(name, value)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and 0 or more, not {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    if not 0 <= min_p <= 1:
        raise ValueError(f"min_p must be from 0 to 1, not {min_p}")
    if top_k is not None:
        check_integer("top_k", top_k, 1)
    if seed is not None:
        check_integer("seed", seed, 0, 2**64 - 1)


class NotFinite(ValueError):
    """A fault of one text's logits, which the others in its batch need not share."""


def not_finite(consequence: str) -> NotFinite:
    return NotFinite(
        f"the logits hold NaN or infinity, so {consequence}; "
        "`tensorproof trace MODEL --prompt TEXT` names the layer where they begin"
    )


class Sampler:
    """Applies penalties, a mask, temperature, top-k, top-p and min-p, in that order, and draws.

    Temperature 0 takes the best.
    """

    def __init__(
        self,
        device: str,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
    ) -> None:
        check_settings(temperature, top_k, top_p, min_p, seed)
        seed = int.from_bytes(os.urandom(8)) if seed is None else int(seed)
        self._key = tp.random.key(seed, device)
        settings = (
            tp.asarray(_EXCLUSIONS, device=device),
            float(min(max(temperature, SMALLEST), LARGEST)) if temperature else 0.0,
            None if top_k is None else int(top_k),
            max(float(top_p), SMALLEST),
            float(min_p),
        )
        self._attempts = [
            tp.capture(partial(_choose, *settings, candidates))
            for candidates in (CANDIDATES, sys.maxsize)
        ]

    def branch(self) -> "Sampler":
        """Another, which draws with the bits that this one will use next."""
        return copy.copy(self)

    def __call__(
        self, logits: tp.Tensor, masks: Sequence[bytes] = (), tallies: Sequence[Tally] = ()
    ) -> tuple[tp.Tensor, list[int]]:
        """A token for each row of logits [batch, vocabulary], as ids [batch, 1] and as a list.

        A row's mask has a bit for each token, the lowest first, and one at least must be set.
        A row whose logits hold NaN or infinity gives NOT_FINITE, and leaves the others theirs.
        So does one whose tally bans all that its mask allows, with ALL_BANNED.
        """
        further: list[Any] = []
        if masks:
            packed = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
            further = [tp.asarray(packed, device=logits.device)]
        if tallies:
            further = [further[0] if masks else None, Changes.of(tallies, logits)]
        for attempt in self._attempts:
            ids, key = attempt(logits, self._key, *further)
            tokens = [token for [token] in ids.tolist()]
            if TOO_FEW_CANDIDATES not in tokens:
                break
        self._key = key
        return ids, tokens


@tp.layer("sampling")
def _choose(
    exclusions: tp.Tensor,
    temperature: float,
    top_k: int | None,
    top_p: float,
    min_p: float,
    candidates: int,
    logits: tp.Tensor,
    key: tp.Tensor,
    allowed: tp.Tensor | None = None,
    changes: Changes | None = None,
) -> tuple[tp.Tensor, tp.Tensor]:
    """Ids [batch, 1], and the next key."""
    batch, size = logits.shape
    peak = tp.max(logits, axis=-1, keepdims=True)
    finite = tp.isfinite(peak) & tp.isfinite(tp.min(logits, axis=-1, keepdims=True))
    if changes is not None:
        logits = changes.applied_to(logits)
    if allowed is not None:
        exclusion = tp.reshape(tp.index_select(exclusions, allowed), (batch, -1))[:, :size]
        logits = logits + tp.cast(exclusion, logits.dtype)
    if changes is not None or (allowed is not None and temperature not in (0, 1)):
        peak = tp.max(logits, axis=-1, keepdims=True)

    if temperature == 0:
        choice = tp.argmax(logits, axis=-1, keepdims=True)
    else:
        shortlists = []  # Each holds positions in the one before it, the first in the vocabulary.
        if top_k is not None and top_k < size:
            logits, kept = tp.topk(logits, top_k)
            shortlists.append(kept)
        if temperature != 1 or changes is not None:
            # With the largest at zero, no temperature overflows it, and no bias swamps the noise.
            logits = (logits - peak) / temperature
        enough = None
        if top_p < 1:
            logits, kept, enough = _nucleus(logits, top_p, candidates)
            shortlists.append(kept)
        if min_p > 0:
            below = logits - tp.max(logits, axis=-1, keepdims=True)
            logits = tp.where(below < math.log(min_p), -math.inf, logits)

        keys = tp.random.bits(key, (3, 2))
        choice, key = _draw(logits, keys[1], keys[2]), keys[0]
        for kept in reversed(shortlists):
            choice = tp.take_along_axis(kept, choice)
        if enough is not None:
            choice = tp.where(enough, choice, TOO_FEW_CANDIDATES)
    if changes is not None:
        choice = tp.where(tp.isfinite(peak), choice, ALL_BANNED)
    return tp.where(finite, choice, NOT_FINITE), key


def _nucleus(
    logits: tp.Tensor, mass: float, candidates: int
) -> tuple[tp.Tensor, tp.Tensor, tp.Tensor | None]:
    """The likeliest logits, with -inf past the fewest that hold `mass`, and their positions.

    If those are not all the logits, the third result says for each row whether they hold `mass`.
    """
    size = logits.shape[-1]
    best, positions = tp.topk(logits, min(candidates, size))
    # Around the peak, since a logarithm of the sum near 819 would be rounded to 6e-5.
    peak = best[:, :1]
    best = best - peak
    probabilities = tp.exp(best - tp.logsumexp(logits - peak, axis=-1, keepdims=True))
    held = tp.cumsum(probabilities)
    enough = held[:, -1:] >= mass if candidates < size else None
    return tp.where(held - probabilities < mass, best, -math.inf), positions, enough


def _draw(logits: tp.Tensor, key: tp.Tensor, block_key: tp.Tensor) -> tp.Tensor:
    """Positions [batch, 1]. Blocks need a hundredth of the noise, which is most of the cost."""
    batch, size = logits.shape
    if size <= CANDIDATES:
        # Logits that are about to be refused draw -1, which no index may be.
        return tp.maximum(tp.random.categorical(key, logits), 0)[:, None]
    if missing := -size % BLOCK:
        padding = tp.full((batch, missing), -math.inf, logits.dtype, logits.device)
        logits = tp.concat([logits, padding], axis=1)
    blocks = tp.reshape(logits, (batch, -1, BLOCK))
    block = tp.maximum(tp.random.categorical(block_key, tp.logsumexp(blocks, axis=-1)), 0)[:, None]
    rows = tp.take_along_axis(blocks, tp.broadcast_to(block[..., None], (batch, 1, BLOCK)), axis=1)
    return block * BLOCK + tp.maximum(tp.random.categorical(key, rows), 0)
