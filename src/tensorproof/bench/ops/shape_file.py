"""A file of shapes: plain lines, a table with a header, or JSON."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tensorproof.bench.ops.catalog import CATALOG, op_named
from tensorproof.bench.ops.catalog.entry import dtype_named
from tensorproof.bench.ops.shapes import Asked, parse, require_distinct
from tensorproof.text import read_text

MOST_CHARACTERS = 1 << 20
_SETTINGS = {name for entry in CATALOG.values() for name in entry.settings}
_COLUMNS = dict.fromkeys(("shapes", "size", "sizes", "dims"), "shape")
# A spreadsheet's error, such as #N/A or #REF!, is a lost value. A "sep=" line is meant for Excel.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|//|^sep=.$")

_Record = tuple[str, str | Mapping[str, str]]
"""Where it stands, and its text or its values by their columns."""


def read_shapes(path: Path) -> list[Asked]:
    """`-` is standard input. Any fault is a ValueError that names the file, and the line."""
    text = _text(path)
    try:
        records = list(_json_records(json.loads(text), f"{path}, "))
    except (json.JSONDecodeError, RecursionError) as error:
        if path.suffix.lower() == ".json":
            raise ValueError(f"{path} is not JSON: {error}") from None
        records = list(_line_records(text, path))
    # A column of names or notes holds no size.
    numeric = {
        name
        for _, record in records
        if not isinstance(record, str)
        for name, value in record.items()
        if re.match(r"[-+]?[0-9]", value)
    }
    asked = [each for place, record in records for each in _asked(record, place, numeric)]
    if not asked:
        raise ValueError(f"{path} holds no shape; write one on each line, as in 100x300x77")
    return asked


def _text(path: Path) -> str:
    try:
        return read_text(path.expanduser(), 0 if str(path) == "-" else None, MOST_CHARACTERS)
    except OSError as error:
        raise ValueError(str(error)) from None


def _origin(place: str) -> str:
    return f"{place.removesuffix(', ')}: "


def _cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def _starts_with_op(text: str) -> bool:
    return op_named(text.partition(" ")[0]) in CATALOG


def _json_records(data: object, place: str) -> Iterator[_Record]:
    if isinstance(data, list) and not (data and all(isinstance(x, int | float) for x in data)):
        opens_with_op = [isinstance(x, str) and _starts_with_op(x) for x in data]
        if opens_with_op[:2] == [True, False] and " " not in data[0]:  # ["exp", [100, 300]]
            yield place, " ".join(map(_cell, data))
            return
        for number, item in enumerate(data, 1):
            yield from _json_records(item, f"{place}item {number}, ")
    elif not isinstance(data, dict):
        yield place, _cell(data)
    elif data.keys() == {"shapes"}:
        yield from _json_records(data["shapes"], place)
    elif data and all(op_named(key) in CATALOG for key in data):
        for op, shapes in data.items():
            for where, record in _json_records(shapes, f"{place}{op}, "):
                yield where, f"{op} {record}" if isinstance(record, str) else {**record, "op": op}
    else:
        yield place, {_column(name): _cell(value) for name, value in data.items()}


def _column(name: str) -> str:
    name = name.strip().lower()
    return _COLUMNS.get(name, name)


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    try:
        return [
            x.strip() for x in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return [line]


def _is_header(cells: Sequence[str]) -> bool:
    if len(cells) == 1:
        return _column(cells[0]) in ("shape", "op", "n")
    is_name = (re.fullmatch(r"([^\W\d](?!.*\d[x\u00d7,]\d)[^=]*)?", cell) for cell in cells)
    return all(is_name) and not _starts_with_op(cells[0])


def _line_records(text: str, path: Path) -> Iterator[_Record]:
    header: list[str] | None = None
    delimiter = None
    for number, whole in enumerate(text.splitlines(), 1):
        line, place = _COMMENT.split(whole)[0].rstrip(" "), f"{path}, line {number}, "
        if not line.strip(" \t,;"):
            continue
        if header is None:
            delimiter = next((mark for mark in "\t;," if mark in line.strip()), None)
            cells = _cells(line, delimiter)
            header = list(map(_column, cells)) if _is_header(cells) else []
            if header:
                require_distinct(header, "column", _origin(place))
                continue
        if len(cells := _cells(line, delimiter)) == len(header):
            yield place, dict(zip(header, cells, strict=True))
        elif line.lstrip().startswith("{"):
            try:
                yield from _json_records(json.loads(line), place)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"{_origin(place)}it is not JSON: {error}") from None
        elif header and "shape" not in header:
            raise ValueError(
                f"{_origin(place)}it has {len(cells)} columns, and the header has {len(header)}"
            )
        else:
            yield place, line.strip().removeprefix("- ")


def _asked(record: str | Mapping[str, str], place: str, numeric: set[str]) -> list[Asked]:
    origin = _origin(place)
    if isinstance(record, str):
        return parse(record, origin)
    # pandas writes its row numbers under an empty name.
    fields = {name: value for name, value in record.items() if name and value}
    op, dtype, shape = (fields.pop(name, "") for name in ("op", "dtype", "shape"))
    fields = {name: v.strip("()[] ") for name, v in fields.items() if name in numeric | _SETTINGS}
    if not (op or shape or fields):
        raise ValueError(f"{origin}it has no shape")
    found = parse(shape, origin) if shape else [Asked(origin=origin)]
    try:
        named = dtype_named(dtype) if dtype else None
    except ValueError as error:
        raise ValueError(f"{origin}{error}") from None
    return [
        Asked(x.shape, x.second, op or x.op, named or x.dtype, {**fields, **x.fields}, origin, True)
        for x in found
    ]
