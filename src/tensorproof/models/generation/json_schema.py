"""A JSON schema, narrowed so that llguidance's grammar for it allows only what it allows."""

import json
import re
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any, TypeGuard

LARGEST_EXACT_INTEGER = 2**53
# llguidance may misread a 16th digit, and a reader's float64 may round it onto a bound.
BOUND_DIGITS = 15
NEAREST_TO_ZERO = 1e-30
# llguidance holds ten times a remainder in 32 bits. Past that, it errs or never returns.
LARGEST_MULTIPLE = 2**32 // 10

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = rf"({_YEAR}-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|{_LEAP_YEAR}-02-29)"
_NO_LEAP_SECOND = "..:..:[0-5]"
# What llguidance's own expressions for these formats leave out.
FORMATS: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{_DAY}$"},
    "time": {"pattern": f"^{_NO_LEAP_SECOND}"},
    "date-time": {"pattern": f"^{_DAY}.{_NO_LEAP_SECOND}"},
    "hostname": {"maxLength": 253},
    "email": {"pattern": r"^[^@]{1,64}@[^.]{1,63}(\.[^.]{1,63})*$", "maxLength": 254},
}

# Keywords that hold values, and those that hold schemas by a name that is no keyword.
_LITERALS, _EXAMPLES = ("const", "enum"), ("default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# One of these at least is in any schema that says something of its values.
_CONSTRAINING = re.compile(
    r"\$(dynamic|recursive)?[rR]ef|type|enum|const|(all|any|one)Of|not|if|required|pattern|format"
    r"|multipleOf|propertyNames|dependen\w+|\w*([pP]roperties|[iI]tems|[cC]ontains|imum|Length)"
)
_DESCRIBING = re.compile(r"\$.*|x-.*|title|description|default|examples|definitions")


def schema_text(schema: object) -> str:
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
        return json.dumps(own, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from error


def narrowed(text: str) -> str:
    """The schema to give to llguidance. Raises ValueError with the cause if there is none."""
    try:
        return json.dumps(_narrowed(json.loads(text)), ensure_ascii=False)
    except RecursionError as error:
        raise ValueError(str(error)) from error


def _narrowed(part: Any) -> Any:
    """A `$ref` may point anywhere, so what stands under an unknown keyword is a schema too."""
    if isinstance(part, list):
        return [_narrowed(inner) for inner in part]
    if not isinstance(part, dict):
        return part
    for key, inner in part.items():
        if key in _LITERALS:
            _check_exact(inner)
        elif key in _BY_NAME and isinstance(inner, dict):
            part[key] = {name: _narrowed(schema) for name, schema in inner.items()}
        elif key not in _EXAMPLES:
            part[key] = _narrowed(inner)
    if _is_number(multiple := part.get("multipleOf")):
        _check_multiple(multiple)
    is_one_number = "minimum" in part and part["minimum"] == part.get("maximum")
    _move_inward(part, "minimum", "exclusiveMinimum", 1, is_one_number)
    _move_inward(part, "maximum", "exclusiveMaximum", -1, is_one_number)
    name, others = part.get("format"), part.get("allOf", [])
    # llguidance gives up on lengths beside two expressions. The last guard still sees to them.
    is_too_much = name in ("email", "hostname") and "pattern" in part
    if isinstance(name, str) and name in FORMATS and isinstance(others, list) and not is_too_much:
        part["allOf"] = [*others, FORMATS[name]]
    return part


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)


def _check_exact(value: object) -> None:
    """llguidance holds numbers as float64."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_exact(inner)
    elif _is_number(value) and abs(value) > LARGEST_EXACT_INTEGER:
        raise ValueError(f"{str(value)[:50]} lies beyond 2^53")


def _check_multiple(multiple: float) -> None:
    _check_exact(multiple)
    if int(f"{Decimal(repr(abs(multiple))).normalize():f}".replace(".", "")) > LARGEST_MULTIPLE:
        raise ValueError(f"multipleOf {multiple} has too many digits")


def _move_inward(
    schema: dict[str, Any], closed: str, open: str, inward: int, is_one_number: bool
) -> None:
    """Leaves one closed bound on this side, which llguidance reads exactly."""
    if schema.get(open) is True and closed in schema:  # as in draft 4
        schema[open] = schema.pop(closed)
    bounds = []
    for key in (closed, open):
        if not _is_number(bound := schema.get(key)):
            continue
        if -inward * bound > LARGEST_EXACT_INTEGER:
            bound = -inward * LARGEST_EXACT_INTEGER
        elif key == open or not is_one_number:
            bound = _inside(bound, inward, is_open=key == open)
        _check_exact(bound)
        bounds.append(bound)
        del schema[key]
    if bounds:
        schema[closed] = max(bounds) if inward > 0 else min(bounds)


def _inside(bound: float, inward: int, *, is_open: bool) -> float:
    if is_open and bound == 0:
        return inward * NEAREST_TO_ZERO
    exact = Decimal(repr(bound))
    digits = max(BOUND_DIGITS, exact.adjusted() + 1)  # No integer is lost.
    context = Context(digits, ROUND_CEILING if inward > 0 else ROUND_FLOOR)
    if is_open:
        moved = context.next_plus(exact) if inward > 0 else context.next_minus(exact)
    else:
        moved = context.plus(exact)
    return int(moved) if moved == int(moved) else float(moved)
