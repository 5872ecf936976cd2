"""How far ahead a tokenizer's regular expressions look."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from tensorproof.models.text.tokenizer_steps import steps_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_ESCAPE = r"\\[pPx]\{[^}]*\}|\\x\w\w|\\u\w{4}|\\."
_SET = r"\[\^?\]?(?:\\.|\[[^\]]*\]|[^\]\\])*\]"
_OPENING = r"\((?:\?(?:<?[=!]|>|<\w+>|[a-z-]*:?))?"
_ITEM = re.compile(rf"({_ESCAPE}|{_SET}|{_OPENING}|.)((?:[*+?]|\{{[\d,]+\}})*)", re.DOTALL)
_BACK_REFERENCE = re.compile(r"^\\[1-9kg]$")
_PLACES = ("|", "^", "$", r"\b", r"\B", r"\A", r"\z", r"\Z")


def _may_end_after(rest: list[tuple[str, str]]) -> bool:
    """Whether a match that has come this far is sure to hold, whatever the text goes on with."""
    depth, is_skipping = 0, False
    for item, count in rest:
        if item == ")" and not depth:
            is_skipping = False
        elif is_skipping or item == "|":  # to the end of the group, past its other branches
            depth += item.startswith("(") - (item == ")")
            is_skipping = True
        elif not count.startswith(("*", "?")):
            return False
    return True


def _awaited(pattern: str) -> Iterator[str]:
    """What it repeats without a bound before it asks for more, such as [^>] in <[^>]*>."""
    items: list[tuple[str, str]] = _ITEM.findall(pattern)
    openings = []
    for at, (item, count) in enumerate(items):
        if item.startswith("("):
            openings.append(at)
        first = openings.pop() if item == ")" and openings else at
        is_unbounded = count.startswith(("*", "+")) or ",}" in count
        if is_unbounded and not _may_end_after(items[at + 1 :]):
            parts = (_BACK_REFERENCE.sub(".", part) for part, _ in items[first : at + 1])
            yield from (part for part in parts if part[0] not in "()" and part not in _PLACES)


def looks_past(tokenizer: "Tokenizer") -> Callable[[str], bool]:
    """Tells of a character whether a pattern waits for the end of a run of such."""
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import Split

    steps = [*steps_of(tokenizer.normalizer), *steps_of(tokenizer.pre_tokenizer)]
    patterns = (step.get("pattern", {}).get("Regex", "") for step in steps)
    awaited = "|".join(part for pattern in patterns for part in _awaited(pattern))
    if not awaited:
        return lambda _: False
    remover = Split(Regex(awaited), "removed")
    return cache(lambda character: not remover.pre_tokenize_str(character))
