"""A JSON schema, a regular expression or a grammar, followed token by token by llguidance."""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorproof.models.text import check_text, no_token_for
from tensorproof.models.vocabulary import Vocabulary

MOST_GRAMMAR_CHARACTERS = 2**20
CAUSE_CHARACTERS = 300
LARGEST_EXACT_INTEGER = 2**53
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
FIXED_SEPARATORS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# Bounded, because a model that is kept from what it wants to write may pad for ever.
FREE_WHITESPACE: Any = {"whitespace_pattern": r"[ \t]{1,2}|\n[ \t]{0,20}"}

# One of these at least is in any schema that says something of its values.
_CONSTRAINING = re.compile(
    r"\$(dynamic|recursive)?[rR]ef|type|enum|const|(all|any|one)Of|not|if|required|pattern|format"
    r"|multipleOf|propertyNames|dependen\w+|\w*([pP]roperties|[iI]tems|[cC]ontains|imum|Length)"
)
_DESCRIBING = re.compile(r"\$.*|x-.*|title|description|default|examples|definitions")


class Grammar(NamedTuple):
    what: str  # for messages
    definition: str  # as llguidance reads it


def _one_line(message: str) -> str:
    # The indented lines quote the source, or point into it.
    lines = (line for line in message.splitlines() if line[:1].strip())
    cause = " ".join(lines).replace("regex parse error: error: ", "")
    return cause[:CAUSE_CHARACTERS] + ("..." if len(cause) > CAUSE_CHARACTERS else "")


def _within_float64(part: Any, key: str = "", is_literal: bool = False) -> Any:
    """llguidance holds numbers as float64. A bound may move inward, and nothing else may change."""
    if isinstance(part, Mapping):
        return {
            name: _within_float64(inner, name, is_literal or key in ("const", "enum"))
            for name, inner in part.items()
        }
    if isinstance(part, list):
        return [_within_float64(inner, key, is_literal) for inner in part]
    if not isinstance(part, int | float) or abs(part) <= LARGEST_EXACT_INTEGER:
        return part
    if not is_literal and key in (_UPPER_BOUNDS if part > 0 else _LOWER_BOUNDS):
        return LARGEST_EXACT_INTEGER if part > 0 else -LARGEST_EXACT_INTEGER
    if is_literal or key in ("const", "enum", "multipleOf", *_UPPER_BOUNDS, *_LOWER_BOUNDS):
        raise ValueError(f"the schema cannot be used: {str(part)[:50]} lies beyond 2^53")
    return part


def _refuse_counted_keys(part: dict[str, Any]) -> dict[str, Any]:
    """llguidance takes this keyword, and then allows text that breaks it."""
    fewest, required = part.get("minProperties"), part.get("required")
    named = len(required) if isinstance(required, list) else 0
    if isinstance(fewest, int) and fewest > named + 1:
        raise ValueError(
            f"the schema cannot be used: minProperties {fewest} could be met by repeating a key; "
            "name the keys as required"
        )
    return part


def _schema_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise TypeError(f"json_schema must be a dict, not {type(schema).__name__}")
    # A validator ignores unknown keywords, so an example or a wrapped schema would allow any JSON.
    unknown = [key for key in map(str, schema) if not _DESCRIBING.fullmatch(key)]
    if unknown and not any(map(_CONSTRAINING.fullmatch, unknown)):
        raise ValueError(
            f"the schema constrains nothing: {unknown[0][:50]!r} is no keyword of JSON Schema, "
            'which begins as in {"type": "object", "properties": ...}'
        )
    # With llguidance's own options, a schema could turn its enforcement off.
    own = {key: value for key, value in schema.items() if key != "x-guidance"}
    try:
        text = json.dumps(own, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from error
    try:
        usable = _within_float64(json.loads(text, object_hook=_refuse_counted_keys))
    except RecursionError as error:
        raise ValueError(f"the schema cannot be used: {error}") from error
    return json.dumps(usable, ensure_ascii=False)


def grammar_of(
    json_schema: Mapping[str, Any] | None = None,
    regex: str | None = None,
    grammar: str | None = None,
    free_whitespace: bool = False,
) -> Grammar | None:
    """The one that is given, checked as far as it can be without a tokenizer."""
    sources = {
        "the schema": None if json_schema is None else _schema_text(json_schema),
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

    from llguidance import LLMatcher, grammar_from, regex_to_lark

    try:
        if json_schema is not None:
            layout = FREE_WHITESPACE if free_whitespace else FIXED_SEPARATORS
            definition = LLMatcher.grammar_from_json_schema(text, layout)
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
    return Grammar(what, definition)


class Constraint:
    """One text's way through a grammar. It also spells the tokens, as the grammar read them."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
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

    def push(self, token: int) -> str:
        """Take a token. Returns the characters that it completes."""
        if not self._matcher.consume_token(token):
            self._check()
        return self._characters.decode(self._vocabulary.spelling(token))

    def finish(self) -> str:
        return self._characters.decode(b"", final=True)
