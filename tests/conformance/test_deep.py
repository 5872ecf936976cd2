"""The fuzzer, the exhaustive cells and the huge ones."""

import json
from functools import partial
from random import Random

import pytest
from conformance.rare_faults import RarelyWrong
from conformance.subjects import judge
from processes import run_here, run_python

import tensorproof as tp
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Input
from tensorproof.conformance.matrix import fuzzing, huge
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.judge import judge_cases
from tensorproof.conformance.matrix.selection import cases_of, find_case, select
from tensorproof.conformance.matrix.spread import Windows
from tensorproof.conformance.workers.fuzzer import fuzz
from tensorproof.conformance.workers.pool import CASE_SECONDS, Pool
from tensorproof.conformance.workers.worker import Setup
from tensorproof.kernels.devices import working_devices

FOREVER = 3600


def fuzzed(make_subject, rounds, ops=(), dtypes=(), seed=0):
    cells = [job.cell for job in select(ops, dtypes, deep=["fuzz"])]
    with Pool(Setup(make_subject, CASE_SECONDS), 1) as pool:
        return fuzz(pool, cells, seed, FOREVER, rounds=rounds)


def conform(*arguments):
    return run_python("-m", "tensorproof", "conform", *arguments)


def test_a_short_fuzz_is_clean(device):
    results = fuzzed(partial(DeviceSubject, device, 2), rounds=len(CONTRACTS) // 15)

    assert {result.cell.op for result in results} == set(CONTRACTS)
    assert [result.failures[0] for result in results if result.status != "pass"] == []


@pytest.mark.parametrize(
    ("op", "status", "shape"),
    [("sum", "wrong", (47,)), ("negative", "wrong", (2,)), ("abs", "crash", (3, 1, 1, 1))],
)
def test_a_rare_fault_is_found_and_shrunk_to_a_case_that_repeats_it(op, status, shape):
    (result,) = fuzzed(RarelyWrong, 200, [op], ["float32"])

    case_id = result.failures[0].case
    assert result.status == status
    assert [x.shape for x in find_case(case_id)[1].inputs.find(Input)] == [shape]
    assert judge(case_id, DeviceSubject("numpy")).status == "pass"
    if status == "wrong":
        assert judge(case_id, RarelyWrong()).status == "wrong"


def test_a_seed_gives_the_same_cases_and_a_name_rebuilds_its_case():
    for job in select(dtypes=["float16", "uint8"], deep=["fuzz"]):
        name, again = (fuzzing.random_name(job.cell, Random(job.cell.id)) for _ in range(2))

        assert name == again == fuzzing.case_named(job.cell, name).name


def test_one_wrong_input_in_65536_gets_past_the_fixed_cases_but_not_the_exhaustive_one():
    assert judge("tanh/float16/values", RarelyWrong()).status == "pass"
    failure = judge("tanh/float16/exhaustive", RarelyWrong()).failures[0]

    assert failure.reason.startswith("1 of 65,536 elements are wrong")


def test_every_exhaustive_cell_passes_on_every_device():
    subjects, jobs = [DeviceSubject(d) for d in working_devices()], select(deep=["exhaustive"])

    failures = [
        (subject.device, result.failures[0])
        for job in jobs
        for subject, result in zip(
            subjects, judge_cases(job.cell, cases_of(job), subjects), strict=True
        )
        if result.status != "pass"
    ]

    assert sum(job.cell.op == "cast" and job.cell.dtype == "bfloat16" for job in jobs) == 13
    assert failures == []


@pytest.fixture
def small_powers(monkeypatch):
    """The huge cases, stretched past 2^21 and 2^22 elements only."""
    past = Windows.past
    monkeypatch.setattr(
        Windows, "past", lambda power, stride, width: past(power, stride << 10, width)
    )
    huge._spreadings.cache_clear()
    yield
    huge._spreadings.cache_clear()


class WrapsItsIndices(DeviceSubject):
    def call(self, op, arguments):
        x, index = arguments.args
        return tp.index_select(x, tp.bitwise_and(index, 2**22 - 1))


def judge_huge(job, subject):
    return huge.judge(job.cell, huge.cases(job.cell), subject, lambda case_id: None)


@pytest.mark.usefixtures("small_powers")
def test_the_huge_cases_pass_when_made_small(device):
    results = [judge_huge(job, DeviceSubject(device)) for job in select(deep=huge.CHECKS)]

    assert [result.failures[0] for result in results if result.status != "pass"] == []


@pytest.mark.usefixtures("small_powers")
def test_an_offset_that_wraps_fails_only_past_its_width():
    jobs = select(ids=[f"index_select/int8/by-int64/{check}" for check in huge.CHECKS])

    assert [judge_huge(job, WrapsItsIndices("numpy")).status for job in jobs] == ["pass", "wrong"]


def test_a_huge_case_that_does_not_fit_is_not_run_and_no_pass(tmp_path):
    finished = conform("--huge", "--op", "negative", "--memory", "1", "--json", tmp_path / "r")

    cells = json.loads((tmp_path / "r").read_text())["cells"]
    assert finished.returncode == 1
    assert [cell["status"] for cell in cells] == ["not-run", "not-run"]
    assert "it needs 4.0 GiB" in cells[0]["failures"][0]["reason"]


def test_the_command_fuzzes_and_records_its_seed(tmp_path):
    finished = conform("--fuzz", "1s", "--seed", "7", "--op", "add", "--json", tmp_path / "r")

    report = json.loads((tmp_path / "r").read_text())
    assert finished.returncode == 0
    assert report["environment"]["fuzz_seed"] == 7
    assert {cell["check"] for cell in report["cells"]} == {"fuzz"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--fuzz soon", "not a time"),
        ("--fuzz 0", "not a time"),
        ("--seed 3", "needs --fuzz"),
        ("--case add/float32/fuzz", "add --fuzz"),
        ("--case add/float32/fuzz/rank=1+n0=99999999999", "add/float32/fuzz"),
        ("--exhaustive --op matmul", "leaves out matmul"),
    ],
)
def test_bad_options_get_one_line(arguments, cause):
    finished = run_here("conform", *arguments.split())

    assert finished.returncode == 2
    assert cause in finished.stderr
    assert finished.stderr.count("\n") == 1
