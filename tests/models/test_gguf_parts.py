"""GGUF files in several parts, which the `gguf` package cuts as llama-gguf-split does."""

import gguf
import numpy as np
import pytest
from models.gguf_files import tiny_llama, write
from models.mock_hub import serving

from tensorproof.models import convert, load

IDS = [[5, 17, 299, 0, 42, 7]]


def split(folder, most_tensors=4, small_first_shard=False, reverse=False):
    metadata, tensors = tiny_llama("Q4_0")
    folder.mkdir()
    writer = gguf.GGUFWriter(
        folder / "m.gguf",
        metadata.pop("general.architecture"),
        split_max_tensors=most_tensors,
        small_first_shard=small_first_shard,
    )
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name in reversed(tensors) if reverse else tensors:
        writer.add_tensor(name, tensors[name][0], raw_dtype=tensors[name][1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


@pytest.fixture
def whole(tmp_path):
    return write(tmp_path / "whole.gguf", *tiny_llama("Q4_0"))


@pytest.fixture
def parts(tmp_path):
    return split(tmp_path / "parts")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_parts_run_as_the_whole_and_convert_joins_them(tmp_path, whole, small_first_shard):
    parts = split(tmp_path / "parts", small_first_shard=small_first_shard)
    assert len(parts) == 3 + small_first_shard
    convert(parts[0], joined := tmp_path / "joined.gguf")
    for path in (parts[0], joined):
        np.testing.assert_array_equal(load(path)(IDS).numpy(), load(whole)(IDS).numpy())
    assert not [key for key in gguf.GGUFReader(joined).fields if key.startswith("split.")]


def test_parts_come_from_the_hub_and_then_from_its_cache(tmp_path, whole, monkeypatch):
    (tmp_path / "repository").mkdir()
    parts = split(tmp_path / "repository" / "Q4_0")
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.push("someone/gguf", tmp_path / "repository")
        parts[2].unlink()
        hub.push("someone/gguf", tmp_path / "repository", "broken")
        for _ in range(2):
            hub.requests.clear()
            found = load(f"someone/gguf/Q4_0/{parts[0].name}")(IDS).numpy()
            np.testing.assert_array_equal(found, load(whole)(IDS).numpy())
        assert hub.requests == []
        with pytest.raises(FileNotFoundError, match=r"m-00003-of-00003\.gguf is missing"):
            load(f"someone/gguf/Q4_0/{parts[0].name}@broken")
        hub.requests.clear()
        with pytest.raises(ValueError, match="name the first, m-00001"):
            load(f"someone/gguf/Q4_0/{parts[1].name}@broken")
        assert hub.requests == []


def test_a_later_part_points_to_the_first(parts):
    with pytest.raises(ValueError, match=r"part 2 of 3 .* name the first, m-00001-of-00003\.gguf"):
        load(parts[1])


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match=r"in 3 parts, and m-00002-of-00003\.gguf is miss"):
        load(parts[0])


def test_a_first_part_needs_its_name(parts):
    with pytest.raises(ValueError, match=r"found by their names: NAME-00001-of-00003\.gguf to"):
        load(parts[0].rename(parts[0].with_name("m.gguf")))


def test_a_foreign_part_is_refused(tmp_path, parts, whole):
    others = {
        parts[2]: "00002-of-00003.gguf is not part 2 of",
        whole: "00002-of-00003.gguf is not part 2 of",
        split(tmp_path / "reversed", reverse=True)[1]: "00002-of-00003.gguf is a part of another",
    }
    for other, message in others.items():
        parts[1].write_bytes(other.read_bytes())
        with pytest.raises(ValueError, match=message):
            load(parts[0])
    parts[1].write_bytes(split(tmp_path / "again")[1].read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"00002-of-00003\.gguf is truncated"):
        load(parts[0])
