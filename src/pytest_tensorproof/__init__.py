"""The options and hooks behind `tensorproof.conformance.testing`.

pytest imports this at the start of every run, of any project. So it lies outside `tensorproof`,
whose import would load NumPy before a conftest.py has set its threads or coverage has started.
"""

from __future__ import annotations  # An older pytest lacks these names, and must still start.

import pytest

_SEVERAL = {
    "device": ("D", "judge these devices, in place of those that the tests name"),
    "op": ("NAME", "only these ops"),
    "dtype": ("NAME", "only these dtypes"),
    "check": ("NAME", "only these checks"),
    "case": ("ID", "only these cases or cells"),
    "waive": ("PATTERN", "let these cells fail too; also takes a file of patterns"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tensorproof", "tensorproof's matrix_tests")
    for name, (metavar, meaning) in _SEVERAL.items():
        flag = f"--tensorproof-{name}"
        group.addoption(flag, action="append", default=[], metavar=metavar, help=meaning)
    group.addoption(
        "--tensorproof-in-process",
        action="store_true",
        help="run kernels in pytest's own process, as --pdb and --trace do",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (matrix := getattr(metafunc.function, "tensorproof_matrix", None)) is not None:
        matrix.parametrize(metafunc)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """It reads the tests' reports, since under xdist this process has collected nothing."""
    stats = terminalreporter.stats
    reports = (r for kind in ("xpassed", "xfailed", "failed") for r in stats.get(kind, ()))
    if notes := [report.tensorproof for report in reports if hasattr(report, "tensorproof")]:
        from tensorproof.conformance.testing.summary import outdated_waivers

        if lines := list(outdated_waivers(notes)):
            terminalreporter.section("tensorproof")
            for line in lines:
                terminalreporter.line(line, yellow=True)
