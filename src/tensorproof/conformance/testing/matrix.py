"""The matrix as tests, each of which judges its cell only when it runs."""

import os
import shlex
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pytest

from tensorproof.conformance.matrix import tracebacks
from tensorproof.conformance.matrix.catalog import MatrixCatalog, outcome_of, reaches
from tensorproof.conformance.matrix.findings import findings_of
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import Job, select
from tensorproof.conformance.matrix.waivers import (
    Review,
    Waive,
    Waiver,
    read_waivers,
    uncovered_cases,
    waiver_for,
    waiver_notes,
)
from tensorproof.conformance.reports.cells import JudgedCell
from tensorproof.conformance.reports.display import rerun_command
from tensorproof.conformance.reports.report import Report
from tensorproof.conformance.testing import summary
from tensorproof.conformance.testing.judges import DeviceJudge
from tensorproof.conformance.testing.results import conclude
from tensorproof.kernels.devices import require_known
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.errors import DeviceError
from tensorproof.text import printable

_PARAMETER = "tensorproof_cell"
_NOTE = pytest.StashKey[dict[str, Any]]()


def matrix_tests(
    device: str | Iterable[str] = "auto",
    *,
    ops: str | Iterable[str] = (),
    dtypes: DTypeLike | Iterable[DTypeLike] = (),
    checks: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    waivers: Waive = None,
    in_process: bool = False,
) -> Callable[..., None]:
    """A test function, with a test for each cell. Give it a name that starts with `test`.

    The arguments are those of `run`, but `device` may be several.
    """
    jobs = select(*map(_listed, (ops, dtypes, checks, cases)))
    if open_ended := [job.cell.id for job in jobs if job.is_open_ended]:
        raise ValueError(f"{open_ended[0]} has no cases of its own; name one")
    if not (devices := _listed(device)) or not all(isinstance(name, str) for name in devices):
        raise ValueError(f"matrix_tests takes a device's name or several, not {device!r:.60}")
    known = read_waivers(waivers)
    for warning in _misspelled(known):
        warnings.warn(warning, stacklevel=2)

    def test(self: object = None, /, *, request: pytest.FixtureRequest) -> None:
        if not request.config.pluginmanager.has_plugin(__name__):
            pytest.fail("matrix_tests needs its plugin: add -p pytest_tensorproof", pytrace=False)
        _run(request, request.node.callspec.params[_PARAMETER])

    test.tensorproof_matrix = _Matrix(devices, jobs, known, in_process)  # type: ignore[attr-defined]
    return test


def _misspelled(waivers: Sequence[Waiver]) -> list[pytest.PytestWarning]:
    unmatched = tuple(waiver for waiver in waivers if not any(MatrixCatalog().reach(waiver)))
    return [*map(pytest.PytestWarning, waiver_notes(Review({}, unmatched=unmatched).to_json()))]


def _listed(names: object) -> list[Any]:
    return [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]


class _Test(NamedTuple):
    device: str
    job: Job
    waivers: Sequence[Waiver]
    in_process: bool


@dataclass(frozen=True)
class _Matrix:
    devices: Sequence[str]
    jobs: Sequence[Job]
    waivers: Sequence[Waiver]
    in_process: bool

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        """The plugin calls this. It loads no device, so that collecting stays quick."""
        config = metafunc.config
        if not config.pluginmanager.has_plugin(__name__):
            config.pluginmanager.register(_Session(), __name__)
        try:
            devices = [*dict.fromkeys(_option(config, "device") or self.devices)]
            for device in devices:
                require_known(device)
            jobs = _narrowed(self.jobs, config)
            waivers = read_waivers([*self.waivers, *config.getoption("tensorproof_waive")])
        except ValueError as error:
            raise pytest.Collector.CollectError(f"tensorproof: {error}") from None
        for warning in _misspelled(waivers[len(self.waivers) :]):
            warnings.warn_explicit(warning, None, "--tensorproof-waive", 0)
        debugging = ("tensorproof_in_process", "usepdb", "trace")
        is_here = self.in_process or any(config.getoption(name, False) for name in debugging)
        tests = [_Test(device, job, waivers, is_here) for device in devices for job in jobs]
        ids = [f"{test.device}-" * (len(devices) > 1) + test.job.cell.id for test in tests]
        # The function does not name it, so that without the plugin it can say what is amiss.
        metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(_PARAMETER, tests, ids=ids)


