"""A model with its tokenizer: from prompts to the texts that follow them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, cast

from tensorproof.models.generation.constraints import Constraint
from tensorproof.models.generation.decoder import require_consistent, takes_padding
from tensorproof.models.generation.drafts import require_same_vocabulary
from tensorproof.models.generation.logprobs import Rater
from tensorproof.models.generation.loop import (
    FIRST_NEW_TOKENS,
    BatchError,
    Completion,
    Continuation,
    Generation,
    Reader,
    new_reader,
    write,
)
from tensorproof.models.generation.options import Request
from tensorproof.models.generation.penalties import Tally
from tensorproof.models.generation.perplexity import Score, score
from tensorproof.models.generation.prefix_cache import PrefixCache
from tensorproof.models.generation.prompts import Conversation, content_of
from tensorproof.models.generation.sampling import NotFinite, Sampler
from tensorproof.models.generation.speculation import Lookahead
from tensorproof.models.generation.token_bytes import TokenBytes
from tensorproof.models.language_model import LanguageModel, evaluating
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.encoding import (
    TOKENIZER_FILE,
    Detokenizer,
    NoText,
    check_ids,
    check_size,
    check_text,
    encode,
    lines_of,
)
from tensorproof.models.text.omissions import require_places
from tensorproof.models.text.template import Template, Variables, with_tool_use

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DEFAULT_BATCH_SIZE = 16
# Each choice of end tokens needs a table of the whole vocabulary for its constraints.
MOST_TABLES = 4


class Start(NamedTuple):
    """A prompt as the model reads it, and what its template says of the text that follows."""

    ids: list[int]
    template: Template | None = None
    needs_special: bool = False  # whether its special tokens may mean something, as in a tool call


def given(template: ChatTemplate | Exception | None) -> ChatTemplate | None:
    """A template that has been read. A fault in it is raised only for whoever asks."""
    if isinstance(template, Exception):
        raise template
    return template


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
        self._templates: dict[bool, Template] = {}  # with tools, and without
        self._is_checked = False
        self._like_tokenizer: Tokenizer | None = tokenizer  # the last draft's

    def __getstate__(self) -> dict[str, object]:
        """llguidance's tables and Jinja's code cannot be copied, so a copy makes its own. Nor can
        a checkpoint, so a copy gets the template itself.
        """
        found: ChatTemplate | Exception | None
        try:
            found = self.chat_template()
        except (OSError, ValueError) as error:
            found = error
        fresh = {"_token_bytes": {}, "_templates": {}, "chat_template": partial(given, found)}
        return vars(self) | fresh

    def required_tokenizer(self, remedy: str = "") -> "Tokenizer":
        if self.tokenizer is None:
            raise FileNotFoundError(
                f"{self.name} has no {TOKENIZER_FILE}, so it cannot read or write text{remedy}"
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

    def template(self, variables: Variables) -> Template:
        if (has_tools := "tools" in variables) not in self._templates:
            found = self.chat_template()
            found = with_tool_use(found) if found and has_tools else found
            self._templates[has_tools] = Template.of(found, self.tokenizer, self.name)
        return self._templates[has_tools]

    def start_of_answer(self, conversation: Conversation) -> Start:
        template = self.template(conversation.variables)
        if not (ids := template.prompt(*conversation)):
            raise ValueError("the chat template makes no text of the message")
        needs_special = "tools" in conversation.variables or not template.marks.are_only_for_turns
        return Start(self.checked(ids), template, needs_special)

    def start(self, prompt: object, request: Request) -> Start:
        content = content_of(prompt, request.variables)
        if isinstance(content, str):
            return Start(self.prompt_ids(content))
        if isinstance(content, Conversation):
            start = self.start_of_answer(content)
            require_places(self.template(content.variables), *content)
            if len(start.ids) >= self.model.context:
                raise self.no_room("the conversation", len(start.ids))
            return start
        self.check_fits("the prompt", len(content))
        size = self.model.vocab_size
        for token in (min(content), max(content)):
            if not 0 <= token < size:
                raise ValueError(f"the prompt has the id {token}, but ids are from 0 to {size - 1}")
        return Start(content)

    def no_room(self, what: str, tokens: int) -> ValueError:
        return ValueError(
            f"with its template {what} has {tokens} tokens, "
            f"which leaves no room for an answer in the model's context of {self.model.context}"
        )

    def check(self, request: Request) -> None:
        """What would fail for every prompt."""
        request.check_ids(self.model.vocab_size)
        if request.stops or request.grammar:
            self.required_tokenizer()
        if not self._is_checked:
            require_consistent(self.model)
            self._is_checked = True
        draft = request.draft
        if draft and (draft.tokenizer is not self._like_tokenizer or draft.tokenizer is None):
            require_same_vocabulary(draft, self.name, self.model, self.tokenizer)
            self._like_tokenizer = self.tokenizer and draft.tokenizer

    def _ends(self, start: Start, request: Request) -> tuple[set[int], tuple[str, ...]]:
        """The tokens and the strings that end a text."""
        eos, stops = set(self.eos if request.eos is None else request.eos), request.stops
        if start.template and request.eos is None:
            eos |= {start.template.frame.end_token} - {None}  # type: ignore[arg-type]
            stops += () if request.grammar else start.template.stops
        if stops:
            # A special token has no text in which to find it.
            added = self.required_tokenizer().get_added_tokens_decoder().items()
            eos |= {i for i, token in added if token.special and token.content in stops}
        return eos, stops

    def _detokenizer(
        self, start: Start, request: Request, eos: set[int]
    ) -> Detokenizer | NoText | Constraint:
        if (tokenizer := self.tokenizer) is None:
            return NoText()
        if request.grammar:
            if (table := self._token_bytes.get(key := frozenset(eos))) is None:
                table = TokenBytes(tokenizer, self.model.vocab_size, eos)
                self._token_bytes = dict([*self._token_bytes.items(), (key, table)][-MOST_TABLES:])
            return Constraint(request.grammar, table)
        keeps = start.needs_special if request.skips_special is None else not request.skips_special
        return Detokenizer(tokenizer, start.ids, keeps)

    def continuation(self, start: Start, request: Request, room: int | None = None) -> Continuation:
        """A text to write, for a request that `check` has passed."""
        ids, (eos, stops) = start.ids, self._ends(start, request)
        prompt_rater = self.rater(request.prompt_logprobs)
        return Continuation(
            ids,
            max_tokens=request.most_tokens(start.template is not None),
            room=self.model.context - len(ids) if room is None else room,
            eos=eos,
            stops=stops,
            detokenizer=self._detokenizer(start, request, eos),
            tally=None if request.penalties.are_off else Tally(request.penalties, ids),
            is_rated=request.logprobs is not None,
            prompt_logprobs=prompt_rater.of_prompt(self.model, ids) if prompt_rater else None,
        )

    def rater(self, alternatives: int | None) -> Rater | None:
        return None if alternatives is None else Rater(alternatives, self.tokenizer)

    def _reader(self, rows: Sequence[Continuation], request: Request, sampler: Sampler) -> Reader:
        if not request.speculates:
            return new_reader(self.model, rows)
        [row] = rows
        room = min(row.most, FIRST_NEW_TOKENS)
        draft = request.draft and PrefixCache(request.draft.model, room)
        ahead = Lookahead(PrefixCache(self.model, room), row, sampler, request.looks_up, draft)
        return lambda _: ahead.read(row.prompt + row.tokens[: row.ready])

    def stream(self, prompt: object, request: Request) -> Generation:
        start = self.start(prompt, request)
        self.check(request)
        row = self.continuation(start, request)
        sampler, rater = request.sampler(self.model.device), self.rater(request.logprobs)
        return Generation(row, self._reader([row], request, sampler), sampler, rater)

    def completion(self, prompt: object, request: Request) -> Completion:
        generation = self.stream(prompt, request)
        for _ in generation.by_token():
            pass
        return cast(Completion, generation._row.outcome())

    def completions(
        self, prompts: Sequence[object], request: Request, batch_size: int
    ) -> list[Completion]:
        """Whatever is raised has those that were finished."""
        done: list[Completion | None] = [None] * len(prompts)
        errors: dict[int, ValueError] = {}
        try:
            for i, outcome in self.outcomes(prompts, request, batch_size):
                if isinstance(outcome, ValueError):
                    errors[i] = outcome
                else:
                    done[i] = outcome
            if errors:
                raise BatchError([], dict(sorted(errors.items()))) from errors[min(errors)]
        except BaseException as error:  # Ctrl-C, or a lack of memory, loses none either.
            vars(error).update(completions=done, texts=[each and each.text for each in done])
            raise
        return cast(list[Completion], done)

    def outcomes(
        self, prompts: Sequence[object], request: Request, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Iterator[tuple[int, Completion | ValueError]]:
        """Each prompt's index, with its text or why it has none, as soon as that is known."""
        if request.speculates and min(len(prompts), batch_size) > 1:
            option = "a draft" if request.draft else "prompt_lookup"
            raise ValueError(
                f"{option} guesses for one text at a time; give batch_size=1, or leave it out, "
                "since a batch already shares each pass over the weights"
            )
        self.check(request)
        sampler, rater = request.sampler(self.model.device), self.rater(request.logprobs)
        starts = {}
        for i, prompt in enumerate(prompts):
            try:
                starts[i] = self.start(prompt, request)
            except TypeError as error:
                raise TypeError(f"prompts[{i}]: {error}") from error
            except ValueError as error:
                yield i, error
        for places in self._batches({i: start.ids for i, start in starts.items()}, batch_size):
            going = {}
            for i in places:
                try:
                    going[i] = self.continuation(starts[i], request)
                except NotFinite as error:
                    yield i, error
            if rows := list(going.values()):
                steps = write(rows, self._reader(rows, request, sampler), sampler, rater)
            while going:
                next(steps, None)
                for i in [i for i, row in going.items() if row.is_done]:
                    yield i, going.pop(i).outcome()

    def score(
        self,
        text: str,
        window: int | None,
        stride: int | None,
        lines: bool,
        **watch: Callable[[int, int], None],
    ) -> Score:
        tokenizer = self.required_tokenizer()
        check_text(text, "the text")
        check_size(len(text), "the text")
        if lines:
            bos, eos = self.opening(), self.eos[:1]
            documents: Iterable[list[int]] = (
                [*bos, *encode(tokenizer, line, "the text", add_special_tokens=False), *eos]
                for line in lines_of(text)
            )
        else:
            ids = encode(tokenizer, text, "the text")
            documents, bos = [ids], ids[:1] if ids[:1] == encode(tokenizer, "")[:1] else []
        checked = map(self.checked, documents)
        with evaluating(self.model.module):
            return score(self.model, checked, window, stride, bos=bos, **watch)

    def _batches(self, ids: dict[int, list[int]], size: int) -> Iterator[list[int]]:
        """Prompts of like length need the least padding, and some layers can take none."""
        order = sorted(ids, key=lambda i: len(ids[i]))
        groups = [list(alike) for _, alike in groupby(order, lambda i: len(ids[i]))]
        for group in [order] if len(groups) > 1 and takes_padding(self.model) else groups:
            yield from (group[start : start + size] for start in range(0, len(group), size))
