"""Weights stay in their file's pages, and keep their values whatever becomes of that file."""

import gc
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from models.gguf_files import tiny_llama, write
from processes import output_of

from tensorproof.backends.cpu import _native
from tensorproof.models import convert, load
from tensorproof.models.formats import mapping

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")

IDS = [[1, 2, 0]]
PRELUDE = """
import ctypes, os, subprocess, sys
from tensorproof.models import load
from tensorproof.models.formats import mapping
mapping.LEAST_MODEL_BYTES = mapping.LEAST_RUN_BYTES = 1
mapping.MAPPED_SECONDS = 600
path = os.environ["MODEL"]
model = load(path, "cpu")
logits = lambda: model([[1, 2, 0]]).numpy().tobytes()
before = logits()
assert path in open("/proc/self/maps").read()
"""


def mapped_bytes(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if str(path) in line]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def logits(model):
    return model(IDS).numpy()


def read_logits(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(mapping.SWITCH, "0")
        model = load(name, "cpu")
    assert not mapped_bytes(name)
    return logits(model)


@pytest.fixture(autouse=True)
def small_models_too(monkeypatch):
    monkeypatch.setattr(mapping, "LEAST_MODEL_BYTES", 1)
    monkeypatch.setattr(mapping, "LEAST_RUN_BYTES", 1)
    monkeypatch.setattr(mapping, "_LONGEST_RUN_BYTES", 300_000)
    monkeypatch.setattr(mapping, "MAPPED_SECONDS", 600)


@pytest.fixture
def path(tmp_path):
    path = write(tmp_path / "model.gguf", *tiny_llama(width=256))
    with path.open("rb") as file:
        if _native.MappedBlock(2**16, 0).map(0, 2**16, file.fileno(), 0) == (0, 0):
            pytest.skip("this file system grants no lease")
    return path


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q4_K", "folder"])
def test_mapped_weights_equal_those_that_are_read(kind, path):
    if kind == "folder":
        convert(path, path := path.with_name("folder"))
    else:
        write(path, *tiny_llama(kind, width=256))
    expected, model = read_logits(path), load(path, "cpu")

    np.testing.assert_array_equal(logits(model), expected)
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    assert mapped_bytes(path) > size * (0.9 if kind == "folder" else 0.5)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def touch_and_overwrite(path):
    os.utime(path, (1, 1))
    overwrite(path)


def replace(path):
    path.with_suffix(".new").write_bytes(b"other")
    path.with_suffix(".new").replace(path)


def cut(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("change", [overwrite, touch_and_overwrite, cut, replace, Path.unlink])
def test_a_loaded_model_outlasts_its_file(change, path):
    expected, first, second = read_logits(path), load(path, "cpu"), load(path, "cpu")
    assert mapped_bytes(path)

    change(path)

    np.testing.assert_array_equal(logits(first), expected)
    np.testing.assert_array_equal(logits(second), expected)


def test_a_file_that_is_open_for_writing_is_read(path):
    with path.open("r+b") as file:
        model = load(path, "cpu")
        before = logits(model)
        assert not mapped_bytes(path)
        file.truncate(0)
    np.testing.assert_array_equal(logits(model), before)


def test_a_freed_model_lets_go_of_its_file(path):
    model = load(path, "cpu")
    assert mapped_bytes(path)
    del model
    gc.collect()

    assert not mapped_bytes(path)
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # which a lease would refuse


@pytest.mark.parametrize("is_hurried", [False, True])
def test_the_weights_are_soon_copied_under_a_running_model(is_hurried, path, monkeypatch):
    expected = read_logits(path)
    monkeypatch.setattr(mapping, "MAPPED_SECONDS", 600 if is_hurried else 0.02)
    model, deadline = load(path, "cpu"), time.monotonic() + 60
    if is_hurried:
        _native.finish_copying()
    while mapped_bytes(path) and time.monotonic() < deadline:
        np.testing.assert_array_equal(logits(model), expected)

    assert not mapped_bytes(path)
    np.testing.assert_array_equal(logits(model), expected)


def test_other_writers_and_a_forked_child(path):
    script = """
def anew():
    global model
    open(path, "wb").write(content)
    model = load(path, "cpu")
    assert path in open("/proc/self/maps").read()

content = open(path, "rb").read()
subprocess.run(["cp", os.devnull, path], check=True)
print(logits() == before)

anew()
assert ctypes.PyDLL(None).truncate(path.encode(), ctypes.c_long(0)) == 0  # with Python's lock held
print(logits() == before)

anew()
waiting, go = os.pipe()
if not (child := os.fork()):
    os.read(waiting, 1)
    os._exit(logits() != before)
os.truncate(path, 0)
os.write(go, b"!")
print(logits() == before, os.waitpid(child, 0)[1] == 0)
"""
    assert output_of(PRELUDE + script, env={"MODEL": str(path)}).split() == ["True"] * 4


@pytest.mark.slow
def test_a_process_that_was_stopped_for_too_long_says_what_it_lost(path):
    script = """
import numpy as np, time
stop_and_write = f"kill -STOP {os.getpid()}; sleep 1; printf x 1<> $MODEL; kill -CONT {os.getpid()}"
os.dup2(1, 2)
subprocess.run(stop_and_write, shell=True, check=True)
while path in open("/proc/self/maps").read():
    time.sleep(0.01)
print(np.isnan(model([[1, 2, 0]]).numpy()).all())
"""
    said = output_of(PRELUDE + script, env={"MODEL": str(path)})
    assert f"{path} changed before its weights could be copied" in said
    assert said.endswith("True")


def test_the_switch_is_checked(path, monkeypatch):
    monkeypatch.setenv(mapping.SWITCH, "no")
    with pytest.raises(ValueError, match="TENSORPROOF_MAP_WEIGHTS must be 0 or 1, not 'no'"):
        load(path, "cpu")
