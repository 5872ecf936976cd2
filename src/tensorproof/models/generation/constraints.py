"""A JSON schema, a regular expression or a grammar, followed token by token by llguidance."""

import codecs
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorproof.lazy import importing
from tensorproof.models.generation.json_keys import Keys
from tensorproof.models.generation.json_schema import narrowed, schema_text
from tensorproof.models.generation.token_bytes import TokenBytes
from tensorproof.models.text.encoding import check_text, no_token_for

MOST_GRAMMAR_CHARACTERS = 2**20
CAUSE_CHARACTERS = 300
FIXED_SEPARATORS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# Bounded, because a model that is kept from what it wants to write may pad for ever.
FREE_WHITESPACE: Any = {"whitespace_pattern": r"[ \t]{1,2}|\n[ \t]{0,20}"}


class Grammar(NamedTuple):
    what: str  # for messages
    definition: str  # as llguidance reads it
    schema: str | None  # the JSON schema that it stands for, if it does


def _one_line(message: str) -> str:
    # The indented lines quote the source, or point into it.
    lines = (line for line in message.splitlines() if line[:1].strip())
    cause = " ".join(lines).replace("regex parse error: error: ", "")
    return cause[:CAUSE_CHARACTERS] + ("..." if len(cause) > CAUSE_CHARACTERS else "")


def grammar_of(
    json_schema: Mapping[str, object] | None = None,
    regex: str | None = None,
    grammar: str | None = None,
    free_whitespace: bool = False,
) -> Grammar | None:
    """The one that is given, checked as far as it can be without a tokenizer."""
    sources = {
        "the schema": None if json_schema is None else schema_text(json_schema),
        "the regex": regex,
        "the grammar": grammar,
    }
    given = [(what, text) for what, text in sources.items() if text is not None]
    if len(given) > 1:
        raise ValueError("give only one of a JSON schema, a regex and a grammar")
    if free_whitespace and json_schema is None:
        raise ValueError("free whitespace is an option of a JSON schema, and there is none")
    if not given:
        return None
    [(what, text)] = given
    check_text(text, what)
    if len(text) > MOST_GRAMMAR_CHARACTERS:
        raise ValueError(f"{what} is longer than {MOST_GRAMMAR_CHARACTERS:,} characters")

    with importing:
        from llguidance import LLMatcher, grammar_from, regex_to_lark

    try:
        if json_schema is not None:
            layout = FREE_WHITESPACE if free_whitespace else FIXED_SEPARATORS
            definition = LLMatcher.grammar_from_json_schema(narrowed(text), layout)
        elif regex is not None:
            # Whoever writes \d wants 0 to 9, and not the digits of every script.
            definition = LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(text, 'd')}/")
        else:
            definition = grammar_from("grammar", text)
        # A matcher would not raise, and would allow the end token alone.
        failed, messages = LLMatcher.validate_grammar_with_warnings(definition)
    except ValueError as error:
        failed, messages = True, [str(error)]
    if failed:
        cause = _one_line(messages[0]).replace(
            "Failed to convert the grammar from GBNF to Lark",
            "it has no Lark rule `start:`, and as GBNF",
        )
        raise ValueError(f"{what} cannot be used: {cause}")
    return Grammar(what, definition, None if json_schema is None else text)


class Constraint:
    """One text's way through a grammar. It also spells the tokens, as the grammar read them."""

    def __init__(self, grammar: Grammar, vocabulary: TokenBytes) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self.what = grammar.what
        self._vocabulary = vocabulary
        self._matcher = LLMatcher(
            vocabulary.for_matchers,
            grammar.definition,
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        self._check()
        self._nothing = bytes(vocabulary.mask_bytes)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._schema = grammar.schema
        self._keys = None if grammar.schema is None else Keys()
        self._text = ""

    def _check(self) -> None:
        if not self._matcher.is_error():
            return
        cause = _one_line(self._matcher.get_error()).removesuffix(" <non-verbose/>")
        if cause.startswith("NoExtension"):
            raise ValueError(f"{self.what} cannot be met: it allows no way to go on")
        raise ValueError(f"{self.what} cannot be used: {cause}")

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def must_end(self) -> bool:
        return self._matcher.is_stopped() and self.may_end

    def forced(self) -> list[int]:
        """The tokens that must come next. `push` has yet to be given them."""
        tokens = self._matcher.compute_ff_tokens()
        if max(tokens, default=0) >= self._vocabulary.size:
            raise self._dead_end(tokens)
        return tokens

    def mask(self) -> bytes:
        """A bit for each token, set if it may come next."""
        mask = self._matcher.compute_bitmask()[: len(self._nothing)]
        self._check()
        if self.may_end:
            bits = bytearray(mask)
            for token in self._vocabulary.eos:
                bits[token // 8] |= 1 << token % 8
            mask = bytes(bits)
        return mask

    def is_empty(self, mask: bytes) -> bool:
        """Whether `mask` allows no token. Unless the text may end here, that is an error."""
        if mask == self._nothing and not self.may_end:
            due = self._matcher.compute_ff_bytes()
            raise self._dead_end(self._vocabulary.for_matchers.tokenize_bytes(due))
        return mask == self._nothing

    def _dead_end(self, tokens: list[int]) -> ValueError:
        size, spelling = self._vocabulary.size, self._vocabulary.spelling
        first = next((i for i, token in enumerate(tokens) if token >= size), len(tokens))
        lacking = b"".join(map(spelling, tokens[first:])).decode(errors="ignore")[:1]
        cause = no_token_for(lacking) if lacking else "none of the model's tokens can continue it"
        return ValueError(f"{self.what} cannot be met: {cause}")

    def repeats_key(self, token: int) -> bool:
        """Whether a token that the mask allows would lead to an object's key for a second time."""
        if self._keys is None or token in self._vocabulary.eos:
            return False
        keys = self._keys.after(self._vocabulary.spelling(token))
        if keys is not None and keys.may_repeat:
            ahead = self._matcher.deep_copy()
            ahead.consume_token(token)
            keys = keys.after(ahead.compute_ff_bytes())
        return keys is None

    def without(self, token: int, mask: bytes) -> bytes:
        """The mask, less a token that repeats a key."""
        bits = bytearray(mask)
        bits[token // 8] &= ~(1 << token % 8)
        if bits == self._nothing:
            raise self._only_a_repeat()
        return bytes(bits)

    def _only_a_repeat(self) -> ValueError:
        return ValueError(
            f"{self.what} cannot be met: the text could go on only by repeating a key; "
            "declare the keys in `properties`, or bound them with `maxProperties`"
        )

    def push(self, token: int) -> str:
        """Take a token. Returns the characters that it completes."""
        if not self._matcher.consume_token(token):
            self._check()
        spelling = self._vocabulary.spelling(token)
        if self._keys is not None:
            self._keys = self._keys.after(spelling)
            if self._keys is None:
                raise self._only_a_repeat()
        characters = self._characters.decode(spelling)
        self._text += characters
        return characters

    def finish(self) -> str:
        rest = self._characters.decode(b"", final=True)
        if self._schema is not None:
            with importing:
                from tensorproof.models.generation.json_validation import fault_in

            if fault := fault_in(self._text + rest, self._schema):
                raise ValueError(f"the text does not meet {self.what}: {_one_line(fault)}")
        return rest
