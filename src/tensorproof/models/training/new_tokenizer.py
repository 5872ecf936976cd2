"""A new model's tokens: the file's own characters or a given tokenizer, and the file in them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tensorproof.models.formats.tokenizer_files import (
    open_tokenizer_source,
    read_chat_template,
    read_plain_special_tokens,
    read_plain_tokenizer,
    read_special_tokens,
    read_tokenizer,
)
from tensorproof.models.text import characters
from tensorproof.models.text.characters import BOS, END_TURN, ROLES
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.encoding import TOKENIZER_FILE, encode, lines_of
from tensorproof.models.text.records import blaming
from tensorproof.models.text.template import Template, with_tool_use
from tensorproof.models.training import reading
from tensorproof.models.training.answers import labelled, learns_questions
from tensorproof.models.training.data import Corpus, Document
from tensorproof.models.training.examples import ExampleReader, Kept, has_first_rules
from tensorproof.models.training.schemas import Conversation, Example, Text, read_examples
from tensorproof.text import read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FORMATS = ("text", "lines", "chat")
# Without a context, a model of examples gets the first, or up to the second to keep one whole.
CHAT_CONTEXTS = 256, 2048


@dataclass
class NewTokenizer:
    tokenizer: "Tokenizer"
    special: dict[str, str] = field(default_factory=dict)  # bos_token and the like
    template: ChatTemplate | None = None
    characters: list[str] | None = None  # if the tokens are single characters
    turn_ends: tuple[int | None, ...] = ()

    def __post_init__(self) -> None:
        self._places = {character: i for i, character in enumerate(self.characters or ())}

    @classmethod
    def of_characters(cls, texts: Iterable[str]) -> Self:
        found: set[str] = set()
        for text in texts:
            found.update(text)
        return cls(characters.character_tokenizer(sorted(found)), characters=sorted(found))

    @classmethod
    def named(cls, name: str, bare: bool, kept: Kept) -> Self:
        """From a model, or a tokenizer's file. `bare` leaves out its template and its BOS."""
        source = open_tokenizer_source(name)
        is_plain = has_first_rules(kept)
        tokenizer = (read_plain_tokenizer if is_plain else read_tokenizer)(source)
        if tokenizer is None:
            raise FileNotFoundError(f"found no {TOKENIZER_FILE} in {name}")
        if bare:
            return cls(tokenizer)
        special = (read_plain_special_tokens if is_plain else read_special_tokens)(source)
        template = read_chat_template(source)
        if template and is_plain:
            template = template._replace(special_tokens=special)
        special = special or _usual_special_tokens(tokenizer)
        known = {
            k: token for k, token in special.items() if tokenizer.token_to_id(token) is not None
        }
        return cls(tokenizer, known, template)

    @classmethod
    def copy_of(cls, tokenizer: "Tokenizer", bare: bool) -> Self:
        """The user's own gains no token, and its padding and truncation are left behind."""
        own = copy.deepcopy(tokenizer)
        own.no_padding()
        own.no_truncation()
        return cls(own, {} if bare else _usual_special_tokens(own))

    @property
    def size(self) -> int:
        return reading.vocab_size_of(self.tokenizer)

    @property
    def bos(self) -> int | None:
        """What an empty prompt begins with. For a text of characters that is a new line."""
        token: int | None = self.tokenizer.token_to_id(self.special.get("bos_token", "\n"))
        return token

    @property
    def eos(self) -> list[int]:
        ends = (*self.turn_ends, self.tokenizer.token_to_id(self.special.get("eos_token", "")))
        return [token for token in dict.fromkeys(ends) if token is not None]

    def _ids(self, text: str) -> list[int]:
        if self.characters is not None:  # in which "<bos>" is five characters
            return [self._places[character] for character in text]
        return encode(self.tokenizer, text, "the text", add_special_tokens=False)

    def _mark_documents(self) -> tuple[int, int]:
        """The ids before and after a document. They are added if the tokenizer has none."""
        last = self.special.get("eos_token") or self.special.get("bos_token") or BOS
        first = self.special.get("bos_token", last)
        self.tokenizer.add_special_tokens([first, last])
        self.special |= {"bos_token": first, "eos_token": last}
        before, after = (characters.id_of(self.tokenizer, mark) for mark in (first, last))
        characters.begin_prompts_with(self.tokenizer, before)
        return before, after

    def text(self, text: str, context: int, held_out: float) -> Corpus:
        self.template = None
        if self.characters is None:
            return Corpus.of_text(reading.text_ids(text, self.tokenizer), context, held_out)
        return Corpus.of_text(reading.character_ids(text, self.characters), context, held_out)

    def lines(self, text: str, context: int, held_out: float) -> Corpus:
        self.template = None
        first, last = self._mark_documents()
        documents = (([first, *self._ids(line), last], None) for line in lines_of(text))
        return Corpus.of_documents(documents, self.size, context, held_out)

    def examples(
        self,
        path: Path,
        examples: Sequence[Example],
        context: int | None,
        held_out: float,
        kept: Kept,
    ) -> Corpus:
        """Every token is learnt: a new model has no language yet, for questions or for answers."""
        roles = {message["role"] for _, message in _messages(examples)}
        is_own, template = self.template is not None, None
        if not roles:
            self.template = None
        elif self.template is None:
            self._mark_turns([*ROLES, *sorted(roles.difference(ROLES))])
        has_texts = any(isinstance(example.content, Text) for example in examples)
        first, last = self._mark_documents() if has_texts else (0, 0)
        if self.template is not None:
            name = "the tokenizer" if is_own else "a new model without one from `tokenizer=`"
            template = Template(with_tool_use(self.template), self.tokenizer, name)
            self.turn_ends = template.frame.end_token, template.earlier_frame.end_token
        # Characters need no rendering, and the first rules encode each message alone.
        by_message = not is_own and (self.characters is not None or has_first_rules(kept))

        def document(content: Conversation | Text) -> Document:
            if isinstance(content, Text):
                ids = self._ids("".join(content))
                return [first, *ids, *([] if ids[-1:] == [last] else [last])], None
            assert template is not None
            if by_message:
                return self._marked(content)
            return labelled(template, content, learns_questions(content))

        least, most = (context, context) if context else CHAT_CONTEXTS
        reader = ExampleReader(path, document, template, least, most, kept)
        return reader.corpus(examples, self.size, held_out)

    def _mark_turns(self, roles: Sequence[str]) -> None:
        self.tokenizer.add_special_tokens(characters.chat_marks(roles))
        self.special |= {"bos_token": BOS, "eos_token": BOS}
        self._mark_documents()
        self.template = characters.chat_template(roles)

    def _marked(self, conversation: Conversation) -> Document:
        """What `labelled` gives for microgpt's template, without rendering it."""
        mark, questions = partial(characters.id_of, self.tokenizer), learns_questions(conversation)
        ids, labels = [mark(BOS)], [questions]
        for message, wish in zip(conversation.messages, conversation.learnt, strict=True):
            turn = [*self._ids(message["content"]), mark(END_TURN)]
            is_learnt = wish is not False if message["role"] == "assistant" else questions
            ids += [mark(characters.role_token(message["role"])), *turn]
            labels += [questions, *[is_learnt] * len(turn)]
        return [*ids, mark(BOS)], None if all(labels) else [*labels, questions]


