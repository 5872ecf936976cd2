"""An op is its declaration and its contract. No table elsewhere can lose it."""

from importlib import import_module
from pkgutil import iter_modules
from random import Random

import numpy as np
import pytest
from conformance.subjects import judge

import tensorproof as tp
from tensorproof.conformance import contracts
from tensorproof.conformance.audit.libraries import ADAPTERS
from tensorproof.conformance.audit.subject import LibrarySubject
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import relative
from tensorproof.conformance.contracts.common.cases import Input
from tensorproof.conformance.contracts.common.contract import Contract
from tensorproof.conformance.contracts.common.data import normal
from tensorproof.conformance.contracts.common.dtypes import name_of, wide
from tensorproof.conformance.contracts.common.layouts import Operand
from tensorproof.conformance.contracts.functions import function_contract, function_gradient
from tensorproof.conformance.matrix import fuzzing
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.huge import lacked_memory
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.selection import select
from tensorproof.kernels import dtypes
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import OPS
from tensorproof.kernels.ops.casting import widen
from tensorproof.kernels.ops.elementwise import elementwise_rule


@pytest.fixture
def softsign(monkeypatch):
    """A new op, as its two files and its export would make it."""

    @composite(elementwise_rule(dtypes.FLOATS))
    def softsign(x: tp.Tensor) -> tp.Tensor:
        finite = tp.clip(widen(x), -1e30, 1e30)
        return tp.cast(finite / (abs(finite) + 1), x.dtype)

    def reference(x):
        finite = np.clip(wide(x), -1e30, 1e30)
        return relative(finite / (abs(finite) + 1), name_of(x), 4)

    contract = function_contract("softsign", reference, normal(), function_gradient(normal(0.2, 1)))
    monkeypatch.setattr(tp.kernels, "softsign", softsign, raising=False)
    monkeypatch.setitem(CONTRACTS, "softsign", contract)
    yield
    del OPS["softsign"]


@pytest.mark.usefixtures("softsign")
def test_a_new_op_is_fuzzed_differentiated_and_run_exhaustively():
    cells = {
        job.cell.check: job.cell
        for job in select(["softsign"], ["float16"], ["gradient"], deep=["fuzz", "exhaustive"])
    }
    fuzzed = f"{cells['fuzz'].id}/{fuzzing.random_name(cells['fuzz'], Random(0))}"

    for name in (cells["gradient"].id, cells["exhaustive"].id, fuzzed):
        result = judge(name, DeviceSubject("cpu"))

        assert (result.status, result.cases > 0) == ("pass", True), result.failures


@pytest.mark.usefixtures("softsign")
@pytest.mark.parametrize("check", ["values", "errors"])
def test_an_op_that_a_librarys_file_does_not_know_is_not_run_rather_than_missing(check):
    unknown, lacked = (
        judge(f"{op}/float32/{check}", LibrarySubject("numpy")) for op in ("softsign", "gelu")
    )

    assert (unknown.status, lacked.status) == ("not-run", "missing")
    assert not lacked_memory(unknown.to_json()), "the command would exit with 0"


@pytest.mark.parametrize(
    ("library", "modules"),
    [
        ("numpy", ["numpy"]),
        ("torch", ["torch", "torch.nn.functional"]),
        ("mlx", ["mlx.core", "mlx.nn"]),
    ],
)
def test_a_library_has_no_function_by_the_name_of_an_op_that_it_is_said_to_lack(library, modules):
    adapter, spaces = ADAPTERS[library], [pytest.importorskip(name) for name in modules]

    assert [op for op in adapter.lacks for space in spaces if hasattr(space, op)] == []


@pytest.mark.parametrize("library", ADAPTERS)
def test_a_librarys_file_names_only_real_ops_and_each_once(library):
    named = [*ADAPTERS[library].calls, *ADAPTERS[library].lacks]

    assert sorted(named) == sorted(CONTRACTS.keys() & named)
    assert ADAPTERS[library].arrays.name == library


def test_a_contract_cannot_be_made_without_a_fuzzer():
    add = CONTRACTS["add"]

    with pytest.raises(TypeError, match="fuzz"):
        Contract(add.op, add.dtypes, add.reference, add.checks)


def test_every_familys_contracts_are_in_the_matrix_and_no_op_has_two():
    modules = [
        import_module(f"{contracts.__name__}.{m.name}") for m in iter_modules(contracts.__path__)
    ]

    ops = [contract.op for module in modules for contract in getattr(module, "CONTRACTS", ())]

    assert sorted(ops) == sorted(CONTRACTS)


def works_element_by_element(contract):
    """Whether picking elements of the operands at random picks the same of the result."""
    cell = next(c for c in reversed([*contract.cells()]) if c.check == "values")
    tried = 0
    for case in contract.cases(cell):
        shapes = {x.shape for x in case.inputs.find(Input)}
        if len(shapes) != 1 or not 8 < np.prod(shape := shapes.pop()) < 500:
            continue
        trial = Trial(cell, case)
        arrays = trial.arguments.map(Operand, lambda operand: operand.values)
        whole = trial.expected[0].value
        if whole.shape != shape:
            return False
        picks = np.random.default_rng(0).integers(whole.size, size=shape)
        shuffled = arrays.map(np.ndarray, lambda x, picks=picks: x.ravel()[picks])
        if trial._results(shuffled)[0].value.tobytes() != whole.ravel()[picks].tobytes():
            return False
        tried += 1
    return tried > 0


def test_every_op_that_works_element_by_element_runs_exhaustively():
    # These copy bits or read none, or take more operands than could all be tried.
    exempt = {"bitcast", "contiguous", "zeros_like", "ones_like", "full_like", "adamw"}
    exempt |= {"silu_backward", "gelu_backward"}

    found = {op for op, contract in CONTRACTS.items() if works_element_by_element(contract)}

    assert found - exempt == {op for op, contract in CONTRACTS.items() if contract.pointwise}
