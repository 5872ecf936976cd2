"""Back ends from other packages: the example, installed as a user would, and broken ones."""

import ast
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from models.checkpoints import (
    byte_tokenizer,
    make_checkpoint,
    reference_greedy,
    reference_logits,
    reference_model,
)
from processes import output_of, run_python

import tensorproof as tp
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.matrix.lacking import lacking_kernels, required_kernels
from tensorproof.kernels.devices import backend_for

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/double"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the example."""
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")  # The build writes into its source.
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    finished = run_python("-m", "pip", "install", *offline, "--target", folder / "site", source)
    assert finished.returncode == 0, finished.stderr
    return {"PYTHONPATH": str(folder / "site")}


def conform(device, *filters, env, cwd):
    options = ("--device", device, "--json", "report.json", *filters)
    finished = run_python("-m", "tensorproof", "conform", *options, env=env, cwd=cwd)
    return finished, json.loads((cwd / "report.json").read_text())


def declare(folder, source, **entry_points):
    """A package that a process started in `folder` finds."""
    (folder / "plugin.py").write_text(source)
    for n, (name, target) in enumerate(entry_points.items()):
        metadata = folder / f"plugin{n}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: plugin{n}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[tensorproof.backends]\n{name} = {target}\n")


def test_the_example_is_short_and_uses_public_names_only():
    source = (EXAMPLE / "tensorproof_double.py").read_text()
    nodes = list(ast.walk(ast.parse(source)))

    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    used = [("tensorproof", name) for name in re.findall(r"\btp\.(\w+)", source)]
    used += [(i.module, n.name) for i in imports if "tensorproof" in i.module for n in i.names]

    assert len(source.splitlines()) < 200
    assert {module for module, _ in used} == {"tensorproof", "tensorproof.backends"}
    assert [name for module, name in used if name not in import_module(module).__all__] == []
    assert not re.search(r"\._[a-z]|import tensorproof\.", source)


@pytest.mark.parametrize(
    "filters",
    [
        pytest.param(
            ("--dtype", "bf16,i64,bool", "--check", "special,errors,gradient"), id="a sample"
        ),
        pytest.param((), id="whole", marks=pytest.mark.slow),
    ],
)
def test_the_example_passes_the_matrix(filters, installed, tmp_path):
    finished, report = conform("double", *filters, env=installed, cwd=tmp_path)

    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert (report["device"], report["lacks"]) == ("double", {})
    assert len({cell["op"] for cell in report["cells"]}) > 0.9 * len(CONTRACTS)
    kernels = {cell["kernel"] for cell in report["cells"]}
    assert {"double.matmul", "double.rms_norm"} <= kernels


def test_the_example_runs_the_gpt(installed, tmp_path):
    folder = make_checkpoint(tmp_path)
    script = f"""
        import json, tensorproof as tp
        from tokenizers import Tokenizer
        ids = Tokenizer.from_file({str(folder / "tokenizer.json")!r}).encode("Hello").ids
        model = tp.models.load({str(folder)!r}, device="double")
        logits, text = model([ids]), model.generate("Hello", max_tokens=12, temperature=0)
        print(json.dumps([ids, logits.device, logits.tolist(), text]))
    """

    ids, device, logits, text = json.loads(output_of(script, env=installed))

    reference = reference_model(folder)
    assert device == "double"
    np.testing.assert_allclose(logits, reference_logits(reference, [ids]), atol=1e-5)
    assert text == byte_tokenizer().decode(reference_greedy(reference, ids, 12))


HALF_FINISHED = """
from tensorproof_double import ALL, FLOATS, Double, KernelTable, TABLE, tp
from tensorproof.conformance.matrix.lacking import required_kernels

class Half(Double):
    device, table = "half", KernelTable()

for op in required_kernels().keys() - {"erf", "tanh"}:
    dtypes = set(ALL) - {tp.uint8, tp.bfloat16} if op == "matmul" else ALL
    Half.table.register(op, dtypes)(lambda call: TABLE.build(call)[0])

def load(variant):
    return Half()
"""


def test_a_half_finished_back_end_is_told_what_it_lacks(installed, tmp_path):
    declare(tmp_path, HALF_FINISHED, half="plugin:load")

    filters = ("--op", "gelu,exp", "--dtype", "f32", "--check", "special")
    finished, report = conform("half", *filters, env=installed, cwd=tmp_path)

    assert finished.returncode == 1
    assert {c["op"]: c["status"] for c in report["cells"]} == {"exp": "pass", "gelu": "missing"}
    floats = ["float16", "bfloat16", "float32", "float64"]
    assert report["lacks"] == {"tanh": floats, "erf": floats, "matmul": ["uint8", "bfloat16"]}
    lines = "half still lacks kernels for 3 ops:\n  erf, tanh in f16 bf16 f32 f64\n  matmul in u8"
    assert lines in finished.stdout


def test_our_own_back_ends_lack_nothing(device):
    assert lacking_kernels(backend_for(device)) == {}


def test_the_required_kernels_are_those_of_the_plain_back_end():
    assert required_kernels().keys() == {op for op, _, _ in backend_for("numpy").table.rows}


def test_the_manual_names_every_required_kernel_and_public_name():
    page = (ROOT / "docs/prove/backends.md").read_text()

    names = {*required_kernels(), *tp.backends.__all__} - {"get_threads", "set_threads"}

    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


BROKEN = """
import tensorproof as tp
from tensorproof.backends import Backend
from tensorproof.backends.numpy import NumpyBackend

class Abstract(Backend):
    from_numpy = to_numpy = describe = synchronize = None

class Tableless(NumpyBackend):
    device, table = "tableless", None

class Sound(NumpyBackend):
    device = "sound"

def absent(variant):
    raise tp.DeviceError("plug the card in")

abstract = lambda variant: Abstract()
tableless = lambda variant: Tableless()
nothing = lambda variant: None
sound = lambda variant: Sound()
"""
CAUSES = {
    "unimportable": (
        "no_such_module:load",
        "ModuleNotFoundError: No module named 'no_such_module'",
    ),
    "misspelt": ("plugin:laod", "has no attribute 'laod'"),
    "abstract": ("plugin:abstract", "'?guarded'?, '?require_memory"),
    "tableless": ("plugin:tableless", "lacks `table`"),
    "nothing": ("plugin:nothing", "must return a Backend, and returned None"),
    "misnamed": ("plugin:sound", "must set `device` to 'misnamed'"),
    "absent": ("plugin:absent", "^plug the card in$"),
    "twice": ("plugin:sound", "uninstall one"),
}


def test_a_broken_back_end_names_its_fault_and_harms_no_other(tmp_path):
    targets = {name: target for name, (target, _) in CAUSES.items()}
    others = {"TWICE": "plugin:nothing", "Sound": "plugin:sound", "numpy": "plugin:nothing"}
    declare(tmp_path, BROKEN, **targets, **others)
    script = f"""
        import json
        from tensorproof.kernels.devices import why_unusable
        print(json.dumps({{name: why_unusable(name) for name in {[*CAUSES, "sound", "numpy"]}}}))
    """

    causes = json.loads(output_of(script, cwd=tmp_path))

    assert (causes.pop("sound"), causes.pop("numpy")) == (None, None)
    for name, (_, pattern) in CAUSES.items():
        assert re.search(pattern, causes[name]), causes[name]
