"""From the ops, shapes, dtypes and axes that a user asks for to the rows that are timed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tensorproof.backends import host
from tensorproof.bench.ops.catalog import CATALOG, EVERY_OP, entry_of, op_named
from tensorproof.bench.ops.catalog.entry import Entry, Request, dtype_named
from tensorproof.bench.ops.inputs import ROTATION_BYTES
from tensorproof.bench.ops.rows import DTYPES, OPS, SPECIAL_SETS, Row, select_rows, shape_sets
from tensorproof.bench.ops.shapes import Asked, sizes_of
from tensorproof.bench.ops.workloads import Shape, Workload, label
from tensorproof.kernels.dtypes import DType

# Beside the sides' own copies, for each element: its draw, and its float64 forms in the check.
_OPERAND_BYTES, _RESULT_BYTES = 28, 40
# What people call the sizes that an op's spellings give a letter.
_LETTERS = {
    word: letter
    for letter, words in {
        "b": "batch batch_size",
        "h": "heads n_heads num_heads nheads",
        "t": "s seq seq_len seqlen tokens",
        "d": "dim head_dim headdim",
    }.items()
    for word in words.split()
}


@dataclass
class Selection:
    """A request that cannot be met is a ValueError, before anything is timed."""

    rows: list[Row] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """What was asked for and has no row, such as a dtype that only some of the ops take."""


def select(
    ops: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    asked: Sequence[Asked] = (),
    axes: Sequence[str] = (),
    shapes: str | None = None,
    *,
    on_gpu: bool = False,
) -> Selection:
    """`shapes` names the set that serves where no shape is `asked` for."""
    every = EVERY_OP in ops
    chosen = [dtype_named(name) for name in dtypes]
    names = [dtype.name for dtype in chosen]
    if names == ["float64"] and not (shapes or ops or asked):
        shapes = "float64"
    if shapes in SPECIAL_SETS:
        if axes:
            raise ValueError(f"the rows of --shapes {shapes} are fixed, and take no --axis")
        return Selection(select_rows(shapes, [] if every else list(map(op_named, ops)), names))
    entries = list(CATALOG.values()) if every else [entry_of(op) for op in ops]
    is_fixed = all(entry.op in OPS for entry in entries) and set(names) <= set(DTYPES)
    if not asked and not axes and (is_fixed or not entries):
        return Selection(select_rows(shapes, [e.op for e in entries], names, on_gpu=on_gpu))

    selection, sets = Selection(), shape_sets(shapes, on_gpu)
    jobs = [job for each in asked or [Asked()] for job in _jobs(each, entries)]
    if axes and jobs and not any("axis" in entry.settings for entry, _ in jobs):
        raise ValueError(f"{jobs[0][0].op} takes no axis")
    for entry, each in jobs:
        own_axes = axes if "axis" in entry.settings and "axis" not in each.fields else ()
        for dtype in _dtypes(entry, each, chosen, selection):
            if not (asked or own_axes) and entry.op in OPS and dtype.name in DTYPES:
                fixed = select_rows(shapes, [entry.op], on_gpu=on_gpu)
                selection.rows += (row for row in fixed if row.dtype == dtype.name)
                continue
            try:
                selection.rows += _rows(entry, each, dtype, own_axes, sets, selection)
            except ValueError as error:
                if not every:
                    raise ValueError(f"{each.origin}{error}") from None
                selection.left_out.append(str(error))
    left_out = list(dict.fromkeys(selection.left_out))
    if not selection.rows:
        raise ValueError(left_out[0] if left_out else "--op and --dtype leave none of the shapes")
    return Selection(list({row.id: row for row in selection.rows}.values()), left_out)


def matching(rows: Sequence[Row], texts: Sequence[str]) -> list[Row]:
    """The rows whose id holds one of `texts`, or all if there is none."""
    for text in texts:
        if not any(text in row.id for row in rows):
            raise ValueError(f"--row: no row's id holds {text!r:.60}; an id is like {rows[0].id}")
    return [row for row in rows if not texts or any(text in row.id for text in texts)]


def _jobs(asked: Asked, entries: Sequence[Entry]) -> list[tuple[Entry, Asked]]:
    if asked.op is None:
        if not entries:
            raise ValueError(f"{asked.origin}a shape or an axis needs an op: name one with --op")
        return [(entry, asked) for entry in entries]
    try:
        entry = entry_of(asked.op)
    except ValueError as error:
        raise ValueError(f"{asked.origin}{error}") from None
    return [(entry, asked)] if not entries or entry in entries else []


def _dtypes(
    entry: Entry, asked: Asked, chosen: Sequence[DType], selection: Selection
) -> Iterator[DType]:
    if asked.dtype and chosen and asked.dtype not in chosen:
        return
    for dtype in [asked.dtype] if asked.dtype else chosen or entry.usual_dtypes:
        if dtype in entry.dtypes:
            yield dtype
            continue
        taken = ", ".join(each.name for each in entry.dtypes)
        why = f" ({entry.why_no_other_dtype})" if entry.why_no_other_dtype else ""
        problem = f"{entry.op} has no benchmark in {dtype.name}, only in {taken}{why}"
        if asked.dtype:
            raise ValueError(f"{asked.origin}{problem}")
        selection.left_out.append(problem)


def _size_names(entry: Entry, names: list[str], is_from_table: bool) -> list[str]:
    """Those of `names` that give the shape, in its order: M,N,K must not be read as M,K,N."""
    by_letter = {_LETTERS.get(name, name): name for name in names}
    by_letter |= {name: name for name in names}
    spellings = [spelling.lower().split("x") for spelling in entry.dimensions.spellings]
    if whole := [letters for letters in spellings if by_letter.keys() >= set(letters)]:
        return [by_letter[letter] for letter in max(whole, key=len)]
    if not is_from_table:
        return []
    for letters in spellings:
        if len(letters) == len(names) and "..." not in letters:
            for letter, name in zip(letters, names, strict=True):
                if by_letter.get(letter, name) != name:
                    raise ValueError(
                        f"the column {by_letter[letter]!r} is out of place; name or order the "
                        f"columns as {entry.op} takes them, {entry.dimensions}"
                    )
    return names


def _shape_and_settings(
    entry: Entry, asked: Asked, selection: Selection
) -> tuple[Shape | None, dict[str, str]]:
    settings = {name: value for name, value in asked.fields.items() if name in entry.settings}
    rest = {name: value for name, value in asked.fields.items() if name not in settings}
    shape = asked.shape
    if shape is None and rest and (order := _size_names(entry, list(rest), asked.is_from_table)):
        shape = sizes_of([rest.pop(name) for name in order])
    if rest and not asked.is_from_table:
        known = f"it has {', '.join(entry.settings)}" if entry.settings else "it has none"
        raise ValueError(f"{entry.op} has no setting {next(iter(rest))!r:.40}; {known}")
    selection.left_out += (
        f"the column {name!r:.40}, which {entry.op} does not use" for name in rest
    )
    return shape, settings


def _rows(
    entry: Entry,
    asked: Asked,
    dtype: DType,
    axes: Sequence[str],
    sets: Sequence[str],
    selection: Selection,
) -> Iterator[Row]:
    given, settings = _shape_and_settings(entry, asked, selection)
    if given and not entry.dimensions.fit(given):
        sizes = f"{len(given)} size{'s' * (len(given) > 1)}"
        raise ValueError(f"{label(*given)} has {sizes}, and {entry.op} takes {entry.dimensions}")
    if asked.second and not entry.broadcasts:
        raise ValueError(f"{entry.op} takes one shape, with no +: {entry.dimensions}")
    defaults = [shape for name in sets for shape in getattr(entry.dimensions, name)]
    for shape in [given] if given else defaults:
        for axis in [{"axis": axis.strip("()[] ")} for axis in axes] or [{}]:
            request = Request(entry.op, shape, dtype, asked.second, settings | axis)
            try:
                built = entry.build(request)
                for workload in built if isinstance(built, list) else [built]:
                    host.require_memory(_bytes_needed(workload, dtype))
                    yield Row(workload, dtype.name, "given" if given else "default")
            except (TypeError, ValueError) as error:
                raise ValueError(f"{entry.op} {request.label}: {error}") from None
            except MemoryError as error:
                raise ValueError(
                    f"{entry.op} {request.label} is too large: with both sides' copies and the "
                    f"check in float64, {error}"
                ) from None


def _bytes_needed(workload: Workload, dtype: DType) -> int:
    sizes = [math.prod(operand.shape) for operand in workload.operands]
    copies = 3 * dtype.itemsize
    rotated = 2 * ROTATION_BYTES * sum(operand.cold for operand in workload.operands)
    result = workload.size or max(sizes)
    return sum(sizes) * (_OPERAND_BYTES + copies) + result * (_RESULT_BYTES + copies) + rotated
