"""A vocabulary's strings are found many at a time, and must be those that one at a time gives."""

import struct

import numpy as np
import pytest

from tensorproof.models.formats.gguf.header import read_header
from tensorproof.serialization.pinned import PinnedFile

ODD = [b"", b"\0", b"a\0", b"\0" * 7, b"\1" + b"\0" * 7 + b"a", b"\xe2\x96", b"\x81"]
ODD += [b"x" * size for size in (255, 256, 257, 70_000)]


def packed(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize("odd_share", [0, 0.001, 0.3])
@pytest.mark.parametrize("count", [9, 1025, 5000])
def test_any_bytes_in_an_array_of_strings(count, odd_share, tmp_path):
    random = np.random.default_rng(count)
    texts = [
        ODD[random.integers(len(ODD) - (index > 100))]
        if random.random() < odd_share
        else random.integers(1, 256, random.integers(1, 30), np.uint8).tobytes()
        for index in range(count)
    ]
    array = struct.pack("<IIQ", 9, 8, count) + b"".join(map(packed, texts))
    path = tmp_path / "strings.gguf"
    path.write_bytes(
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + packed(b"a") + array + packed(b"b") + array
    )

    expected = [text.decode(errors="replace") for text in texts]
    assert read_header(PinnedFile(path)).metadata == {"a": expected, "b": expected}
