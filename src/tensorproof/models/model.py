"""The public face of a loaded checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

from tensorproof import kernels as tp
from tensorproof.models.config import parameter_shapes
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.generation.chat import Chat
from tensorproof.models.generation.constraints import Constraint
from tensorproof.models.generation.loop import BatchError, Generation, Row, new_reader, write
from tensorproof.models.generation.options import Options, Request
from tensorproof.models.generation.perplexity import Score, score
from tensorproof.models.generation.sampling import check_integer
from tensorproof.models.generation.token_bytes import Vocabulary
from tensorproof.models.gpt import GPT
from tensorproof.models.text.encoding import (
    TOKENIZER_FILE,
    Detokenizer,
    check_ids,
    check_size,
    check_text,
    encode,
    lines_of,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DEFAULT_BATCH_SIZE = 16


class Model:
    """A GPT with its tokenizer. `load` makes one."""

    def __init__(self, checkpoint: Checkpoint, gpt: GPT, tokenizer: "Tokenizer | None") -> None:
        self._checkpoint = checkpoint
        self._gpt = gpt
        self._tokenizer = tokenizer
        self._vocabularies: dict[frozenset[int], Vocabulary] = {}  # by their end tokens

    def __repr__(self) -> str:
        count = sum(map(math.prod, parameter_shapes(self._gpt.config).values()))
        return f"<Model {self._checkpoint.name}: {count:,} parameters on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        """llguidance's tables cannot be copied, so a copy makes its own when it needs them."""
        return vars(self) | {"_vocabularies": {}}

    @property
    def device(self) -> str:
        return self._gpt.device

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation can have together."""
        return self._gpt.config.context

    def encode(self, text: str) -> list[int]:
        """The token ids of `text`."""
        return encode(self._required_tokenizer(), text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of token ids, without special tokens."""
        tokens = list(ids)
        for token in tokens:
            check_integer("a token id", token, 0, self._gpt.config.vocab_size - 1)
        text: str = self._required_tokenizer().decode([int(token) for token in tokens])
        return text

    def _required_tokenizer(self) -> "Tokenizer":
        if self._tokenizer is None:
            raise FileNotFoundError(
                f"{self._checkpoint.name} has no {TOKENIZER_FILE}, so it cannot read or write text"
            )
        return self._tokenizer

    def __call__(self, ids: Any) -> tp.Tensor:
        """Logits [batch, time, vocabulary] for ids [batch, time]: a tensor, array or list."""
        if isinstance(ids, tp.Tensor):
            tensor = ids.to(self.device)
        else:
            tensor = tp.asarray(ids, device=self.device)
        if tensor.ndim != 2:
            raise ValueError(f"ids must have the shape [batch, time], not {list(tensor.shape)}")
        if not tensor.dtype.is_integer:
            raise TypeError(f"ids must be integers, not {tensor.dtype.name}")
        self._check_fits("the input", tensor.shape[1])
        return self._gpt(tensor)

    @overload
    def generate(self, prompt: str, **options: Unpack[Options]) -> str: ...

    @overload
    def generate(
        self,
        prompt: list[str] | tuple[str, ...],
        *,
        batch_size: int = ...,
        **options: Unpack[Options],
    ) -> list[str]: ...

    def generate(
        self,
        prompt: str | list[str] | tuple[str, ...],
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        **options: Unpack[Options],
    ) -> str | list[str]:
        """The text that follows `prompt`, without the prompt. A list of prompts gives a list.

        It ends at the end-of-text token, or where the context is full, or as these say:

        Args:
            max_tokens: The most new tokens: 128, or 1,024 under a schema, regex or grammar.
            temperature: Divides the logits. 0 is greedy.
            top_k: Then keeps this many of the likeliest tokens.
            top_p: Then keeps the fewest of those that hold this share of their probability.
            seed: Makes the draws repeat.
            stop: A string, or several. The text ends before the first to appear.
            json_schema: A dict. The text is JSON that meets it, or else ValueError is raised.
            free_whitespace: Lets the model lay that JSON out, in place of ", " and ": ".
            regex: A regular expression that the whole text matches.
            grammar: A grammar in Lark or GBNF that the text follows.
            batch_size: The most prompts that go through the model together.

        Raises:
            BatchError: A ValueError, if some of a list failed. It holds the texts of the others.
        """
        check_integer("batch_size", batch_size, 1)
        if not isinstance(prompt, list | tuple):
            return "".join(self.stream(prompt, **options))
        texts: list[str | None] = [None] * len(prompt)
        errors: dict[int, ValueError] = {}
        try:
            for i, outcome in self._continuations(prompt, Request.of(options), batch_size):
                if isinstance(outcome, str):
                    texts[i] = outcome
                else:
                    errors[i] = outcome
        except BaseException as error:
            vars(error)["texts"] = texts  # Ctrl-C, or a lack of memory, loses none either.
            raise
        if errors:
            raise BatchError(texts, dict(sorted(errors.items()))) from errors[min(errors)]
        return cast(list[str], texts)

    def _continuations(
        self, prompts: Sequence[str], request: Request, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Iterator[tuple[int, str | ValueError]]:
        """Each prompt's index, with its text or why it has none, as soon as that is known."""
        sampler = request.sampler(self.device)
        ids = {}
        for i, prompt in enumerate(prompts):
            try:
                ids[i] = self._prompt_ids(prompt)
            except TypeError as error:
                raise TypeError(f"prompts[{i}]: {error}") from error
            except ValueError as error:
                yield i, error
        # Prompts of like length need the least padding.
        order = sorted(ids, key=lambda i: len(ids[i]))
        for start in range(0, len(order), batch_size):
            places = order[start : start + batch_size]
            going = {i: self._row(ids[i], request, self.context - len(ids[i])) for i in places}
            rows = list(going.values())
            steps = write(rows, new_reader(self._gpt, rows), sampler)
            while going:
                next(steps, None)
                for i in [i for i, row in going.items() if row.stop_reason]:
                    row = going.pop(i)
                    yield i, row.error or "".join(row.pieces)

    def stream(self, prompt: str, **options: Unpack[Options]) -> Generation:
        """As `generate` for one prompt, but an iterator over the text as it is written."""
        request = Request.of(options)
        ids = self._prompt_ids(prompt)
        row = self._row(ids, request, self.context - len(ids))
        return Generation(row, new_reader(self._gpt, [row]), request.sampler(self.device))

    def chat(
        self,
        system: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] = (),
        **options: Unpack[Options],
    ) -> Chat:
        """A conversation that goes on from `messages`. The options are those of `generate`."""
        if system is not None:
            check_text(system, "the system prompt")
            messages = [{"role": "system", "content": system}, *messages]
        return Chat(self, messages, options)

    def perplexity(
        self,
        text: str,
        *,
        window: int | None = None,
        stride: int | None = None,
        lines: bool = False,
    ) -> float:
        """The exponential of the mean loss over every token of `text` but the first.

        The model reads `window` tokens at a time (its context, up to 2,048), and moves on by
        `stride` (the window). With `lines`, each line is a document between BOS and EOS.
        """
        return self._score(text, window, stride, lines).perplexity

    def _score(
        self, text: str, window: int | None, stride: int | None, lines: bool, **watch: Any
    ) -> Score:
        tokenizer = self._required_tokenizer()
        check_text(text, "the text")
        check_size(len(text), "the text")
        if lines:
            bos, eos = self._opening(), self._checkpoint.eos[:1]
            documents: Iterable[list[int]] = (
                [*bos, *encode(tokenizer, line, "the text", add_special_tokens=False), *eos]
                for line in lines_of(text)
            )
        else:
            ids = encode(tokenizer, text, "the text")
            documents, bos = [ids], ids[:1] if ids[:1] == self.encode("")[:1] else []
        return score(self._gpt, map(self._checked, documents), window, stride, bos=bos, **watch)

    def _checked(self, ids: list[int]) -> list[int]:
        check_ids(ids, self._gpt.config.vocab_size)
        return ids

    def _prompt_ids(self, prompt: str) -> list[int]:
        check_text(prompt, "the prompt")
        check_size(len(prompt), "the prompt")
        ids = self.encode(prompt) or self._opening()
        self._check_fits("the prompt", len(ids))
        return self._checked(ids)

    def _row(self, ids: list[int], request: Request, room: int, end: int | None = None) -> Row:
        """A text to write after `ids`, which the token `end` ends as well as the model's own."""
        tokenizer = self._required_tokenizer()
        eos = {*self._checkpoint.eos, *(() if end is None else (end,))}
        if request.stops:
            # A special token has no text in which to find it.
            added = tokenizer.get_added_tokens_decoder().items()
            eos |= {i for i, token in added if token.special and token.content in request.stops}
        speller: Detokenizer | Constraint = Detokenizer(tokenizer, ids)
        if request.grammar:
            if (key := frozenset(eos)) not in self._vocabularies:
                self._vocabularies[key] = Vocabulary(tokenizer, self._gpt.config.vocab_size, eos)
            speller = Constraint(request.grammar, self._vocabularies[key])
        return Row(
            ids,
            max_tokens=request.max_tokens,
            room=room,
            eos=eos,
            stops=request.stops,
            speller=speller,
        )

    def _opening(self) -> list[int]:
        """What stands for an empty prompt: the token that comes before a document."""
        for token in (*self._checkpoint.bos, *self._checkpoint.eos):
            if 0 <= token < self._gpt.config.vocab_size:
                return [token]
        raise ValueError(
            "the model has no bos_token_id, with which an empty prompt or a document begins"
        )

    def _check_fits(self, what: str, tokens: int) -> None:
        if tokens > self.context:
            raise ValueError(
                f"{what} has {tokens} tokens, but the model's context holds {self.context}"
            )
