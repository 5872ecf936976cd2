"""The names that a function's code reads. A count or a log is only added to, and so is not read."""

import dis
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


class Names(NamedTuple):
    globals: set[str]
    enclosed: set[str]
    attributes: set[str]
    texts: set[str]
    imports: set[str]
    bare_calls: set[str]
    """Those that it calls with no argument."""


def _adds_a_literal(steps: Sequence[dis.Instruction]) -> bool:
    return len(steps) > 1 and steps[0].opname in _LITERALS and steps[1].argrepr == "+="


def _counts_in_an_entry(steps: Sequence[dis.Instruction]) -> bool:
    """Whether these follow the key in `container[key] += 1`."""
    return [step.opname for step in steps[:2]] == ["COPY", "COPY"] and _adds_a_literal(steps[3:])


def _calls_with_nothing(steps: Sequence[dis.Instruction]) -> bool:
    first = next((step for step in steps if step.opname != "PUSH_NULL"), None)
    return first is not None and first.opname in ("PRECALL", "CALL") and first.arg == 0


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """With those of its inner functions."""
    names = Names(*(set() for _ in Names._fields))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        after = steps[place + 1 : place + 7]
        if _adds_a_literal(after) or _counts_in_an_entry(after[1:]):
            continue
        if after and after[0].opname in _ATTRIBUTE_LOADS and after[0].argval == "append":
            continue
        if type(step.argval) is str and _calls_with_nothing(after):
            names.bare_calls.add(step.argval)
        if step.opname == "LOAD_GLOBAL":
            names.globals.add(step.argval)
        elif step.opname == "LOAD_DEREF":
            names.enclosed.add(step.argval)
        elif step.opname in _ATTRIBUTE_LOADS:
            names.attributes.add(step.argval)
        elif step.opname == "LOAD_CONST" and type(step.argval) is str:
            names.texts.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            names.imports.add(step.argval)
        elif step.opname == "MATCH_CLASS":  # It reads attributes as `getattr` does.
            names.globals.add("getattr")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for own, more in zip(names, names_in(inner), strict=True):
                own |= more
    return names
