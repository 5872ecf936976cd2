"""Flawed devices, and a keyboard for the debugger."""

import io
import sys

import flawed_devices
import pytest

import tensorproof as tp
from tensorproof.backends import KernelTable, register_device
from tensorproof.backends.numpy import NumpyBackend
from tensorproof.backends.numpy.table import TABLE
from tensorproof.kernels import devices


@pytest.fixture
def own_record(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORPROOF_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def flawed():
    with flawed_devices.registered():
        yield


@pytest.fixture
def device_with(request, tmp_path):
    """Registers the numpy device under a new name, with these builders in front of its own."""
    name = tmp_path.name.lower()

    def make(methods=None, **builders):
        table = KernelTable()
        for op, builder in builders.items():
            table.register(op, [tp.float32])(builder)
        members = {"device": name, "table": table.then(TABLE), **(methods or {})}
        register_device(name, lambda variant: type("Mine", (NumpyBackend,), members)())
        request.addfinalizer(lambda: devices._built_in.pop(name))
        return name

    return make


PACKAGE = """
import ctypes, os, sys
import numpy as np
import tensorproof as tp
from tensorproof.backends import Kernel, KernelTable
from tensorproof.backends.numpy import NumpyBackend

def exp(x):
    print("from Python", end="")
    ctypes.CDLL(None).printf(b" and from C")
    os.abort()

def abs(x):
    print("passing \\x1b[2J", file=sys.stderr)
    return np.abs(x, order="C")

def log(x):
    print("start", *range(10**5), "end", sep="\\n")
    return {}["axis"]

def sin(x):
    breakpoint()

def cos(x):
    import pdb; pdb.set_trace()

def tanh(x):
    input()

def sqrt(x):
    while True: print("spinning")

def erf(call):
    os.abort()

def divide(x, y):
    sys.exit("not written yet")

def load(variant):
    if variant:
        raise OSError("no driver")
    backend, table, ops = NumpyBackend(), KernelTable(), "exp abs log sin cos tanh sqrt".split()
    table.register(ops, [tp.float32])(lambda call: Kernel("mine", globals()[call.op]))
    table.register("erf", [tp.float32])(erf)
    table.register("divide", [tp.float32])(lambda call: Kernel("mine", divide))
    backend.device, backend.table = "noisy", table.then(backend.table)
    return backend
"""


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A folder with that package, which this process and its workers find."""
    folder = tmp_path_factory.mktemp("noisy")
    (folder / "noisy.py").write_text(PACKAGE)
    (metadata := folder / "noisy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: noisy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tensorproof.backends]\nnoisy = noisy:load\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORPROOF_CACHE_DIR", str(folder))
        patch.delenv("PYTHONBREAKPOINT", raising=False)
        patch.setattr(sys, "path", [str(folder), *sys.path])
        patch.setattr(devices, "_installed", devices._installed.__wrapped__)
        yield folder


@pytest.fixture
def typing(monkeypatch):
    """Gives pdb these commands. Under pytest, `pdb.set_trace` is pytest's own."""
    import pdb

    def set_trace():
        pdb.Pdb(nosigint=True, readrc=False).set_trace(sys._getframe(1))

    monkeypatch.setattr(sys, "breakpointhook", set_trace)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *lines: monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines) + "\n"))
