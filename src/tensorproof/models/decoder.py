"""A GPT with its cache: ids go in, and the logits of the next token come out."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.cache import Cache, capacity_for
from tensorproof.models.gpt import GPT

# A longer prompt is read in parts, which bounds the activations' memory at no cost in speed.
PREFILL_TOKENS = 512


class _Room(NamedTuple):
    """A cache, and the recordings that are bound to it."""

    cache: Cache
    step: Callable[[tp.Tensor], tp.Tensor]


# A model's last room outlives its decoder, so that the next text replays from its first token.
_spare: weakref.WeakKeyDictionary[GPT, tuple[tuple[int, ...], _Room]] = weakref.WeakKeyDictionary()


def _step(gpt: Callable[..., tp.Tensor], cache: Cache, ids: tp.Tensor) -> tp.Tensor:
    return gpt(ids, cache, last_only=True)[:, 0]


class Decoder:
    """Starts with room for `tokens` in each row, and doubles it when that is full.

    Row `i` begins with `padding[i]` ids that are ignored. `length` counts those too.
    """

    def __init__(self, gpt: GPT, tokens: int, batch: int = 1, padding: Sequence[int] = ()) -> None:
        self._gpt, self._batch = gpt, batch
        self._padding = tuple(padding) if any(padding) else ()
        self.length = 0
        self._withdraw_offer: Callable[[], object] = lambda: None
        self._move_in(tokens)
        self.rewind(0)

    def _move_in(self, tokens: int) -> None:
        gpt, batch, padding = self._gpt, self._batch, self._padding
        # Only the very same size will do: a sum's order, and so a seed's text, may depend on it.
        size = (capacity_for(gpt.config, tokens, padding), batch, *padding)
        spare_size, room = _spare.pop(gpt, (None, None))
        if room is None or spare_size != size:
            room = None  # freed before the next is made
            cache = gpt.new_cache(tokens, batch, padding)
            room = _Room(cache, tp.capture(partial(_step, weakref.proxy(gpt), cache)))
        self._room = room
        self._withdraw_offer()
        self._withdraw_offer = weakref.finalize(self, _spare.__setitem__, gpt, (size, room)).detach

    def _grow(self, tokens: int) -> None:
        smaller = self._room.cache
        self._move_in(max(tokens, 2 * smaller.capacity))
        self._room.cache.take_over(smaller)

    def feed(self, ids: tp.Tensor) -> tp.Tensor:
        """Logits [batch, vocabulary] for the token after ids [batch, time], of one or more."""
        time = ids.shape[1]
        if self.length + time > self._room.cache.capacity:
            self._grow(self.length + time)
        try:
            if time <= PREFILL_TOKENS:
                logits = self._room.step(ids)
            else:
                for start in range(0, time, PREFILL_TOKENS):
                    logits = self._room.step(ids[:, start : start + PREFILL_TOKENS])
        except BaseException:
            self.rewind(self.length)  # After Ctrl-C, the cache may have counted half of the ids.
            raise
        self.length += time
        return logits

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self._room.cache.length.assign(tp.asarray(length, tp.int64, self._gpt.device))
        self.length = length
