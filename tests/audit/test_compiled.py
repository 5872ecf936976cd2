"""`audit torch.compile` runs compiled code, and tells the compiler's faults from the library's.

Inductor takes half a minute over its first kernel, so the quick tests give Dynamo another back end.
"""

import json
from functools import partial

import pytest
from conformance.subjects import judge
from processes import run_here, run_python

from tensorproof.conformance import check
from tensorproof.conformance.audit.findings import group
from tensorproof.conformance.audit.libraries import ADAPTERS
from tensorproof.conformance.audit.run import auditable
from tensorproof.conformance.audit.sampling import coverage, sampled
from tensorproof.conformance.audit.subject import LibrarySubject
from tensorproof.conformance.matrix.selection import select

torch = pytest.importorskip("torch")


@pytest.fixture
def compiled_by(monkeypatch):
    def install(change):
        def backend(graph, inputs):
            return lambda *tensors: [change(result) for result in graph(*tensors)]

        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        return LibrarySubject("torch.compile")

    yield install
    torch.compiler.reset()


def test_no_case_falls_back_to_eager_mode_past_the_recompile_limit(compiled_by):
    calls = []

    result = judge("negative/int32/values", compiled_by(lambda y: calls.append(y.shape) or y))

    assert result.status == "pass"
    assert len(calls) == 2 * result.cases
    assert len(set(calls)) > torch._dynamo.config.recompile_limit


def test_only_a_fault_that_eager_mode_lacks_is_the_compilers(compiled_by):
    subject = compiled_by(lambda y: torch.where(y == 1, 2, y) if y.dtype == torch.float64 else y)
    cells = ("cos/float64/special/specials", "sign/float32/special/specials")

    found = [g.finding.cause for g in group([judge(cell, subject) for cell in cells])]

    assert found[0].startswith("cos is inaccurate in float64")
    assert found[0].endswith(", only when compiled")
    assert found[1:] == ["sign loses a NaN in float32 for NaN inputs"]


def test_a_compiler_that_is_turned_off_is_no_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")

    finished = run_here("audit", "torch.compile", "--op", "exp", "--json", tmp_path / "a.json")

    assert finished.returncode == 1
    assert "torch.compile is turned off" in finished.stderr
    cells = json.loads((tmp_path / "a.json").read_text())["cells"]
    assert {cell["status"] for cell in cells} == {"not-run"}


def test_check_does_not_pretend_to_compile():
    with pytest.raises(ValueError, match=r"unknown library 'torch\.compile'"):
        check("exp", torch.exp, arrays="torch.compile")


@pytest.mark.parametrize(("library", "most"), [("torch.compile", 600), ("jax", 7000)])
def test_the_sample_reaches_every_op_and_every_gradient(library, most):
    jobs = auditable(library, select())

    sample = sampled(ADAPTERS[library], jobs)

    for check_name in ("values", "gradient"):
        ops = ({j.cell.op for j in side if j.cell.check == check_name} for side in (sample, jobs))
        assert next(ops) == next(ops)
    assert all(job.only for job in sample)
    assert sum(len(job.only) for job in sample) < most


def test_a_named_cell_or_dtype_is_not_sampled_away():
    adapter, named = ADAPTERS["torch.compile"], select(ids=["exp/float16/contiguity"])
    halves = select(["exp"], ["float16"])

    assert sampled(adapter, named) == named
    assert coverage(named, named) is None
    assert len(sampled(adapter, halves, any_dtype=True)) == len(adapter.sample.dtypes)
    with pytest.raises(ValueError, match="add --all"):
        sampled(adapter, halves)


@pytest.mark.slow
def test_inductor_compiles_the_sample_of_an_op_forward_and_backward(tmp_path):
    finished = run_python(
        *("-m", "tensorproof", "audit", "torch.compile", "--op", "tanh"),
        *("--json", tmp_path / "a.json"),
        env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")},
        timeout=900,
    )

    report = json.loads((tmp_path / "a.json").read_text())
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert report["environment"]["sample"].startswith("4 of ")
    kernels = [path.read_text() for path in (tmp_path / "cache").rglob("*.cpp")]
    assert sum("tanh" in kernel for kernel in kernels) >= 4
