"""A user's file in the tokens of a model that exists."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.tokenizer_files import (
    read_plain_special_tokens,
    read_plain_tokenizer,
)
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.encoding import (
    TOKENIZER_FILE,
    check_ids,
    check_size,
    encode,
    encoding_of,
    lines_of,
)
from tensorproof.models.text.pieces import frame_of
from tensorproof.models.text.records import blaming
from tensorproof.models.text.template import Template, with_tool_use
from tensorproof.models.training import reading
from tensorproof.models.training.answers import labelled
from tensorproof.models.training.data import Corpus, Document
from tensorproof.models.training.examples import ExampleReader, Kept, has_first_rules
from tensorproof.models.training.schemas import Conversation, Example, Text, read_examples
from tensorproof.text import read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CONTEXT = 512

# For a base that has none, with Alpaca's headings.
_PLAIN_TEMPLATE = """\
{{- FIRST }}
{%- for message in messages %}
    {%- if message.role == "user" %}
        {{- "### Instruction:\\n" + message.content + "\\n\\n" }}
    {%- elif message.role == "assistant" %}
        {{- "### Response:\\n" + message.content + LAST + "\\n\\n" }}
    {%- elif message.role in ("system", "developer") %}
        {{- message.content + "\\n\\n" }}
    {%- endif %}
{%- endfor %}
{{- "### Response:\\n" if add_generation_prompt else "" -}}
"""


def read_corpus(
    base: Checkpoint,
    path: Path,
    form: str,
    context: int | None,
    held_out: float,
    kept: Kept,
    product: str = "the adapter",
) -> tuple[Corpus, str | None]:
    """And the chat template, if the file has conversations. `form` is chat, text or lines."""
    if has_first_rules(kept) and isinstance(base, FolderCheckpoint):
        tokenizer = read_plain_tokenizer(base.source)
        special = read_plain_special_tokens(base.source)
    else:
        tokenizer, special = base.tokenizer(), {}
    if tokenizer is None:
        raise FileNotFoundError(f"{base.name} has no {TOKENIZER_FILE}, so it cannot read {path}")
    size, least = reading.vocab_size_of(tokenizer), context or min(CONTEXT, base.context)
    tokens = _Tokens(tokenizer, [token for token in base.eos if 0 <= token < size][:1], kept)
    if form == "text":
        corpus = Corpus.of_text(reading.text_ids(read_text(path), tokenizer), least, held_out)
    elif form == "lines":
        # A line begins as a prompt would, and its end is learnt too.
        lines = ((encode(tokenizer, line) + tokens.end, None) for line in lines_of(read_text(path)))
        corpus = Corpus.of_documents(lines, size, least, held_out)
    else:
        examples, notes = list(_answered(path)), []
        if any(isinstance(example.content, Conversation) for example in examples):
            if (template := base.chat_template()) is None:
                notes.append(f"{base.name} has no chat template, so {product} brings a plain one.")
            template = with_tool_use(template) if template else tokens.plain_template()
            template = template._replace(special_tokens={**template.special_tokens, **special})
            tokens.template = Template(template, tokenizer, base.name)
        most = context or base.context
        reader = ExampleReader(path, tokens.document, tokens.template, least, most, kept)
        corpus = reader.corpus(examples, size, held_out)
        corpus = corpus._replace(notes=(*notes, *corpus.notes))
    check_ids([int(part.ids.max(initial=0)) for part in corpus[:2]], base.vocab_size)
    return corpus, tokens.template.text if tokens.template else None


def _answered(path: Path) -> Iterator[Example]:
    for example in read_examples(path):
        if isinstance(example.content, Conversation):
            with blaming(path, example.place):
                _check_answers(example.content)
        yield example


def _check_answers(conversation: Conversation) -> None:
    roles = [message["role"] for message in conversation.messages]
    if "assistant" not in roles:
        raise ValueError("no message is the assistant's, so there is nothing to learn")
    for number, (role, wish) in enumerate(zip(roles, conversation.learnt, strict=True), 1):
        if wish and role != "assistant":
            raise ValueError(
                f"a {role} message (number {number}) is marked to be learnt; only answers can be"
            )


class _Tokens:
    """`end` is the end-of-text token, or empty."""

    def __init__(self, tokenizer: "Tokenizer", end: list[int], kept: Kept) -> None:
        self._tokenizer, self.end, self._kept = tokenizer, end, kept
        self.template: Template | None = None

    def plain_template(self) -> ChatTemplate:
        """It spells its tokens out, so that it needs no other file."""
        text = _PLAIN_TEMPLATE
        for name, ids in (("FIRST", frame_of(self._tokenizer)[0]), ("LAST", self.end)):
            spelt = "".join(str(self._tokenizer.id_to_token(token)) for token in ids)
            text = text.replace(name, json.dumps(spelt, ensure_ascii=False))
        return ChatTemplate(text, {})

    def document(self, content: Conversation | Text) -> Document:
        if isinstance(content, Text):
            return self._text(content)
        assert self.template is not None
        return labelled(self.template, content, first_rules=has_first_rules(self._kept))

    def _text(self, text: Text) -> Document:
        if not text.prompt:
            ids = encode(self._tokenizer, text.completion, "the text")
            return ids + (self.end if ids[-1:] != self.end else []), None
        # Together, since a token may span the seam.
        check_size(len(whole := "".join(text)), "the prompt with its completion")
        encoding = encoding_of(self._tokenizer, whole)
        ids, labels = encoding.ids, [last > len(text.prompt) for _, last in encoding.offsets]
        if ids[-1:] == self.end:
            ids, labels = ids[:-1], labels[:-1]
        return ids + self.end, labels + [True] * len(self.end)
