"""SentencePiece's tokenizer.model, a protocol buffer of which a few fields matter."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorproof.models.text.tokenizer_steps import sentencepiece

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A token's types, which GGUF has taken over.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6
# The numbers of fields in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BPE = 3, 2
_CHARACTER_MAP = 2


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number has no end")


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type == 0:
            yield number, _varint(stream)
            continue
        size = _varint(stream) if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        if stream.tell() + size > len(message):
            raise ValueError("a field is cut short")
        yield number, stream.read(size)


def read_sentencepiece(path: Path) -> "Tokenizer | None":
    """The model and its own special tokens. None unless it is of Llama's kind: plain BPE."""
    from tokenizers import AddedToken

    try:
        fields = list(_fields(path.read_bytes()))
        trainer, normalizer = (dict(_fields(dict(fields)[n])) for n in (_TRAINER, _NORMALIZER))
        pieces = [dict(_fields(value)) for number, value in fields if number == _PIECES]
        kinds = {piece[_TEXT].decode(): piece.get(_TYPE, NORMAL) for piece in pieces}
        scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
    except (ValueError, KeyError, TypeError, AttributeError, struct.error):
        return None  # Llama 3 has a file of tiktoken's under this name.
    is_plain = trainer.get(_MODEL_TYPE) == _BPE and not normalizer.get(_CHARACTER_MAP)
    if not is_plain or len(kinds) != len(pieces):
        return None
    ids = {text: token for token, text in enumerate(kinds)}
    normal = (text for text, kind in kinds.items() if kind == NORMAL)
    unknown = next((text for text, kind in kinds.items() if kind == UNKNOWN), None)
    tokenizer = sentencepiece(ids, sorted(normal, key=lambda text: -scores[ids[text]]), unknown)
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind == CONTROL)
            for text, kind in kinds.items()
            if kind in (CONTROL, USER_DEFINED)
        ]
    )
    return tokenizer
