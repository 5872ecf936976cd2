"""Text from outside: reading it, and making it safe to show."""

import re
from pathlib import Path

# Control characters but for tab and newline, the marks that reorder or break a line, and what
# neither UTF-8 nor XML can hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def read_text(path: Path | str, descriptor: int | None = None, most: int | None = None) -> str:
    """A user's text file, without its byte order mark and with "\\n" for each line ending.

    If it is already open as `descriptor`, `path` only names it. `most` limits its characters.
    """
    try:
        source = path if descriptor is None else descriptor
        with open(source, encoding="utf-8-sig", closefd=descriptor is None) as file:
            text = file.read(-1 if most is None else most + 1)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text (see line {line}); save it as UTF-8") from error
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:  # as every other byte of UTF-16 is
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    if most is not None and len(text) > most:
        raise ValueError(f"{path} is too long: it may have {most:,} characters")
    return text


def printable(text: str) -> str:
    """`text` with each character that a terminal would obey spelled as its escape."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def abridged(text: str, longest: int) -> str:
    """The start and the end of a long text, in whole lines where it has such."""
    if len(text) <= longest:
        return text
    start, end = text[: longest // 2], text[-(longest // 2) :]
    return "\n".join((start.rpartition("\n")[0] or start, "[...]", end.partition("\n")[2] or end))
