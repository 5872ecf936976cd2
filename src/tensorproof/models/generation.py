"""The decoding loop, and its text as a stream."""

import time
from collections.abc import Collection, Generator, Sequence
from typing import Literal

from tensorproof import kernels as tp
from tensorproof.models.decoder import Decoder
from tensorproof.models.gpt import GPT
from tensorproof.models.sampling import Sampler
from tensorproof.models.text import Detokenizer

StopReason = Literal["eos", "max_tokens", "context"]


def continue_tokens(
    gpt: GPT, prompt: Sequence[int], count: int, sampler: Sampler
) -> Generator[int, None, None]:
    """The `count` tokens after `prompt`, each computed when it is asked for."""
    decoder = Decoder(gpt, len(prompt) + count)
    ids = tp.asarray([list(prompt)], tp.int64, gpt.device)
    for _ in range(count):
        ids = sampler(decoder.feed(ids))[:, None]
        yield int(ids.item())


class Generation:
    """An iterator over new text, in pieces that never split a character. `Model.stream` makes one.

    Attributes:
        prompt_tokens: The ids that the model read first.
        tokens: The ids drawn so far, the end-of-text token included.
        stop_reason: "eos", "max_tokens" or "context", or None until the last token is drawn.
        prefill_seconds: The time taken to read the prompt and draw the first token.
        decode_seconds: The time taken to draw the others.
    """

    def __init__(
        self,
        gpt: GPT,
        prompt: Sequence[int],
        *,
        max_tokens: int,
        sampler: Sampler,
        detokenizer: Detokenizer,
        eos: Collection[int],
    ) -> None:
        room = gpt.config.context - len(prompt)
        self.prompt_tokens = list(prompt)
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self._source = continue_tokens(gpt, prompt, min(max_tokens, room), sampler)
        self._limit: StopReason = "max_tokens" if max_tokens <= room else "context"
        self._detokenizer = detokenizer
        self._eos = eos

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        while self.stop_reason is None:
            token = self._draw()
            if token is None or token in self._eos:
                self.stop_reason = self._limit if token is None else "eos"
                self._source.close()  # frees the cache
                text = self._detokenizer.finish()
            else:
                text = self._detokenizer.push(token)
            if text:
                return text
        raise StopIteration

    def _draw(self) -> int | None:
        start = time.perf_counter()
        token = next(self._source, None)
        if token is None:
            return None
        if self.tokens:
            self.decode_seconds += time.perf_counter() - start
        else:
            self.prefill_seconds = time.perf_counter() - start
        self.tokens.append(token)
        return token
