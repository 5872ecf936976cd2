"""Text from outside, made safe to show."""

import re

# Control characters but for tab and newline, the marks that reorder or break a line, and what
# neither UTF-8 nor XML can hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """`text` with each character that a terminal would obey spelled as its escape."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def abridged(text: str, longest: int) -> str:
    """The start and the end of a long text, in whole lines where it has such."""
    if len(text) <= longest:
        return text
    start, end = text[: longest // 2], text[-(longest // 2) :]
    return "\n".join((start.rpartition("\n")[0] or start, "[...]", end.partition("\n")[2] or end))
