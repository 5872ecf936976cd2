"""`tp.save` and `tp.load`, against the safetensors package."""

import json

import numpy as np
import pytest
import torch
from modules import assert_same, mlp, noise, to_torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorproof as tp
from tensorproof.kernels.dtypes import ALL
from tensorproof.serialization import reader, trees


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def every_kind():
    values = np.arange(6).reshape(2, 3)
    tensors = {dtype.name: tp.asarray(values, dtype) for dtype in ALL}
    odd = {
        "0-d": noise(),
        "0-d bool": tp.asarray(True),
        "empty": noise(0, 3),
        "hollow": noise(2, 0),
    }
    return tensors | odd | {"strided": noise(3, 4).T[::2], "ünï.code": noise(1)}


def test_the_package_reads_what_we_write(path, device):
    tp.save(path, tensors := every_kind())

    torch.testing.assert_close(load_file(path), to_torch(tensors), rtol=0, atol=0)
    assert_same(loaded := tp.load(path), tensors)
    assert list(loaded) == list(tensors)


def test_we_read_what_the_package_writes(path, device):
    save_file({name: x.contiguous() for name, x in to_torch(every_kind()).items()}, path)

    assert_same(loaded := tp.load(path), every_kind())
    assert {x.device for x in loaded.values()} == {device}
    assert {x.device for x in tp.load(path, "numpy").values()} == {"numpy"}


def test_a_state_dict_that_another_program_has_edited_still_loads(path):
    tp.save(path, mlp().state_dict())
    with safe_open(path, "pt") as file:
        metadata = file.metadata()

    save_file({"new": torch.ones(1)}, path, metadata)

    assert_same(tp.load(path), {"new": tp.ones(1)})


def test_a_tree_comes_back_in_its_form(path):
    plain = {"step": 2**70, 3: [1.5, float("inf"), None, True], "text": ("é", {}, [], ())}
    tensors = {"layers": [{"w": noise(2)}, (tp.Variable(noise(3)),)]}

    tp.save(path, plain | tensors)

    assert set(load_file(path)) == {"layers.0.w", "layers.1.0"}
    loaded = tp.load(path)
    assert_same({"layers": loaded.pop("layers")}, tensors)
    assert repr(loaded) == repr(plain)
    tp.save(path, noise(2))
    assert tp.load(path).tolist() == noise(2).tolist()


def test_a_large_tensor_goes_in_runs_of_rows(path, monkeypatch):
    for module in (reader, trees):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 8)
    tensors = {"rows": noise(3, 7).T, "long rows": tp.Variable(noise(2, 20)), "flat": noise(21)}

    tp.save(path, tensors)

    assert_same([tp.load(path), load_file(path)], [tensors] * 2)


def test_only_our_own_files_are_replaced_unasked(path):
    for write in (lambda: path.write_text("notes"), lambda: save_file({"a": torch.ones(1)}, path)):
        write()
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match="pass overwrite=True"):
            tp.save(path, noise(1))
        assert path.read_bytes() == before

    tp.save(path, 1, overwrite=True)
    tp.save(path, 2)

    assert tp.load(path) == 2


def test_a_save_that_fails_midway_leaves_the_old_file(path):
    tp.save(path, "old")
    variable = tp.Variable(noise(2))
    stale = variable.value
    variable.assign(noise(2))

    with pytest.raises(RuntimeError, match="written since"):
        tp.save(path, [noise(2), stale])

    assert (tp.load(path), list(path.parent.iterdir())) == ("old", [path])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda path: tp.save(mlp().state_dict(), path), "the path comes first"),
        (lambda path: tp.save(path, {"model": mlp()}), r"model is .*; save its \.state_dict"),
        (lambda path: tp.save(path, [torch.ones(1)]), "0 is a torch.Tensor; use tp.asarray"),
        (lambda path: tp.save(path, {"a.b": noise(), "a": {"b": noise()}}), "'a.b' is taken"),
        (lambda path: tp.save(path, {"__metadata__": noise()}), "is taken"),
        (lambda path: tp.save(path, {(1, 2): 3}), "keys are strings or integers"),
        (lambda path: tp.save(path / "x", 1), "does not exist"),
        (lambda path: tp.save(path.parent, 1, overwrite=True), "name a file"),
        (lambda path: tp.load(path.parent), "is no file"),
        (lambda path: tp.load(path), "No such file"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(mistake, words, path):
    with pytest.raises((TypeError, ValueError, OSError), match=words):
        mistake(path)

    assert list(path.parent.iterdir()) == []


def test_a_file_cut_or_grown_anywhere_is_refused(path):
    tp.save(path, {"a": [noise(2)]})
    whole = path.read_bytes()

    for data in [*(whole[:end] for end in range(len(whole))), whole + b"\0"]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match="truncated or is not a safetensors file"):
            tp.load(path)


def test_a_pickle_is_never_opened(path):
    torch.save({"a": torch.ones(1)}, path)

    with pytest.raises(ValueError, match="not a safetensors file"):
        tp.load(path)


def entry(shape=(1,), span=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


def recorded(record):
    return {"__metadata__": {"tensorproof.tree": json.dumps(record)}}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"a": entry((2,))}, "does not fit its shape"),
        ({"b": entry()}, "does not begin where"),
        ({"a": entry((-1,))}, "lacks a dtype, a shape or a place"),
        ({"a": entry((4,), dtype="F8_E4M3")}, "unknown dtype F8_E4M3"),
        ({"a": entry((1,) * 40)}, "no tensor can have the shape of a"),
        ({"b": entry((0, 2**62, 2**62), (4, 4))}, "no tensor can have the shape of b"),
        (recorded({"format": 2}), "has the format 2, and this version reads 1; upgrade"),
        (recorded([]), "its tree cannot be read"),
        (recorded({"format": 1, "layout": {"tensor": "b"}}), "do not fit its tree"),
        (recorded({"format": 1, "layout": {"set": []}}), "do not fit its tree"),
        (recorded({"format": 1, "layout": None}), "has no place for a"),
    ],
)
def test_a_damaged_header_is_refused(header, words, path):
    text = json.dumps({"a": entry()} | header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))

    with pytest.raises(ValueError, match=words) as caught:
        tp.load(path)

    assert str(path) in str(caught.value)


def test_numpys_scalars_come_back_as_pythons_and_other_objects_get_advice_that_fits(path):
    tp.save(path, [np.mean([1, 2]), np.float32(0.5), np.int64(3), np.True_])

    assert [(x, type(x)) for x in tp.load(path)] == [(x, type(x)) for x in (1.5, 0.5, 3, True)]
    with pytest.raises(TypeError, match="save: seen is a set; give tensors, numbers and strings"):
        tp.save(path, {"seen": {1}})
