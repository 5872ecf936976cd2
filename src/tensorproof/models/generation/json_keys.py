"""Keeps an object's keys apart, which no grammar can.

llguidance lets an undeclared key come twice, and takes `"\\u0061"` for another key than `"a"`, so
that its value escapes the schema of `a`.
"""

import re
from typing import NamedTuple

# The one spelling of a key, or its beginning: only what JSON must escape is, in its shortest form.
_SPELLING = re.compile(
    rb'(?:[^\\]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]|7f))*(?:\\(?:u(?:0(?:0[017]?)?)?)?)?'
)
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'


class Keys(NamedTuple):
    """How far a JSON text has come. The grammar sees to its syntax."""

    # The keys so far of each open object, the innermost last. An array has None.
    nest: tuple[frozenset[bytes] | None, ...] = (None,)
    key: bytes | None = None  # as much as is written of one that is due or open
    in_string: bool = False
    escaped: bool = False

    def after(self, text: bytes) -> "Keys | None":
        """None if the text repeats a key, or gives one a second spelling."""
        nest, key, in_string, escaped = self
        for byte in text:
            seen = nest[-1]
            if in_string and (escaped or byte != _QUOTE):
                escaped = not escaped and byte == _BACKSLASH
                if key is not None:
                    key += bytes([byte])
                    if _BACKSLASH in key[-6:] and not _SPELLING.fullmatch(key):
                        return None
            elif byte == _QUOTE:
                if in_string and key is not None and seen is not None:
                    if key in seen:
                        return None
                    nest, key = (*nest[:-1], seen | {key}), None
                in_string = not in_string
            elif byte in b"{[":
                nest, key = ((*nest, frozenset()), b"") if byte in b"{" else ((*nest, None), None)
            elif byte in b"}]":
                nest, key = nest[:-1], None
            elif byte == _COMMA and seen is not None:
                key = b""
        return Keys(nest, key, in_string, escaped)

    @property
    def may_repeat(self) -> bool:
        """Whether a key has begun as an earlier one of its object did."""
        key = self.key
        return key is not None and any(seen.startswith(key) for seen in self.nest[-1] or ())
