"""A tokenizer as llguidance must see it: the bytes of each token, and an encoding that loses none.

Left to read tokenizer.json, llguidance guesses the end token, refuses vocabularies of characters,
and makes wrong masks wherever the tokenizer drops, normalises or adds a character.
"""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level tokenizer writes these bytes as themselves, and the others as characters from 256 on.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = dict(enumerate(sorted(set(range(256)).difference(_VISIBLE)), 256))
# llguidance's mark for a token that is not text. UTF-8 never has this byte.
_SPECIAL = b"\xff"


def _spellings(tokenizer: "Tokenizer", size: int) -> list[bytes]:
    """What each token adds to a text. A row of the model that has no token adds nothing."""
    steps = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    kinds = {step.get("type") for step in steps.get("decoders", [steps])}
    added = tokenizer.get_added_tokens_decoder()

    def spelling(token: int) -> bytes:
        name: str = tokenizer.id_to_token(token) or ""
        if token in added:
            return (_SPECIAL if added[token].special else b"") + name.encode()
        if "ByteLevel" in kinds:
            return name.translate(_BYTE_OF).encode("latin-1", "ignore").replace(_SPECIAL, b"")
        if "ByteFallback" in kinds and (found := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(found[1]).replace(_SPECIAL, b"")
        # The second time, since the first token of a text may lose its space.
        text: str = tokenizer.decode([token, token])[len(tokenizer.decode([token])) :]
        return text.encode()

    return [spelling(token) for token in range(size)]


class _Encoder:
    """What llguidance's TokenizerWrapper asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer", tokens: list[bytes]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self._tokenizer = tokenizer
        self._ids = {spelling: token for token, spelling in enumerate(tokens)}
        self._longest = max(map(len, tokens))

    def __call__(self, text: str) -> list[int]:
        wanted = text.encode()
        # After a line break, a tokenizer that opens each text with a space has put it elsewhere.
        for lead in ("", "\n"):
            try:
                ids: list[int] = self._tokenizer.encode(lead + text, add_special_tokens=False).ids
            except Exception:  # for a character that it lacks, and nothing narrower
                continue
            spelled = [self.tokens[token] if token < len(self.tokens) else b"" for token in ids]
            for start in range(min(3, len(ids))):
                if b"".join(spelled[start:]) == wanted:
                    return ids[start:]
        return self._longest_first(wanted)

    def _longest_first(self, text: bytes) -> list[int]:
        ids, at = [], 0
        while at < len(text):
            pieces = (text[at : at + length] for length in range(self._longest, 0, -1))
            piece = next(piece for piece in pieces if piece in self._ids)
            ids.append(self._ids[piece])
            at += len(piece)
        return ids


class TokenBytes:
    """The model's `size` tokens, and after them stand-ins that lie outside every mask.

    One stands for each byte that has no token, so that any text can be encoded. The last is the end
    token as far as llguidance knows, since a model may have none or several.
    """

    def __init__(self, tokenizer: "Tokenizer", size: int, eos: Collection[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.size = size
        self.mask_bytes = -(-size // 8)
        self.eos = [token for token in eos if 0 <= token < size]
        tokens = _spellings(tokenizer, size)
        for token in self.eos:
            tokens[token] = _SPECIAL + tokens[token].removeprefix(_SPECIAL)
        missing = sorted({bytes([byte]) for byte in range(0xFF)}.difference(tokens))
        self._tokens = [*tokens, *[b""] * (-size % 8), *missing, _SPECIAL + b"<end>"]
        self.for_matchers = LLTokenizer(TokenizerWrapper(_Encoder(tokenizer, self._tokens)))

    def spelling(self, token: int) -> bytes:
        return self._tokens[token].removeprefix(_SPECIAL)
