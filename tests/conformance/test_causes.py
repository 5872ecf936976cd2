"""A failed cell is traced to the kernel at fault, and one flaw is reported once."""

import itertools
import json

import numpy as np
import pytest
from conformance.own_kernels import EXP, LOG, SIGMOID, after, statuses, uneven
from processes import run_here

from tensorproof import conformance
from tensorproof.backends import Decline, Kernel, register_device
from tensorproof.backends.numpy import NumpyBackend

pytestmark = pytest.mark.usefixtures("own_record")


def findings(device, *cases):
    report = conformance.run(device, cases=cases, in_process=True).to_json()
    titles = {finding["cause"] for finding in report["findings"]}
    assert {f["cause"] for cell in report["cells"] for f in cell["failures"]} <= titles
    return {finding["cause"]: finding for finding in report["findings"]}


@pytest.mark.parametrize(
    ("flaw", "case", "cause"),
    [
        ("exp", "softmax/float32/special", "exp gives wrong values"),
        ("exp", "silu/float32/gradient/0d", "exp gives wrong values"),
        ("raises", SIGMOID, "exp raises KeyError: 'axis'"),
        ("builder", SIGMOID, "exp raises KeyError: 'axis'"),
        ("missing", SIGMOID, "exp has no kernel"),
        ("shape", "sigmoid/float32/values/large", "exp gives the wrong dtype or shape"),
        ("slice", "abs/float32/contiguity/5x19-stepped", "slice gives wrong values"),
        ("gradient", "silu/float32/gradient/0d", "silu_backward gives wrong values"),
    ],
)
def test_a_failed_cell_names_the_kernel_at_fault_whose_own_cells_did_not_run(
    flawed, flaw, case, cause
):
    found = findings(f"flawed:{flaw}", case)

    assert [*found] == [cause]
    assert found[cause]["through"] == found[cause]["cells"] == ["/".join(case.split("/")[:3])]


def test_one_flaw_is_one_cause_with_an_example_from_its_own_op(flawed):
    (finding,) = findings("flawed:exp", SIGMOID, "exp/float32/values/67", LOG).values()

    assert finding["cells"] == [SIGMOID, "exp/float32/values"]
    assert finding["through"] == [SIGMOID]
    assert finding["example"]["case"] == "exp/float32/values/67"


def test_a_fused_kernels_own_fault_and_a_second_flaw_are_not_folded(device_with):
    def fused(call):
        is_taken = call.output.size == 67
        return Kernel("fused", np.zeros_like) if is_taken else Decline("not this size")

    device = device_with(exp=after(uneven), log=after(uneven), sigmoid=fused)
    sigmoid, both = "sigmoid/float32/values", "logsumexp/float32/special"

    found = findings(device, f"{sigmoid}/67", f"{sigmoid}/129", both)

    assert {cause.split()[0]: (f["cells"], f["through"]) for cause, f in found.items()} == {
        "exp": ([sigmoid, both], []),
        "log": ([both], []),
        "sigmoid": ([sigmoid], []),
    }
    assert found["exp gives wrong values"]["partly_through"] == [sigmoid, both]


def test_a_flaw_that_a_case_survives_is_not_blamed_for_it(device_with):
    """Softmax divides out a constant factor of exp."""
    device = device_with(exp=after(lambda y: y * 2), divide=after(uneven))

    assert [*findings(device, "softmax/float32/values/67")] == ["divide gives wrong values"]


def test_a_lost_term_within_a_calls_own_bound_is_still_traced_to_its_op(flawed):
    found = findings("flawed:sum", "mean/float32/values/ones")

    assert "it passes once sum is correctly rounded" in found["sum gives wrong values"]["reason"]


def test_one_typo_is_one_cause_in_any_op_and_shape_and_two_are_two(device_with):
    def shared(call):
        def run(x):
            try:
                return call.attributes["axis"]
            except KeyError as error:
                raise RuntimeError(f"no axis for {x.shape}{', and so on' * 20}") from error

        return Kernel("mine", run)

    def apart(call):
        raise RuntimeError(f"no axis for {call.output.shape}")

    device = device_with(exp=shared, log=shared, sin=apart)

    first, second = findings(device, EXP, LOG, "exp/float32/errors", "sin/float32/special").values()

    assert first["cause"].startswith("exp and log raise RuntimeError: no axis for (")
    assert second["cause"].startswith("sin raises RuntimeError")
    traceback = first["example"]["traceback"]
    assert 'return call.attributes["axis"]' in traceback
    assert "KeyError: 'axis'\n\nThe above exception was the direct cause" in traceback
    files = [line for line in traceback.splitlines() if line.startswith("  File")]
    assert [__file__ in line for line in files] == [True, True]


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"to_numpy": lambda self, x: x.cpu()}, "to_numpy raises AttributeError"),
        ({"from_numpy": lambda self, x: x.to("gpu")}, "from_numpy raises AttributeError"),
        ({"from_numpy": lambda self, x: np.abs(x)}, "from_numpy or to_numpy changes the array"),
    ],
)
def test_a_fault_on_the_way_to_the_device_or_back_is_no_ops(device_with, methods, cause):
    ((title, finding),) = findings(device_with(methods), EXP, LOG).items()

    assert title.startswith(cause)
    assert finding["cells"] == [EXP, LOG]


