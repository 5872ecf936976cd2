"""Shapes as people type them: `100x300x77`, `(100, 300)`, `topk 16x50257 bf16 k=5`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorproof.bench.ops.catalog import CATALOG, op_named
from tensorproof.bench.ops.catalog.entry import dtype_named, whole_number
from tensorproof.bench.ops.workloads import Shape
from tensorproof.kernels.dtypes import DType

# Some workloads add an axis to the 32 that a tensor may have.
MOST_AXES = 31
_MOST_ELEMENTS = 2**60

_SETTING = re.compile(r"\b([a-z_]+) ?= ?([(\[][^)\]]*[)\]]|[^\s,;]+(?:,-?[0-9]+\b)*)", re.I)
_WORD = re.compile(r"(?<![^\s,;])(?!x[\s0-9])([a-z_][\w.]*):?(?![^\s,;])", re.I)


@dataclass(frozen=True)
class Asked:
    """A shape, with what else was said beside it."""

    shape: Shape | None = None
    second: Shape | None = None
    op: str | None = None
    dtype: DType | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    """The op's settings and, without a shape, perhaps the sizes by their names."""
    origin: str = ""
    """Its place in a file, as the opening of an error."""
    is_from_table: bool = False
    """A table may have columns that are not meant for us."""


def require_distinct(names: Sequence[str], kind: str, origin: str = "") -> None:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"{origin}the {kind} {name!r:.40} comes twice")


def _dtype_or_none(text: str) -> DType | None:
    try:
        return dtype_named(text)
    except ValueError:
        return None


def sizes_of(texts: list[str]) -> Shape:
    sizes, elements = [], 1
    for text in texts:
        size = whole_number(text)
        if size is None:
            raise ValueError(f"{text!r:.40} is not a whole number" if text else "a size is missing")
        if size < 1:
            raise ValueError(f"a size must be at least 1, got {size}")
        if text.startswith("0"):
            raise ValueError(f"{text} starts with 0; write sizes without a thousands separator")
        sizes.append(size)
        if (elements := elements * size) > _MOST_ELEMENTS:
            raise ValueError("it is too large for any memory")
    if len(sizes) > MOST_AXES:
        raise ValueError(f"a shape has at most {MOST_AXES} sizes, got {len(sizes)}")
    return tuple(sizes)


def _shapes(text: str) -> list[list[Shape]]:
    """Each shape, with the one after its `+` if there is one.

    The first of x, comma, semicolon and space that the text has parts sizes, and the rest shapes.
    """
    text = re.sub(r"[x\u00d7\u2715*]", "x", text, flags=re.I) if re.search(r"\d", text) else text
    text = re.sub(r",? ?[)\]][ ,;]*[(\[]", "|", text)
    text = re.sub(r",? ?[)\]]|[(\[]", "", text)
    text = re.sub(r" ?([x,;+|]) ?", r"\1", text).strip(" ,;")
    marks = "x,; "
    between = next((mark for mark in marks if mark in text), "x")
    pieces = re.split(f"[|{marks.partition(between)[2]}]+", text)
    if between == "x" and "|" not in text and len(pieces) > 1:
        with_x = ["x" in piece for piece in pieces]
        if not all(with_x):
            raise ValueError("it parts its sizes in two ways; use x alone, as in 1024x768")
    shapes = [[sizes_of(part.split(between)) for part in piece.split("+")] for piece in pieces]
    if any(len(operands) > 2 for operands in shapes):
        raise ValueError("it has the shapes of more than two operands")
    return shapes


def parse(text: str, origin: str = "") -> list[Asked]:
    """One shape or several, perhaps with an op before them, and a dtype and settings after."""
    try:
        return _parse(text, origin)
    except ValueError as error:
        raise ValueError(f"{origin}bad shape {text.strip()!r:.80}: {error}") from None


def _parse(text: str, origin: str) -> list[Asked]:
    text = re.sub(r"[\"']|torch\.Size", "", " ".join(text.split())).replace("\u2212", "-")
    # As the table shows them.
    text = re.sub(r"\baxis (?!=)", "axis=", text).replace("[K,N]", "layout=kn")
    settings = [(name.lower(), value.strip("()[] ,")) for name, value in _SETTING.findall(text)]
    require_distinct([name for name, _ in settings], "setting")
    fields = dict(settings)
    text = _SETTING.sub("", text)
    op, dtype = fields.pop("op", None), None
    if "dtype" in fields:
        dtype = dtype_named(fields.pop("dtype"))
    for word in _WORD.finditer(text):
        if named := _dtype_or_none(word[1]):
            if dtype:
                raise ValueError("it has two dtypes; for a row in each, use --dtype")
            dtype = named
            continue
        has_more = bool(fields or re.search(r"\d", text[word.end() :]))
        if op or word.start() or not (has_more or op_named(word[1]) in CATALOG):
            raise ValueError(f"{word[1]!r:.40} is neither a whole number nor a dtype")
        op = word[1]
    text = " ".join(f"{_WORD.sub('', text)} {fields.pop('shape', '')}".split()).strip(" ,;")
    if not text.strip("()[] "):
        if not (op or fields):
            raise ValueError("it has no size")
        return [Asked(None, None, op, dtype, fields, origin)]
    return [
        Asked(shape, second[0] if second else None, op, dtype, fields, origin)
        for shape, *second in _shapes(text)
    ]
