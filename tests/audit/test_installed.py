"""Another package adds a library by an entry point."""

import json
import sys

import pytest
from processes import run_here

from tensorproof.conformance import check
from tensorproof.conformance.audit import installed

BEADS = """
import numpy as np

class Array:
    def __init__(self, values, dtype=None):
        self.values = np.array(values, dtype)
        self.shape, self.dtype = self.values.shape, self.values.dtype

    def __getitem__(self, place):
        return self.values[place]

def magnitude(x):
    return Array(np.maximum(x.values, x.values / 2))

def total(x):
    return Array(x.values.sum(dtype=np.float64), x.dtype)
"""
ADAPTER = """
from tensorproof.conformance.audit import Adapter, Arrays

class Beads(Arrays):
    name = "beads"
    type_name = "Array"
    has_strides = False

    def load(self, array):
        return self.module.Array(array)

    def read(self, tensor):
        return tensor.values

ADAPTER = Adapter(
    Beads,
    "Beads",
    imports={"beads": "import beads"},
    array=lambda values, dtype: f"beads.Array({values}, '{dtype}')",
    calls={"abs": lambda x: f"beads.magnitude({x})", "sum": lambda x: f"beads.total({x})"},
    lacks=["exp"],
)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(adapter=ADAPTER, name="beads", package="beads_audit"):
        (tmp_path / "beads.py").write_text(BEADS)
        (tmp_path / "beads_audit.py").write_text(adapter)
        metadata = tmp_path / f"{package}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        points = f"[tensorproof.libraries]\n{name} = beads_audit:ADAPTER\n"
        (metadata / "entry_points.txt").write_text(points)
        monkeypatch.syspath_prepend(tmp_path)

    def forget():
        installed.entry_points.cache_clear()
        installed.load.cache_clear()
        for module in ("beads", "beads_audit"):
            sys.modules.pop(module, None)

    forget()
    yield write
    forget()


def test_it_is_audited_in_the_workers_and_its_finding_has_a_script(install, tmp_path):
    install()
    cells = "abs/float32/contiguity,exp/float32/values,log/float32/values,sum/float32/values"
    path = tmp_path / "report.json"
    options = ("--case", cells, "--waive", "exp,log", "--workers", 1, "--json", path)

    finished = run_here("audit", "beads", *options)

    report = json.loads(path.read_text())
    assert finished.returncode == 1
    statuses = {cell["op"]: cell["status"] for cell in report["cells"]}
    assert statuses == {"abs": "wrong", "exp": "missing", "log": "not-run", "sum": "not-run"}
    assert [cell["op"] for cell in report["cells"] if cell["waived"]] == ["exp"]
    assert "the adapter cannot spell some calls of sum" in finished.stdout
    wrong = report["findings"][0]
    assert "for negative inputs" in wrong["cause"]
    with pytest.raises(AssertionError):
        exec(wrong["script"], {})


def test_it_is_named_in_the_help_and_in_errors_and_serves_check(install):
    install()

    assert "One of beads, cupy, jax" in run_here("audit", "--help").stdout
    assert "choose from beads, cupy" in run_here("audit", "bead").stderr
    unknown = run_here("audit", "beads", "--device", "tpu")
    assert (unknown.returncode, "beads has no device 'tpu'" in unknown.stderr) == (2, True)
    assert check("abs", lambda x: type(x)(abs(x.values)), "int8", "values", arrays="beads")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class", "import absent\nclass", "failed to load: ModuleNotFoundError"),
        ("class", "raise SystemExit(0)\nclass", "failed to load: SystemExit"),
        ("ADAPTER =", "ADAPTER = 3\nOTHER =", "must be an Adapter, and is a int"),
        ('name = "beads"', 'name = "pearls"', "`name` of its arrays to 'beads'"),
        ('"exp"', '"expp"', "names 'expp', which is no op"),
        ('lambda x: f"beads.total({x})"', '"beads.total"', "must spell sum with a lambda"),
        ("def read", "def raed", "failed to start: TypeError"),
        ('"Array"', '"Tensor"', "failed to start: AttributeError"),
        ("import beads", "import baeds", "has `imports`"),
        ("tensor.values", "tensor.values.T", "cannot load an array and read it back"),
        ("has_strides = False", "", "set `has_strides = False`"),
    ],
)
def test_a_broken_adapter_is_named_and_breaks_no_other(install, old, new, message):
    install(ADAPTER.replace(old, new))

    finished = run_here("audit", "beads", "--op", "abs")

    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert "beads_audit:ADAPTER of the package beads_audit" in line
    assert message in line
    assert run_here("audit", "--help").returncode == 0


def test_a_name_cannot_be_taken_twice(install):
    install(name="numpy")
    install(package="one")
    install(package="two")

    taken, twice = (run_here("audit", name, "--op", "abs") for name in ("numpy", "beads"))

    assert taken.returncode == twice.returncode == 1
    assert "beads_audit takes the name of the built-in library numpy" in taken.stderr
    assert "claim beads; uninstall one" in twice.stderr
    assert check("abs", lambda x: abs(x), "int8", "values")
