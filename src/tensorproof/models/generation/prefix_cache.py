"""A cache that knows its ids, and so reads only where a new text parts from them."""

from collections.abc import Callable

from tensorproof import kernels as tp
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.language_model import LanguageModel, Version


def in_common(first: list[int], second: list[int]) -> int:
    shared = min(len(first), len(second))
    # Two texts mostly part near the end, and lists compare far faster than a loop does.
    start = max(shared - 16, 0)
    start = start if first[:start] == second[:start] else 0
    return next((i for i in range(start, shared) if first[i] != second[i]), shared)


class PrefixCache:
    """It starts with room for its first text and `new_tokens` more."""

    def __init__(self, model: LanguageModel, new_tokens: int) -> None:
        self.model, self._device, self._new_tokens = model, model.device, new_tokens
        self._decoder: Decoder | None = None
        self._ids: list[int] = []  # the decoder holds the first `length` of these
        self.confirmed: list[int] | None = None
        """If the last step tried guesses, the text as far as its logits have been used."""
        self._version = Version(model.module.modules())

    def is_stale(self) -> bool:
        """Whether the module has been trained or changed since."""
        return not self._version.is_same(Version(self.model.module.modules()))

    def rewound(self, ids: list[int]) -> Decoder:
        """Its decoder, which now holds a start of `ids`. The last is left, for its logits."""
        if self._decoder is None:
            self._decoder = Decoder(self.model, len(ids) + self._new_tokens)
        decoder = self._decoder
        decoder.rewind(min(decoder.length, len(ids) - 1, in_common(self._ids, ids)))
        self._ids = ids
        return decoder

    def read(self, ids: list[int], lasting: Callable[[], int] | None = None) -> tp.Tensor:
        """The logits after the whole text `ids`.

        For a prompt, `lasting` tells how many of its ids the next one will begin with.
        """
        confirmed, self.confirmed = self.confirmed, None
        if confirmed is not None and confirmed != ids[:-1]:
            # From where it would be without guesses, since longer steps round in other ways.
            decoder = self.rewound([*confirmed, 0])
            if unread := confirmed[decoder.length :]:
                decoder.feed(self._tensor(unread))
        decoder = self.rewound(ids)
        same = decoder.length
        if lasting and not decoder.can_rewind and same < (kept := lasting()) < len(ids):
            # Qwen3.5 opens an answer with <think>, and drops that later. A snapshot after it
            # would be of no use, and each turn would read the whole conversation again.
            decoder.feed(self._tensor(ids[same:kept]))
            decoder.mark()
            return decoder.feed(self._tensor(ids[kept:]))
        logits = decoder.feed(self._tensor(ids[same:]))
        if lasting:
            decoder.mark()
        return logits

    def try_out(self, ids: list[int], guesses: list[int]) -> tp.Tensor | None:
        """The logits [1, 1 + guesses, vocabulary] after `ids` and after each guess, if finite."""
        decoder = self.rewound(ids)
        self._ids, start = ids + guesses, decoder.length
        if (logits := decoder.try_out(self._tensor(self._ids[start:]))) is None:
            return None
        self.confirmed = ids
        return logits[:, len(ids) - 1 - start :]

    def _tensor(self, ids: list[int]) -> tp.Tensor:
        return tp.asarray([ids], tp.int64, self._device)
