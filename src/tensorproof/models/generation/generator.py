"""A model with its tokenizer: from prompts to the texts that follow them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from tensorproof.models.generation.constraints import Constraint
from tensorproof.models.generation.decoder import require_consistent, takes_padding
from tensorproof.models.generation.loop import Continuation, Generation, new_reader, write
from tensorproof.models.generation.options import Request
from tensorproof.models.generation.token_bytes import TokenBytes
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.encoding import (
    TOKENIZER_FILE,
    Detokenizer,
    check_ids,
    check_size,
    check_text,
    encode,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DEFAULT_BATCH_SIZE = 16


class Generator:
    def __init__(
        self,
        name: str,
        model: LanguageModel,
        tokenizer: "Tokenizer | None",
        chat_template: Callable[[], ChatTemplate | None],
        bos: tuple[int, ...],
        eos: tuple[int, ...],
    ) -> None:
        self.name, self.model, self.tokenizer = name, model, tokenizer
        self.chat_template, self.bos, self.eos = chat_template, bos, eos
        self._token_bytes: dict[frozenset[int], TokenBytes] = {}  # by their end tokens
        self._is_checked = False

    def __getstate__(self) -> dict[str, object]:
        """llguidance's tables cannot be copied, so a copy makes its own when it needs them."""
        return vars(self) | {"_token_bytes": {}}

    def required_tokenizer(self) -> "Tokenizer":
        if self.tokenizer is None:
            raise FileNotFoundError(
                f"{self.name} has no {TOKENIZER_FILE}, so it cannot read or write text"
            )
        return self.tokenizer

    def opening(self) -> list[int]:
        """What stands for an empty prompt: the token that comes before a document."""
        for token in (*self.bos, *self.eos):
            if 0 <= token < self.model.vocab_size:
                return [token]
        raise ValueError(
            "the model has no bos_token_id, with which an empty prompt or a document begins"
        )

    def check_fits(self, what: str, tokens: int) -> None:
        if tokens > (context := self.model.context):
            raise ValueError(f"{what} has {tokens} tokens, but the model's context holds {context}")

    def checked(self, ids: list[int]) -> list[int]:
        check_ids(ids, self.model.vocab_size)
        return ids

    def prompt_ids(self, prompt: str) -> list[int]:
        check_text(prompt, "the prompt")
        check_size(len(prompt), "the prompt")
        ids = encode(self.required_tokenizer(), prompt) or self.opening()
        self.check_fits("the prompt", len(ids))
        return self.checked(ids)

    def continuation(
        self, ids: list[int], request: Request, room: int | None = None, end: int | None = None
    ) -> Continuation:
        """A text to write after `ids`, which the token `end` ends as well as the model's own."""
        if not self._is_checked:
            require_consistent(self.model)
            self._is_checked = True
        tokenizer = self.required_tokenizer()
        eos = {*self.eos, *(() if end is None else (end,))}
        if request.stops:
            # A special token has no text in which to find it.
            added = tokenizer.get_added_tokens_decoder().items()
            eos |= {i for i, token in added if token.special and token.content in request.stops}
        detokenizer: Detokenizer | Constraint = Detokenizer(tokenizer, ids)
        if request.grammar:
            if (key := frozenset(eos)) not in self._token_bytes:
                self._token_bytes[key] = TokenBytes(tokenizer, self.model.vocab_size, eos)
            detokenizer = Constraint(request.grammar, self._token_bytes[key])
        return Continuation(
            ids,
            max_tokens=request.max_tokens,
            room=self.model.context - len(ids) if room is None else room,
            eos=eos,
            stops=request.stops,
            detokenizer=detokenizer,
        )

    def stream(self, prompt: str, request: Request) -> Generation:
        row = self.continuation(self.prompt_ids(prompt), request)
        return Generation(row, new_reader(self.model, [row]), request.sampler(self.model.device))

    def continuations(
        self, prompts: Sequence[str], request: Request, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Iterator[tuple[int, str | ValueError]]:
        """Each prompt's index, with its text or why it has none, as soon as that is known."""
        sampler = request.sampler(self.model.device)
        ids = {}
        for i, prompt in enumerate(prompts):
            try:
                ids[i] = self.prompt_ids(prompt)
            except TypeError as error:
                raise TypeError(f"prompts[{i}]: {error}") from error
            except ValueError as error:
                yield i, error
        for places in self._batches(ids, batch_size):
            going = {i: self.continuation(ids[i], request) for i in places}
            rows = list(going.values())
            steps = write(rows, new_reader(self.model, rows), sampler)
            while going:
                next(steps, None)
                for i in [i for i, row in going.items() if row.stop_reason]:
                    row = going.pop(i)
                    yield i, row.error or "".join(row.pieces)

    def _batches(self, ids: dict[int, list[int]], size: int) -> Iterator[list[int]]:
        """Prompts of like length need the least padding, and some layers can take none."""
        order = sorted(ids, key=lambda i: len(ids[i]))
        groups = [list(alike) for _, alike in groupby(order, lambda i: len(ids[i]))]
        for group in [order] if len(groups) > 1 and takes_padding(self.model) else groups:
            yield from (group[start : start + size] for start in range(0, len(group), size))