def _option(config: pytest.Config, name: str) -> list[str]:
    given = ",".join(config.getoption(f"tensorproof_{name}"))
    return [part.strip() for part in given.split(",") if part.strip()]


def _narrowed(jobs: Sequence[Job], config: pytest.Config) -> Sequence[Job]:
    """The command line's filters choose among a test's own cells and cases, and add none."""
    filters: list[Any] = [_option(config, name) for name in ("op", "dtype", "check", "case")]
    if not any(filters):
        return jobs
    asked = dict(select(*filters))
    kept = []
    for cell, own in (job for job in jobs if job.cell in asked):
        if not (own and asked[cell]):
            kept.append(Job(cell, own or asked[cell]))
        elif both := tuple(name for name in own if name in asked[cell]):
            kept.append(Job(cell, both))
    return kept


class _Session:
    """A plugin that exists only once a matrix has been collected."""

    def __init__(self) -> None:
        self._judges: dict[tuple[str, bool], DeviceJudge] = {}
        self._absent: dict[str, str] = {}

    def judge_of(self, test: _Test) -> DeviceJudge:
        key = test.device, test.in_process
        if key not in self._judges and test.device not in self._absent:
            try:
                self._judges[key] = DeviceJudge(*key)
            except (DeviceError, ValueError) as error:
                lines = (str(error), tracebacks.of_loading(error))
                self._absent[test.device] = "\n".join(filter(None, lines))
        if test.device in self._absent:
            raise DeviceError(self._absent[test.device])
        return self._judges[key]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and _NOTE in item.stash:
            report.tensorproof = item.stash[_NOTE]
        return report

    def pytest_sessionfinish(self) -> None:
        for judge in self._judges.values():
            judge.close()


def _run(request: pytest.FixtureRequest, test: _Test) -> None:
    session, name = request.config.pluginmanager.get_plugin(__name__), test.job.cell.id
    assert isinstance(session, _Session)
    absent = None
    try:
        judge = session.judge_of(test)
        result = judge.judge(test.job, test.waivers)
    except DeviceError as error:
        absent = JudgedCell(name, "not-run", details=str(error))
    if absent is not None:
        pytest.fail(str(absent), pytrace=False)
    outcome = outcome_of(result, test.job)
    reaching = [waiver for waiver in test.waivers if reaches(waiver, name, result.cell)]
    if reaching:
        request.node.stash[_NOTE] = summary.note(judge.device, reaching, outcome)
    cell = _as_cell(request, judge.device, result, waiver_for(reaching, outcome))
    notes = waiver_notes(Review({}, uncovered=uncovered_cases(reaching, outcome)).to_json())
    cell = replace(cell, details="\n".join([cell.details, *notes]))
    if result.output and cell.status == "pass":
        print(printable(result.output))
    if not cell.ok and request.config.getoption("usepdb", False) and judge.faults:
        _debug(cell, judge.faults[0].error, judge.faults[0].replay)
    conclude(request, cell, reaching[0] if reaching and outcome.is_whole else None)


def _as_cell(
    request: pytest.FixtureRequest, device: str, result: CellResult, waiver: Waiver | None
) -> JudgedCell:
    review = Review({result.cell.id: waiver} if waiver else {})
    (cell,) = Report(device, {}, [result], 0, findings=findings_of([result]), review=review).cells
    # `tensorproof conform` does not know a device that a conftest.py registers.
    command = rerun_command({"device": device}, "CASE").removesuffix("CASE")
    file = os.path.relpath(request.path, request.config.invocation_params.dir)
    test = f"{file}::{request.node.originalname}"
    again = shlex.join(["pytest", test, f"--tensorproof-device={device}", "--tensorproof-case="])
    return replace(cell, details=cell.details.replace(command, again))


def _debug(cell: JudgedCell, error: Exception | None, replay: Callable[[], object] | None) -> None:
    """pytest's debugger opens where a test's exception was raised: in the kernel, or else here."""
    if error is not None:
        error.add_note(str(cell))
        raise error
    advice = "\nTo step into the kernel, enter `debug replay()`." if replay else ""
    raise AssertionError(f"{cell}{advice}")
