"""A GPT with its cache: ids go in, and the logits of the next token come out."""

from collections.abc import Callable, Sequence
from functools import partial

from tensorproof import kernels as tp
from tensorproof.models.cache import Cache
from tensorproof.models.gpt import GPT

# A longer prompt is read in parts, which bounds the activations' memory at no cost in speed.
PREFILL_TOKENS = 512


def _step(gpt: GPT, cache: Cache, ids: tp.Tensor) -> tp.Tensor:
    return gpt(ids, cache, last_only=True)[:, 0]


class Decoder:
    """Starts with room for `tokens` in each row, and doubles it when that is full.

    Row `i` begins with `padding[i]` ids that are ignored. `length` counts those too.
    """

    def __init__(self, gpt: GPT, tokens: int, batch: int = 1, padding: Sequence[int] = ()) -> None:
        self.length = 0
        self._gpt = gpt
        self._new_cache = partial(gpt.new_cache, batch=batch, padding=padding)
        self._use(self._new_cache(tokens))

    def _use(self, cache: Cache) -> None:
        self._cache = cache
        self._step: Callable[[tp.Tensor], tp.Tensor] = tp.capture(partial(_step, self._gpt, cache))

    def feed(self, ids: tp.Tensor) -> tp.Tensor:
        """Logits [batch, vocabulary] for the token after ids [batch, time], of one or more."""
        time = ids.shape[1]
        if self.length + time > self._cache.capacity:
            larger = self._new_cache(max(self.length + time, 2 * self._cache.capacity))
            larger.take_over(self._cache)
            self._use(larger)
        try:
            if time <= PREFILL_TOKENS:
                logits = self._step(ids)
            else:
                for start in range(0, time, PREFILL_TOKENS):
                    logits = self._step(ids[:, start : start + PREFILL_TOKENS])
        except BaseException:
            self.rewind(self.length)  # After Ctrl-C, the cache may have counted half of the ids.
            raise
        self.length += time
        return logits

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self._cache.length.assign(tp.asarray(length, tp.int64, self._gpt.device))
        self.length = length
