"""What a template's operators, filters and methods cost, where that is more than their operands.

Python cannot be stopped inside one, so each is priced before it runs. A price takes the meter,
and then the arguments of what it prices.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sized
from string import Formatter
from typing import Any

from jinja2 import TemplateError

from tensorproof.models.text.template_meter import (
    COPIED_IN_A_STEP,
    ITEM_SIZE,
    Meter,
    check_bits,
    check_size,
    shallow_size,
)

Price = Callable[..., object]

_LONGEST_NUMBER = 400  # in print, with its separators
# A field's width and precision follow its % or its name.
_PRINTF_WIDTHS = re.compile(r"[%)][-+ #0]*([0-9]+|\*)?(?:\.([0-9]+|\*))?")
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


def _whole(value: object) -> int:
    return abs(value) if isinstance(value, int) else 0


def _width(width: object) -> int:
    return len(width) if isinstance(width, str) else _whole(width)


def pay_for_operator(meter: Meter, operator: str, left: Any, right: Any) -> None:
    sizes = shallow_size(left), shallow_size(right)
    if operator == "+":
        check_size(sum(sizes))
    elif operator == "*":
        check_size(max(sizes) * max(_whole(left), _whole(right)))
    elif operator == "**" and _whole(left) and isinstance(right, int):
        check_bits((left.bit_length() - 1) * right)
        meter.spend(right.bit_length() // 16)
    elif operator == "%":
        _printf(meter, left, right)
    elif operator == "-" and any(sizes):  # of sets
        _hashing(meter, left, right)


def _printf(meter: Meter, layout: object, values: object = None) -> None:
    if not isinstance(layout, str):
        return
    meter.spend(meter.read(layout) // 64 + layout.count("%") + layout.count(")"))
    widths = [width for field in _PRINTF_WIDTHS.findall(layout) for width in field]
    size = sum(int(width) for width in widths if width.isdigit())
    if "*" in widths and isinstance(values, tuple):
        size += sum(map(_whole, values))
    # Named fields may all take the same value.
    size += meter.read(values) * max(1, layout.count("%("))
    check_size(size + _LONGEST_NUMBER * layout.count("%"))


def _format(meter: Meter, layout: str, /, *args: object, **kwargs: object) -> None:
    meter.spend(3 * layout.count("{") + layout.count(".") + layout.count("["))
    specs = [spec for _, _, spec, _ in Formatter().parse(layout) if spec is not None]
    if any("{" in spec for spec in specs):
        raise TemplateError("it takes the width of a field from another field")
    widths = sum(int(width) for spec in specs for width in re.findall(r"\d+", spec))
    largest = max(map(meter.read, (*args, *kwargs.values())), default=0)
    check_size(widths + len(specs) * (largest + _LONGEST_NUMBER))


def _padding(meter: Meter, text: object, width: object = 0, *_: object) -> None:
    check_size(_whole(width))


def _expandtabs(meter: Meter, text: str, tabsize: object = 8) -> None:
    check_size(text.count("\t") * _whole(tabsize))


def _pieces(meter: Meter, count: int) -> int:
    check_size(ITEM_SIZE * count)
    meter.spend(count // 8)
    return count


def _lines(meter: Meter, text: str, *_: object, **__: object) -> int:
    meter.spend(len(text) // 128)
    return _pieces(meter, 1 + sum(map(text.count, _LINE_BREAKS)))


def _indent(meter: Meter, s: object, width: object = 4, *_: object, **__: object) -> None:
    check_size(_lines(meter, str(s)) * _width(width))


def _split(meter: Meter, text: str, sep: str | None = None, maxsplit: int = -1) -> None:
    _searching(meter, text, sep)
    most = text.count(sep) if sep else len(text) // 2
    _pieces(meter, most if maxsplit < 0 else min(most, maxsplit))


def _replace(meter: Meter, s: object, old: object, new: object, count: int | None = None) -> None:
    text, old, new = str(s), str(old), str(new)
    _searching(meter, text, old)
    found = text.count(old) if count is None or count < 0 else min(count, text.count(old))
    meter.spend(found // 32)
    check_size(len(text) + found * (len(new) - len(old)))


def _searching(
    meter: Meter, text: object, part: object = None, *_: object, **named: object
) -> None:
    """At worst, each character of one is compared with each of the other."""
    meter.spend(meter.read(text) * meter.read(named.get("chars", part)) // COPIED_IN_A_STEP)


def _translate(meter: Meter, text: str, table: Any) -> None:
    meter.spend(len(text) // 16)
    values = table.values() if isinstance(table, Mapping) else table
    check_size(len(text) * max((len(new) for new in values if isinstance(new, str)), default=1))


def _join(meter: Meter, value: object, d: object = "", attribute: object = None) -> None:
    check_size(_iterating(meter, value, attribute) * meter.read(d))


def _iterating(meter: Meter, value: object, /, *args: object, **kwargs: object) -> int:
    """Python's own work for each item, which grows with the path of an `attribute`."""
    count = meter.listed(value)
    given = (*args, *kwargs.values())
    meter.spend(count * (1 + sum(part.count(".") for part in given if isinstance(part, str))))
    return count


