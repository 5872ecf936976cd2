"""The package as a whole: what it imports, how it runs unbuilt, and `doctor`."""

import json
import re
import shutil
import site
import subprocess
import sys
import venv
from graphlib import TopologicalSorter
from importlib.metadata import PathDistribution
from pathlib import Path

import grimp
import pytest
from processes import output_of, run_here, run_python

import tensorproof as tp
from tensorproof import extras
from tensorproof.kernels.devices import resolve_device

SOURCE = Path(__file__).parents[1] / "src"


@pytest.fixture(scope="module")
def unbuilt(tmp_path_factory):
    """Options for an interpreter that has the sources and the libraries, and no compiled module."""
    root = tmp_path_factory.mktemp("unbuilt")
    shutil.copytree(SOURCE, root / "src", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    venv.create(root / "env", symlinks=True)
    path = ":".join([str(root / "src"), *site.getsitepackages()])
    return {"python": root / "env/bin/python", "env": {"PYTHONPATH": path}}


def test_importing_loads_no_peer_and_no_back_end():
    loaded = output_of("""
        import sys
        import tensorproof, tensorproof.cli.main, tensorproof.conformance, tensorproof.models
        print(*sys.modules)
    """).split()

    assert "tensorproof.kernels" in loaded
    assert not {"torch", "cupy", "mlx", "transformers", "tensorproof.backends.cpu"} & set(loaded)


def test_unbuilt_sources_compute_on_numpy_and_say_so(unbuilt):
    script = "import tensorproof as tp; print(tp.softmax(tp.zeros(2)))"

    finished = run_python("-c", script, **unbuilt)

    assert finished.stdout.strip() == "Tensor([0.5, 0.5], dtype=float32, device='numpy')"
    assert "the native kernels are not built; run `pip install .`" in finished.stderr


def test_unbuilt_commands_run_on_numpy_and_say_so(unbuilt):
    conform = run_python("-m", "tensorproof", "conform", "--op", "relu", **unbuilt)
    forced = run_python("-m", "tensorproof", "bench", "--device", "cpu", **unbuilt)
    doctor = run_python("-m", "tensorproof", "doctor", **unbuilt)

    assert conform.returncode == 0, conform.stderr
    assert "slower `numpy` device" in conform.stderr
    assert (forced.returncode, len(forced.stderr.splitlines())) == (1, 1)
    assert "cpu      unavailable\n  cause: the native kernels are not built" in doctor.stdout


def test_doctor_reports_every_device(tmp_path):
    report = tmp_path / "doctor.json"

    finished = run_python("-m", "tensorproof", "doctor", "--json", report)

    devices = {entry["device"]: entry for entry in json.loads(report.read_text())["devices"]}
    assert finished.returncode == 0
    assert f"`auto` chooses {resolve_device('auto')}." in finished.stdout
    assert list(devices) == ["cuda", "metal", "cpu", "numpy", "mlx-cpu"]
    verdicts = re.findall(r"^\S+ +(works|unavailable)$", finished.stdout, re.MULTILINE)
    assert verdicts == sorted(verdicts, reverse=True)
    assert len(verdicts) == len(devices)
    assert devices["cpu"]["works"]
    assert devices["cpu"]["environment"]["instruction_set"] in finished.stdout
    assert all(entry["works"] or entry["problem"] for entry in devices.values())


def test_a_report_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    finished = run_here("doctor", "--json", tmp_path / "none/report.json")

    assert (finished.returncode, finished.stdout) == (2, "")
    assert "does not exist" in finished.stderr


def test_a_report_to_standard_output_keeps_what_is_there(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")

    with log.open("a") as stream:
        command = [sys.executable, "-m", "tensorproof", "doctor", "--json", "/dev/stdout"]
        subprocess.run(command, stdout=stream, check=True)

    text = log.read_text()
    assert text.startswith(f"earlier\n{resolve_device('auto')} ")
    assert json.loads(text[text.index("{") :])["auto"] == resolve_device("auto")


@pytest.mark.parametrize(
    "arguments", ["confrom", "generate", "bench --threads 0", "doctor --json -"]
)
def test_wrong_usage_gets_one_line(arguments):
    finished = run_here(*arguments.split())

    assert (finished.returncode, len(finished.stderr.splitlines())) == (2, 1)


def test_the_subpackages_need_no_import_of_their_own():
    script = """
        import tensorproof
        from tensorproof.random import key
        report = tensorproof.conformance.run("numpy", ops="abs", dtypes=key(0).dtype)
        print(tensorproof.models.load.__name__, report.ok)
    """

    assert output_of(script) == "load True"


def test_a_back_end_can_come_from_an_entry_point(tmp_path):
    (tmp_path / "outside.py").write_text(
        "from tensorproof.backends.numpy import NumpyBackend\n"
        "class Outside(NumpyBackend):\n    device = 'outside'\n"
        "def load(variant):\n    return Outside()\n"
    )
    metadata = tmp_path / "outside-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tensorproof.backends]\noutside = outside:load\n")

    printed = output_of(
        "import tensorproof as tp; print(tp.ones(1, device='outside') + 1)", cwd=tmp_path
    )

    assert printed == "Tensor([2.], dtype=float32, device='outside')"


def test_an_install_hint_names_the_clone(tmp_path, monkeypatch):
    editable = "-e " if Path(extras.__file__).is_relative_to(SOURCE) else ""
    assert f"pip install {editable}'{SOURCE.parent}[plot]'" in extras.install_hint("plot")

    clone, metadata = tmp_path / "my clone", tmp_path / "tensorproof-1.dist-info"
    metadata.mkdir()
    (metadata / "direct_url.json").write_text(json.dumps({"url": clone.as_uri(), "dir_info": {}}))
    monkeypatch.setattr(extras, "_SOURCE_TREE", tmp_path)
    monkeypatch.setattr(
        "importlib.metadata.distributions", lambda name: [PathDistribution(metadata)]
    )
    assert "pip install '.[plot]'` in a clone" in extras.install_hint("plot")

    clone.mkdir()
    assert f"pip install '{clone}[plot]'" in extras.install_hint("plot")


def test_nothing_asks_pip_for_us_by_name():
    root = SOURCE.parent
    files = [*root.glob("*.md"), *root.glob("docs/**/*.md"), *SOURCE.rglob("*.py")]

    assert [
        f.name for f in files if re.search(r"install\b.{0,16}tensorproof\[", f.read_text())
    ] == []


@pytest.mark.parametrize(
    ("page", "packages"),
    [
        ("api.md", [tp, tp.random, tp.tree, tp.backends]),
        ("nn.md", [tp.nn, tp.nn.init]),
        ("optim.md", [tp.optim]),
    ],
)
def test_the_docs_name_everything_public(page, packages):
    (path,) = SOURCE.parent.glob(f"docs/**/{page}")
    text, public = path.read_text(), [name for package in packages for name in package.__all__]

    assert [name for name in public if not re.search(rf"\b{name}[`(]", text)] == []


def test_the_only_import_circle_is_that_of_tensor_and_its_operators():
    graph = grimp.build_graph("tensorproof", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    imports["tensorproof.kernels.operators"].remove("tensorproof.kernels.tensor")

    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
