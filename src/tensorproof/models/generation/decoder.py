"""A GPT with its cache: ids go in, and the logits of the next token come out."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensorproof import kernels as tp
from tensorproof.models.cache import Cache, capacity_for
from tensorproof.models.gpt import GPT

# A longer prompt is read in parts, which bounds the activations' memory at no cost in speed.
PREFILL_TOKENS = 512


@dataclass
class _Room:
    """A cache, and the recordings that are bound to it."""

    size: tuple[int, ...]
    cache: Cache
    step: Callable[[tp.Tensor], tp.Tensor]
    # Stays set if Ctrl-C, or a fork by another thread, comes in the middle of a change.
    is_changing: bool = False


# A model's last room outlives its decoder, so that the next text replays from its first token.
_spare: weakref.WeakKeyDictionary[GPT, _Room] = weakref.WeakKeyDictionary()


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
        self._move_in(self._room_for(tokens))
        self.rewind(0)

    def _room_for(self, tokens: int) -> _Room:
        gpt, batch, padding = self._gpt, self._batch, self._padding
        # Only the very same size will do: a sum's order, and so a seed's text, may depend on it.
        size = (capacity_for(gpt.config, tokens, padding), batch, *padding)
        spare = _spare.pop(gpt, None)
        if spare and spare.size == size and not spare.is_changing:
            return spare
        del spare  # freed before the next is made
        cache = gpt.new_cache(tokens, batch, padding)
        return _Room(size, cache, tp.capture(partial(_step, weakref.proxy(gpt), cache)))

    def _move_in(self, room: _Room) -> None:
        self._room = room
        self._withdraw_offer()
        self._withdraw_offer = weakref.finalize(self, _spare.__setitem__, self._gpt, room).detach

    def _grow(self, tokens: int) -> None:
        """The smaller cache stays in use until the larger holds all of it."""
        larger = self._room_for(max(tokens, 2 * self._room.cache.capacity))
        larger.cache.take_over(self._room.cache)
        self._move_in(larger)

    def feed(self, ids: tp.Tensor) -> tp.Tensor:
        """Logits [batch, vocabulary] for the token after ids [batch, time], of one or more."""
        time = ids.shape[1]
        if self._room.is_changing:  # The cache may have counted ids that `length` has not.
            self.rewind(self.length)
        if self.length + time > self._room.cache.capacity:
            self._grow(self.length + time)
        room = self._room
        room.is_changing = True
        if time <= PREFILL_TOKENS:
            logits = room.step(ids)
        else:
            for start in range(0, time, PREFILL_TOKENS):
                logits = room.step(ids[:, start : start + PREFILL_TOKENS])
        self.length += time
        room.is_changing = False
        return logits

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self._room.is_changing = True
        self.length = length
        self._room.cache.length.assign(tp.asarray(length, tp.int64, self._gpt.device))
        self._room.is_changing = False
