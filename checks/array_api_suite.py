"""Run data-apis/array-api-tests against `tensorproof.array_api` on one device.

    python checks/array_api_suite.py [--suite FOLDER] [--device cpu] [--examples 100] [PYTEST ...]

It runs in a temporary copy of the folder, or else in a clone of the pinned commit. Other arguments
go to pytest, such as `-k sum`, `-n 4` or `array_api_tests/test_set_functions.py`. To that run this
file is also a plugin, which chooses the device and leaves out `EXCLUDED`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

import tensorproof as tp

REPOSITORY = "https://github.com/data-apis/array-api-tests"
COMMIT = "55fcc60179efa2680ddd6cd926ddf17b83530e2b"
DEVICE_VARIABLE = "TENSORPROOF_SUITE_DEVICE"

EXCLUDED = {
    "complex dtypes": r"test_special_cases\.py::test_unary\[.*imag\(x_i\)",
    "the fft extension": r"test_fft\.py|\[fft[-.]",
    "the linalg extension": r"\[linalg[-.]",
}
"""By reason, a pattern for the tests' ids. The suite skips the rest of these by itself."""


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        for reason, pattern in EXCLUDED.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(reason=reason), append=False)


@pytest.fixture(scope="session", autouse=True)
def _on_the_device() -> Iterator[None]:
    with tp.default_device(os.environ[DEVICE_VARIABLE]):
        yield


def clone(folder: Path) -> None:
    for command in (
        ["init", "--quiet"],
        ["remote", "add", "origin", REPOSITORY],
        ["fetch", "--quiet", "--depth=1", "origin", COMMIT],
        ["checkout", "--quiet", COMMIT],
        ["submodule", "update", "--quiet", "--init"],
    ):
        if subprocess.run(["git", *command], cwd=folder).returncode:
            sys.exit(f"cannot clone {REPOSITORY}; pass a checkout of it as --suite")


def allow_no_complex_dtype(suite: Path) -> None:
    """On import it takes the widest of them, and fails on none. Only excluded tests use that."""
    helpers = suite / "array_api_tests" / "dtype_helpers.py"
    widest = "for dt in complex_dtypes], key="
    mended = widest.replace("]", " or real_float_dtypes]")
    helpers.write_text(helpers.read_text("utf-8").replace(widest, mended), "utf-8")


def run(suite: Path, device: str, examples: int, others: list[str]) -> int:
    paths = [str(Path(__file__).parent.resolve()), os.environ.get("PYTHONPATH", "")]
    settings = {
        "ARRAY_API_TESTS_MODULE": "tensorproof.array_api",
        "ARRAY_API_TESTS_SKIP_DTYPES": "complex64,complex128",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        DEVICE_VARIABLE: device,
    }
    command = [sys.executable, "-m", "pytest", "-p", Path(__file__).stem, "-q", "-rfEs"]
    command += ["-o", "testpaths=array_api_tests", f"--max-examples={examples}"]
    command += ["--disable-deadline", "--disable-warnings", *others]
    return subprocess.run(command, cwd=suite, env=os.environ | settings).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--suite", type=Path, help="a checkout, with its array-api submodule")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--examples", type=int, default=100, help="of Hypothesis, for each test")
    options, others = parser.parse_known_args()
    try:
        device = tp.zeros((), device=options.device).device
    except (ValueError, tp.DeviceError) as error:
        parser.error(str(error))
    if options.suite is not None and not (options.suite / "array-api" / "spec").is_dir():
        parser.error(f"{options.suite} is no checkout of the suite with its submodule")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.suite is None:
            clone(folder)
        else:
            left_out = shutil.ignore_patterns(".git", "__pycache__")
            shutil.copytree(options.suite, folder, ignore=left_out, dirs_exist_ok=True)
        allow_no_complex_dtype(folder)
        return run(folder, device, options.examples, others)


if __name__ == "__main__":
    sys.exit(main())
