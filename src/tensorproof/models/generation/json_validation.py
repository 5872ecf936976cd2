"""The last guard of a JSON schema: jsonschema judges the finished text.

It is told to read numbers and patterns as the standard does. Its own way, in float64 and with
Python's `re`, refuses 0.3 as a multiple of 0.1, lacks \\p{L}, and can backtrack for hours.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema  # type: ignore[import-untyped]
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry
from referencing.exceptions import Unresolvable

from tensorproof.models.generation.json_schema import FORMATS

ValidationError = jsonschema.ValidationError
Errors = Iterator[Exception]

_BYTES = LLTokenizer("byte")


def fault_in(text: str, schema_text: str) -> str | None:
    """Why the text does not meet the schema, if it does not."""
    schema = json.loads(schema_text, parse_float=Decimal)
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    schema.pop("$schema", None)  # A `$ref` to the root would go back to the draft's own keywords.
    try:
        # With no registry given, jsonschema would fetch a remote `$ref`.
        errors = _validator(draft)(schema, registry=Registry()).iter_errors(
            json.loads(text, parse_float=_number)
        )
        error = jsonschema.exceptions.best_match(errors)
    except (ValueError, RecursionError, Unresolvable) as failure:
        return f"it cannot be checked: {failure}"
    return None if error is None else f"at {error.json_path}, {error.message}"


def _number(text: str) -> Decimal | float:
    """Only a number that is free to be any has an exponent, which may be vast."""
    return float(text) if "e" in text.lower() else Decimal(text)


def _matches(pattern: str, text: str) -> bool:
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    matcher = LLMatcher(_BYTES, grammar, log_level=0)
    spelling = json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
    return matcher.consume_tokens(list(spelling.encode())) and matcher.is_accepting()


def _pattern(validator: Any, pattern: str, value: object, schema: object) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, patterns: Mapping[str, object], value: object, schema: object
) -> Errors:
    for key, inner in value.items() if isinstance(value, dict) else ():
        for pattern, wanted in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(inner, wanted, path=key)


def _additional_properties(validator: Any, wanted: object, value: object, schema: Any) -> Errors:
    declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key, inner in value.items() if isinstance(value, dict) else ():
        if key not in declared and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(inner, wanted, path=key)


def _multiple_of(validator: Any, multiple: Decimal, value: Any, schema: object) -> Errors:
    is_vast = isinstance(value, float) and math.isinf(value)
    if validator.is_type(value, "number") and (is_vast or Fraction(value) % Fraction(multiple)):
        yield ValidationError(f"{value} is not a multiple of {multiple}")


def _format(validator: Any, name: object, value: object, schema: object) -> Errors:
    if isinstance(name, str) and not validator.evolve(schema=FORMATS.get(name, {})).is_valid(value):
        yield ValidationError(f"{value!r} is not a {name}")


def _items(validator: Any, items: Any, value: object, schema: Any) -> Errors:
    """A list of schemas is the older drafts' `prefixItems`, which llguidance takes in any."""
    first, rest = schema.get("prefixItems", []), items
    if isinstance(items, list):
        first, rest = items, schema.get("additionalItems", True)
    for i, item in enumerate(value) if isinstance(value, list) else ():
        yield from validator.descend(item, first[i] if i < len(first) else rest, path=i)


def _exclusive(closed: str, inward: int) -> Callable[..., Errors]:
    def check(validator: Any, bound: Any, value: Any, schema: Any) -> Errors:
        if isinstance(bound, bool):  # as in draft 4
            bound = schema.get(closed) if bound else None
        is_bounded = bound is not None and validator.is_type(value, "number")
        if is_bounded and (value <= bound if inward > 0 else value >= bound):
            yield ValidationError(f"{value} is not within the exclusive {closed} of {bound}")

    return check


@cache
def _validator(draft: Any) -> Any:
    keywords = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "format": _format,
        "items": _items,
        "exclusiveMinimum": _exclusive("minimum", 1),
        "exclusiveMaximum": _exclusive("maximum", -1),
    }
    return jsonschema.validators.extend(draft, keywords)