def _usual_special_tokens(tokenizer: "Tokenizer") -> dict[str, str]:
    has_end = tokenizer.token_to_id(end := "<|endoftext|>") is not None
    return dict.fromkeys(("bos_token", "eos_token"), end) if has_end else {}


def _messages(examples: Iterable[Example]) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, content, _ in examples:
        if isinstance(content, Conversation):
            yield from ((place, message) for message in content.messages)


def _texts(examples: Sequence[Example]) -> Iterator[str]:
    yield from (message["content"] for _, message in _messages(examples))
    yield from ("".join(content) for _, content, _ in examples if isinstance(content, Text))


def read_corpus(
    path: Path,
    form: str,
    context: int | None,
    held_out: float,
    tokenizer: "str | Tokenizer | None",
    is_microgpt: bool,
    kept: Kept,
) -> tuple[Corpus, NewTokenizer]:
    """Examples can choose the context: it is then `corpus.training.context`."""
    given = None
    if isinstance(tokenizer, str):
        given = NewTokenizer.named(tokenizer, is_microgpt, kept)
    elif tokenizer is not None:
        given = NewTokenizer.copy_of(tokenizer, is_microgpt)
    if form == "chat":
        examples = list(read_examples(path))
        for place, message in _messages(examples) if is_microgpt else ():
            if message["role"] not in ROLES:
                with blaming(path, place):
                    raise ValueError(
                        f"microgpt has no {message['role']} role; "
                        "remove such messages, or choose another `family=`"
                    )
        vocabulary = given or NewTokenizer.of_characters(_texts(examples))
        return vocabulary.examples(path, examples, context, held_out, kept), vocabulary
    assert context is not None
    text = read_text(path)
    if form == "lines":
        vocabulary = given or NewTokenizer.of_characters(lines_of(text))
        return vocabulary.lines(text, context, held_out), vocabulary
    vocabulary = given or NewTokenizer.of_characters([text])
    return vocabulary.text(text, context, held_out), vocabulary