@pytest.mark.parametrize("kind", [TypeError, ValueError, MemoryError])
def test_an_error_that_asarray_renames_keeps_the_back_ends_frames(
    device_with, kind, typing, capsys
):
    def from_numpy(self, array):
        raise kind("not here")

    typing("p ('local', array.dtype.name)", "c")

    report = conformance.run(device_with({"from_numpy": from_numpy}), cases=EXP, pdb=True).to_json()

    (finding,) = report["findings"]
    assert finding["cause"] == f"from_numpy raises {kind.__name__}: not here"
    for failure in (finding["example"], *report["cells"][0]["failures"]):
        assert 'raise kind("not here")' in failure["traceback"]
    assert "('local', 'float32')" in capsys.readouterr().out


def test_a_result_that_cannot_be_read_shows_where_to_numpy_failed(device_with):
    def to_numpy(self, array):
        return array.view()

    device = device_with({"to_numpy": to_numpy}, exp=lambda call: Kernel("mine", lambda x: [x]))

    ((title, finding),) = findings(device, EXP, SIGMOID).items()

    assert title == "exp returns what to_numpy cannot read"
    assert "return array.view()" in finding["example"]["traceback"]


def test_a_title_holds_no_address(device_with):
    (title,) = findings(device_with(exp=after(lambda y: {}[object()])), EXP)

    assert title == "exp raises KeyError: <object object>"


def test_a_changed_payload_inside_a_composite_shows_both_bit_patterns(device_with):
    device = device_with(concat=after(lambda y: np.where(np.isnan(y), np.float32("nan"), y)))

    example = findings(device, "roll/float32/values/3x5x19-two-axes")["concat gives wrong values"][
        "example"
    ]

    assert example["got"] == "nan (bits 0x7fc00000)"
    assert example["wanted"].startswith("nan (bits 0x")
    assert example["wanted"] != example["got"]


def test_a_builder_that_returns_nothing_is_named(device_with):
    def forgetful(call):
        Kernel("mine", np.exp)

    (title,) = findings(device_with(exp=forgetful), EXP, SIGMOID)

    assert title.startswith("exp raises TypeError: the builder test_a_builder_that_returns_nothing")


def test_a_kernel_that_returns_nothing_is_one_cause(device_with):
    device = device_with(exp=lambda call: Kernel("forgetful", lambda x: None))

    assert [*findings(device, EXP, SIGMOID)] == ["exp gives the wrong dtype or shape"]


def test_a_kernel_that_does_not_repeat_is_named_inside_a_composite(device_with):
    sides = itertools.cycle(np.float32([np.inf, -np.inf]))
    device = device_with(exp=after(lambda y: np.nextafter(y, next(sides))))

    found = findings(device, "sigmoid/float32/values/67")

    assert [*found] == ["exp gives other bits on a second run"]


def test_a_back_end_that_fails_to_start_shows_where(device_with, tmp_path):
    device = device_with({"describe": lambda self: {}["version"]})

    done = run_here("conform", "--device", device, "--case", EXP, "--json", tmp_path / "r.json")

    environment = json.loads((tmp_path / "r.json").read_text())["environment"]
    assert done.returncode == 1
    assert '{}["version"]' in environment["traceback"]
    assert environment["traceback"] in done.stderr


def test_in_process_no_cell_runs_on_a_device_that_is_lost(device_with):
    strays = []
    device = device_with({"is_lost": lambda self: bool(strays)}, exp=after(strays.append))

    report = conformance.run(device, cases=[EXP, LOG], in_process=True)

    assert statuses(report) == {EXP: "crash", LOG: "not-run"}
    assert "crash exp leaves the device unusable" in str(report)


def test_a_name_is_registered_once(device_with):
    with pytest.raises(ValueError, match="registered already"):
        register_device(device_with(), lambda variant: NumpyBackend())


def test_a_device_of_this_process_alone_says_how_to_judge_it(device_with):
    with pytest.raises(ChildProcessError, match="pass in_process=True"):
        conformance.run(device_with(), cases=EXP)
