"""One new file makes a library known to the command, its workers, `check` and the page."""

import json
import shutil
from pathlib import Path

from processes import output_of, run_python

import tensorproof

LIBRARY = """
from dataclasses import replace

from tensorproof.conformance.audit.libraries import numpy


class Abacus(numpy.ADAPTER.arrays):
    name = "abacus"


ADAPTER = replace(
    numpy.ADAPTER,
    arrays=Abacus,
    title="The Abacus",
    calls={**numpy.ADAPTER.calls, "abs": lambda x: f"np.maximum({x}, {x} / 2)"},
)
"""
# An editable install finds the checkout before anything on the path.
WITHOUT_EDITABLE = """
import sys

sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in type(f).__module__]
"""
PAGE = Path(__file__).parents[2] / "checks/audit_page.py"


def test_a_library_is_one_file(tmp_path):
    package = tmp_path / "tensorproof"
    shutil.copytree(Path(tensorproof.__file__).parent, package)
    (package / "conformance/audit/libraries/abacus.py").write_text(LIBRARY)
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EDITABLE)
    env, report = {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}, tmp_path / "report.json"

    printed = output_of(
        f"""
        import contextlib, sys
        import numpy as np
        from tensorproof.cli.main import main
        from tensorproof.conformance import check

        for words in (["--help"], ["abacus", "--case", "abs/float32/values", "--json", "{report}"]):
            sys.argv = ["tensorproof", "audit", *words]
            with contextlib.suppress(SystemExit):
                main()
        assert check("abs", lambda x: np.abs(x), "int8", "values", arrays="abacus").ok
        """,
        env=env,
    )

    [finding] = json.loads(report.read_text())["findings"]
    assert "One of abacus, cupy, jax, mlx, numpy, torch, torch.compile." in printed
    assert finding["cause"] == "abs is inaccurate in float32 for negative inputs"
    assert run_python(PAGE, report, "beads", env=env).stdout.startswith("# Findings for The Abacus")