def _ordering(meter: Meter, value: object, /, *args: object, **kwargs: object) -> None:
    """Each item has a key in lower case for each `attribute`, or else for the `default`."""
    given = [part for part in (*args, *kwargs.values()) if isinstance(part, str)]
    keys = 1 + sum(part.count(",") for part in given)
    count = _iterating(meter, value, *given)
    meter.spend(count * keys)
    check_size(keys * max(meter.read(value), count * sum(map(len, given))))


def _hashing(meter: Meter, /, *args: object, **kwargs: object) -> None:
    """Numbers, unlike strings, can be chosen so that they all collide."""
    for items in args:
        meter.read(items)
        if meter.listed(items) and isinstance(items, Collection):
            meter.spend(sum(not isinstance(item, str) for item in items) ** 2 // 64)


def _unique(meter: Meter, value: object, /, *args: object, **kwargs: object) -> None:
    _ordering(meter, value, *args, **kwargs)
    _hashing(meter, value)


def _sum(meter: Meter, iterable: object, attribute: object = None, start: object = 0) -> None:
    count = _iterating(meter, iterable, attribute)
    if isinstance(start, Sized):  # Each list that is added copies all before it.
        meter.spend(count * (meter.read(iterable) + meter.read(start)) // COPIED_IN_A_STEP)


def _batch(meter: Meter, value: object, linecount: object, fill_with: object = None) -> None:
    _iterating(meter, value)
    if isinstance(linecount, int | float) and fill_with is not None:
        _pieces(meter, abs(int(linecount)))


def _parsing(meter: Meter, text: object, /, *_: object, **__: object) -> None:
    meter.spend(meter.read(text) // 4)


def _quadratic(meter: Meter, text: object, /, *args: object, **kwargs: object) -> None:
    """These copy the rest of the text for each word or tag, and may add an argument to each."""
    size = meter.read(text)
    meter.spend(size // 2 + size**2 // 1024)
    check_size(size * meter.read((args, kwargs)))


def _to_json(
    meter: Meter,
    value: object,
    ensure_ascii: object = False,
    indent: object = 0,
    *_: object,
    **__: object,
) -> None:
    check_size(_width(indent))


def _lipsum(
    meter: Meter, _: None, n: int = 5, html: object = True, min: int = 0, max: int = 100
) -> None:
    meter.spend(_whole(n) * (1 + _whole(min) + _whole(max)))


def _each(price: Price, names: str) -> dict[str, Price]:
    return dict.fromkeys(names.split(), price)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These take the same time whatever they are given.
FREE_FILTERS = _names("attr count d default first last length random")
FREE_TESTS = _names(
    "boolean callable defined escaped false float integer iterable mapping none number sameas "
    "sequence string true undefined"
)
# These pass on the items of a list, and do not look into them.
SHALLOW_FILTERS = _names("batch items list map reject rejectattr reverse select selectattr slice")
FILTERS: dict[str, Price] = {
    **_each(_iterating, "map reject rejectattr select selectattr"),
    **_each(lambda meter, value, *_, **__: meter.listed(value), "list reverse slice"),
    **_each(_ordering, "dictsort groupby max min sort"),
    **_each(_parsing, "title urlencode wordcount xmlattr"),
    **_each(_quadratic, "pprint striptags urlize wordwrap"),
    "batch": _batch,
    "center": _padding,
    "format": lambda meter, text, /, *args, **kwargs: _printf(meter, str(text), kwargs or args),
    "indent": _indent,
    "join": _join,
    "replace": _replace,
    "round": lambda meter, value, precision=0, *_, **__: check_bits(3 * _whole(precision)),
    "sum": _sum,
    "tojson": _to_json,
    "trim": _searching,
    "unique": _unique,
}
TESTS = _each(lambda meter, value, num=2: _printf(meter, value, num), "divisibleby even odd")
# By `__name__`. A function has None in place of a method's object.
CALLS: dict[str, Price] = {
    **_each(_padding, "center ljust rjust zfill"),
    **_each(_format, "format format_map"),
    **_each(_split, "rsplit split"),
    **_each(_searching, "find lstrip partition rfind rindex rpartition rstrip strip"),
    **_each(_hashing, "Namespace dict fromkeys update difference intersection union"),
    **_each(_hashing, "symmetric_difference isdisjoint issubset issuperset"),
    **_each(_quadratic, "striptags unescape"),
    "expandtabs": _expandtabs,
    "generate_lorem_ipsum": _lipsum,
    "join": lambda meter, separator, items: _join(meter, items, separator),
    "maketrans": lambda meter, _, *tables: [meter.listed(table) for table in tables],
    "replace": _replace,
    "splitlines": _lines,
    # Python gives up at this length, whatever width is asked for.
    "strftime_now": lambda meter, _, format: _pieces(meter, 16 * len(format)),
    "translate": _translate,
}
